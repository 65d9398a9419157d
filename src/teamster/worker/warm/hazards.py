"""What an import may leave behind that forked processes would share or lose."""

import os
import random
import sys
import warnings
from pathlib import Path
from typing import Any

from teamster.values import opens
from teamster.values.project import is_installed
from teamster.worker.process_state import ProcessState, flush_streams
from teamster.worker.warm.plan import Importer, part_of_imports, wrap_first_imports

_FEW_DRAWS = 100
_OF_THE_SYSTEM = ("/usr/", "/lib", "/dev/null", "/dev/urandom", f"{sys.base_prefix}/", f"{sys.prefix}/")


def open_descriptors() -> set[int]:
    return {int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")}


def count_threads() -> int:
    return len(os.listdir("/proc/self/task"))


class HazardWatch:
    """Owns the state of the parent before its imports. Its standard output must be an empty file."""

    def __init__(self) -> None:
        self._settings = ProcessState()
        self._descriptors = open_descriptors()
        self._shared_memory = _shared_memory()
        self._random_state = random.getstate()
        self._numpy_state: object = None
        self._files: list[str] = []
        opens.start(is_installed)
        opens.add_listener(self._listen)
        wrap_first_imports(self._import)

    def close(self) -> None:
        opens.remove_listener(self._listen)

    @part_of_imports
    def _import(self, load: Importer, name: str, import_: Any) -> Any:
        is_first = name == "numpy.random" and name not in sys.modules
        module = load(name, import_)
        if is_first:
            self._numpy_state = _numpy_state()
        return module

    def _listen(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == opens.OPEN and not arguments[0].startswith(_OF_THE_SYSTEM):
            self._files.append(arguments[0])

    def take_draws(self) -> int:
        """How many 32-bit words were drawn from Python's global generator since the last time, if only a few."""
        copy, now = random.Random(), random.getstate()
        copy.setstate(self._random_state)
        for words in range(_FEW_DRAWS):
            if copy.getstate() == now:
                self._random_state = now
                return words
            copy.getrandbits(32)
        return 0

    def find(self) -> str | None:
        """What the imports so far have done, if that rules out forking. Their conditions must have been undone."""
        flush_streams()
        if self._files:  # a task would read it anew, and a target would depend on it
            return f"opens {self._files[0]}"
        if os.fstat(1).st_size:
            return "prints something"
        if _has_children():
            return "starts a process"
        if count_threads() > 1 and not _threads_end_for_a_fork():
            return "starts a thread"
        if open_descriptors() != self._descriptors:
            return "keeps a file, socket or device open"
        if _shared_memory() != self._shared_memory:
            return "maps shared memory"
        if random.getstate() != self._random_state or _numpy_state() != self._numpy_state:
            return "seeds a global generator, or draws from one"
        return "changes a setting of the process" if self._settings.has_changed() else None


def _numpy_state() -> object:
    module = sys.modules.get("numpy.random")
    return module and repr([getattr(part, "tolist", part.__str__)() for part in module.get_state()])


def _shared_memory() -> list[str]:
    return [line for line in Path("/proc/self/maps").read_text(errors="replace").splitlines() if " rw-s " in line]


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _threads_end_for_a_fork() -> bool:
    """OpenBLAS ends its pool before any fork, and starts one again in whichever process next needs it."""
    with warnings.catch_warnings(action="ignore"):
        if (child := os.fork()) == 0:
            os._exit(0)
    os.waitpid(child, 0)
    return count_threads() == 1
