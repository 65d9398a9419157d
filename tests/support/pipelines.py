"""A stand-in for the cluster, for what a real one cannot show: every order of events, and no cost per run.

Calls go through the real pickles, builder and store, in this process, one each time that the run waits.
"""

import pickle
import queue
import random
from concurrent.futures import Future
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import cloudpickle

from teamster.model.resources import DRIVER_POOL
from teamster.pipeline.definition import graph_of
from teamster.pipeline.plan.selection import select
from teamster.pipeline.run import loop
from teamster.protocol.task_folders import new_attempt_id, output_folder, remove_folder
from teamster.store.projects import layout_for, leased_store
from teamster.worker.context import Context, acting_as


class Killed(BaseException):
    """The driver dies without a chance to write anything."""


class _Call(Future):
    def withdraw(self):
        self.cancel()

    abort = withdraw


class Bench:
    """`before_call(bench)` may raise, or change things. `choose` picks the next among the waiting calls."""

    def __init__(self, seed=None, before_call=None, choose=None, pool=DRIVER_POOL, **settings):
        self.pool = pool
        self.settings = settings
        self.before_call = before_call
        self.choose = choose or (random.Random(seed).choice if seed is not None else lambda calls: calls[0])
        self.events = []
        self.expected = []
        self.journal = SimpleNamespace(write=self.events.append, write_all=self.events.extend)
        self.waiting = []
        self.ran = []

    def run(self, pipeline, *names, errors=None, first=None):
        """Returns the names of the branches that were called, sorted."""
        self.config = graph_of(pipeline).config(self.settings)
        self.pools, self.folder = self.config.pools, SimpleNamespace(name="bench")
        self.backend = SimpleNamespace(name=self.config.backend, one_job=self.config.backend == "local")
        self.waiting, self.ran = [], []
        bench = self

        class Inbox(queue.Queue):
            def get(self, block=True, timeout=None):
                if block and self.empty() and bench.waiting:
                    bench.run_one()
                return super().get(block, timeout)

        # Only the run's own queue is replaced: a task's thread pool has one too.
        queues = SimpleNamespace(SimpleQueue=Inbox, Empty=queue.Empty)
        with mock.patch.object(loop, "queue", queues), leased_store(self.config) as store:
            graph = graph_of(pipeline)
            loop.run_on(
                self, graph, select(graph, [getattr(name, "name", name) for name in names], first), store, errors
            )
        return self.built

    @property
    def built(self):
        return sorted(call.info.label for call in self.ran if call.info.label)

    @property
    def notices(self):
        return [event.text for event in self.events if hasattr(event, "text")]

    def run_one(self):
        if self.before_call:
            self.before_call(self)
        self.waiting = [call for call in self.waiting if not call.done()]
        if not self.waiting:
            return
        self.waiting.remove(call := self.choose(self.waiting))
        self.ran.append(call)
        call.set_running_or_notify_cancel()
        directory = call.info.directory or "."
        output = output_folder(directory, new_attempt_id())
        context = Context(pool=self.pool, _seed=call.info.seed or 0, _directory=directory, _output=output)
        try:
            with acting_as(lambda: context, f"slot{len(self.ran) % 3}"):
                result = pickle.loads(call.code)(*call.args)
        except Exception as error:
            remove_folder(output)
            call.set_exception(error)
        else:
            call.set_result(result)

    def prepare(self, function, isolated=False):
        return cloudpickle.dumps(function)

    def submitting_together(self):
        return nullcontext()

    def check(self, resources, what):
        pass

    def interrupt_batches(self):
        pass

    def expect(self, owner, stages, is_alone=False):
        self.expected.append(stages)

    def submit(self, code, args, resources, info, on_done, subject=None):
        call = _Call()
        call.code, call.args, call.info, call.resources = code, args, info, resources
        call.add_done_callback(on_done)
        self.waiting.append(call)
        return call


def run(pipeline, *names, errors=None, first=None, **options):
    return Bench(**options).run(pipeline, *names, errors=errors, first=first)


def layout_of(pipeline):
    return layout_for(graph_of(pipeline).config())


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())
