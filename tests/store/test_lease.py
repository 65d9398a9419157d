import os
import shutil
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import teamster as tm
from teamster.journal.lease import EXPIRY
from teamster.store import lease
from teamster.store.index import Store
from teamster.store.layout import Layout
from teamster.store.records import TrackedFile

from support import wait_until

HOLD = """
import pathlib, sys
from teamster.store.index import Store
from teamster.store.layout import Layout
with Store.leased(Layout.under(pathlib.Path())):
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def layout():
    (layout := Layout.under(Path())).create()
    return layout


def test_a_second_run_is_refused_by_host_and_pid_until_the_holder_is_dead(layout):
    with subprocess.Popen([sys.executable, "-c", HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(tm.TeamsterError, match=f"pid {holder.pid} on host {socket.gethostname()}"):
            lease.StoreLease(layout).__enter__()
        assert Store(layout).names("manifest") == []
        with lease.StoreLease(Layout(shutil.copytree(layout.path, Path("copy").absolute()), Path())):
            assert len(list(Path("copy").glob("lease.*"))) == 1
        holder.kill()
    with lease.StoreLease(layout):
        assert len(list(layout.path.glob("lease.*"))) == 1
    assert not list(layout.path.glob("lease.*"))


def test_a_holder_on_another_host_is_dead_once_its_heartbeat_stops(layout):
    (theirs := layout.path / "lease.00.4711.5.00.login2.example").touch()
    with pytest.raises(tm.TeamsterError, match=r"pid 4711 on host login2\.example.*runs out in"):
        lease.StoreLease(layout).__enter__()
    os.utime(theirs, (0, time.time() - EXPIRY - 5))
    with lease.StoreLease(layout):
        assert not theirs.exists()


def test_a_holder_keeps_its_heartbeat_going(layout, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.01)
    with lease.StoreLease(layout):
        [mine] = layout.path.glob("lease.*")
        os.utime(mine, (0, 0))
        assert wait_until(lambda: mine.stat().st_mtime)


def test_a_holder_that_lost_its_lease_writes_no_more(layout):
    with pytest.raises(tm.TeamsterError, match="no longer holds"), Store.leased(layout) as store:
        next(layout.path.glob("lease.*")).unlink()
        store.note_file(TrackedFile(b"a"))
    assert not Store(layout).files()


def test_two_never_hold_it_at_once(layout):
    holders = []

    def contend(_):
        try:
            with lease.StoreLease(layout):
                holders.append(None)
                time.sleep(0.01)
                together = len(holders)
                holders.pop()
                return together
        except tm.TeamsterError:
            return 0

    with ThreadPoolExecutor(6) as threads:
        assert max(threads.map(contend, range(24))) == 1
