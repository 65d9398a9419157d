"""A task's software, in the process that runs the task."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from teamster.model.errors import ConfigError
from teamster.model.software import Software
from teamster.software import scripts
from teamster.software.containers import binds_for, container_command, drops_variables, is_apptainer, paths_in
from teamster.software.packages import stamp_of
from teamster.values import opens

# Many small images have no bash. A shell without `pipefail` would take a failed pipe for a success.
_SHELL_IN_IMAGE = (
    'if command -v bash >/dev/null; then exec bash -e -o pipefail -c "$1"; fi; '
    'if (set -o pipefail) 2>/dev/null; then exec sh -e -o pipefail -c "$1"; fi; '
    'case $1 in *"|"*) echo "a pipe needs bash, or a sh with pipefail, in the image" >&2; exit 1;; esac; '
    'exec sh -e -c "$1"'
)
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_SHARE_ENDINGS = ("_THREADS", "_VISIBLE_DEVICES", "TMPDIR")


class ActiveSoftware:
    """Owns what the software has changed in this process's variables. Only the main thread changes it.

    A slot serves one software for all its life, so nothing of it can reach a task that has another.
    """

    def __init__(self) -> None:
        self.software: Software | None = None
        self._has_gpus = False
        self._folders: Sequence[str] = ()
        self._before: dict[str, str] = {}
        self._after: dict[str, str] = {}

    def use(self, software: Software | None, has_gpus: bool, folders: Sequence[str] = ()) -> None:
        """Say what the next calls have. `folders` are the task's own, which a container must see."""
        self.software, self._has_gpus, self._folders = software, has_gpus, folders

    def set_variables(self) -> None:
        if self.software is None:
            return
        before = dict(os.environ)
        if self.software.python:  # this process was started inside the software
            after = before | scripts.final_variables(self.software)
        else:
            with opens.unobserved():
                after = scripts.activated(self.software, before)
        _change_variables(before, after)
        self._before, self._after = before, after

    def restore_variables(self) -> None:
        _change_variables(self._after, self._before)
        self._before, self._after = {}, {}

    @contextmanager
    def applied(self, software: Software | None, has_gpus: bool) -> Iterator[None]:
        """For a call outside a slot."""
        self.use(software, has_gpus)
        try:
            self.set_variables()
            yield
        finally:
            self.restore_variables()
            self.use(None, False)

    def changed_paths(self) -> list[bytes]:
        """The parts of the software that are no longer what the target's fingerprint was made from."""
        if self.software is None:
            return []
        with opens.unobserved():
            return [os.fsencode(path) for path, stamp in self.software.stamps if stamp_of(path) != stamp]

    @property
    def needs_container(self) -> bool:
        """Whether commands have to enter a container, which this process is not in."""
        return bool(self.software and self.software.container and not self.software.python)

    @contextmanager
    def shell_in_container(self, line: str, values: Iterable[object]) -> Iterator[tuple[list[str], dict[str, Any]]]:
        """The arguments, and the options for `Popen`, with which to run a shell command."""
        changed = {name: value for name, value in os.environ.items() if self._after.get(name) != value}
        passed = share_variables(os.environ) | changed
        # A function that has changed PATH means the host's.
        passed = {name: value for name, value in passed.items() if name.isidentifier() and name != "PATH"}
        argv, variables = self._enter(line, values, passed, os.environ)
        argv += ["sh", "-c", _SHELL_IN_IMAGE, "sh", line]
        if is_apptainer(argv):
            yield argv, {"env": variables}
            return
        lifeline, ours = os.pipe()  # it closes when this process dies, which ends the container
        try:
            yield argv, {"env": variables, "stdin": lifeline}
        finally:
            os.close(ours)
            os.close(lifeline)

    def rank_in_container(
        self, line: str, values: Iterable[object], variables: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        """What goes between an MPI launcher and the program, and the launcher's variables."""
        assert self.software and self.software.container
        if not is_apptainer(self.software.container.runtime):
            raise ConfigError("mpi() cannot start ranks in Podman or Docker; use Apptainer, or leave out `container`")
        if options := drops_variables(self.software.container):  # each rank would then take itself for the only one
            raise ConfigError(
                f"mpi() cannot start ranks in a container with {options[0]}, which hides the launcher's variables "
                "from them; take it out of `container_options`"
            )
        return self._enter(line, values, {}, variables)

    def _enter(
        self, line: str, values: Iterable[object], passed: dict[str, str], variables: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str]]:
        software = self.software
        assert software and software.container
        with opens.unobserved():
            binds = [*self._folders, *binds_for([*paths_in(line), *_paths_among(values)])]
            setup = setup_in_container(software) + scripts.exports(passed.items())
            return container_command(software.container, binds, self._has_gpus, setup, variables, os.getcwd())


def share_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Those that tell a task its rank, threads and GPUs. A container must get them, whatever else it drops."""
    return {
        name: value
        for name, value in variables.items()
        if name in _RANK_VARIABLES or (name.endswith(_SHARE_ENDINGS) and name.isidentifier())
    }


def setup_in_container(software: Software) -> str:
    # Apptainer binds the home folder, where Python would find the user's own packages.
    first = scripts.exports([("PYTHONNOUSERSITE", "1"), *software.env])
    return first + scripts.conda_script(software.conda) + scripts.exports(scripts.final_variables(software).items())


def _paths_among(values: Iterable[object]) -> Iterator[str]:
    for value in values:
        if isinstance(value, os.PathLike):
            yield os.fsdecode(value)
        elif isinstance(value, list | tuple):
            yield from _paths_among(value)


def _change_variables(before: Mapping[str, str], after: Mapping[str, str]) -> None:
    for name in before.keys() - after.keys():
        os.environ.pop(name, None)
    os.environ.update({name: value for name, value in after.items() if before.get(name) != value})


active = ActiveSoftware()
