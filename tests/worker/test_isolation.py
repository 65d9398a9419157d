"""What one task does to its process must not reach the next."""

import decimal
import gc
import io
import logging
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

import teamster as tm
from teamster.values.wire import NeedsNewSlot

from support import wait_until


def settings():
    print("a line", flush=True)
    print("a line", file=sys.stderr)
    os.umask(umask := os.umask(0))
    return {
        "timers": [signal.getitimer(timer) for timer in (signal.ITIMER_REAL, signal.ITIMER_PROF)],
        "handlers": [repr(signal.getsignal(number)) for number in (signal.SIGTERM, signal.SIGCHLD, signal.SIGPIPE)],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "streams": [(stream.name, stream.closed) for stream in (sys.stdin, sys.stdout, sys.stderr)],
        "files": [os.fstat(descriptor).st_ino for descriptor in (0, 1, 2)],
        "folders": (os.getcwd(), tempfile.gettempdir()),
        "umask": umask,
        "variables": (os.environ.get("PATH"), os.environ.get("LEFT"), tm.shell("echo ${LEFT-}"), time.tzname),
        "limits": (resource.getrlimit(resource.RLIMIT_NOFILE), sys.getrecursionlimit(), os.nice(0)),
        "cpus": os.sched_getaffinity(0),
        "python": (sys.path, sys.argv, repr(sys.gettrace()), repr(sys.getprofile()), gc.isenabled()),
        "libraries": (socket.getdefaulttimeout(), warnings.filters[0][0]),
        "logging": (len(logging.root.handlers), logging.root.level),
        "decimals": decimal.Decimal(2) / 3,
        "start method": multiprocessing.get_start_method(allow_none=True),
    }


def log_to_a_file():
    with open(os.devnull, "w") as sys.stdout:
        print("x")


def leave_a_blocked_signal():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    signal.raise_signal(signal.SIGUSR1)


def change_the_time_zone():
    os.environ["TZ"] = "XYZ-3"
    time.tzset()


def start_a_timer():
    timer = threading.Timer(100, os.abort)
    timer.daemon = True
    timer.start()


def change_and_fail():
    os.environ["LEFT"] = "1"
    raise ValueError


UNDONE = {
    "alarm": lambda: signal.alarm(100),
    "cpu timer": lambda: signal.setitimer(signal.ITIMER_PROF, 100, 100),
    "handlers": lambda: [signal.signal(number, signal.SIG_IGN) for number in (signal.SIGTERM, signal.SIGCHLD)],
    "blocked signal": leave_a_blocked_signal,
    "closed replacement of stdout": log_to_a_file,
    "no stderr": lambda: setattr(sys, "stderr", None),
    "redirected descriptor": lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 1),
    "closed descriptors": lambda: os.closerange(0, 3),
    "folder": lambda: os.chdir("/"),
    "umask": lambda: os.umask(0o777),
    "new variable": lambda: os.environ.update(LEFT="1"),
    "no variables": lambda: os.environ.clear(),
    "replaced environ": lambda: setattr(os, "environ", {}),
    "time zone": change_the_time_zone,
    "soft limit": lambda: resource.setrlimit(
        resource.RLIMIT_NOFILE, (4, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    ),
    "recursion limit": lambda: sys.setrecursionlimit(60),
    "affinity": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]),
    "path": lambda: sys.path.insert(0, "/elsewhere"),
    "argv": lambda: sys.argv.append("--flag"),
    "tracing": lambda: (sys.settrace(lambda *_: None), sys.setprofile(lambda *_: None)),
    "collector": lambda: gc.disable(),
    "socket timeout": lambda: socket.setdefaulttimeout(1),
    "warnings": lambda: warnings.simplefilter("error"),
    "temporary folder": lambda: setattr(tempfile, "tempdir", "/missing"),
    "logging": lambda: logging.basicConfig(filename=os.devnull, level=logging.DEBUG),
    "start method": lambda: multiprocessing.set_start_method("spawn"),
    "decimals": lambda: decimal.setcontext(decimal.Context(prec=3, rounding=decimal.ROUND_DOWN)),
    "failure": change_and_fail,
    "idle thread pool": lambda: vars(sys).setdefault("threads", ThreadPoolExecutor(1)).submit(int).result(),
}
NEED_A_NEW_SLOT = {
    "closed stdout": lambda: sys.stdout.close(),
    "detached stdout": lambda: setattr(sys, "stdout", io.TextIOWrapper(sys.stdout.detach())),
    "priority": lambda: os.nice(1),
    "timer thread": start_a_timer,
    "own thread": lambda: threading.Thread(target=lambda: time.sleep(100), daemon=True).start(),
}


@pytest.mark.parametrize("kind", [*UNDONE, *NEED_A_NEW_SLOT])
def test_the_next_task_starts_as_the_last_one_did(one_slot, kind):
    def harm():
        (UNDONE | NEED_A_NEW_SLOT)[kind]()

    before, slot = one_slot.submit(settings).result(), one_slot.submit(os.getpid).result()
    assert isinstance(one_slot.submit(harm).exception(), ValueError if kind == "failure" else type(None))
    assert one_slot.submit(settings).result() == before
    assert (one_slot.submit(os.getpid).result() == slot) == (kind in UNDONE)


