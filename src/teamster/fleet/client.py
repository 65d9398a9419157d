"""The fleet's commands and files. Everything here blocks, so the fleet calls it from threads."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from teamster.backends.base import Backend, JobRequest, NoAnswer, Verdict
from teamster.fleet import records
from teamster.fleet.endings import Ending, shows_end
from teamster.fleet.jobs import Job, Submission
from teamster.fleet.leases import RunLease
from teamster.fleet.requests import JobRequestFactory
from teamster.journal.folder import RunFolder, tail_of
from teamster.model.errors import ConfigError
from teamster.model.pool import Pool
from teamster.protocol import run_files

ACCOUNTING_CALLS = 5
"""The most missing jobs that accounting is asked about after one poll."""


class QueueClient:
    """Owns the files of a fleet's submissions, and knows which run folder has those of adopted ones."""

    def __init__(self, backend: Backend, pools: Mapping[str, Pool], directory: Path, folder: RunFolder) -> None:
        self._backend, self._pools, self._folder = backend, pools, folder
        self._requests = JobRequestFactory(backend, directory)
        self._adopted: dict[str, RunFolder] = {}

    def adopt(self, record: records.SubmissionRecord, folder: RunFolder) -> bool:
        """Note where an earlier run's submission has its files. True if its jobs are what this run would submit."""
        self._adopted = {**self._adopted, record.tag: folder}  # replaced, since a thread may be reading it
        pool = self._pools.get(record.shape.pool)
        return pool is not None and not pool.max_tasks and record.recipe == self._requests.digest(pool, record.shape)

    def is_adopted(self, submission: Submission) -> bool:
        return submission.tag in self._adopted

    def has_lost_lease(self) -> bool:
        return any(RunLease(folder).is_lost() for folder in {self._folder, *self._adopted.values()})

    def submit(self, submission: Submission) -> list[str]:
        folder, shape, tag = self._folder, submission.shape, submission.tag
        pool, request = self._pools[shape.pool], self._request(submission)
        script = folder.jobs / f"{tag}.sh"
        script.write_text(self._backend.script(request), encoding="utf-8")
        script.chmod(0o700)
        run_files.save(run_files.spec_file(folder, tag), self._requests.spec(pool, shape))
        digest = self._requests.digest(pool, shape)
        record = records.SubmissionRecord(tag, self._backend.name, shape, submission.size, digest)
        run_files.save(records.record_file(folder, tag), record)
        record.ids = self._backend.submit(request, script)
        with suppress(OSError):  # the jobs exist now, and their tag still finds them
            run_files.save(records.record_file(folder, tag), record)
        return record.ids

    def cancel_tagged(self, submission: Submission) -> bool:
        """False if that cannot be done at this site. Raises `NoAnswer` if it may work later."""
        try:
            return self._backend.cancel_tagged(submission.tag)
        except ConfigError:
            return False
        except NoAnswer as error:
            if error.kind == "misuse":
                return False
            raise

    def trace(self, missing: Collection[Job]) -> tuple[set[Job], set[Job]]:
        """Of jobs that are not listed, those that have started and those that have certainly ended."""
        started, ended, calls = set(), set(), 0
        requests = {submission: self._request(submission) for submission in {job.submission for job in missing}}
        for job in missing:
            request = requests[job.submission]
            log = self._backend.log_file(request, job.index)
            if os.path.exists(log):  # `Path.exists` would raise on a file system in trouble, and end the run
                started.add(job)
                if shows_end(tail_of(log), python=request.command[0]):
                    ended.add(job)
                    continue
            # An id that is not proved may be that of some other job, which ended long ago.
            is_due = self._backend.may_mislead and job.absences in (2, 4, 8, 16) and calls < ACCOUNTING_CALLS
            if is_due and job.id and job.is_proved:
                calls += 1
                if self.verdict_on(job.id):
                    ended.add(job)
        return started, ended

    def verdict_on(self, job_id: str) -> Verdict | None:
        with suppress(NoAnswer, ConfigError):
            return self._backend.explain(job_id)
        return None

    def ending_of(self, job: Job, verdict: Verdict) -> Ending:
        request = self._request(job.submission)
        log = self._backend.log_file(request, job.index)
        record = run_files.load_if_readable(
            run_files.exit_file(self._folder_of(job.submission), job.token), run_files.ExitRecord
        )
        return Ending(verdict, record, log, tail_of(log), request.directory)

    def _folder_of(self, submission: Submission) -> RunFolder:
        return self._adopted.get(submission.tag, self._folder)

    def _request(self, submission: Submission) -> JobRequest:
        shape, folder = submission.shape, self._folder_of(submission)
        return self._requests.request(self._pools[shape.pool], shape, folder, submission.tag, submission.size)
