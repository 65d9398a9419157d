"""`submit` and `map` with one set of resources."""

# mypy takes the first signature of `submit` to cover every call, though it tries the others when that one fails.
# mypy: disable-error-code="overload-cannot-match"

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent import futures
from typing import Any, Concatenate, ParamSpec, Self, TypeAlias, TypeVar, Unpack, overload

from teamster.model.errors import ConfigError
from teamster.model.keywords import FixedResourceKeys, lists_keys
from teamster.model.resources import Request, Resources, check_request, layered, refuse_misplaced_resources, request_of
from teamster.protocol.messages import CallInfo
from teamster.tasks.checkpoints import checkpoint_of
from teamster.tasks.driver import Driver
from teamster.tasks.futures import TaskFuture, TaskHandle
from teamster.tasks.mapping import MapCalls

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
First = TypeVar("First")
Second = TypeVar("Second")

Pending: TypeAlias = futures.Future[Any] | Iterable[futures.Future[Any]] | Mapping[Any, futures.Future[Any]]
"""An argument that is replaced by results before the call."""

_info_for = functools.lru_cache(maxsize=1024)(functools.partial(CallInfo, holds_result=True))
_view_numbers = itertools.count(1)


class Executor(futures.Executor):
    """What a cluster and its views have in common. It owns one request for resources; any thread may use it."""

    def __init__(self, driver: Driver, request: Request) -> None:
        self._driver, self._request = driver, request
        driver.users.add(self)
        self._usual_resources = Resources(**layered(driver.config.defaults, request))
        self._are_usual_ready = not (self._usual_resources.initializer or self._usual_resources.software_request)

    # Types cannot say "each argument, or a future of it". So a call that fails the first signature is let through
    # if a future is among its first three arguments, or may be among later ones or its keywords.
    @overload
    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> TaskFuture[Result]: ...
    @overload
    def submit(self, fn: Callable[..., Result], a: Pending, /, *args: Any, **kwargs: Any) -> TaskFuture[Result]: ...
    @overload
    def submit(
        self, fn: Callable[..., Result], a: Any, b: Pending, /, *args: Any, **kwargs: Any
    ) -> TaskFuture[Result]: ...
    @overload
    def submit(
        self, fn: Callable[..., Result], a: Any, b: Any, c: Pending, /, *args: Any, **kwargs: Any
    ) -> TaskFuture[Result]: ...
    @overload
    def submit(
        self, fn: Callable[..., Result], a: Any, b: Any, c: Any, d: Any, /, *args: Any, **kwargs: Any
    ) -> TaskFuture[Result]: ...
    @overload
    def submit(self, fn: Callable[Concatenate[Any, ...], Result], /, **kwargs: Any) -> TaskFuture[Result]: ...
    @overload
    def submit(
        self, fn: Callable[Concatenate[First, ...], Result], a: First, /, **kwargs: Any
    ) -> TaskFuture[Result]: ...
    @overload
    def submit(
        self, fn: Callable[Concatenate[First, Second, ...], Result], a: First, b: Second, /, **kwargs: Any
    ) -> TaskFuture[Result]: ...
    def submit(self, fn: Callable[..., Result], /, *args: Any, **kwargs: Any) -> TaskFuture[Result]:
        """Run `fn(*args, **kwargs)` as a task. The function and its arguments are pickled at once.

        Args:
            fn: The function. Its resources come from `using`, `@tm.task` and the cluster's defaults, in that order.
            *args: Its arguments. A future among them, at any depth, is waited for and arrives as its result.
            **kwargs: Its keyword arguments, likewise.

        Returns:
            A `concurrent.futures.Future`, which also has `abort()`.

        Example:
            data = cluster.submit(load, "a.csv")
            print(cluster.submit(len, data).result())
        """
        if kwargs:
            refuse_misplaced_resources(fn, kwargs, "cluster.using({}).submit(...)")
        self._refuse_if_shut_down()
        resources, driver = self._resources_for(fn), self._driver
        code = driver.packer.code_for_one_call(fn)
        info = _info_for(code.name)
        if resources.checkpoint:
            info = CallInfo(code.name, checkpoint=checkpoint_of(resources, fn, args, kwargs), holds_result=True)
        future = driver.submit(code, args, kwargs, resources, info)
        self._track_future(future)
        return future

    def map(
        self,
        fn: Callable[..., Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
        ordered: bool = True,
        return_exceptions: bool = False,
    ) -> Iterator[Result]:
        """As the built-in `map`, in parallel. The calls start at once, and their results come in order.

        Args:
            fn: The function.
            *iterables: One for each of its arguments.
            timeout: Raise `TimeoutError` if a result is not there so many seconds after this call.
            chunksize: Not needed, since calls are batched by how long they take.
            buffersize: Read no more than so many items ahead of the results that have been taken.
            progress: Whether to show how many calls have finished.
            ordered: With False, results come as their calls finish.
            return_exceptions: Whether a call's exception takes the place of its result, so that the others go on.

        Returns:
            An iterator over the results. It raises the first exception, which has a note that names its item, and
            the calls not yet begun are cancelled.

        Example:
            squares = list(cluster.map(pow, range(1000), [2] * 1000))
        """
        if buffersize is not None and (not isinstance(buffersize, int) or buffersize < 1):
            raise ValueError(f"buffersize must be None or a whole number above 0, not {buffersize!r}")
        self._driver.raise_if_closed()
        self._refuse_if_shut_down()
        calls = MapCalls(self._driver, fn, iterables, self._resources_for(fn), ordered, return_exceptions)
        self._track_map(calls)
        if not progress:
            return calls.start(timeout, buffersize)
        from teamster.display import map_progress

        return map_progress(self._driver.journal, lambda: calls.start(timeout, buffersize), calls.progress)

    @lists_keys
    def using(self, **resources: Unpack[FixedResourceKeys]) -> "View":
        """An executor for this cluster whose tasks ask for these resources.

        Args:
            {resources}

        Example:
            future = cluster.using(gpus=1, memory="16GB").submit(train, data)
        """
        request = check_request(resources, "using()")
        if "max_parallel" in request:  # the views that are made from this one share its count
            request = {**request, "view": next(_view_numbers)}
        return View(self._driver, layered(self._request, request))

    def _resources_for(self, function: Callable[..., Any]) -> Resources:
        if not callable(function):
            raise TypeError(f"{function!r} is not callable; pass the function, and its arguments after it")
        own = request_of(function)
        if not own:
            return self._usual_resources if self._are_usual_ready else self._driver.ready(self._usual_resources)
        merged = layered(self._driver.config.defaults, own, self._request)
        for key, value in merged.items():
            if callable(value) and key != "checkpoint":
                raise ConfigError(f"{key} is a function, which only a pipeline can call; set it with using({key}=...)")
        return self._driver.ready(Resources(**merged))

    # Only a view needs these: a cluster's driver knows all its tasks.

    def _refuse_if_shut_down(self) -> None:
        pass

    def _track_future(self, future: TaskHandle[Any]) -> None:
        pass

    def _track_map(self, calls: MapCalls) -> None:
        pass


class View(Executor):
    """An executor whose tasks ask for certain resources, as `using` returns it.

    It owns the record of its own tasks. Shutting it down concerns those alone, and leaves the cluster open.

    Example:
        with cluster.using(cores=8) as large:
            futures = [large.submit(align, sample) for sample in samples]
    """

    def __init__(self, driver: Driver, request: Request) -> None:
        super().__init__(driver, request)
        self._futures: set[TaskFuture[Any]] = set()
        self._maps: weakref.WeakSet[MapCalls] = weakref.WeakSet()
        self._is_shut_down = threading.Event()

    def _refuse_if_shut_down(self) -> None:
        if self._is_shut_down.is_set():
            raise RuntimeError("cannot schedule new tasks after shutdown")

    def _track_future(self, future: TaskHandle[Any]) -> None:
        self._futures.add(future)
        future.on_done = self._futures.discard
        if future.done():
            self._futures.discard(future)

    def _track_map(self, calls: MapCalls) -> None:
        self._maps.add(calls)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks through this view.

        Args:
            wait: Whether to wait until its tasks have finished.
            cancel_futures: Whether to cancel those that have not started.
        """
        self._is_shut_down.set()
        own, maps = list(self._futures), list(self._maps)
        if cancel_futures:
            for future in own:
                future.cancel()
            for calls in maps:
                calls.cancel()
        if wait:
            futures.wait(own)
            for calls in maps:
                calls.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind:
            for future in list(self._futures):
                future.abort()
            for calls in list(self._maps):
                calls.abort()
        self.shutdown()
