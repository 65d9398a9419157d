"""Gives shell commands the site's `module`, without running its start-up file for each of them.

That file takes some 50 ms. So it is run once, and what it has exported is repeated in front of each command.
"""

import os
import re
import subprocess
from functools import lru_cache

from teamster.software.scripts import FIND_MODULE, OF_THE_SHELL, bash
from teamster.values import opens

_FUNCTION = re.compile(r"BASH_FUNC_([\w-]+)(?:%%|\(\))")
_SEPARATOR = "teamster-variables"
_LIST = f"printf '\\0{_SEPARATOR}\\0'; /usr/bin/env -0; "


def with_module_command(script: str) -> str:
    """A start-up file that does not export `module` is still run each time."""
    # Copying through the public interface decodes every variable, which takes a hundred times as long.
    variables = vars(os.environ).get("_data", os.environb)
    return _exports_given(tuple(variables.items())) + FIND_MODULE + script


@lru_cache(maxsize=8)
def _exports_given(variables: tuple[tuple[bytes, bytes], ...]) -> str:
    """The start-up file may read any variable, so this process's are the cache's key."""
    with opens.unobserved():
        listed = subprocess.run(
            [bash(), "-c", _LIST + FIND_MODULE + _LIST], stdin=subprocess.DEVNULL, capture_output=True
        )
    listings = os.fsdecode(listed.stdout).split(f"\0{_SEPARATOR}\0")[1:]
    if listed.returncode or len(listings) != 2:
        return ""
    before, after = (dict(entry.split("=", 1) for entry in text.split("\0") if "=" in entry) for text in listings)
    if not any((match := _FUNCTION.fullmatch(name)) and match[1] == "module" for name in after):
        return ""
    lines = [f"unset {name}" for name in before.keys() - after.keys() if name.isidentifier()]
    for name, value in after.items():
        if before.get(name) == value or name in OF_THE_SHELL:
            continue
        if function := _FUNCTION.fullmatch(name):
            lines.append(f"eval {_on_one_line(f'{function[1]} {value}')}; export -f {function[1]}")
        elif name.isidentifier():
            lines.append(f"export {name}={_on_one_line(value)}")
    return "".join(f"{line}; " for line in lines)


def _on_one_line(text: str) -> str:
    """Quoted for bash, so that its messages still count the command's lines from 1."""
    return "$'" + text.replace("\\", "\\\\").replace("'", "\\'").replace("\n", "\\n") + "'"
