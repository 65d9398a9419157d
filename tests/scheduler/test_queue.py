"""Which waiting calls a job is offered first, and how many."""

from types import SimpleNamespace

import pytest

from teamster.model.resources import Resources
from teamster.model.routing import Route
from teamster.model.shape import Shape
from teamster.protocol.messages import CallInfo
from teamster.scheduler import placement
from teamster.scheduler.chunks import TaskChunk
from teamster.scheduler.queue import ReadyQueues, TaskQueue, Timing

pytestmark = pytest.mark.quick


def test_among_equals_a_fitted_job_takes_the_tasks_that_it_was_fitted_to():
    ready, small, large = ReadyQueues(), Shape("p", memory=1), Shape("p", memory=8)
    for serial, (name, shape, priority) in enumerate([("small", small, 0), ("large", large, 0), ("urgent", small, 1)]):
        task = Resources(memory=shape.memory, priority=priority)
        chunk = TaskChunk(SimpleNamespace(identity=name, snapshot=None), [()], task, CallInfo(name), None, serial)
        ready.push(ready.create(chunk, Route(task, (shape,))), chunk)
    assert [queue.group for queue in ready.in_order_for(large)] == ["urgent", "large", "small"]
    assert [queue.group for queue in ready.in_order_for(small)] == ["urgent", "small"]


@pytest.mark.parametrize(("waiting", "calls"), [(10_000, 64), (128, 32), (16, 6), (4, 2)])
def test_batches_grow_with_the_backlog_but_a_stall_is_noticed_as_soon(waiting, calls):
    queue = TaskQueue("f", "f", Route(Resources(), ()), Timing(recent=1 / 64), 0, waiting=waiting)
    assert placement.batch_size(queue, slots=2) == calls
    timeouts = placement.timeouts(queue, slots=2)
    assert timeouts.in_all > calls / 64 and timeouts.stalled == pytest.approx(0.15)


def test_a_cancelled_call_leaves_its_own_queue_though_a_retry_of_its_function_waits_in_another():
    ready, task, info = ReadyQueues(), Resources(), CallInfo("f")
    function = SimpleNamespace(identity="f", snapshot=None)
    cancelled, other = (TaskChunk(function, [()], task, info, None, serial) for serial in (1, 2))
    retried = TaskChunk(function, [()], task, info, None, 0, rank=0.0)
    first, second = (ready.create(chunk, Route(task, (Shape("p"),))) for chunk in (cancelled, retried))
    for queue, chunk in ((first, cancelled), (first, other), (second, retried)):
        ready.push(queue, chunk)
    ready.remove(cancelled)
    assert (first.waiting, second.waiting) == (1, 1)
