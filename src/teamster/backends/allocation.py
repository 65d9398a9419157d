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
from teamster.backends.allocation_info import AllocationInfo, read_allocation, slurm_nodes, system_around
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
        self._has_launched = False
        self._dead_nodes: frozenset[str] = frozenset()
        self._live_nodes: list[str] | None = None
        """Under Slurm, once a node has died: the names of the rest."""

    @property
    def _system(self) -> BatchBackend:
        if self._around is None:
            raise ConfigError(
                f'backend = "allocation" needs a job to run in, but none of {", ".join(SIGNS.values())} is set. Start '
                "the program inside `salloc` or a batch script, or name the batch system as the backend"
            )
        return self._around

    @property
    def _info(self) -> AllocationInfo:
        if self._known is None:
            try:
                told = read_allocation(self._system, self.site.get("cores"))
            except NoAnswer as error:
                raise ConfigError(f"{self._system.name} did not report the size of the allocation: {error}") from None
            memory = self.site.get("memory", told.memory)
            self._known = told._replace(memory=memory and int(memory), gpus=self.site.get("gpus", told.gpus))
            self._ends_at = None if told.time_left is None else time.monotonic() + told.time_left
        return self._known

    def describe(self) -> Site:
        info = self._info
        return Site({"": Queue((Node(info.cores, info.memory, info.gpus, number=info.nodes),), info.time_left)})

    def avoid_node(self, node: str) -> None:
        self._dead_nodes |= {node}

    def usable_nodes(self, nodes: int) -> int:
        if self._system.name != "slurm":
            return max(nodes - len(self._dead_nodes), 1)
        if self._has_launched:  # Slurm takes a node that it finds dead out of the job
            with suppress(NoAnswer, ConfigError):
                names = slurm_nodes(self._system, self._info.id)
                live = [name for name in names if name not in self._dead_nodes] or names
                self._live_nodes = live if 0 < len(live) < nodes else None
        return len(self._live_nodes) if self._live_nodes else nodes

    def script(self, request: JobRequest) -> str:
        request = replace(request, ranks_per_node=self._info.slots)
        if self._system.name == "slurm":  # also for one node: `salloc` leaves its user on the login node
            preparation, command = self._launch_with_srun(request)
        elif (nodes := self.usable_nodes(request.nodes)) > 1:
            preparation, command = self._system.launch(replace(request, nodes=nodes))
            if self._dead_nodes:
                preparation += f"\nexport {launch.DEAD_NODES_VARIABLE}={shell.quote(' '.join(self._dead_nodes))}"
        else:
            preparation, command = "", shell.join(request.command)
        lines = ["#!/bin/bash", f"cd {shell.quote(request.directory)} || exit", preparation, f"exec {command}"]
        return "\n".join(filter(None, lines)) + "\n"

    def _launch_with_srun(self, request: JobRequest) -> tuple[str, str]:
        request = replace(request, command=(*_NAMING_THE_NODE, *request.command))
        options = [] if "launcher" in self._system.site else ["--no-kill", *self._every_gpu()]
        if self._live_nodes:
            request = replace(request, nodes=len(self._live_nodes))
            options.append(f"--nodelist={','.join(self._live_nodes)}")
        preparation, command = self._system.launch(request)
        program, _, arguments = command.partition(" ")
        if program.rpartition("/")[2] == "srun":
            command = " ".join([program, *map(shell.quote, options), arguments])
        return preparation, command

    def _every_gpu(self) -> list[str]:
        """A step would otherwise inherit the job's --gpus-per-task."""
        return [f"--gres=gpu:{self._info.gpus}"] if self._info.gpus else []

    def mpi_launcher(self, ranks: int, ranks_per_node: int, cores_per_rank: int) -> list[str]:
        argv = self._system.mpi_launcher(ranks, ranks_per_node, cores_per_rank)
        return argv + (self._every_gpu() if self._system.name == "slurm" and "mpi_launcher" not in self.site else [])

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        job = self._info.id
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
        self._has_launched = True
        return [self._id_of(launcher)]

    def _id_of(self, launcher: psutil.Process) -> str:
        return f"{self._info.id}/{launcher.pid}"

    def watch(self, ids: Iterable[str]) -> None:
        """Only an earlier driver in this allocation, and on this node, has launchers that can be seen from here."""
        if self._around is None:
            return
        for each in ids:
            job, _, pid = each.rpartition("/")
            with suppress(psutil.Error, ValueError):
                launcher = psutil.Process(int(pid))
                tag = launcher.environ().get(_TAG_VARIABLE, "")
                if job == self._info.id and re.fullmatch(TAG_PATTERN, tag):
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
