import asyncio
import os
import socket
import time

import pytest

from teamster import Pool, TeamsterError
from teamster.fleet import leases
from teamster.fleet.ownership import OwnedRuns
from teamster.journal.folder import RunFolder
from teamster.journal.lease import EXPIRY, Holder
from teamster.model.config import Config
from teamster.protocol import run_files
from teamster.store.layout import Layout
from teamster.store.lease import StoreLease

from support.simulation import simulate

pytestmark = pytest.mark.quick

HOST, NO_PID = socket.gethostname(), 2**22 + 1


@pytest.mark.parametrize(
    ("place", "age", "is_live"),
    [
        (Holder.this_process().place, 0, False),
        (HOST, 0, False),  # as the first release wrote it
        (f"{HOST}+container", 0, True),
        (f"{HOST}+container", EXPIRY + 5, False),
        ("login2.example", 0, True),
        ("login2.example", EXPIRY + 5, False),
    ],
    ids=["here", "released", "container", "silent container", "elsewhere", "silent elsewhere"],
)
@pytest.mark.parametrize("skew", [0, 3600, -3600])
def test_a_missing_pid_counts_only_in_our_own_process_table(tmp_path, monkeypatch, place, age, is_live, skew):
    (layout := Layout.under(tmp_path)).create()
    with StoreLease(layout):
        store = next(layout.path.glob("lease.*")).name.split(".")[4]
    of_run, of_store = tmp_path / f"lease.{NO_PID}.5.{place}", layout.path / f"lease.00.{NO_PID}.5.{store}.{place}"
    now = time.time()
    for lease in (of_run, of_store):
        lease.touch()
        os.utime(lease, (now - age, now - age))
    monkeypatch.setattr(time, "time", lambda: now + skew)
    monkeypatch.setattr(time, "sleep", lambda _: None)

    assert leases.is_live(of_run) == is_live
    if is_live:
        with pytest.raises(TeamsterError, match="another run holds the store"):
            StoreLease(layout).__enter__()
    else:
        with StoreLease(layout):
            assert not of_store.exists()


def test_a_driver_that_has_lost_its_lease_stops_and_leaves_the_files_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(run_files, "HEARTBEAT", 0)
    folder = RunFolder.create(tmp_path)
    runs = OwnedRuns(Config(tmp_path, tmp_path), folder)
    runs.begin()
    folder.keys.mkdir()
    theirs = next(folder.path.glob("lease.*")).rename(folder.path / "lease.7.7.login2")
    with pytest.raises(TeamsterError, match="leaves the jobs alone"):
        asyncio.run(runs.keep())
    runs.write_contact(closed=True)
    runs.release(jobs_are_gone=True)
    assert theirs.exists() and folder.keys.exists()
    assert not run_files.load(folder.contact, run_files.Contact).closed


def test_a_driver_that_has_lost_its_lease_cancels_nothing():
    async def story(world):
        world.site.habits.queue_delay = (999, 999)
        world.scale(2, "p")
        await world.until(lambda: world.site.queue)
        (world.site.ours()[0].request.log_folder.parent / "lease.7.7.login2").touch()

    world = simulate(story, {"p": Pool(cores=1)})
    assert len(world.site.queue) == 2 and not world.site.calls["cancel"] and not world.is_empty
