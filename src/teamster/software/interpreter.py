"""Running a task's function in another environment's Python."""

import os
import sys
from collections.abc import Iterable, Mapping

from teamster.model.errors import ConfigError
from teamster.model.software import Software
from teamster.model.version import VERSION
from teamster.software import scripts
from teamster.software.activation import setup_in_container, share_variables
from teamster.software.containers import RUN_SETUP, SETUP, container_command, is_apptainer
from teamster.values.project import is_installed

NEEDED_PACKAGES = ("cloudpickle", "msgspec", "xxhash")
_ADVISED_PACKAGES = (*NEEDED_PACKAGES, "psutil")
"""Without psutil, a slot cannot look for processes that a task has left, and is replaced if there may be any."""

# Any Python must be able to parse this, so that a wrong one can say so.
_CHECK = """\
import sys
sys.path[:] = [folder for folder in sys.path if folder]
if sys.version_info[:2] != {python!r}:
    sys.exit("%s is Python %d.%d, but the driver has {python[0]}.{python[1]}. Functions cannot pass between minor "
             "versions, so give `python` an interpreter of {python[0]}.{python[1]}"
             % ((sys.executable,) + tuple(sys.version_info[:2])))
from importlib.util import find_spec
remedy = ("Add Teamster {version} to the file that this environment is built from, or run: "
          "%s -m pip install --no-deps teamster=={version} {packages}" % sys.executable)
missing = [name for name in ("teamster",) + {needed!r} if not find_spec(name)]
if missing:
    sys.exit("%s lacks %s. %s" % (sys.executable, ", ".join(missing), remedy))
import teamster
if teamster.__version__ != {version!r}:
    sys.exit("%s has Teamster %s, but the driver has {version}. %s" % (sys.executable, teamster.__version__, remedy))
"""
DESCRIBE = "import json; print(); print(json.dumps([sys.version.split()[0], sys.prefix, sys.path]))"
"""Prints, as its last line, the interpreter's version, its environment's folder and where it finds packages."""


def python_command(
    software: Software, code: str, variables: Mapping[str, str], binds: Iterable[str] = (), has_gpus: bool = False
) -> tuple[list[str], dict[str, str]]:
    """The arguments and variables with which the software's interpreter checks itself, and then runs `code`."""
    check = _CHECK.format(
        python=sys.version_info[:2], version=VERSION, needed=NEEDED_PACKAGES, packages=" ".join(_ADVISED_PACKAGES)
    )
    argv = [software.python, "-c", check + code]
    variables = _without_installed_packages(variables) | scripts.first_variables(software)
    script = scripts.host_script(software)
    if software.container is None:
        variables[SETUP] = scripts.exports(scripts.final_variables(software).items())
        script += RUN_SETUP
    elif is_apptainer(software.container.runtime):
        setup = scripts.exports(_for_the_slot(variables).items()) + setup_in_container(software)
        prefix, variables = container_command(software.container, binds, has_gpus, setup, variables, os.getcwd())
        argv = [*prefix, *argv]
    else:
        raise ConfigError(
            "`python` cannot run inside Podman or Docker. Use Apptainer, or leave out `python` and start the "
            "image's interpreter with tm.shell"
        )
    return [scripts.bash(), "-c", script + 'exec "$@"', "teamster", *argv], variables


def _for_the_slot(variables: Mapping[str, str]) -> dict[str, str]:
    """What a slot needs even if `container_options` drops the host's variables."""
    return share_variables(variables) | {name: variables[name] for name in ["PYTHONHASHSEED"] if name in variables}


def _without_installed_packages(variables: Mapping[str, str]) -> dict[str, str]:
    """The driver's packages would hide those of the other environment."""
    kept = {name: value for name, value in variables.items() if name not in ("PYTHONHOME", "PYTHONPATH")}
    folders = [folder for folder in variables.get("PYTHONPATH", "").split(os.pathsep) if folder]
    if own := [folder for folder in folders if not is_installed(f"{folder}/")]:
        kept["PYTHONPATH"] = os.pathsep.join(own)
    return kept
