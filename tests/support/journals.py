"""Runs that never took place, written event by event, and a way to look at them without a new process."""

import itertools
import os
import sys
import time
from pathlib import Path
from unittest import mock

from teamster.cli import main
from teamster.journal import events
from teamster.journal.events import Size
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.journal.state import RunState

_serials = itertools.count()


class Script:
    """Its clock stands still until `wait` is called. This process is its driver, unless `pid` or `host` is given."""

    def __init__(self, directory=".teamster", **started):
        self.folder = RunFolder(Path(directory).absolute() / "runs" / f"20260101-000000.000-{next(_serials):08x}")
        self.folder.logs.mkdir(parents=True)
        self.journal = Journal(self.folder.journal)
        self.now = time.time()
        self._numbers = itertools.count()
        driver = {"backend": "slurm", "host": os.uname().nodename, "pid": os.getpid(), "command": ["run.py"]}
        self.write(events.RunStarted, **driver | started)

    def write(self, kind, **fields):
        self.journal.write(kind(time=self.now, **fields))

    def wait(self, seconds):
        self.now += seconds

    def plan(self, targets):
        self.write(events.TargetsPlanned, targets=targets)

    def progress(self, target, total=1, **counts):
        self.write(events.TargetProgress, target=target, total=total, **counts)

    def submit(self, pool="cpu", count=1, nodes=1, reason="", **size):
        number = next(self._numbers)
        ids = {index: f"{100 + number}_{index}" for index in range(count)}
        self.write(events.JobsSubmitted, tag=f"t{number}", pool=pool, size=Size(**size), nodes=nodes, jobs=ids)
        jobs = [f"t{number}.{index}" for index in ids]
        self.change(jobs, "pending", reason=reason)
        return jobs

    def change(self, jobs, state, **fields):
        self.write(events.JobsChanged, jobs=jobs, state=state, **fields)

    def running_job(self, pool="cpu", **size):
        self.change(jobs := self.submit(pool, **size), "running")
        return jobs[0]

    def begin(self, group, job, pool="cpu", size=None, calls=1, **fields):
        number, size = next(self._numbers), Size(**size or {})
        self.write(events.BatchStarted, batch=number, group=group, calls=calls, pool=pool, job=job, size=size, **fields)
        return number

    def finish(self, batch, done=1, **fields):
        self.write(events.BatchEnded, batch=batch, done=done, **fields)

    def call(self, group, job, seconds, pool="cpu", size=None, attempt=1, label=None, **used):
        batch = self.begin(group, job, pool, size, attempt=attempt, label=label)
        self.wait(seconds)
        self.finish(batch, seconds=seconds, **used)

    def output(self, batch, label, text, ended=True):
        log = self.folder.logs / "slot0.log"
        with log.open("ab") as file:
            start = file.tell()
            file.write(text.encode())
            output = events.Output(label, str(log), start, file.tell() if ended else None)
        self.write(events.OutputWritten, batch=batch, outputs=[output])

    def end(self, outcome="finished"):
        self.write(events.RunEnded, outcome=outcome)
        self.journal.close()

    def state(self):
        run = RunState(self.folder.journal, keep_batches=True)
        run.catch_up()
        return run


def command(capfd, *arguments, status=0):
    """Run `teamster` in this process, and return what it printed. Not for commands that load a pipeline's file."""
    with mock.patch.object(sys, "argv", ["teamster", *map(str, arguments)]):
        try:
            main()
        except SystemExit as exit:
            printed = capfd.readouterr()
            assert (exit.code or 0) == status, printed
            return printed
    raise AssertionError("the command did not exit")
