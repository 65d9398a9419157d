"""The planner's rules, each on a state made by hand."""

import pytest

from teamster import Pool
from teamster.backends.base import JobStatus, NoAnswer
from teamster.fleet.jobs import LaterJobs
from teamster.fleet.planner import plan
from teamster.fleet.state import FleetState
from teamster.model.shape import Shape
from teamster.model.site import Limit, Site

pytestmark = pytest.mark.quick

A, B = Shape("a"), Shape("b")
NOW = 1000.0


def state_with(limit=None, max_array=None, max_jobs=None, **pool):
    site = Site(max_array=max_array, limits=(limit,) if limit else ())
    return FleetState("0" * 8, {"a": Pool(**pool), "b": Pool(queue="other")}, site, max_jobs)


def add(fleet, shape, count, state, since=NOW - 1):
    submission = fleet.open(shape, count, 0)
    fleet.accepted(submission, [job.token for job in submission.jobs], 0)
    for job in submission.jobs if state != "pending" else ():
        fleet.connected(job, job.id, since)
        job.idle_since = since if state == "idle" else None
    return list(submission.jobs)


def decide(fleet, wanted, held=(), now=NOW, later=None):
    for_tasks = [shape for shape in wanted if wanted[shape] and shape.pool not in held]
    fleet.set_targets(wanted, held, now, for_tasks, later or {})
    return plan(fleet, now)


def test_what_is_missing_goes_in_one_array_and_pending_jobs_are_supply():
    fleet = state_with()
    add(fleet, A, 3, "pending")
    assert decide(fleet, {A: 50}).submit == [(A, 47)]


def test_no_array_is_larger_than_the_site_allows():
    assert decide(state_with(max_array=5), {A: 12}).submit == [(A, 5)]


def test_only_scale_passes_the_default_max_jobs_and_nothing_passes_a_stated_one():
    assert decide(state_with(), {A: 500}).submit == [(A, 100)]
    assert decide(state_with(), {A: 500}, held=["a"]).submit == [(A, 500)]
    assert decide(state_with(max_jobs=7), {A: 500}, held=["a"]).submit == [(A, 7)]


def test_pools_share_a_limit_evenly_unless_one_wants_less():
    assert decide(state_with(Limit(10)), {A: 99, B: 99}).submit == [(A, 5), (B, 5)]
    assert decide(state_with(Limit(10)), {A: 99, B: 2}).submit == [(A, 8), (B, 2)]


def test_other_work_counts_against_a_limit_only_in_its_queues():
    fleet = state_with(Limit(4, queues=frozenset(["other"])))
    fleet.observe([JobStatus("1", "running", queue="other"), JobStatus("2", "running", queue="third")], NOW)
    decided = decide(fleet, {A: 9, B: 9})
    assert dict(decided.submit) == {A: 9, B: 3}
    assert decided.held_back == {B: "the site's limit of 4 jobs per user is reached, 1 of them by your other work"}


def test_a_limit_on_pending_jobs_leaves_running_ones_out():
    fleet = state_with(Limit(4, "pending"))
    add(fleet, A, 6, "busy")
    add(fleet, A, 1, "pending")
    assert decide(fleet, {A: 20}).submit == [(A, 3)]


def test_a_limit_on_arrays_does_not_bound_their_size():
    fleet = state_with(Limit(2, "arrays"))
    add(fleet, A, 1, "pending")
    assert decide(fleet, {A: 50, B: 50}).submit == [(B, 50)]


def test_shrinking_takes_the_newest_pending_jobs_and_then_the_longest_idle():
    fleet = state_with()
    add(fleet, A, 2, "busy")
    old, _ = add(fleet, A, 1, "idle", since=NOW - 9), add(fleet, A, 1, "idle")
    first, second = add(fleet, A, 2, "pending")
    decided = decide(fleet, {A: 5}, held=["a"])
    assert (decided.cancel, decided.drain) == ([second], [])
    decided = decide(fleet, {A: 3}, held=["a"])
    assert (decided.cancel, decided.drain) == ([second, first], old)


def test_an_idle_job_stays_for_its_idle_timeout_and_a_busy_one_for_ever():
    fleet = state_with(idle_timeout="30s")
    add(fleet, A, 1, "busy")
    idle = add(fleet, A, 1, "idle", since=NOW)
    assert decide(fleet, {}, now=NOW + 29).drain == []
    assert decide(fleet, {}, now=NOW + 9999).drain == idle


