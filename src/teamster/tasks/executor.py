"""`submit` and `map` with one set of resources."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent import futures
from typing import Any, ParamSpec, Self, TypeVar

from teamster.model.errors import ConfigError
from teamster.model.resources import Request, Resources, check_request, refuse_misplaced_resources, request_of
from teamster.protocol.messages import CallInfo
from teamster.tasks.driver import Driver
from teamster.tasks.futures import TaskFuture
from teamster.tasks.mapping import Mapping

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_info_for = functools.lru_cache(maxsize=1024)(CallInfo)


class Executor(futures.Executor):
    """What a cluster and its views have in common."""

    def __init__(self, driver: Driver, request: Request) -> None:
        self._driver, self._request = driver, request
        self._plain = Resources(**{**driver.config.defaults, **request})

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> TaskFuture[Result]:
        """Run `fn(*args, **kwargs)`. A future among the arguments is waited for, and arrives as its result."""
        if kwargs:
            refuse_misplaced_resources(fn, kwargs, "cluster.using({}).submit(...)")
        resources, driver = self._resources_for(fn), self._driver
        code = driver.packer.code_for_one_call(fn)
        return driver.submit(code, args, kwargs, resources, _info_for(code.name))

    def map(
        self,
        fn: Callable[..., Result],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        progress: bool = False,
    ) -> Iterator[Result]:
        """As the built-in `map`, in parallel. Calls are batched by what they take, so `chunksize` is not needed.

        With `buffersize`, no more than so many items are read ahead of the results that have been taken.
        """
        if buffersize is not None and (not isinstance(buffersize, int) or buffersize < 1):
            raise ValueError(f"buffersize must be None or a whole number above 0, not {buffersize!r}")
        if self._driver.refusal:
            raise self._driver.refusal.with_traceback(None)
        mapping = Mapping(self._driver, fn, iterables, self._resources_for(fn))
        self._watch(mapping)
        if not progress:
            return mapping.start(timeout, buffersize)
        from teamster.display import map_progress

        return map_progress(self._driver.journal, lambda: mapping.start(timeout, buffersize), mapping.tally)

    def using(self, **resources: Any) -> "View":
        """An executor for this cluster whose tasks ask for `resources`."""
        return View(self._driver, {**self._request, **check_request(resources, "using()")})

    def _resources_for(self, function: Callable[..., Any]) -> Resources:
        if not callable(function):
            raise TypeError(f"{function!r} is not callable; pass the function, and its arguments after it")
        own = request_of(function)
        if not own:
            return self._plain
        merged = {**self._driver.config.defaults, **own, **self._request}
        if late := [key for key, value in merged.items() if callable(value)]:
            raise ConfigError(
                f"{late[0]} is a function, which only a pipeline can call; set it with using({late[0]}=...)"
            )
        return Resources(**merged)

    def _watch(self, mapping: Mapping) -> None:
        pass


class View(Executor):
    """Shutting it down concerns its own tasks alone, and leaves the cluster open."""

    def __init__(self, driver: Driver, request: Request) -> None:
        super().__init__(driver, request)
        self._futures: set[TaskFuture[Any]] = set()
        self._mappings: weakref.WeakSet[Mapping] = weakref.WeakSet()
        self._is_shut = threading.Event()

    def submit(
        self, fn: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> TaskFuture[Result]:
        self._refuse_if_shut()
        future = super().submit(fn, *args, **kwargs)
        self._futures.add(future)
        future._on_done = self._futures.discard
        if future.done():
            self._futures.discard(future)
        return future

    def _watch(self, mapping: Mapping) -> None:
        self._refuse_if_shut()
        self._mappings.add(mapping)

    def _refuse_if_shut(self) -> None:
        if self._is_shut.is_set():
            raise RuntimeError("cannot schedule new tasks after shutdown")

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._is_shut.set()
        own, mappings = list(self._futures), list(self._mappings)
        if cancel_futures:
            for future in own:
                future.cancel()
            for mapping in mappings:
                mapping.cancel()
        if wait:
            futures.wait(own)
            for mapping in mappings:
                mapping.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind:
            for future in list(self._futures):
                future.abort()
            for mapping in list(self._mappings):
                mapping.abort()
        self.shutdown()