def test_calls_of_one_map_do_not_harm_each_other(one_slot):
    def call(number):
        found = os.environ.get("LEFT"), os.getcwd()
        if number in (57, 5_000):
            os.environ["LEFT"] = "1"
        if number in (57, 10_000):
            os.chdir("/")
        if number in (300, 20_000):
            sys.stdout.close()
        return number, found, sys.stdout.closed and number not in (300, 20_000)

    home = one_slot.submit(os.getcwd).result()
    assert list(one_slot.map(call, range(21_000))) == [(number, (None, home), False) for number in range(21_000)]


@pytest.mark.parametrize(
    ("in_child", "status"),
    [(lambda: "child", 0), (lambda: b"x" * 2**23, 0), (lambda: 1 / 0, 1), (lambda: sys.exit(3), 3)],
)
def test_a_forked_child_that_leaves_the_task_just_ends(one_slot, in_child, status):
    def fork(number):
        if number != 1:
            return number
        if child := os.fork():
            return "parent", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return in_child()

    assert list(one_slot.map(fork, range(4))) == [0, ("parent", status), 2, 3]
    assert isinstance(one_slot.submit(int, "text").exception(), ValueError)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "start",
    [
        lambda: subprocess.Popen(["/bin/sleep", "100"], start_new_session=True, env={}).pid,
        lambda: int(tm.shell("setsid sleep 100 >/dev/null 2>&1 & echo $!")),
        lambda: int(tm.shell("env -i /bin/sleep 100 >/dev/null 2>&1 & echo $!")),
    ],
)
def test_a_process_that_a_task_leaves_has_ended_with_it(one_slot, start):
    assert has_ended(one_slot.submit(start).result())


@pytest.mark.parametrize("launcher", ["", "setsid", "setsid -f"])
def test_a_process_that_one_of_many_short_commands_leaves_has_ended_with_it(one_slot, launcher):
    leave = f"{launcher} bash -c 'echo $$; exec sleep 100 >&- 2>&-' &"
    *_, pid = one_slot.map(tm.shell, ["true"] * 5 + [leave])
    wait_until(lambda: has_ended(int(pid)))


def test_a_batch_job_that_a_task_submitted_is_not_taken_for_its_daemon(one_slot):
    job = one_slot.submit(tm.shell, "SLURM_JOB_ID=other setsid sleep 100 >/dev/null 2>&1 & sleep 0.1; echo $!")
    process = psutil.Process(int(job.result()))
    assert one_slot.submit(os._exit, 1).exception().cause == "crash"
    assert not has_ended(process.pid)
    process.kill()


def test_a_librarys_process_pool_is_kept(one_slot):
    def use_pool():
        if not hasattr(sys, "pool"):
            sys.pool = multiprocessing.get_context("fork").Pool(1)
        return sys.pool.apply(os.getpid)

    assert one_slot.submit(use_pool).result() == one_slot.submit(use_pool).result()


def test_a_call_can_ask_for_a_new_slot_once(one_slot):
    def needs_a_new_slot(always):
        if always or hasattr(sys, "used"):
            raise NeedsNewSlot("it has been used")
        return tm.context().attempt

    one_slot.submit(lambda: setattr(sys, "used", True)).result()
    assert one_slot.submit(needs_a_new_slot, False).result() == 1
    assert isinstance(one_slot.submit(needs_a_new_slot, True).exception(), NeedsNewSlot)


def test_the_effects_of_the_initializer_and_of_imports_stay(tmp_path):
    Path("lazy_library.py").write_text(
        "import os, signal, sys, threading, time\n"
        "os.environ['BY_IMPORT'] = 'yes'\n"
        "sys.path.append('/by/import')\n"
        "signal.signal(signal.SIGUSR1, signal.SIG_IGN)\n"
        "threading.Thread(target=lambda: time.sleep(100), daemon=True).start()\n"
    )

    def initializer():
        os.environ["BY_INITIALIZER"] = "yes"
        os.umask(0o027)
        sys.server = subprocess.Popen(["sleep", "100"], start_new_session=True)

    def first():
        os.environ.update(BY_TASK="yes", BY_INITIALIZER="no")
        sys.path.insert(0, str(tmp_path))
        __import__("lazy_library")
        os.umask(0)
        return os.getpid(), sys.server.pid

    def second():
        variables = {name: value for name, value in os.environ.items() if name.startswith("BY_")}
        paths = sys.path[-1], sys.path[0] == str(tmp_path)
        return os.getpid(), variables, paths, signal.getsignal(signal.SIGUSR1), os.umask(0), sys.server.poll()

    with tm.Cluster("local", site={"cores": 1}, initializer=initializer) as cluster:
        slot, server = cluster.submit(first).result()
        variables = {"BY_INITIALIZER": "yes", "BY_IMPORT": "yes"}
        assert cluster.submit(second).result() == (slot, variables, ("/by/import", False), signal.SIG_IGN, 0o027, None)
    wait_until(lambda: has_ended(server))


def test_idle_slots_give_up_their_memory_before_a_task_needs_it(tmp_path):
    def hold(name):
        sys.held = b"x" * 120 * 2**20
        (tmp_path / f"{name}.ready").touch()
        wait_until(lambda: len(list(tmp_path.glob("*.ready"))) == 2)
        return os.getpid()

    def living(slots):
        return [pid for pid in slots if not has_ended(pid)]

    with tm.Cluster("local", site={"cores": 3, "memory": "600MB"}) as cluster:
        holders = [cluster.using(memory="200MB").submit(hold, name) for name in "ab"]
        slots = [holder.result() for holder in holders]
        assert cluster.using(memory="100MB").submit(living, slots).result() == slots
        assert cluster.using(memory="550MB", fresh=True).submit(living, slots).result() == []
