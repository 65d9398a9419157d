"""What the scheduler needs of the engine, which is Dask on a real cluster and a stand-in in simulations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from teamster.model.resources import Resources
from teamster.model.routing import Route
from teamster.model.shape import Shape
from teamster.protocol.messages import ToWorker

FindRoute = Callable[[Resources, str], Route]


class PlainLoad(NamedTuple):
    """Plain Dask tasks with one set of resources."""

    route: Route
    waiting: int
    running: int
    seconds: float | None
    """Expected of each; None if unknown."""
    fail: Callable[[Exception], None]
    """Fails those that wait, unless a worker is there to run them."""


class JobReview(NamedTuple):
    """What plain Dask tasks make of one job."""

    busy: bool
    """It has plain tasks, or results with nowhere to go."""
    spent: bool
    """It is to be replaced."""
    discarded: bool
    """It is to take no more tasks of any kind."""


class PlainActivity(NamedTuple):
    held: Mapping[str, tuple[int, float]]
    """By the address of each worker that has plain tasks, the cores and GPUs that they would take if all ran."""
    done: int
    failed: int
    """Both since it was last asked."""


class PlainTasks(Protocol):
    """The tasks that users give to Dask directly. They need jobs too, and their results live in workers."""

    @property
    def is_in_use(self) -> bool:
        """Until it is, jobs need no `review`."""

    def capacity_changed(self) -> None:
        """Those that wait for a worker's capacity may now have room."""

    def loads(self, route: FindRoute, defaults: Resources) -> Sequence[PlainLoad]: ...

    def take_activity(self) -> PlainActivity: ...

    def review(
        self,
        addresses: Iterable[str],
        shape: Shape,
        leaving: bool,
        kept: bool,
        time_left: float = ...,
        life: float = ...,
        lead: float = ...,
    ) -> JobReview:
        """Stop or resume the flow of plain tasks to one job, and say whether they have a claim on it."""

    async def retire(self, addresses: list[str], urgent: bool, abandon: bool) -> bool:
        """Move these workers' results to others. False if that cannot be done, and they must stay."""

    def take_notices(self) -> Sequence[tuple[str, Literal["info", "warning"]]]: ...

    def standing_warnings(self) -> list[str]:
        """What they wait for besides jobs. Each has been a notice already."""

    def usual_pool(self, route: FindRoute) -> str:
        """Where tasks go that ask for nothing."""


class Engine(Protocol):
    """Carries batches and messages to workers, which are known by their address."""

    @property
    def plain(self) -> PlainTasks | None:
        """None while the engine is starting. No worker connects before then."""

    def run_batch(self, address: str, name: str, batch: int, payload: bytes) -> str:
        """Returns a key, which is to be released when the batch is over."""

    def release(self, key: str) -> None: ...

    def tell(self, address: str, message: ToWorker) -> None: ...

    def expect_to_leave(self, address: str) -> None:
        """The loss of this worker is not to be held against the plain tasks on it."""

    def job_ended(self, address: str, node_has_failed: bool) -> None:
        """The batch system has ended this worker's job. The worker is lost once its tasks have surely ended too."""

    def set_suspended(self, address: str, suspended: bool) -> None:
        """The worker of a suspended job is waited for, however long it is silent."""

    def count_running_workers(self) -> int: ...
