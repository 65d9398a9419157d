from types import SimpleNamespace

import pytest

from teamster import Pool
from teamster.model.resources import Resources
from teamster.model.routing import Router
from teamster.model.site import Site
from teamster.model.units import GIB
from teamster.protocol.messages import CallInfo
from teamster.scheduler.retries import MAX_LOSSES, MAX_UNEXPLAINED_LOSSES, Diagnosis, decide_retry
from teamster.scheduler.routes import Routes

pytestmark = pytest.mark.quick

HOUR = 3600
POOLS = {"short": Pool(memory="4GB", walltime="1h"), "long": Pool(memory="24GB", walltime="3h")}


def remedy(cause, task=None, progressed=False, losses=0, failures=0, blameless=False, seconds=1.0, **facts):
    chunk = SimpleNamespace(resources=task or Resources(), losses=losses, failures=failures, info=CallInfo("f"))
    death = Diagnosis(cause, "", blameless, "short", "1", "node", seconds, **facts)
    return decide_retry(chunk, death, progressed, Routes(Router(POOLS, Site(), 0), None).stretch)


def test_memory_doubles_through_the_pools_until_none_is_large_enough():
    task, tried = Resources(memory=2 * GIB), []
    while (found := remedy("memory", task)).resources:
        task = found.resources
        tried.append(task.memory // GIB)
    assert tried == [4, 8, 16, 24] and "No pool has more than 24GB" in found.message


def test_memory_skips_sizes_that_the_task_has_already_passed():
    assert remedy("memory", Resources(memory=GIB), peak_memory=3 * GIB).resources.memory == 4 * GIB
    assert remedy("memory", reserved=GIB).resources.memory == 2 * GIB


def test_a_task_killed_for_anothers_memory_runs_again_as_it_was():
    task = Resources(memory=GIB, grow=False)
    assert remedy("memory", task, blameless=True).resources == task
    assert remedy("memory", task).resources is None


def test_walltime_means_a_fresh_job_then_a_longer_one_then_an_error():
    assert remedy("walltime", seconds=600).resources.duration == 1200
    assert remedy("walltime", seconds=3400, whole_job=HOUR).resources.duration == 2 * HOUR
    assert remedy("walltime", seconds=7000, whole_job=2 * HOUR).resources.duration == 3 * HOUR
    assert remedy("walltime", seconds=10_000, whole_job=3 * HOUR).resources is None


def test_a_task_that_makes_progress_goes_on_through_any_number_of_jobs():
    for cause in ("walltime", "preempted"):
        assert remedy(cause, progressed=True, losses=100, blameless=True, whole_job=3 * HOUR).resources == Resources()


@pytest.mark.parametrize(
    ("cause", "bound"),
    [("preempted", MAX_LOSSES), ("node", MAX_LOSSES), ("cancelled", MAX_LOSSES), ("unknown", MAX_UNEXPLAINED_LOSSES)],
)
def test_losses_cost_no_retry_but_are_bounded(cause, bound):
    again = remedy(cause, losses=bound - 1, blameless=True)
    assert (again.resources, again.counts_as) == (Resources(), "loss")
    assert remedy(cause, losses=bound, blameless=True).resources is None


@pytest.mark.parametrize("cause", ["crash", "timeout"])
def test_a_tasks_own_fault_costs_a_retry(cause):
    assert remedy(cause).resources is None
    assert remedy(cause, Resources(retries=1)).counts_as == "failure"
    assert remedy(cause, Resources(retries=1), failures=1).resources is None
