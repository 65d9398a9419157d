"""Which waiting calls a job is offered first."""

from types import SimpleNamespace

from teamster.model.resources import Resources
from teamster.model.routing import Route
from teamster.model.shape import Shape
from teamster.tasks.ready import ReadyQueue
from teamster.tasks.work import Work
from teamster.worker.messages import CallInfo


def test_among_equals_a_fitted_job_takes_the_tasks_that_it_was_fitted_to():
    ready, small, large = ReadyQueue(), Shape("p", memory=1), Shape("p", memory=8)
    for serial, (name, shape, priority) in enumerate([("small", small, 0), ("large", large, 0), ("urgent", small, 1)]):
        task = Resources(memory=shape.memory, priority=priority)
        work = Work(SimpleNamespace(identity=name, snapshot=None), [()], task, CallInfo(name), None, serial)
        ready.push(ready.line_for(work, Route(task, (shape,))), work)
    assert [line.group for line in ready.in_order_for(large)] == ["urgent", "large", "small"]
    assert [line.group for line in ready.in_order_for(small)] == ["urgent", "small"]
