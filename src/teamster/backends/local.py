"""This machine, as a batch system with one node and no queue."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import psutil

from teamster.backends.base import TAG_PATTERN, Backend, JobRequest, JobStatus, Refused
from teamster.model import fields
from teamster.model.gpus import VisibleGpus
from teamster.model.site import Node, Queue, Site
from teamster.model.units import parse_memory
from teamster.values.variables import inheritance


class Local(Backend):
    """Its jobs are processes, and their ids are pids."""

    name = "local"
    one_job = True
    site_checks: ClassVar = {**Backend.site_checks, "cores": fields.at_least(1), "memory": parse_memory}

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__(site, submit_via, where)
        self._jobs: dict[psutil.Process, str] = {}
        self._has_scanned_processes = False
        self._visible = VisibleGpus(os.environ)
        self._devices: list[str] | None = None

    def describe(self) -> Site:
        usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        cores, memory = self.site.get("cores", usable), self.site.get("memory", psutil.virtual_memory().total)
        return Site({"": Queue((Node(cores, int(memory), len(self._gpus()), number=1),))})

    def _gpus(self) -> list[str]:
        if self._devices is None:
            self._devices = self._visible.ids if self._visible.is_told else _nvidia_gpus()
        return self._devices

    def script(self, request: JobRequest) -> str:
        return f"#!/bin/sh\ncd {shlex.quote(str(request.directory))}\nexec {shlex.join(request.command)}\n"

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        # The driver may itself be a task, or inside a job.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TEAMSTER_JOB")}
        inherited |= inheritance(os.environb)
        environment = inherited | {"TEAMSTER_STARTED": ""} | self._visible.variables_for(self._gpus())
        ids = []
        for index in range(request.count):
            try:
                with self.log_file(request, index).open("ab") as log:
                    child = psutil.Popen(
                        request.command,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        cwd=request.directory,
                        env=environment | {**request.env, "TEAMSTER_INDEX": str(index)},
                        start_new_session=True,
                    )
            except OSError as error:
                raise Refused(str(error), "never") from None
            self._jobs[child] = request.tag
            ids.append(str(child.pid))
        return ids

    def poll(self) -> list[JobStatus]:
        if not self._has_scanned_processes:  # for the jobs of earlier drivers
            self._has_scanned_processes = True
            for process in psutil.process_iter(["cmdline", "uids"]):
                command = process.info["cmdline"] or [""]
                ours = process.info["uids"] and process.info["uids"].real == os.getuid()
                if ours and "teamster.worker" in command and re.fullmatch(TAG_PATTERN, command[-1]):
                    self._jobs.setdefault(process, command[-1])
        listing = []
        for process, tag in list(self._jobs.items()):
            if (ending := ending_of(process)) is None:
                listing.append(JobStatus(str(process.pid), "running", "running", tag, array=tag))
            else:
                listing.append(JobStatus(str(process.pid), "ended", ending, tag, array=tag))
                del self._jobs[process]
        return listing

    def cancel(self, ids: Sequence[str]) -> None:
        for process in list(self._jobs):
            if str(process.pid) in ids:
                with suppress(psutil.Error):  # psutil checks that the pid has not been reused
                    process.kill()


def _nvidia_gpus() -> list[str]:
    query = ["nvidia-smi", "--query-gpu=index", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return []


def ending_of(process: psutil.Process) -> str | None:
    """None while it lives. Only a child of ours tells how it ended."""
    if isinstance(process, psutil.Popen):
        status = process.poll()
        if status is None:
            return None
        return f"signal {-status}" if status < 0 else f"exit status {status}"
    with suppress(psutil.Error):
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            return None
    return "ended"
