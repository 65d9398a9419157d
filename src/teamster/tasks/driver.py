"""The door between the user's threads and the event loop that runs a cluster."""

import asyncio
import concurrent.futures
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, TypeVar

from teamster.backends import open_backend
from teamster.engine.addresses import hosts_to_listen_on
from teamster.journal.folder import RunFolder
from teamster.journal.log import Journal
from teamster.model.config import Config
from teamster.model.errors import TeamsterError
from teamster.model.pool import Pool
from teamster.model.resources import Resources
from teamster.model.routing import DEFAULT_POOL
from teamster.protocol import dask_config
from teamster.protocol.messages import CallInfo
from teamster.scheduler.blobs import Blobs
from teamster.scheduler.chunks import ResultHandler, TaskChunk
from teamster.tasks import garbage_collection, shutdown
from teamster.tasks.dependencies import after_futures
from teamster.tasks.futures import TaskFuture, TaskHandle
from teamster.tasks.record import RunRecord
from teamster.tasks.serialization import Code, Packer, Parcel, pack
from teamster.tasks.snapshots import Snapshots

if TYPE_CHECKING:
    from teamster.tasks.session import ClusterSession

Result = TypeVar("Result")
POSTS_PER_TURN = 20_000
MANY_CALLS = 1000

_started: "weakref.WeakSet[Driver]" = weakref.WeakSet()


def _disown_all() -> None:
    while _started:
        _started.pop()._disown()


os.register_at_fork(after_in_child=_disown_all)


