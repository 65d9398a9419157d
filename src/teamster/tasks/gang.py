"""A gang, as its user holds it."""

from collections.abc import Callable
from concurrent import futures
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypeVar

from teamster.model.errors import ConfigError
from teamster.model.resources import Resources, refuse_misplaced_resources, request_of
from teamster.model.software import SOFTWARE_CHECKS
from teamster.model.units import counted, format_time
from teamster.protocol.messages import CallInfo
from teamster.scheduler.chunks import TaskChunk
from teamster.tasks.driver import Driver
from teamster.tasks.futures import TaskFuture, TaskHandle

if TYPE_CHECKING:  # it brings much of the scheduler, which is imported only when there is work
    from teamster.scheduler.gangs.calls import GangCallQueue

Result = TypeVar("Result")
Submit = Callable[[int | None, Callable[..., Any], tuple[Any, ...], dict[str, Any]], TaskFuture[Any]]


class Gang:
    """Exactly so many processes, all at once, which keep their state from one call to the next.

    `Cluster.gang` makes one. Entering it waits until it has all its ranks, and leaving it frees them. It owns its
    unfinished calls, and is used from the user's threads.

    Example:
        with cluster.gang(4, gpus=1) as gang:
            losses = gang.run(train, epochs=10)
            gang[0].submit(save, "model.pt").result()
    """

    def __init__(self, driver: Driver, resources: Resources, wait: float | None) -> None:
        if resources.checkpoint != driver.config.defaults.get("checkpoint"):
            raise ConfigError("gang(): checkpoint: a gang ends with its job. To go on in another, use using(ranks=N)")
        self._driver, self._resources, self._wait = driver, resources, wait
        driver.users.add(self)
        self._calls: GangCallQueue | None = None
        self._opening: TaskHandle[list[str]] | None = None
        self._futures: set[TaskFuture[Any]] = set()

    def open(self) -> Self:
        """Wait until every rank is there, as entering does. Raises `TimeoutError` after the gang's `wait`."""
        from teamster.scheduler.gangs.calls import GangCallQueue

        if self._calls:
            return self
        driver, serial = self._driver, self._driver.next_serial()
        opening: TaskHandle[list[str]] = TaskHandle(driver, self._resources)
        request = opening.chunk = TaskChunk(None, [None], self._resources, CallInfo(f"gang-{serial}"), opening, serial)
        calls = GangCallQueue(request)
        try:
            self._opening, self._calls = opening, calls
            driver.opened(opening)
            driver.start(lambda: driver.post(lambda scheduler: scheduler.open_gang(calls)))
            if not futures.wait([opening], self._wait).done:
                missing = f"a gang of {counted(len(self), 'rank')} was not there after {format_time(self._wait or 0)}"
                raise TimeoutError(f"{missing}: {self._why_missing(request.info.group)}")
            opening.result()
        except BaseException:
            self.close()
            raise
        return self

    def _why_missing(self, group: str) -> str:
        waits = [wait for wait in self._driver.ask(lambda scheduler: scheduler.waits()) if wait.group == group]
        reasons = [f"pool {pool}: {why}" for wait in waits for pool, why in wait.pools.items()]
        reasons += [wait.limit for wait in waits if wait.limit]
        return "; ".join(reasons) or "its job is starting"

    def close(self) -> None:
        """Cancel its calls, and free its job."""
        driver, calls, self._calls = self._driver, self._calls, None
        if calls and self._opening:
            self._opening.abort()
            try:
                if driver.is_started:
                    driver.wait_for(lambda scheduler: scheduler.close_gang(calls))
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
        """One rank, for calls that are to run on it alone."""
        if not -len(self) <= rank < len(self):
            raise IndexError(f"a gang of {len(self)} has the ranks 0 to {len(self) - 1}, not {rank}")
        return Member(self._submit, rank % len(self))

    def __repr__(self) -> str:
        return f"<Gang of {self._resources}, {'open' if self._calls else 'not open'}>"

    @property
    def hosts(self) -> list[str]:
        """The nodes, in the order of their ranks."""
        self._open_calls()
        return list(self._opening.result()) if self._opening and self._opening.done() else []

    def run(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function on every rank at once, and wait for it.

        Args:
            fn: The function. `tm.context().rank` tells it which rank it is.
            *args: Its arguments. A future among them is waited for, and arrives as its result.
            **kwargs: Its keyword arguments.

        Returns:
            The results as a list by rank; for `tm.mpi`, its one result. If a rank raises, so does this.

        Example:
            hostnames = gang.run(socket.gethostname)
        """
        future = self._submit(None, fn, args, kwargs)
        try:
            return future.result()
        finally:
            future.abort()

    def _open_calls(self) -> "GangCallQueue":
        if self._calls is None:
            raise RuntimeError("this gang is not open; use it inside `with cluster.gang(...) as gang:`")
        return self._calls

    def _submit(
        self, rank: int | None, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> TaskFuture[Any]:
        """With no `rank`, the call is for all of them."""
        from teamster.scheduler.gangs.calls import QueuedGangCall

        calls, driver = self._open_calls(), self._driver
        self._check(fn, kwargs)
        code = driver.packer.code_for_one_call(fn)
        if rank and code.function.result_is_rank_zeros:
            raise ConfigError(f"mpi() starts its program from rank 0, not {rank}; write gang.run(tm.mpi, ...)")

        def done(future: TaskFuture[Any]) -> None:
            self._futures.discard(future)
            driver.post(lambda _: calls.wake())  # if it was cancelled, later calls may start

        future, chunk, references = driver.make_call(code, args, kwargs, self._resources, CallInfo(code.name), done)
        driver.opened(future)
        self._futures.add(future)
        ranks = range(len(self)) if rank is None else range(rank, rank + 1)
        call = QueuedGangCall(future, chunk, ranks, by_rank=rank is None)
        driver.post(lambda _: calls.add(call))
        driver.enqueue(chunk, code, references, lambda *_: calls.admit(call))
        return future

    def _check(self, fn: Callable[..., Any], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            raise TypeError(f"{fn!r} is not callable; pass the function, and its arguments after it")
        refuse_misplaced_resources(fn, kwargs, "cluster.gang(n, {})")
        has = self._resources
        needs = Resources(**{key: value for key, value in request_of(fn).items() if not callable(value)})
        for key in SOFTWARE_CHECKS:
            if getattr(needs, key) and not getattr(has, key):
                raise ConfigError(f"the function asks for `{key}`, but this gang has none; give it to gang()")
        if lacking := sorted(dict(needs.env).keys() - dict(has.env).keys()):
            raise ConfigError(f"the function asks for {lacking[0]} in `env`, but this gang lacks it; give it to gang()")
        sizes = ((needs.cores, has.cores), (needs.gpus.number, has.gpus.number), (needs.memory, has.memory))
        if any(need and have is not None and need > have for need, have in sizes):
            raise ConfigError(f"the function asks for {needs}, but this gang has {has}; ask for more in gang()")


class Member:
    """One rank of a gang, as `gang[rank]` gives it."""

    def __init__(self, submit: Submit, rank: int) -> None:
        self._submit, self._rank = submit, rank

    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> TaskFuture[Result]:
        """Call a function in this rank's process, after its earlier calls.

        Args:
            fn: The function.
            *args: Its arguments. A future among them is waited for, and arrives as its result.
            **kwargs: Its keyword arguments.

        Example:
            gang[0].submit(save, "model.pt").result()
        """
        return self._submit(self._rank, fn, args, kwargs)
