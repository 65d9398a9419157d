"""A gang, as its user holds it."""

from collections.abc import Callable
from operator import itemgetter
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from teamster.model.resources import Resources
from teamster.model.units import counted, format_time
from teamster.tasks.driver import Driver
from teamster.tasks.futures import TaskFuture
from teamster.tasks.work import HOLD, Work
from teamster.worker.messages import CallInfo

if TYPE_CHECKING:
    from teamster.tasks.gangs import Formation


class Gang:
    """Exactly so many processes, all at once. Entering it waits until it has them all; leaving it frees them."""

    def __init__(self, driver: Driver, resources: Resources, wait: float | None, why: Callable[[str], str]) -> None:
        self._driver, self._resources, self._wait, self._why = driver, resources, wait, why
        self._formation: Formation | None = None
        self._futures: set[TaskFuture[Any]] = set()

    def __len__(self) -> int:
        return self._resources.ranks or 0

    def __enter__(self) -> Self:
        if self._formation:
            return self
        driver = self._driver
        info = CallInfo(f"gang-{driver.next_serial()}")
        future, work, _ = driver.make_call(driver.prepare(len), (), {}, self._resources, info)
        work.rows = [HOLD]
        try:
            driver.enqueue(work, None)
            self._formation = future.result(self._wait)
        except BaseException as error:
            timed_out = isinstance(error, TimeoutError) and not future.done()
            reason = self._why(info.group) if timed_out else ""
            if not future.abort() and not future.exception():
                driver.post(future.result().release)
            if timed_out:
                driver.call(driver.session.cancel_unwanted)
                waited = format_time(self._wait or 0)
                raise TimeoutError(
                    f"a gang of {counted(len(self), 'rank')} was not there after {waited}: {reason}"
                ) from None
            raise
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        try:
            for future in list(self._futures) if kind is None else ():
                if not future.cancelled():
                    future.exception()
        finally:
            self.close()

    def close(self) -> None:
        """Stop what still runs, and free the job."""
        formation, self._formation = self._formation, None
        if formation and not self._driver.has_ended:

            async def release() -> None:
                formation.release()
                await self._driver.session.cancel_unwanted()

            self._driver.call(release)

    @property
    def hosts(self) -> list[str]:
        """The nodes, in the order of their ranks."""
        return list(self._held().hosts)

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` on every rank at once, and return the results as a list by rank."""
        future = self._submit(list(range(len(self))), fn, args, kwargs, by_rank=True)
        try:
            return future.result()
        finally:
            future.abort()

    def __getitem__(self, rank: int) -> "Member":
        if not -len(self) <= rank < len(self):
            raise IndexError(f"a gang of {len(self)} has the ranks 0 to {len(self) - 1}, not {rank}")
        return Member(self, rank % len(self))

    def _held(self) -> "Formation":
        if self._formation is None:
            raise RuntimeError("this gang is not open; use it inside `with cluster.gang(...) as gang:`")
        return self._formation

    def _submit(
        self, ranks: list[int], fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], by_rank: bool
    ) -> TaskFuture[Any]:
        formation, driver = self._held(), self._driver
        code = driver.packer.code_for_one_call(fn)
        future, work, parcel = driver.make_call(
            code, args, kwargs, self._resources, CallInfo(code.name), self._futures.discard
        )
        self._futures.add(future)
        pick: Callable[[list[Any]], Any] = list if by_rank and not code.speaks_for_all else itemgetter(0)

        def deliver(ready: Work) -> None:
            driver.session.spawn(formation.serve(ready, ranks, pick))

        driver.enqueue(work, parcel, deliver)
        return future


class Member:
    """One rank of a gang."""

    def __init__(self, gang: Gang, rank: int) -> None:
        self._gang, self.rank = gang, rank

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TaskFuture[Any]:
        """Call `fn` in this rank's process, after its earlier calls."""
        return self._gang._submit([self.rank], fn, args, kwargs, by_rank=False)
