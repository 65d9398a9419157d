"""The shell text that loads modules, activates a conda environment and sets variables."""

import os
import shlex
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from teamster.model.software import Software
from teamster.software.packages import conda_variables
from teamster.software.programs import output_of

# `module` is a shell function, which a job's environment may not carry.
FIND_MODULE = (
    'if ! type module >/dev/null 2>&1; then for f in "${MODULESHOME:-}/init/bash" /etc/profile.d/lmod.sh '
    '/etc/profile.d/modules.sh; do if [ -r "$f" ]; then . "$f" >/dev/null 2>&1 || true; break; fi; done; fi; '
)
# Old releases of `module` end with status 0 whatever happens, so this also looks at what is loaded.
_LOAD = """
tm_load() {
    local before=${LOADEDMODULES-}
    type module >/dev/null 2>&1 || { echo "there is no module command to load $1 with" >&2; exit 1; }
    if module load "$1" >&2; then
        [[ ${LOADEDMODULES-} != "$before" || :$before: == *:"$1"[:/]* ]] && return
        module is-loaded "$1" >&2 && [[ $before ]] && return
    fi
    echo "the module $1 cannot be loaded; see what there is with: module avail" >&2
    exit 1
}
"""
_ACTIVATE = """
[ -d "$CONDA_PREFIX/conda-meta" ] || {
    echo "$CONDA_PREFIX is not there; environments, and software_cache, must be where the jobs can see them" >&2
    exit 1
}
export PATH="$CONDA_PREFIX/bin:$PATH" CONDA_DEFAULT_ENV="$CONDA_PREFIX" PYTHONNOUSERSITE=1
tm_activate() {
    for tm_script in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do
        if [ -r "$tm_script" ]; then . "$tm_script" >&2; fi
    done
}
tm_activate
"""
OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")


def exports(variables: Iterable[tuple[str, str]]) -> str:
    return "".join(f"export {shlex.quote(f'{name}={value}')}\n" for name, value in variables)


def conda_script(prefix: str) -> str:
    """It needs no conda tool, which nodes and images often lack."""
    if not prefix:
        return ""
    return exports([("CONDA_PREFIX", prefix), *conda_variables(Path(prefix)).items()]) + _ACTIVATE


def host_script(software: Software) -> str:
    """For bash, outside any container. The task's variables are to be set already."""
    script = ""
    if software.modules:
        script = FIND_MODULE + _LOAD + "".join(f"tm_load {shlex.quote(name)}\n" for name in software.modules)
    return script if software.container else script + conda_script(software.conda)


def final_variables(software: Software) -> dict[str, str]:
    """The task's variables that replace what modules and conda set. To search paths, those add their folders."""
    return {name: value for name, value in software.env if not name.endswith("PATH")}


def first_variables(software: Software) -> dict[str, str]:
    """Those to set before `host_script`. With a container, a PATH is meant for its inside."""
    return {name: value for name, value in software.env if name != "PATH" or not software.container}


def activated(software: Software, variables: Mapping[str, str]) -> dict[str, str]:
    """These variables, as they are with the software in use."""
    before = {**variables, **first_variables(software)}
    if not (script := host_script(software)):
        return before
    failure = f"the task's software cannot be loaded on {os.uname().nodename}"
    listing = output_of([bash(), "-c", f"{script}\nexec /usr/bin/env -0"], failure, before)
    after = dict(entry.split("=", 1) for entry in listing.split("\0") if "=" in entry)
    changed = {name: value for name, value in after.items() if name not in OF_THE_SHELL}
    return changed | {name: before[name] for name in OF_THE_SHELL if name in before} | final_variables(software)


def bash() -> str:
    """A task's own PATH may lack it."""
    return shutil.which("bash") or "/bin/bash"


def has_module_command() -> bool:
    return bool(output_of([bash(), "-c", FIND_MODULE + "type -t module || true"], "bash fails").strip())