def test_pending_jobs_outlast_a_short_dip_in_demand():
    fleet = state_with()
    pending = add(fleet, A, 5, "pending")
    decide(fleet, {A: 5})
    assert decide(fleet, {}, now=NOW + 9).cancel == []
    assert decide(fleet, {}, now=NOW + 10).cancel == pending[::-1]


def test_one_idle_job_gives_way_to_a_pool_that_has_none():
    fleet = state_with(Limit(4))
    add(fleet, A, 2, "busy")
    idle = add(fleet, A, 2, "idle")
    (going,) = decide(fleet, {A: 2, B: 3}).drain
    assert going in idle
    fleet.drain(going, NOW)
    assert decide(fleet, {A: 2, B: 3}).drain == []


def test_jobs_that_have_idled_a_while_give_way_to_any_pool_that_is_short():
    fleet = state_with(Limit(6), idle_timeout="1h")
    add(fleet, A, 5, "idle", since=NOW - 20)
    add(fleet, B, 1, "busy")
    assert [job.shape for job in decide(fleet, {B: 4}).drain] == [A] * 3


def test_a_busy_pool_drains_a_job_for_one_that_has_none_but_keeps_its_last():
    for count, drained in ((2, 1), (1, 0)):
        fleet = state_with(Limit(count))
        add(fleet, A, count, "busy")
        decided = decide(fleet, {A: 9, B: 1})
        assert (len(decided.drain), decided.cancel) == (drained, [])


def test_nothing_gives_way_to_a_pool_without_tasks():
    fleet = state_with(Limit(2))
    add(fleet, A, 2, "idle")
    assert decide(fleet, {B: 1}, held=["b"]).drain == []


def test_under_a_limit_on_arrays_the_smallest_gives_way_whole():
    fleet = state_with(Limit(2, "arrays"))
    add(fleet, A, 30, "busy")
    small = add(fleet, A, 2, "busy")
    assert decide(fleet, {A: 99, B: 1}).drain == small


def test_a_job_that_hangs_on_its_way_out_is_not_waited_for():
    fleet = state_with(Limit(2))
    fleet.dismiss(add(fleet, A, 1, "idle")[0], NOW)
    idle = add(fleet, A, 1, "idle", since=NOW)
    assert decide(fleet, {A: 1, B: 1}, held=["a"]).drain == []
    assert decide(fleet, {A: 1, B: 1}, held=["a"], now=NOW + 600).drain == idle


def test_a_worker_that_spells_its_id_otherwise_is_no_stray():
    fleet = state_with()
    submission = fleet.open(A, 1, NOW)
    fleet.unanswered(submission, NoAnswer("timed out"), NOW)
    (job,) = submission.jobs
    fleet.connected(job, "17", NOW)
    fleet.observe([JobStatus("17;c2", "running", tag=submission.tag)], NOW)
    assert (job.id, job.state, fleet.strays) == ("17;c2", "running", [])


def test_jobs_for_later_tasks_get_only_the_room_that_ready_ones_leave():
    fleet, later = state_with(Limit(10)), {B: LaterJobs(order=8)}
    assert decide(fleet, {A: 7}, later=later).submit == [(A, 7)]
    add(fleet, A, 7, "pending")
    assert decide(fleet, {A: 7}, later=later).submit == [(B, 3)]


def test_no_job_is_ordered_ahead_into_room_that_ready_tasks_are_about_to_take():
    fleet = state_with(max_jobs=10)
    fleet.failed_to_start(A, "a broken node", NOW)
    assert decide(fleet, {A: 10}, later={B: LaterJobs(order=8)}).submit == []


@pytest.mark.parametrize("limits", [{"max_jobs": 10}, {"limit": Limit(10)}, {"limit": Limit(10, "pending")}])
def test_jobs_that_were_ordered_ahead_give_their_places_to_ready_tasks(limits):
    fleet, later = state_with(**limits), {B: LaterJobs(order=8, keep=8)}
    add(fleet, A, 2, "pending")
    early = add(fleet, B, 8, "pending")
    assert decide(fleet, {A: 2}, later=later).cancel == []
    decided = decide(fleet, {A: 5}, later=later)
    assert (decided.cancel, decided.submit) == (early[:-4:-1], [])


def test_an_idle_timeout_of_a_job_takes_the_place_of_its_pools():
    fleet = state_with()
    held, timed_out = add(fleet, A, 2, "idle", since=NOW - 100)
    released, _ = add(fleet, A, 2, "idle")
    fleet.set_idle_timeout(held, 500)
    fleet.set_idle_timeout(released, 0)
    assert set(decide(fleet, {}).drain) == {released, timed_out}