class Driver:
    """Starts nothing until it is first asked to run something."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.backend = open_backend(config)
        self.pools = dict(config.pools) or {DEFAULT_POOL: Pool()}
        self.blobs = Blobs(lambda key: self.post(self.session.forget, key) if self.is_started else None)
        self.snapshots = Snapshots(self.blobs)
        self.packer = Packer(self.blobs, self.snapshots)
        self.next_serial = itertools.count().__next__
        self.session: ClusterSession
        self.loop: asyncio.AbstractEventLoop
        self._dask_settings = dask_config.set_in_code()
        self._reset()
        if config.initializer is not None:
            parcel = Parcel([], [], set())
            self.snapshots.initializer = pack(config.initializer, parcel, "The initializer")
            named = [config.initializer.partition(":")[0]] if isinstance(config.initializer, str) else []
            self.snapshots.current([*parcel.imports, *named])

    def _reset(self) -> None:
        self.record = RunRecord(self.config)
        self.is_started = False
        self.refusal: BaseException | None = None
        """Why it takes no more tasks."""
        self.finish_at_exit = False
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._posts: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._post_is_due = False
        self._unsettled: set[ResultHandler] = set()
        self._all_settled = threading.Event()
        self._callbacks = ThreadPoolExecutor(1, "teamster-callbacks")
        self._stop: Future[BaseException | None] = Future()
        self._closed = threading.Event()
        self._ended_by: BaseException | None = None

    def _disown(self) -> None:
        """In a forked child, which has no event loop, and whose parent still has the jobs."""
        self._reset()
        self.refusal = TeamsterError(
            "this cluster belongs to the process that this one was forked from; submit there, or make another here"
        )

    @property
    def folder(self) -> RunFolder:
        return self.record.open()[0]

    @property
    def journal(self) -> Journal:
        return self.record.open()[1]

    @property
    def has_ended(self) -> bool:
        return self._stop.done()

    def expect_signals(self) -> None:
        """From now until `close`, SIGTERM unwinds the program. Only the main thread can arrange that."""
        shutdown.register(self._at_exit)

    # Submitting

    def prepare(self, function: Callable[..., Any]) -> Code:
        """Pickle a function once for many calls, and pin the modules that they run against."""
        return self.packer.code(function)

    def submit(
        self,
        code: Code,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        resources: Resources,
        info: CallInfo,
        on_done: Callable[[TaskHandle[Any]], None] | None = None,
    ) -> TaskHandle[Any]:
        future, work, parcel = self.make_call(code, args, kwargs, resources, info, on_done)
        try:
            self.opened(future)
            self.enqueue(work, parcel)
        except BaseException:  # also Ctrl-C: nobody will hold this future, so nothing may wait for it
            future._on_done = None
            future.abort()
            raise
        return future

    def make_call(
        self,
        code: Code,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        resources: Resources,
        info: CallInfo,
        on_done: Callable[[TaskHandle[Any]], None] | None = None,
    ) -> tuple[TaskHandle[Any], TaskChunk, Parcel | None]:
        """The caller passes the future to `opened`, and the rest to `enqueue`."""
        row, size, parcel = self.packer.row(args, kwargs, info.group)
        future: TaskHandle[Any] = TaskHandle(self, resources, on_done)
        future._work = work = TaskChunk(code, [row], resources, info, future, self.next_serial(), 0, size)
        return future, work, parcel

    def enqueue(
        self, work: TaskChunk, parcel: Parcel | None, deliver: Callable[[TaskChunk], None] | None = None
    ) -> None:
        """Pass calls to the event loop, once the futures among their arguments have their results."""
        if not self.is_started:
            self.start(lambda: self.enqueue(work, parcel, deliver))
            return
        own = work.code.parcel
        if parcel is None and not own.blobs:
            self.post(deliver or self.session.submit, work)
            return
        parcel = parcel or own
        work.blobs = tuple(map(self.blobs.offer, {*own.blobs, *parcel.blobs}))  # some may be another cluster's
        if parcel.imports - own.imports and not work.info.key:
            work.code = replace(work.code, snapshot=self.snapshots.current(parcel.imports))
        if awaited := {*own.futures, *parcel.futures}:
            if deliver is None and isinstance(work.sink, TaskFuture):
                self.post(self.session.vet, work)
            after_futures(awaited, work, deliver or self.session.submit, self.post, self.blobs)
        else:
            self.post(deliver or self.session.submit, work)

    def check(self, resources: Resources, what: str = "the task") -> None:
        """Raise `NoPoolFits` if that is what submitting such a task would come to."""

        async def route() -> None:
            self.session.dispatcher.routes.route(resources, what)

        self.call(route)

    # What sinks ask for

    def opened(self, sink: ResultHandler) -> None:
        self._unsettled.add(sink)
        if len(self._unsettled) == MANY_CALLS:
            garbage_collection.relax(self)
        if self.refusal:
            self.settled(sink)
            raise self.refusal.with_traceback(None)

    def settled(self, sink: ResultHandler) -> None:
        self._unsettled.discard(sink)
        if not self._unsettled:
            garbage_collection.restore(self)
            self._all_settled.set()

    def recall(self, sink: ResultHandler, works: list[TaskChunk], running: bool = False) -> None:
        if self.is_started:
            self.post(self.session.recall, sink, works, running)

    def wind_down(self, sink: ResultHandler, kill: bool) -> None:
        if self.is_started:
            self.post(self.session.wind_down, sink, kill)
        else:
            sink._abandon(None)

    def run_callbacks(self, callbacks: Callable[[], None]) -> None:
        """A user's callback may block, or wait for another task, so it never runs on the event loop."""
        if threading.current_thread() is self._thread:
            with suppress(RuntimeError):  # the interpreter is exiting
                self._callbacks.submit(callbacks)
                return
        callbacks()

    # The event loop

    def post(self, function: Callable[..., object], *args: Any) -> None:
        """Call `function` on the event loop. Posts keep their order, and many share one wake-up."""
        self._posts.append((function, args))
        if not self._post_is_due:
            try:
                self._post_is_due = True
                self.loop.call_soon_threadsafe(self._take_posts)
            except RuntimeError:  # it has closed
                pass
            except BaseException:  # Ctrl-C here must not leave every later post waiting for this wake-up
                self._post_is_due = False
                raise

    def _take_posts(self) -> None:
        self._post_is_due = False
        for _ in range(min(len(self._posts), POSTS_PER_TURN)):
            function, args = self._posts.popleft()
            if not self._stop.done():
                function(*args)
        if self._posts:
            self.loop.call_soon(self._take_posts)

    def call(self, errand: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        """Run `errand()` on the event loop once the site is known, and wait for it."""

        async def when_planned() -> Result:
            await self.session.is_planned.wait()
            return await errand()

        self.start()
        if not self._stop.done():
            outcome = asyncio.run_coroutine_threadsafe(when_planned(), self.loop)
            try:
                concurrent.futures.wait([outcome, self._stop], return_when="FIRST_COMPLETED")  # type: ignore[arg-type]
                if outcome.done() and not outcome.cancelled():
                    return outcome.result()
            finally:
                with suppress(RuntimeError):
                    outcome.cancel()
        raise self._stop.result() or RuntimeError("the cluster is closed")

    def start(self, then: Callable[[], None] = lambda: None) -> None:
        with self._lock:
            if self.is_started:
                then()
                return
            if self.refusal:
                raise self.refusal.with_traceback(None)
            with shutdown.interrupts_deferred():  # half a start, or half an import of Dask, could not be resumed
                self._launch(then)

    def _launch(self, then: Callable[[], None]) -> None:
        from teamster.tasks.session import ClusterSession

        hosts = hosts_to_listen_on(self.config, this_machine_only=self.backend.name == "local")
        dask_config.save(self.folder, self._dask_settings | dask_config.set_in_code())
        self.session = ClusterSession(
            self.config, self.backend, self.pools, self.folder, self.journal, self.blobs, self._break
        )
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, args=(hosts,), name="teamster-driver", daemon=True)
        self._thread.start()
        self.is_started = True
        _started.add(self)
        self.expect_signals()
        self.record.mention_batch_system()
        try:
            then()
            # While the site is being asked about itself. In another thread it could deadlock with the user's imports.
            import_module("teamster.engine.plain")
        finally:
            self.post(self.session.dask_is_imported.set)

    def _run(self, hosts: list[str]) -> None:
        async def serve() -> None:
            self.loop.set_exception_handler(self._on_loop_error)
            self.session.spawn(self.session.start(hosts))
            await asyncio.wrap_future(self._stop)
            self._abandon_all(self._stop.result())
            await self.session.close()

        try:
            with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
                runner.run(serve())
        finally:
            self._closed.set()

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """A fault in a callback of ours ends the run, which would otherwise hang. Dask looks after its own."""
        callback = getattr(context.get("handle"), "_callback", None)
        if "exception" in context and getattr(callback, "__module__", "").startswith("teamster."):
            self._break(context["exception"])

    def _break(self, error: BaseException) -> None:
        if not isinstance(error, TeamsterError):
            error, cause = TeamsterError(f"the cluster's driver failed: {error!r}"), error
            error.__cause__ = cause
        self._end(error)

    def _end(self, error: BaseException | None) -> None:
        with suppress(concurrent.futures.InvalidStateError):
            self.refusal = self.refusal or error or RuntimeError("cannot schedule new tasks after shutdown")
            self._stop.set_result(error)

    def _abandon_all(self, error: BaseException | None) -> None:
        for sink in list(self._unsettled):
            sink._abandon(error)

    # Ending

    def refuse_new(self, cancel_waiting: bool) -> None:
        self.refusal = self.refusal or RuntimeError("cannot schedule new tasks after shutdown")
        for sink in list(self._unsettled) if cancel_waiting else ():
            sink.cancel()

    def wait_for_tasks(self) -> None:
        """Also for the callbacks of their futures, and for the tasks that those submit."""
        while True:
            self._all_settled.clear()
            if self._unsettled:
                self._all_settled.wait(1)
                continue
            if not threading.current_thread().name.startswith("teamster-callbacks"):
                with suppress(RuntimeError):
                    self._callbacks.submit(int).result()
            if not self._unsettled:
                return

    def close(self, error: BaseException | None = None) -> None:
        """Cancel all tasks and jobs. `error` is what ends the run, for its record."""
        self._ended_by = self._ended_by or error  # a second Ctrl-C leaves the rest to the program's end
        with shutdown.terminations_deferred():
            with self._lock:
                self._end(None)
            if self.is_started:
                self._closed.wait()
            self._abandon_all(self._stop.result())
            self._callbacks.shutdown(wait=False)
            self.record.close(self._ended_by or self._stop.result())
            shutdown.unregister(self._at_exit)

    def _at_exit(self) -> None:
        try:
            if self.finish_at_exit:
                self.wait_for_tasks()
        finally:
            self.close()
