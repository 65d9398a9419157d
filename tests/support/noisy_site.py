"""The real Slurm backend in front of a `FakeSite`, with wrappers around the submit and status commands."""

import time
from dataclasses import dataclass
from types import SimpleNamespace

from teamster.backends.base import NoAnswer
from teamster.backends.commands import Reply
from teamster.backends.slurm import Slurm

from support.fake_site import FakeSite

_STATES = {"pending": "PENDING", "running": "RUNNING", "ended": "COMPLETED", "unknown": "COMPLETING"}


@dataclass
class Noise:
    """Fractions are chances."""

    banners: float = 0.0
    rewordings: float = 0.0
    """The wrapper tells of the new job in its own words."""
    failures_after_success: float = 0.0
    cache_seconds: float = 0.0
    partial_listings: float = 0.0
    doubled_listings: float = 0.0
    cancels_by_tag: bool = True
    """False stands for the batch systems that cannot."""


class NoisySite(FakeSite):
    may_mislead = True

    def __init__(self, habits, random, noise):
        super().__init__(habits, random)
        self.noise = noise
        self._slurm = Slurm({})
        self._slurm.commands = SimpleNamespace(run=self._run, user="alice")
        self._request = None
        self._rows, self._older_rows, self._listed_at = [], [], time.monotonic()

    def script(self, request):
        return f"#SBATCH --job-name={request.name or request.tag}\n"

    def submit(self, request, script):
        self._request = request
        return self._slurm.submit(request, script)

    def poll(self):
        return self._slurm.poll()

    def cancel(self, ids):
        self._slurm.cancel(ids)

    def cancel_tagged(self, tag):
        return self.noise.cancels_by_tag and self._slurm.cancel_tagged(tag)

    def _enter(self, request, is_late=False):
        ids = super()._enter(request, is_late)
        if len(ids) == 1:  # Slurm gives a single job no index
            job = self.queue.pop(ids[0])
            job.id = ids[0] = ids[0].partition("_")[0]
            self.queue[job.id] = job
        return ids

    def _run(self, name, *arguments, **_):
        try:
            return Reply(name, *getattr(self, f"_{name}")(*arguments))
        except NoAnswer:
            return Reply(name, 1, "", f"{name}: error: Unable to contact slurm controller")

    def _sbatch(self, script):
        number = super().submit(self._request, script)[0].partition("_")[0]
        line = f"Submitted batch job {number}"
        if self._happens(self.noise.rewordings):
            line = self.random.choice([number, f"Job {number} is queued.", f"\x1b[32m{line}\x1b[0m\r", ""])
        out = "\n".join([*self._banner(), line, *self._banner()])
        if self._happens(self.noise.failures_after_success):
            return 1, out, self.random.choice(["usage log: No such file or directory", "audit: timed out", ""])
        return 0, out, ""

    def _banner(self):
        if not self._happens(self.noise.banners):
            return []
        other = self.random.choice([job.id for job in self.queue.values() if not job.request] or ["4711"])
        lines = [other, f"  {other}", f"\x1b[1m{other}\x1b[0m", f"Submitted batch job {other}", "Project 42: 83% used"]
        return self.random.sample([*lines, "Enforcing max jobs per user...OK"], self.random.randint(1, 2))

    def _squeue(self, *_):
        if time.monotonic() - self._listed_at >= self.noise.cache_seconds:
            self._older_rows, self._listed_at = self._rows, time.monotonic()
            self._rows = [
                f"{job.id}|{_STATES[job.state]}|q|N/A|UNLIMITED|None|{job.tag or '(null)'}|name|script"
                for job in super().poll()
            ]
        rows = self._rows
        if self._happens(self.noise.doubled_listings):
            rows = self.random.choice([rows + rows, rows + self._older_rows, self._older_rows + rows])
        if self._happens(self.noise.partial_listings):
            rows = self.random.sample(rows, self.random.randint(0, len(rows)))
        return 0, "\n".join([*self._banner(), "JOBID|STATE", *rows]), ""

    def _scancel(self, *arguments):
        if arguments[-1].startswith("--name="):
            name = arguments[-1].removeprefix("--name=")
            arguments = [job.id for job in self.ours() if (job.request.name or job.request.tag) == name]
        super().cancel(arguments)
        return 0, "", ""

    def _scontrol(self, *_):
        jobs = [f"JobId={job.id} UserId=alice(1) Comment={job.array}" for job in self.queue.values()]
        return 0, "\n".join(jobs), ""
