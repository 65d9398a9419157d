"""An allocation that the user holds already. Its one "job" is a process of the launcher, and nothing is submitted."""

import os
import re
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, cast

import psutil

from teamster.backends import backend_class, launch
from teamster.backends import script as shell
from teamster.backends.allocation_info import AllocationInfo, read_holding, system_around
from teamster.backends.base import TAG_PATTERN, Backend, JobRequest, JobStatus, NoAnswer, Refused
from teamster.backends.batch import BatchBackend
from teamster.backends.commands import SIGNS, clean_environment
from teamster.backends.local import ending_of
from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.site import Node, Queue, Site
from teamster.model.units import parse_memory

_SIZES = {"cores": fields.at_least(1), "memory": parse_memory, "gpus": fields.at_least(0)}
_NAMING_THE_NODE = ("/bin/sh", "-c", f'{launch.NODE_VARIABLE}=$SLURMD_NODENAME exec "$@"', "teamster")
_TAG_VARIABLE = "TEAMSTER_JOB_TAG"


class Allocation(Backend):
    """`[site]` takes the keys of the batch system around it, and the sizes of a node where that does not tell them."""

    name = "allocation"
    one_job = True
    spans_nodes = True
    node_variable = launch.NODE_VARIABLE
    warning_signals = ("SIGUSR2",)
    site_checks: ClassVar = {**Backend.site_checks, **_SIZES}

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__({key: value for key, value in site.items() if key in self.site_checks}, None, where)
        theirs = {key: value for key, value in site.items() if key not in _SIZES}
        name = system_around()
        self._around = cast(BatchBackend, backend_class(name)(theirs, None, where)) if name else None
        self._known: AllocationInfo | None = None
        self._ends_at: float | None = None
        self._launchers: dict[psutil.Process, str] = {}
        """With their tags."""
        self._signalled: set[psutil.Process] = set()

    @property
    def _system(self) -> BatchBackend:
        if self._around is None:
            raise ConfigError(
                f'backend = "allocation" needs a job to run in, but none of {", ".join(SIGNS.values())} is set. Start '
                "the program inside `salloc` or a batch script, or name the batch system as the backend"
            )
        return self._around

    @property
    def _holding(self) -> AllocationInfo:
        if self._known is None:
            try:
                told = read_holding(self._system, self.site.get("cores"))
            except NoAnswer as error:
                raise ConfigError(f"{self._system.name} did not tell what the allocation holds: {error}") from None
            memory = self.site.get("memory", told.memory)
            self._known = told._replace(memory=memory and int(memory), gpus=self.site.get("gpus", told.gpus))
            self._ends_at = None if told.time_left is None else time.monotonic() + told.time_left
        return self._known

    def describe(self) -> Site:
        held = self._holding
        return Site({"": Queue((Node(held.cores, held.memory, held.gpus, number=held.nodes),), held.time_left)})

    def script(self, request: JobRequest) -> str:
        request = replace(request, ranks_per_node=self._holding.slots)
        if self._system.name == "slurm":  # also for one node: `salloc` leaves its user on the login node
            preparation, command = self._system.launch(replace(request, command=(*_NAMING_THE_NODE, *request.command)))
            if "launcher" not in self._system.site:
                command = command.replace("srun", shell.join(["srun", *self._every_gpu()]), 1)
        else:
            preparation, command = (
                self._system.launch(request) if request.nodes > 1 else ("", shell.join(request.command))
            )
        lines = ["#!/bin/bash", f"cd {shell.quote(request.directory)} || exit", preparation, f"exec {command}"]
        return "\n".join(filter(None, lines)) + "\n"

    def _every_gpu(self) -> list[str]:
        """A step would otherwise inherit the job's --gpus-per-task."""
        return [f"--gres=gpu:{self._holding.gpus}"] if self._holding.gpus else []

    def mpi_launcher(self, ranks: int, ranks_per_node: int, cores_per_rank: int) -> list[str]:
        words = self._system.mpi_launcher(ranks, ranks_per_node, cores_per_rank)
        return words + (self._every_gpu() if self._system.name == "slurm" and "mpi_launcher" not in self.site else [])

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        job = self._holding.id
        # srun reads the user's own task layout from the environment, where it would contradict ours.
        inherited = clean_environment(["SLURM_JOB_ID", "TMPDIR"]) if self._system.name == "slurm" else dict(os.environ)
        own = {"TEAMSTER_INDEX": "0", "TEAMSTER_JOB_ID": job, "TEAMSTER_STARTED": "", _TAG_VARIABLE: request.tag}
        try:
            with self.log_file(request, 0).open("ab") as log:
                launcher = psutil.Popen(
                    ["/bin/bash", str(script)],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    env=inherited | own,
                    start_new_session=True,
                )
        except OSError as error:
            raise Refused(str(error), "never") from None
        self._launchers[launcher] = request.tag
        return [self._id_of(launcher)]

    def _id_of(self, launcher: psutil.Process) -> str:
        return f"{self._holding.id}/{launcher.pid}"

    def watch(self, ids: Iterable[str]) -> None:
        """Only an earlier driver in this allocation, and on this node, has launchers that can be seen from here."""
        for job, _, pid in (each.rpartition("/") for each in ids if self._around):
            with suppress(psutil.Error, ValueError):
                launcher = psutil.Process(int(pid))
                tag = launcher.environ().get(_TAG_VARIABLE, "")
                if job == self._holding.id and re.fullmatch(TAG_PATTERN, tag):
                    self._launchers.setdefault(launcher, tag)

    def poll(self) -> list[JobStatus]:
        left = None if self._ends_at is None else max(self._ends_at - time.monotonic(), 0.0)
        listing = []
        for launcher, tag in list(self._launchers.items()):
            if (ending := ending_of(launcher)) is None:
                listing.append(JobStatus(self._id_of(launcher), "running", "running", tag, array=tag, time_left=left))
            else:
                listing.append(JobStatus(self._id_of(launcher), "ended", ending, tag, array=tag))
                del self._launchers[launcher]
        return listing

    def cancel(self, ids: Sequence[str]) -> None:
        """SIGTERM lets a launcher end its copies on the other nodes; SIGKILL is for one that ignored that."""
        for launcher in list(self._launchers):
            if self._id_of(launcher) in ids and launcher.is_running():
                with suppress(OSError):
                    os.killpg(launcher.pid, signal.SIGKILL if launcher in self._signalled else signal.SIGTERM)
                self._signalled.add(launcher)
