"""One account of a worker, for Teamster's tasks and plain Dask tasks."""

import pytest

from teamster.model.fields import Gpus
from teamster.model.shape import Shape
from teamster.protocol.messages import Share
from teamster.scheduler import capacity as module
from teamster.scheduler.capacity import Capacity

pytestmark = pytest.mark.quick

CORE, GPU, LICENCE = Share(1, None, 0), Share(1, None, 1), Share(1, None, 0, (("licence", 1),))


@pytest.fixture
def capacity():
    return Capacity(Shape("p", cores=4, gpus=Gpus(2), tags=(("licence", 1),)))


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(module.time, "monotonic", lambda: now[0])
    return now


def test_each_reservation_gets_devices_of_its_own_and_an_orphan_keeps_those_that_it_has(capacity):
    orphan = capacity.reserve(Share(1, None, 1, devices=(1,)))
    assert capacity.reserve(GPU).devices == (0,) and not capacity.has_room(GPU)
    capacity.release(orphan)
    assert capacity.reserve(GPU).devices == (1,)


def test_plain_tasks_hold_all_devices_together(capacity):
    ours = capacity.reserve(GPU)
    assert capacity.has_room(GPU) and not capacity.has_room(GPU, "plain")
    capacity.release(ours)
    plain = capacity.reserve(GPU, "plain")
    assert capacity.has_room(GPU, "plain") and not capacity.has_room(GPU) and capacity.has_room(CORE)
    capacity.release(plain, "plain")
    assert capacity.has_room(GPU)


@pytest.mark.parametrize("share", [LICENCE, Share(3, None, 0)])
@pytest.mark.parametrize(("first", "second"), [("ours", "plain"), ("plain", "ours")])
def test_cores_and_tags_are_counted_once_for_both_kinds(capacity, share, first, second):
    assert capacity.has_room(share, second)
    capacity.reserve(share, first)
    assert not capacity.has_room(share, second)


@pytest.mark.parametrize("order", [("ours", "plain"), ("plain", "ours")])
def test_endless_streams_of_both_kinds_take_turns(capacity, clock, order):
    running, started = [], {"ours": 0, "plain": 0}
    for _ in range(200):
        clock[0] += module.TURN / 4
        if running:
            capacity.release(*running.pop(0))
        for kind in order:
            while capacity.has_room(GPU, kind) and len(running) < 2:
                running.append((capacity.reserve(GPU, kind), kind))
                started[kind] += 1
            capacity.set_waiting(GPU, kind)
        assert len({kind for _, kind in running}) == 1
    assert min(started.values()) > 50


def test_a_task_that_waits_for_a_gpu_holds_up_no_task_that_needs_only_a_core(capacity, clock):
    capacity.reserve(GPU)
    capacity.set_waiting(GPU, "plain")
    clock[0] += 2 * module.TURN
    assert capacity.has_room(CORE) and not capacity.has_room(GPU)
    capacity.set_waiting(None, "plain")
    assert capacity.has_room(GPU)
