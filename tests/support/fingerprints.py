"""Fingerprint small projects in this process, each time as if it had just started."""

import contextlib
import importlib
import random
import re
import sys
import textwrap
import types
from pathlib import Path

import numpy
import pytest

from teamster.fingerprint import Fingerprinter
from teamster.values import project

from support import write


@contextlib.contextmanager
def loaded(folder, files, name="__pipeline__"):
    """Write the files and run `pipeline.py`, which by default imports `f` from `a.py`; gives its module."""
    folder = Path(folder).absolute()
    for path, text in ({"pipeline.py": "from a import f"} | files).items():
        write(folder / path, text)
    path, modules = list(sys.path), dict(sys.modules)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    script = sys.modules[name] = types.ModuleType(name)
    script.__file__ = str(folder / "pipeline.py")
    project.remember(script.__file__)
    try:
        with contextlib.chdir(folder):
            exec(compile(project.source_of(script.__file__), script.__file__, "exec"), vars(script))
            yield script
    finally:
        sys.path[:] = path
        for added, module in list(sys.modules.items()):
            if str(folder) in str(getattr(module, "__dict__", {}).get("__spec__")):
                del sys.modules[added]
        del sys.modules[name]
        if name in modules:
            sys.modules[name] = modules[name]


def fingerprint(folder, files, name="__pipeline__", track=(), as_released=False):
    """The fingerprint of `f` in the project's `pipeline.py`."""
    with loaded(folder, files, name) as script:
        return Fingerprinter(Path.cwd(), track, as_released).of(script.f)


def cases(anywhere, in_a_module, in_a_script, imported_inside):
    """The `file` and `text` of each named case."""
    inside = {name: f"def f():\n import b\n return b.K\n# b.py\n{text}" for name, text in imported_inside.items()}
    places = {"a.py": anywhere | in_a_module, "pipeline.py": anywhere | in_a_script | inside}
    return [pytest.param(file, text, id=f"{name} in {file}") for file in places for name, text in places[file].items()]


def before_and_after(file, text):
    """Fingerprint the two sides of each «before|after» in a file's text, where a line `# name.py` starts another file.

    The sides are in different folders, so each edit is also a move.
    """
    found = []
    for side in (1, 2):
        version = re.sub("«(.*?)\\|(.*?)»", f"\\{side}", textwrap.dedent(text), flags=re.DOTALL)
        pieces = [file, *re.split(r"^# (\S+\.\w+)$", version, flags=re.MULTILINE)]
        found.append(fingerprint(f"version{side}", dict(zip(pieces[::2], pieces[1::2], strict=True))))
    if pandas := sys.modules.get("pandas"):
        pandas.reset_option("display.precision")
    random.seed()  # some projects seed these
    numpy.random.seed()
    return found
