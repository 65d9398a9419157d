"""Turns calls from the user's threads into commands for the scheduler, and keeps track of those that are open."""

import asyncio
import gc
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

from teamster.backends import open_backend
from teamster.engine.addresses import hosts_to_listen_on
from teamster.fleet.providers import provider_of
from teamster.fleet.waiting import until
from teamster.history.targets import Subject
from teamster.journal.events import Notice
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
from teamster.software.preparation import SoftwareForTasks
from teamster.tasks import garbage_collection, shutdown, user_code
from teamster.tasks.dependencies import after_futures
from teamster.tasks.futures import TaskHandle
from teamster.tasks.loop import SchedulerLoop
from teamster.tasks.record import RunRecord
from teamster.tasks.serialization import Code, Packer, References, pack
from teamster.tasks.snapshots import Snapshots
from teamster.values import last_collection

if TYPE_CHECKING:
    from teamster.scheduler.scheduler import Scheduler
    from teamster.tasks.session import ClusterSession

Result = TypeVar("Result")
MANY_CALLS = 1000
LONGEST_PAUSE = 0.5
"""How long the start of other tasks may wait for an outcome to be unpickled."""
HEAD_START = 0.25
"""How long Dask's import may wait for the first submission. Beside it, other threads hardly get to run."""

_started: "weakref.WeakSet[Driver]" = weakref.WeakSet()


def _after_fork() -> None:
    while _started:
        _started.pop().disown()


def _before_unwinding() -> None:
    for driver in list(_started):
        driver.note_signal()


os.register_at_fork(after_in_child=_after_fork)
shutdown.before_unwinding.append(_before_unwinding)


class OpenCalls(ResultHandler, Protocol):
    """A future or a map."""

    @property
    def calls_wanted(self) -> int:
        """How many calls have neither finished nor been cancelled."""


