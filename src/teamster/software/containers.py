"""The command line that runs a program in a container, with Apptainer, Singularity, Podman or Docker."""

import os
import re
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from teamster.model.errors import ConfigError
from teamster.model.software import RUNTIMES, Container

SETUP = "TEAMSTER_SETUP"
"""Holds shell text for the inside. On a command line, other users could read the values in it."""
RUN_SETUP = f'eval "${{{SETUP}?did not reach the container}}"; unset {SETUP}; '

# These would make the image's programs load the host's libraries.
_OF_THE_HOST = ("PYTHONPATH", "PYTHONHOME", "PERL5LIB", "R_HOME", "R_LIBS", "R_LIBS_USER", "R_LIBS_SITE", "BASH_ENV")
_SYSTEM_FOLDERS = ("/bin", "/sbin", "/lib", "/lib64", "/usr", "/etc", "/opt", "/run", "/var/lib")
_KERNEL_FOLDERS = ("/dev", "/proc", "/sys")
_DROPS_VARIABLES = r"--cleanenv|--containall|--compat|-[cipuw]*[eC][ceCipuw]*"
# Killing Podman's or Docker's client leaves the container running, but closes its input. This then ends it.
_END_WITH_INPUT = (
    'exec 3<&0 </dev/null; "$@" 3<&- & job=$!; (read -r _ <&3; kill -KILL $job) >/dev/null 2>&1 & wait $job'
)


def is_apptainer(runtime: Sequence[str]) -> bool:
    """Singularity counts too, since it takes the same commands."""
    return os.path.basename(runtime[0]).startswith(("apptainer", "singularity"))


def find_runtime(variables: Mapping[str, str]) -> tuple[str, ...]:
    for name in RUNTIMES:
        if shutil.which(name, path=variables.get("PATH")):
            return (name,)
    raise ConfigError(
        f"`container` needs one of {', '.join(RUNTIMES)}, and none is on PATH on {os.uname().nodename}. Install one, "
        "add its module to `modules`, or name the one that the nodes have as `container_runtime` in [site]"
    )


def container_command(
    container: Container, binds: Iterable[str], has_gpus: bool, setup: str, variables: Mapping[str, str], folder: str
) -> tuple[list[str], dict[str, str]]:
    """What goes before a program to run it in `folder` after `setup`, and the variables to start that with."""
    variables = {name: value for name, value in variables.items() if name not in _OF_THE_HOST} | {SETUP: setup}
    paths = _outermost([*container.binds, *binds, folder, variables.get("TMPDIR", "")])
    inside = ["sh", "-c", RUN_SETUP + 'exec "$@"', "sh"]
    is_amd = "ROCR_VISIBLE_DEVICES" in variables and not os.path.exists("/dev/nvidiactl")
    if not is_apptainer(container.runtime):
        options = _docker_options(container, paths, has_gpus, is_amd)
        image = ["--rootfs", f"{container.image}:O"] if os.path.isabs(container.image) else [container.image]
        argv = [*container.runtime, "run", *options, "--workdir", folder, *container.options, *image]
        return [*argv, "-c", _END_WITH_INPUT, "sh", *inside], variables

    options = ["--pwd", folder]
    for path in paths:  # older releases know only `--bind`, which cannot take every name
        options += ["--mount", _mount(path)] if set(path) & set(',:"\\') else ["--bind", path]
    if has_gpus:
        options.append("--rocm" if is_amd else "--nv")
    if os.geteuid() == 0:  # root may lack the right to mount, as it does inside another container
        options.append("--userns")
    if drops_variables(container):
        prefix = "APPTAINERENV_" if "apptainer" in os.path.basename(container.runtime[0]) else "SINGULARITYENV_"
        variables[prefix + SETUP] = variables.pop(SETUP)
        options.append("--no-eval")
    return [*container.runtime, "--silent", "exec", *options, *container.options, container.image, *inside], variables


def drops_variables(container: Container) -> list[str]:
    """The options because of which Apptainer passes on no variable of the host."""
    return [option for option in container.options if re.fullmatch(_DROPS_VARIABLES, option)]


def _docker_options(container: Container, paths: list[str], has_gpus: bool, is_amd: bool) -> list[str]:
    is_podman = "podman" in os.path.basename(container.runtime[0])
    options = ["--rm", "--interactive", "--pull=never", "--entrypoint=sh", "--env", SETUP]
    options += ["--security-opt", "label=disable"]  # SELinux would hide the bound folders
    if is_podman and os.geteuid() != 0:  # its root is the user. For Docker, see `Images.user_options`
        options += ["--user", "0:0"]
    for path in paths:
        options += ["--mount", _mount(path)]
    if has_gpus and is_amd:
        options += ["--device", "/dev/kfd", "--device", "/dev/dri"]
        if is_podman and os.geteuid() != 0:  # only the members of a group may open these
            options += ["--group-add", "keep-groups"]
    elif has_gpus:  # CUDA_VISIBLE_DEVICES picks the task's own
        options += ["--device", "nvidia.com/gpu=all"] if is_podman else ["--gpus", "all"]
    return options


def _mount(path: str) -> str:
    """The option's value is a line of CSV."""
    quoted = path.replace('"', '""')
    return f'type=bind,"source={quoted}","destination={quoted}"'


def binds_for(paths: Iterable[str]) -> set[str]:
    """What to bind so that these files can be read or written, with the files beside them and those they link to."""
    binds = set()
    for given in paths:
        for path in {os.path.abspath(given), os.path.realpath(given)}:
            folder = path if os.path.isdir(path) else os.path.dirname(path)
            if _is_within(path, _KERNEL_FOLDERS):
                continue
            if not _would_hide_the_image(folder):
                binds.add(folder)
            elif os.path.isfile(path):
                binds.add(path)
    return binds


def paths_in(line: str) -> list[str]:
    """The words of a command that may be paths on the host. Those in the system's folders mean the image's."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split, lexer.commenters = True, ""
    words = []
    with suppress(ValueError):  # an odd quote, as in a comment
        for word in lexer:
            words += [word, word.partition("=")[2]]
    paths = [word for word in words if "\0" not in word and ("/" in word or os.path.islink(word))]
    paths = [path for path in paths if not _is_within(os.path.abspath(path), _SYSTEM_FOLDERS)]
    # One that can be neither read nor made here must mean the image's, too.
    return [path for path in paths if os.path.exists(path) or os.access(os.path.dirname(path), os.W_OK)]


def means_the_host(path: str) -> bool:
    """Whether an absolute path is one of this machine, and not of the image."""
    return os.path.exists(path) and not _is_within(path, _SYSTEM_FOLDERS)


def _would_hide_the_image(folder: str) -> bool:
    parent = os.path.dirname(folder)
    return folder in ("/", "/var", *_SYSTEM_FOLDERS) or parent in ("/usr", "/usr/local")


def _is_within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder}/") for folder in folders)


def _outermost(paths: Iterable[str]) -> list[str]:
    """Those that exist, and lie in none of the others."""
    kept: list[str] = []
    for path in sorted({os.path.normpath(path) for path in paths if os.path.isabs(path)} - {"/"}):
        if os.path.exists(path) and not _is_within(path, kept):
            kept.append(path)
    return kept
