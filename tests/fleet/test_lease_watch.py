"""When a driver may take a silent worker's tasks for ended."""

import asyncio
import errno

import pytest

from teamster.fleet.lease_watch import LeaseWatch
from teamster.protocol import run_files
from teamster.protocol.worker_lease import LeaseTimes, WorkerRecord, revocation_file

pytestmark = pytest.mark.quick
TIMES = LeaseTimes()


def record(**fields):
    return WorkerRecord(job="tm-a-1.0", job_id="7", node="c1", reconnect_timeout=300, **fields)


@pytest.fixture
def watch(tmp_path):
    return LeaseWatch(tmp_path / "w.worker.json", TIMES, renewed=0.0)


def test_a_lease_that_is_not_revoked_never_runs_out(watch):
    assert not watch.observe(None, 10**6, 10**6)


def test_a_revoked_lease_is_waited_out_from_its_last_renewal_of_either_kind(watch):
    watch.revoked(330)
    watch.renewed(100)
    assert not watch.observe(None, 100 + TIMES.term, 100 + TIMES.term)
    assert not watch.observe(record(renewals=2), 500, 500)
    assert not watch.observe(record(renewals=2), 500 + TIMES.term, 500 + TIMES.term)
    assert not watch.observe(record(renewals=2), 501, 10**4), "a read that hung may tell of the time when it began"
    assert watch.observe(record(renewals=2), 861, 861)


def test_the_workers_own_word_ends_the_wait(watch):
    assert watch.observe(record(ended=True), 1, 1)


def test_a_folder_that_fails_proves_nothing(tmp_path, monkeypatch):
    watch = LeaseWatch(tmp_path / "w.worker.json", LeaseTimes(1e-6), renewed=0.0)

    def fail(*arguments):
        raise OSError(errno.ESTALE, "Stale file handle")

    with monkeypatch.context() as patch:
        patch.setattr(run_files, "load", fail)
        assert not asyncio.run(watch.has_ended(revoke=True)) and not asyncio.run(watch.has_ended(revoke=True))
    assert revocation_file(watch.record_file).exists()
    assert asyncio.run(watch.has_ended(revoke=True))
