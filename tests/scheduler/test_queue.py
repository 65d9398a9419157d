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
        work = TaskChunk(SimpleNamespace(identity=name, snapshot=None), [()], task, CallInfo(name), None, serial)
        ready.push(ready.line_for(work, Route(task, (shape,))), work)
    assert [line.group for line in ready.in_order_for(large)] == ["urgent", "large", "small"]
    assert [line.group for line in ready.in_order_for(small)] == ["urgent", "small"]


@pytest.mark.parametrize(("waiting", "calls"), [(10_000, 64), (128, 32), (16, 6), (4, 2)])
def test_batches_grow_with_the_backlog_but_a_stall_is_noticed_as_soon(waiting, calls):
    line = TaskQueue("f", "f", Route(Resources(), ()), None, Timing(recent=1 / 64), 0, waiting=waiting)
    assert placement.batch_size(line, lanes=2) == calls
    patience = placement.patience(line, lanes=2)
    assert patience.in_all > calls / 64 and patience.stalled == pytest.approx(0.15)
