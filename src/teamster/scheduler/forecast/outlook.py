"""The estimate of a run that is under way."""

import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from teamster.fleet.fleets import Fleets
from teamster.history.queue_waits import QueueWaits
from teamster.journal.events import TimeLeft
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.shape import Shape
from teamster.model.work import Stage, critical_paths
from teamster.scheduler.forecast.estimate import RunEstimate, estimate
from teamster.scheduler.forecast.supply import PresentJobs, Supply
from teamster.scheduler.forecast.terms import JOB_START, supply_of
from teamster.scheduler.routes import Routes
from teamster.scheduler.workers import WorkerState

_FRESH_FOR = 0.2
_REST = 50
"""Between estimates, as a multiple of the time that one takes."""
_MAX_TARGETS_RECORDED = 20
_SLACK, _SLACK_SECONDS = 0.05, 2.0
"""The journal hears of a change only if it exceeds both this part of the time left and so many seconds."""


class Outlook:
    """Owns what pipelines have said that they have left, and the latest estimate. On the scheduler's thread."""

    def __init__(
        self,
        config: Config,
        fleets: Fleets,
        routes: Routes,
        workers: Mapping[str, WorkerState],
        waits: QueueWaits,
        journal: Journal,
    ) -> None:
        self._config, self._fleets, self._routes = config, fleets, routes
        self._workers, self._waits, self._journal = workers, waits, journal
        self._work: dict[Hashable, Sequence[Stage]] = {}
        self.is_alone = False
        """Whether the cluster will be given no work but the stages."""
        self._estimate: RunEstimate | None = None
        self.made = 0.0
        """When the latest estimate was made. Its times count from then."""
        self._paths: dict[str, float] = {}
        self._next = 0.0
        self._told: dict[str | None, float] = {}
        """The ends that the journal has: of targets, and of the run under None."""

    def expect(self, owner: Hashable, stages: Sequence[Stage] | None, is_alone: bool) -> None:
        """Replaces what the owner said before. None tells that its run is over."""
        self.is_alone = is_alone
        if stages is None or owner not in self._work:
            self._estimate, self._told = None, {}
        if stages is None:
            self._work.pop(owner, None)
        else:
            self._work[owner] = stages

    @property
    def stages(self) -> Sequence[Stage] | None:
        """None unless exactly one pipeline is running, since those of several cannot be told apart by name."""
        return next(iter(self._work.values())) if len(self._work) == 1 else None

    def estimate(self, now: float, held: Mapping[str, int]) -> RunEstimate | None:
        """The latest, or a new one if that is due. `held` has the job counts that `scale` has set."""
        if (stages := self.stages) is None:
            return None
        if self._estimate is None or now >= self._next:
            began = time.thread_time()
            self._estimate, self.made = estimate(stages, self.supply(now, held), self.running(now)), now
            self._paths = critical_paths(stages)
            self._next = now + max(_FRESH_FOR, _REST * (time.thread_time() - began))
        return self._estimate

    def time_to_end(self, stage: str, now: float) -> float:
        """By the latest estimate, how soon a stage must end if it is not to delay the run."""
        return self.made + self._estimate.seconds - self._paths.get(stage, 0.0) - now if self._estimate else 0.0

    def running(self, now: float) -> dict[str, list[float]]:
        """By group, for how long each running task has run."""
        ages: defaultdict[str, list[float]] = defaultdict(list)
        for worker in self._workers.values():
            for batch in worker.batches.values():
                if batch.chunks and not batch.rank:
                    ages[batch.chunks[0].info.group].append(now - batch.started)
        return dict(ages)

    def supply(self, now: float, held: Mapping[str, int]) -> Supply:
        running, pending = Counter[Shape](), Counter[Shape]()
        submitted: dict[Shape, float] = {}
        for job in self._fleets.jobs():
            if job.state == "running":
                running[job.shape] += 1
            elif job.is_on_its_way:
                pending[job.shape] += 1
                submitted[job.shape] = min(submitted.get(job.shape, now), job.submission.made)
        present = {}
        for shape in running | pending:
            due = submitted.get(shape, now) + (self._waits.typical(shape.pool) or JOB_START) - now
            present[shape] = PresentJobs(running[shape], pending[shape], max(due, 0.0))
        provider = next(iter(self._fleets)).provider
        return supply_of(self._config, provider, self._routes, self._waits, present, held)

    def record(self, now: float, held: Mapping[str, int]) -> None:
        """Tell the journal when the run and its next targets will end, if that is news."""
        if (latest := self.estimate(now, held)) is None:
            return
        known = ((name, span) for name, span in latest.stages.items() if span.is_known)
        ends: dict[str | None, float] = {
            name: span.end for name, span in itertools.islice(known, _MAX_TARGETS_RECORDED)
        }
        if latest.stages and all(span.is_known for span in latest.stages.values()):
            ends[None] = latest.seconds
        if (None in ends) != (None in self._told) or any(self._is_news(name, end) for name, end in ends.items()):
            self._told = {name: self.made + end for name, end in ends.items()}
            left = {name: round(max(end - now, 0.0), 1) for name, end in self._told.items()}
            targets = {name: seconds for name, seconds in left.items() if name is not None}
            self._journal.write(TimeLeft(seconds=left.get(None), targets=targets))

    def _is_news(self, name: str | None, end: float) -> bool:
        return name not in self._told or abs(self.made + end - self._told[name]) > max(_SLACK * end, _SLACK_SECONDS)
