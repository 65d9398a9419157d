"""A gang, as its user holds it."""

from collections.abc import Callable
from concurrent import futures
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from teamster.model.errors import ConfigError
from teamster.model.resources import Resources, refuse_misplaced_resources, request_of
from teamster.model.units import counted, format_time
from teamster.protocol.messages import CallInfo
from teamster.tasks.driver import Driver
from teamster.tasks.futures import TaskFuture

if TYPE_CHECKING:
    from teamster.scheduler.gangs.calls import GangCallQueue


class Gang:
    """Exactly so many processes, all at once. Entering it waits until it has them all; leaving it frees them."""

    def __init__(self, driver: Driver, resources: Resources, wait: float | None, why: Callable[[str], str]) -> None:
        self._driver, self._resources, self._wait, self._why = driver, resources, wait, why
        self._turns: GangCallQueue | None = None
        self._opening: TaskFuture[Any] | None = None
        self._futures: set[TaskFuture[Any]] = set()

    def open(self) -> Self:
        """Wait until every rank is there, as entering does."""
        from teamster.scheduler.gangs.calls import GangCallQueue

        if self._turns:
            return self
        driver = self._driver
        info = CallInfo(f"gang-{driver.next_serial()}")
        opening, work, _ = driver.make_call(driver.prepare(len), (), {}, self._resources, info)
        try:
            self._opening, self._turns = opening, GangCallQueue()
            work.rows = [self._turns]
            driver.opened(opening)
            driver.enqueue(work, None)
            if not futures.wait([opening], self._wait).done:
                missing = f"a gang of {counted(len(self), 'rank')} was not there after {format_time(self._wait or 0)}"
                raise TimeoutError(f"{missing}: {self._why(info.group)}")
            opening.result()
        except BaseException:
            self.close()
            raise
        return self

    def close(self) -> None:
        """Cancel its calls, and free its job."""
        driver, turns, self._turns = self._driver, self._turns, None
        if turns and self._opening:
            self._opening.abort()
            try:
                if driver.is_started:
                    driver.call(lambda: driver.session.gangs.close(turns, self._resources))
            except Exception:
                if not driver.has_ended:  # if it has, all its jobs go with it
                    raise

    def __enter__(self) -> Self:
        return self.open()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            if error is None:
                futures.wait(self._futures.copy())
        finally:
            self.close()

    def __len__(self) -> int:
        return self._resources.ranks or 0

    def __getitem__(self, rank: int) -> "Member":
        if not -len(self) <= rank < len(self):
            raise IndexError(f"a gang of {len(self)} has the ranks 0 to {len(self) - 1}, not {rank}")
        return Member(self, rank % len(self))

    def __repr__(self) -> str:
        return f"<Gang of {self._resources}, {'open' if self._turns else 'not open'}>"

    @property
    def hosts(self) -> list[str]:
        """The nodes, in the order of their ranks."""
        formation = self._held().formation
        return list(formation.hosts) if formation else []

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on every rank at once, and return the results as a list by rank."""
        future = self._submit(None, fn, args, kwargs)
        try:
            return future.result()
        finally:
            future.abort()

    def _held(self) -> "GangCallQueue":
        if self._turns is None:
            raise RuntimeError("this gang is not open; use it inside `with cluster.gang(...) as gang:`")
        return self._turns

    def _submit(
        self, rank: int | None, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TaskFuture[Any]:
        from teamster.scheduler.gangs.calls import QueuedGangCall

        turns, driver = self._held(), self._driver
        self._check(fn, kwargs)
        code = driver.packer.code_for_one_call(fn)
        if rank and code.speaks_for_all:
            raise ConfigError(f"mpi() starts its program from rank 0, not {rank}; write gang.run(tm.mpi, ...)")

        def done(future: TaskFuture[Any]) -> None:
            self._futures.discard(future)
            driver.post(turns.review)

        future, work, parcel = driver.make_call(code, args, kwargs, self._resources, CallInfo(code.name), done)
        driver.opened(future)
        self._futures.add(future)
        turn = QueuedGangCall(
            future, work, range(len(self)) if rank is None else range(rank, rank + 1), by_rank=rank is None
        )
        driver.post(turns.add, turn)
        driver.enqueue(work, parcel, lambda work: turns.admit(turn))
        return future

    def _check(self, fn: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            raise TypeError(f"{fn!r} is not callable; pass the function, and its arguments after it")
        refuse_misplaced_resources(fn, kwargs, "cluster.gang(n, {})")
        has = self._resources
        needs = Resources(**{key: value for key, value in request_of(fn).items() if not callable(value)})
        sizes = ((needs.cores, has.cores), (needs.gpus.number, has.gpus.number), (needs.memory, has.memory))
        if any(need and have is not None and need > have for need, have in sizes):
            raise ConfigError(f"the function asks for {needs}, but this gang has {has}; ask for more in gang()")


class Member:
    """One rank of a gang."""

    def __init__(self, gang: Gang, rank: int) -> None:
        self._gang, self._rank = gang, rank

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        """Call `fn` in this rank's process, after its earlier calls. A future among the arguments is waited for."""
        return self._gang._submit(self._rank, fn, args, kwargs)
