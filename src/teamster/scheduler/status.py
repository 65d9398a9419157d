"""What the journal is told of a running cluster: what waits, and what is wrong."""

from teamster.journal.events import JobGrew, JobsAhead, Notice, Size, StandingWarnings, Wait, Waiting
from teamster.journal.log import Journal
from teamster.protocol.messages import Hello
from teamster.scheduler.workers import WorkerState


class StatusRecorder:
    """Owns the record of what was last said, so that only news is written. It runs on the scheduler's thread."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._warned: set[str] = set()
        self._waits: tuple[list[Wait], list[JobsAhead]] = [], []
        self._standing_warnings: list[str] = []

    def warn_once(self, text: str, about: str | None = None) -> None:
        """With `about`, only the first warning on that subject is written."""
        if (about or text) not in self._warned:
            self._warned.add(about or text)
            self._journal.write(Notice(text=text, level="warning"))

    def record_worker(self, worker: WorkerState, hello: Hello) -> None:
        """What is unusual about a worker that has just connected."""
        if grant := hello.grant:
            size = Size(grant.cores, grant.memory, grant.gpus, worker.shape.walltime)
            self._journal.write(JobGrew(job=worker.connected.job.token, size=size))
        if worker.shape.gpus and not hello.knows_gpus:
            self.warn_once(
                f"jobs of pool {worker.shape.pool!r} are not told which GPUs are theirs, so each runs one GPU task at "
                "a time and leaves CUDA_VISIBLE_DEVICES as it is"
            )

    def record_waits(self, waits: list[Wait], ahead: list[JobsAhead]) -> None:
        if (waits, ahead) != self._waits:
            self._waits = waits, ahead
            self._journal.write(Waiting(waits=waits, ahead=ahead))

    def record_standing_warnings(self, unannounced: list[str], announced: list[str]) -> None:
        """Each new one also becomes a notice, unless its source has `announced` it."""
        texts = unannounced + announced
        if texts != self._standing_warnings:
            for text in unannounced:
                if text not in self._standing_warnings:
                    self._journal.write(Notice(text=text))
            self._standing_warnings = texts
            self._journal.write(StandingWarnings(texts=texts))