class Driver:
    """Owns one cluster's threads, its record and its unfinished calls. Any thread may use it.

    It starts nothing until it is first asked to run something.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self.backend = open_backend(config)
        self.provider = provider_of(self.backend)
        self.pools = dict(config.pools) or {DEFAULT_POOL: Pool()}
        self.blobs = Blobs(self._forget_blob)
        self.snapshots = Snapshots(self.blobs)
        self.packer = Packer(self.blobs, self.snapshots)
        self._software = SoftwareForTasks(config, lambda text: self.journal.write(Notice(text=text)))
        self.next_serial = itertools.count().__next__
        self.session: ClusterSession
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        """What can give it work: the cluster, its views, gangs and maps. With none and no work, it closes."""
        self._dask_settings = dask_config.set_in_code()
        self._may_repeat_initializer = config.initializer is not None
        """False once the user has been warned of that."""
        self._reset()
        if config.initializer is not None:
            references = References([], [], set())
            self.snapshots.initializer = pack(config.initializer, references, "The initializer")
            named = [config.initializer.partition(":")[0]] if isinstance(config.initializer, str) else []
            self.snapshots.current([*references.imports, *named])

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a cluster cannot be sent into a task, and tasks cannot submit tasks. Return the next items and submit "
            "them from the driver, or branch over them with `tm.flatten` in a pipeline. For tasks that must start "
            "tasks, use plain Dask: `distributed.Client(cluster)`, with `worker_client()` inside the task"
        )

    def _reset(self) -> None:
        self.record = RunRecord(self.config)
        self.loop = SchedulerLoop()
        self.loop.stopped.add_done_callback(lambda stopped: self._refuse(stopped.result()))
        self.result_threads = user_code.ResultThreads(self.loop.fail)
        self.callback_thread = user_code.CallbackThread()
        self.is_started = self._has_imported_dask = False
        self._gathering_thread: int | None = None
        self.finish_at_exit = False
        self._refusal: BaseException | None = None
        """Why it takes no more tasks."""
        self._lock = threading.RLock()
        self._unsettled: set[OpenCalls] = set()
        self._all_settled = threading.Event()
        self._ended_by: BaseException | None = None
        self._is_exiting = False
        self._unfinished_at_signal = self._unfinished_at_close = 0

    def disown(self) -> None:
        """In a forked child, which has no event loop, and whose parent still has the jobs."""
        self._reset()
        self._refusal = TeamsterError(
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
        return self.loop.stopped.done()

    @property
    def is_running(self) -> bool:
        return self.is_started and not self.has_ended

    def raise_if_closed(self) -> None:
        if self._refusal:
            raise self._refusal.with_traceback(None)

    def stay_open(self) -> None:
        """Do not close for lack of users. This is for a cluster that can be reached without a reference to it."""
        self.users.add(self)

    def expect_signals(self) -> None:
        """From now until `close`, SIGTERM unwinds the program. Only the main thread can arrange that."""
        shutdown.register(self._at_exit)

    # Submitting

    def ready(self, resources: Resources) -> Resources:
        """The same, with their initializer pickled and their software ready. The calling thread waits for any build."""
        if resources.initializer:
            resources = replace(resources, initializer=self.packer.initializer(resources.initializer))
        request = resources.software_request
        return resources if request is None else replace(resources, software=self._software.ready(request))

    def submit(
        self,
        code: Code,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        resources: Resources,
        info: CallInfo,
        on_done: Callable[[TaskHandle[Any]], None] | None = None,
        subject: Subject | None = None,
    ) -> TaskHandle[Any]:
        future, chunk, references = self.make_call(code, args, kwargs, resources, info, on_done)
        chunk.subject = subject
        try:
            self.opened(future)
            self.enqueue(chunk, code, references)
        except BaseException:  # also Ctrl-C: nobody will hold this future, so nothing may wait for it
            future.on_done = None
            future.abort()
            raise
        return future

    def _warn_if_initializer_repeats(self, task: Resources) -> None:
        if task.fresh is None and task.needs_new_process and not task.ranks:
            self._may_repeat_initializer = False
            text = (
                "a task with GPUs gets a new process, so the cluster's initializer runs again for each one. To run it "
                "once, give it to those tasks: using(gpus=..., initializer=...). If this is meant, set fresh=True"
            )
            self.journal.write(Notice(text=text, level="warning"))

    def make_call(
        self,
        code: Code,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        resources: Resources,
        info: CallInfo,
        on_done: Callable[[TaskHandle[Any]], None] | None = None,
    ) -> tuple[TaskHandle[Any], TaskChunk, References | None]:
        """The caller passes the future to `opened`, and the rest to `enqueue`."""
        row, size, references = self.packer.row(args, kwargs, info.group)
        future: TaskHandle[Any] = TaskHandle(self, resources, on_done)
        future.chunk = chunk = TaskChunk(code.function, [row], resources, info, future, self.next_serial(), 0, size)
        return future, chunk, references

    def enqueue(
        self,
        chunk: TaskChunk,
        code: Code,
        references: References | None,
        command: Callable[["Scheduler", TaskChunk], None] = lambda scheduler, chunk: scheduler.submit(chunk),
    ) -> None:
        """Pass calls to the scheduler by `command`, once the futures among their arguments have their results."""
        if not self.is_started:
            self.start(partial(self.enqueue, chunk, code, references, command))
            return
        if self._may_repeat_initializer:
            self._warn_if_initializer_repeats(chunk.resources)
        own = code.references
        if references is None and not own.blobs:
            self.loop.post(command, chunk)
            return
        references = references or own
        chunk.blobs = tuple(map(self.blobs.offer, {*own.blobs, *references.blobs}))  # some may be another cluster's
        if references.imports - own.imports and not chunk.info.key:
            chunk.function = replace(code.function, snapshot=self.snapshots.current(references.imports))
        awaited = {*own.futures, *references.futures}
        if not awaited:
            self.loop.post(command, chunk)
            return
        if isinstance(chunk.handler, TaskHandle):
            self.post(lambda scheduler: scheduler.fail_if_unfit(chunk))
        after_futures(awaited, chunk, partial(self.loop.post, command, chunk), self.blobs, self)

    # For futures and maps

    def opened(self, handler: OpenCalls) -> None:
        self._unsettled.add(handler)
        if len(self._unsettled) == MANY_CALLS:
            garbage_collection.relax(self)
        if self._refusal:
            self.settled(handler)
            self.raise_if_closed()

    def settled(self, handler: ResultHandler) -> None:
        self._unsettled.discard(handler)
        if not self._unsettled:
            garbage_collection.restore(self)
            self._all_settled.set()

    def cancel(self, handler: ResultHandler, chunk: TaskChunk, kill: bool) -> None:
        if self.is_started:
            self.post(lambda scheduler: scheduler.cancel(handler, chunk, kill))

    def wind_down(self, handler: ResultHandler, kill: bool) -> None:
        """Cancel all of a handler's calls. It is abandoned once none is running."""
        if self.loop.is_open:
            self.post(lambda scheduler: scheduler.wind_down(handler, kill))
        else:
            handler.abandon(None)

    def run_before_next_task(self, job: Callable[[], None]) -> None:
        """On the scheduler's thread: have a result thread run `job`, and start no task meanwhile."""
        reason = object()

        def run() -> None:
            job()
            self.post(lambda scheduler: scheduler.resume(reason))

        self.session.scheduler.pause(reason, LONGEST_PAUSE)
        self.result_threads.run(run)

    def _forget_blob(self, key: str) -> None:
        if self.is_started:
            self.loop.call_soon(partial(self.session.forget_blob, key))

    # Reaching the scheduler

    def post(self, command: Callable[["Scheduler"], None]) -> None:
        """Give a command to the scheduler of a driver that has started, without waiting."""
        self.loop.post(command)

    def ask(self, question: Callable[["Scheduler"], Result]) -> Result:
        """Call `question` on the scheduler's thread, which starts if need be, and wait for the answer."""

        async def answer(scheduler: "Scheduler") -> Result:
            return question(scheduler)

        self.start()
        return self.loop.wait_for(answer)

    def wait_for(self, request: Callable[["Scheduler"], Awaitable[Result]]) -> Result:
        """As `ask`, for a coroutine."""
        self.start()
        self._import_dask(has_all_calls=False)
        return self.loop.wait_for(request)

    @contextmanager
    def submitting_together(self) -> Iterator[None]:
        """The calls of this block get their jobs before Dask is imported. So it must not wait for any call."""
        self._gathering_thread = threading.get_ident()
        try:
            yield
        finally:
            self._gathering_thread = None
            self._import_dask(has_all_calls=True)

    def start(self, then: Callable[[], None] = lambda: None) -> None:
        """`then` is called before Dask is imported, so that the first job need not wait for that."""
        with self._lock:
            if self.is_started:
                then()
                return
            self.raise_if_closed()
            with shutdown.interrupts_deferred():  # half a start, or half an import of Dask, could not be resumed
                self._launch(then)

    def _launch(self, then: Callable[[], None]) -> None:
        # Only now, because a pipeline with nothing to do never needs the scheduler's many modules.
        from teamster.tasks.session import ClusterSession

        last_collection.skip_if_needless()
        hosts = hosts_to_listen_on(self.config, this_machine_only=self.provider.is_driver_machine)
        dask_config.save(self.folder, self._dask_settings | dask_config.set_in_code())
        self.session = ClusterSession(
            self.config, self.backend, self.pools, self.folder, self.journal, self.blobs, self.loop.fail
        )
        self.result_threads.start()
        self.loop.start(partial(self._serve, hosts))
        self.is_started = True
        _started.add(self)
        self.expect_signals()
        self.record.mention_batch_system()
        self._mention_earlier_clusters()
        if self.provider.sole_pool:
            self.record.warn_of_unused_setup(self.pools)
        try:
            then()
        finally:
            if self._gathering_thread != threading.get_ident():
                self._import_dask(has_all_calls=False)

    def _import_dask(self, has_all_calls: bool) -> None:
        """In the user's thread, since in another it could deadlock with the user's imports.

        Unless it `has_all_calls`, more may follow, and a batch system is asked only afterwards, for one array.
        """
        if self._has_imported_dask or not self.is_started:
            return
        with self._lock, shutdown.interrupts_deferred():
            if self._has_imported_dask:
                return
            holder = object()
            try:
                garbage_collection.relax(holder)
                if self._unsettled and (has_all_calls or not self.provider.scales):
                    self.post(self.session.submit_first_jobs)
                    self.session.has_submitted.wait(HEAD_START)
                import_module("teamster.engine.plain")
            finally:
                self._has_imported_dask = True
                self.loop.call_soon(self.session.dask_is_imported.set)
                garbage_collection.restore(holder)

    def _mention_earlier_clusters(self) -> None:
        """A notebook's cell that makes a cluster is often run again while an output still holds the old one."""
        if not hasattr(sys, "ps1"):
            return
        others = [other for other in list(_started) if other is not self and other.is_running]
        alike = [other for other in others if (other.config.backend, other.pools) == (self.config.backend, self.pools)]
        if alike:
            gc.collect()
        for other in alike:
            if other.users:
                text = (
                    "an earlier cluster with these pools is still open, because a variable or a cell's output refers "
                    "to it, or its address was given out. To end its jobs, call its close(), or run `teamster cancel "
                    f"{other.folder.name}`"
                )
                self.journal.write(Notice(text=text))

    async def _serve(self, hosts: list[str]) -> None:
        self.session.start(hosts, on_ready=self.loop.open)
        stopped = asyncio.wrap_future(self.loop.stopped)
        is_closing = False
        while not stopped.done():
            self.result_threads.relieve()
            if not (is_closing or self.users or self._unsettled or self.session.is_used_through_dask()):
                is_closing = True
                with suppress(RuntimeError):  # the interpreter is exiting, which closes it too
                    threading.Thread(target=self._close_unused, name="teamster-shutdown", daemon=False).start()
            await asyncio.wait([stopped], timeout=user_code.STUCK_AFTER)
        try:
            self._abandon_all()
            await self.session.fetch_last_values(are_wanted=lambda: not self._is_exiting)
        finally:
            await self.session.close()

    # Ending

    def _close_unused(self) -> None:
        self.wait_for_tasks()  # and for callbacks that are due
        self.wait_for_values()
        self.close()

    def _refuse(self, error: BaseException | None) -> None:
        self._refusal = self._refusal or error or RuntimeError("cannot schedule new tasks after shutdown")

    def _abandon_all(self) -> None:
        for handler in list(self._unsettled):
            handler.abandon(self.loop.stopped.result())

    def refuse_new(self, cancel_waiting: bool) -> None:
        self._refuse(None)
        if cancel_waiting:
            for handler in list(self._unsettled):
                handler.cancel()

    def wait_for_tasks(self) -> None:
        """Also for the callbacks of their futures, and for the tasks that those submit."""
        while True:
            self._all_settled.clear()
            if self._unsettled:
                self._all_settled.wait(1)
                continue
            self.callback_thread.wait()
            if not self._unsettled:
                return

    def wait_for_values(self) -> None:
        """Until the driver has the large results that users still hold, also those that must be computed again."""

        async def fetch(scheduler: "Scheduler") -> None:
            await until(lambda: self._is_exiting or not scheduler.values.fetch_for_users(), interval=0.01)

        if self._collect_unused_futures():
            try:
                self.loop.wait_for(fetch)
            except Exception:
                if not self.has_ended:
                    raise

    def _collect_unused_futures(self) -> bool:
        """Free those that only a cycle holds, so as not to fetch their values. False if there are no values."""
        has_values = self.is_running and self.loop.is_open and bool(self.session.scheduler.values)
        if has_values and not self._is_exiting:
            gc.collect()
        return has_values

    def note_signal(self) -> None:
        """Unwinding cancels the calls of maps, views and pipelines before `close` could count them."""
        self._unfinished_at_signal = max(self._unfinished_at_signal, self._count_calls_to_cancel())

    def _count_calls_to_cancel(self) -> int:
        count = 0
        for handler in list(self._unsettled):
            # In a job that is kept, a target that has begun goes on and stores its result.
            chunk = handler.chunk if isinstance(handler, TaskHandle) and handler.running() else None
            if not (self.config.keep and chunk and chunk.info.key):
                count += handler.calls_wanted
        return count

    def close(self, error: BaseException | None = None, is_exiting: bool = False) -> None:
        """Cancel all tasks and jobs. `error` is what ends the run, for its record."""
        self._ended_by = self._ended_by or error  # a second Ctrl-C leaves the rest to the program's end
        self._is_exiting = is_exiting = self._is_exiting or is_exiting or isinstance(self._ended_by, SystemExit)
        self._collect_unused_futures()
        with shutdown.terminations_deferred():
            with self._lock:
                if not self.has_ended:
                    self._unfinished_at_close = self._count_calls_to_cancel()
                self.loop.stop(None)
            if self.is_started:
                self.loop.wait_until_ended()
            self._abandon_all()
            self.result_threads.close()
            self.callback_thread.close()
            cancelled = max(self._unfinished_at_close, self._unfinished_at_signal if is_exiting else 0)
            self.record.close(self._ended_by or self.loop.stopped.result(), cancelled, is_exiting)
            shutdown.unregister(self._at_exit)

    def _at_exit(self) -> None:
        try:
            if self.finish_at_exit:
                self.wait_for_tasks()
        finally:
            self.close(shutdown.uncaught_error(), is_exiting=True)
