"""What a run writes down about its submissions, so that a later command can find their jobs."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import msgspec

from teamster.backends.base import JobStatus
from teamster.journal.folder import RunFolder
from teamster.model.shape import Shape
from teamster.protocol import run_files


class SubmissionRecord(msgspec.Struct):
    """Written before a submission is made, whatever then becomes of the command or the driver."""

    tag: str
    backend: str
    shape: Shape
    count: int
    recipe: str
    """A digest of all else that decides what the jobs are. Only a driver with the same one may adopt them."""
    ids: list[str] = []


def record_file(folder: RunFolder, tag: str) -> Path:
    return folder.jobs / f"{tag}.record.json"


def submissions_of(folder: RunFolder) -> list[SubmissionRecord]:
    records = (run_files.load_if_readable(path, SubmissionRecord) for path in sorted(folder.jobs.glob("*.record.json")))
    return [record for record in records if record]


def next_serial(folder: RunFolder) -> int:
    """The number of the next tag. An earlier driver of the run may have used some."""
    tags = (path.name.partition(".")[0] for path in folder.jobs.glob("*.record.json"))
    return max((int(tag.rpartition("-")[2]) for tag in tags), default=0) + 1


def queued_by_tag(listing: Iterable[JobStatus]) -> defaultdict[str | None, dict[int, str]]:
    """The ids of live jobs, by index. Jobs are known by their tag alone: an id may have gone to someone else since."""
    by_tag: defaultdict[str | None, dict[int, str]] = defaultdict(dict)
    for status in listing:
        if status.state != "ended":
            by_tag[status.tag][status.index] = status.id
    return by_tag
