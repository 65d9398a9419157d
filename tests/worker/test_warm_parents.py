"""Fresh slots that are forked from a parent which has done their imports."""

import asyncio
import importlib
import itertools
import os
import random
import signal
import sys
import threading
import time
import warnings
from pathlib import Path

import psutil
import pytest

import teamster as tm
from teamster.worker.leftovers import is_alive
from teamster.worker.slot_starter import marked
from teamster.worker.warm import parent_process, parents
from teamster.worker.warm.plan import Conditions, Step

from support import PATIENCE, wait_until, write

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="slots are forked only on Linux"),
    pytest.mark.xdist_group("warm"),
]
SLOW = f"import os, time\ntime.sleep({parents.WORTHWHILE})\n"
_numbers = itertools.count()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return tmp_path_factory.mktemp("environment") / "site-packages"


@pytest.fixture(scope="module")
def cluster(installed, tmp_path_factory):
    write(installed / "xarray" / "__init__.py", "")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(installed), os.environ.get("PYTHONPATH")])))
        patch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
        patch.syspath_prepend(installed)
        with tm.Cluster("local", site={"cores": 2, "memory": "4GB"}, directory=installed.parent) as cluster:
            cluster.supervisor = cluster.submit(os.getppid).result()
            yield cluster


@pytest.fixture
def install(installed, cluster):
    def install(source="", package="xarray"):
        """A module that is slow to import, by default in a stand-in for a known package. Returns its name."""
        name = f"{package}.slow{next(_numbers)}"
        write(installed / f"{name.replace('.', '/')}.py", SLOW + source)
        importlib.invalidate_caches()
        return name

    return install


def in_turn(cluster, function, arguments, **resources):
    """For each call, whether its slot was forked, and its result."""

    def call(argument):
        return os.getppid(), function(argument)

    call.__name__ = call.__qualname__ = f"task{next(_numbers)}"
    view = cluster.using(**resources or {"fresh": True})
    outcomes = (view.submit(call, argument).result(PATIENCE) for argument in arguments)
    return ((parent != cluster.supervisor, value) for parent, value in outcomes)


def test_later_tasks_are_forked_and_cannot_tell(cluster, install):
    name = install("import warnings\nwarnings.filterwarnings('ignore', 'old')\nos.environ['SET'] = '1'\nCALLS = []\n")

    def look(_):
        before = name in sys.modules, os.environ.get("SET")
        calls = importlib.import_module(name).CALLS
        calls.append(1)
        handlers = [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGCHLD)]
        own = (
            os.getpgrp() == os.getpid() == threading.main_thread().native_id,
            len(os.listdir("/proc/self/fd")),
            handlers,
        )
        return before, os.environ["SET"], calls, warnings.filters[0][1].pattern, own

    forked, seen = zip(*in_turn(cluster, look, range(3)), strict=True)
    assert forked == (False, True, True)
    assert seen[0][:4] == ((False, None), "1", [1], "old")
    assert seen[0] == seen[1] == seen[2]


def test_scikit_learn_is_imported_ahead_with_several_threads_and_each_task_draws_its_own_numbers(cluster):
    def draw(_):
        import numpy as np
        import sklearn.utils
        import threadpoolctl
        from scipy.stats import norm

        square = np.ones((300, 300))
        assert (square @ square).sum() == 300**3
        assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} <= {1, 2}
        return random.random(), sklearn.utils.check_random_state(None).rand(), norm.rvs()

    forked, numbers = zip(*in_turn(cluster, draw, range(3), fresh=True, cores=2), strict=True)
    assert forked == (False, True, True)
    assert len(set(itertools.chain(*numbers))) == 9


@pytest.mark.parametrize(
    "source",
    [
        "import threading\nthreading.Thread(target=time.sleep, args=(99,), daemon=True).start()",
        "from ctypes import *\nc = CDLL(None)\nc.pthread_create(byref(c_long()), None, c.pause, None)\ndel c",
        "import socket\nPAIR = socket.socketpair()",
        "import mmap\nSHARED = mmap.mmap(-1, 8)",
        "import random\nrandom.seed(0)",
        "open('settings', 'a').close()",
        "print('hello')",
    ],
    ids=["thread", "C thread", "socket", "memory", "seed", "file", "output"],
)
def test_a_package_whose_import_cannot_be_shared_is_imported_by_each_task(cluster, install, source):
    name = install(source)
    assert [forked for forked, _ in in_turn(cluster, lambda _: bool(__import__(name)), range(2))] == [False, False]


def test_a_package_sees_the_variables_that_its_task_has_set(cluster, install):
    name = install("FLAVOR = os.environ.get('FLAVOR')")

    def taste(flavor):
        if flavor:
            os.environ["FLAVOR"] = flavor
        return importlib.import_module(name).FLAVOR, tm.context().attempt

    seen = list(in_turn(cluster, taste, ["sour", None, None, "sweet"]))
    first = seen[0][1][1]
    assert seen == [(False, ("sour", first)), (False, (None, first)), (True, (None, first)), (True, ("sweet", first))]


def test_an_unknown_package_is_imported_by_each_task_also_where_later_ones_are_imported_ahead(cluster, install):
    unknown, known = install("import functools\npid = functools.cache(os.getpid)\npid()", "other"), install()

    def has_own_pid(_):
        module, _ = importlib.import_module(unknown), importlib.import_module(known)
        return module.pid() == os.getpid()

    assert list(in_turn(cluster, has_own_pid, range(2))) == [(False, True), (True, True)]


def test_a_generator_that_is_made_on_import_keeps_a_fixed_seed_and_shares_no_other(cluster, install):
    name = install("from numpy.random import default_rng\nGENERATORS = default_rng(), default_rng(1)")

    def draw(_):
        return [generator.random() for generator in importlib.import_module(name).GENERATORS]

    forked, drawn = zip(*in_turn(cluster, draw, range(3)), strict=True)
    assert forked == (False, True, True)
    assert [len(set(numbers)) for numbers in zip(*drawn, strict=True)] == [3, 1]


def test_a_forked_slot_writes_what_compiled_code_has_buffered(cluster, install):
    name = install("import pyarrow")

    def leave_open(number):
        module = importlib.import_module(name)
        module.kept = module.pyarrow.output_stream(f"{number}.txt", buffer_size=100)
        module.kept.write(b"yes")

    assert [forked for forked, _ in in_turn(cluster, leave_open, range(2))] == [False, True]
    assert Path("0.txt").read_text() == Path("1.txt").read_text() == "yes"


def test_a_task_that_sets_a_variable_for_compiled_code_moves_to_a_new_process(cluster, install):
    name = install("import numpy\nTHREADS = os.environ['OMP_NUM_THREADS']")

    def threads(number):
        if number:
            os.environ["OMP_NUM_THREADS"] = number
        return importlib.import_module(name).THREADS

    seen = list(in_turn(cluster, threads, [None, None, "2", None]))
    assert seen == [(False, "1"), (True, "1"), (False, "2"), (False, "1")]


def test_gpu_tasks_are_forked_and_their_packages_see_their_own_device(cluster, install):
    name = install("DEVICES = os.environ['CUDA_VISIBLE_DEVICES']")

    def devices(_):
        return os.getppid(), importlib.import_module(name).DEVICES, tm.context().gpus

    seen = list(cluster.using(gpus=1).map(devices, range(6)))
    assert all([device] == own for _, device, own in seen)
    assert any(parent != cluster.supervisor for parent, _, _ in seen)


def test_a_package_that_is_upgraded_is_imported_anew(cluster, install, installed):
    name = install("VERSION = 1")
    calls = in_turn(cluster, lambda _: importlib.import_module(name).VERSION, range(3))
    assert [next(calls), next(calls)] == [(False, 1), (True, 1)]
    write(installed / f"{name.replace('.', '/')}.py", SLOW + "VERSION = 20")
    assert next(calls) == (False, 20)


def test_a_forked_slot_ends_as_any_does(cluster, install):
    name = install()

    def end(how):
        sys.modules["json"].left_open = open(f"{how}.txt", "w")  # noqa: SIM115
        sys.modules["json"].left_open.write(str(os.getppid()))
        importlib.import_module(name)
        if how == "daemon" and (daemon := os.fork()) == 0:
            os.setsid()
            time.sleep(2 * PATIENCE)
        if how == "exit":
            os._exit(7)
        if how == "signal":
            os.kill(os.getpid(), signal.SIGUSR1)
        return daemon if how == "daemon" else None

    view = cluster.using(fresh=True)
    view.submit(end, "first").result()
    daemon = view.submit(end, "daemon").result()
    assert int(Path("daemon.txt").read_text()) != cluster.supervisor
    wait_until(lambda: not psutil.pid_exists(daemon) or not is_alive(psutil.Process(daemon)))
    with pytest.raises(tm.TaskDied, match="exited with status 7"):
        view.submit(end, "exit").result()
    with pytest.raises(tm.TaskDied, match="SIGUSR1"):
        view.submit(end, "signal").result()


def test_a_task_outlives_its_parent(cluster, install):
    name = install()

    def orphan(kills):
        importlib.import_module(name)
        if kills:
            os.kill(parent := os.getppid(), signal.SIGKILL)
            while os.getppid() == parent:
                time.sleep(0.01)
        return "done"

    assert list(in_turn(cluster, orphan, [False, True, False])) == [(False, "done"), (True, "done"), (True, "done")]


def test_targets_are_forked_and_keep_their_seeds_and_their_own_modules(cluster, monkeypatch):
    module = "steps_with_pandas"
    source = """
        import os, random
        import pandas
        def draw(_):
            import numpy
            import teamster as tm
            seed = tm.context().seed
            return os.getppid(), numpy.random.rand() == numpy.random.RandomState(seed).rand()
        """
    write(Path(f"{module}.py"), source)
    monkeypatch.syspath_prepend(".")
    pipeline = tm.Pipeline()
    pipeline.add("draws", importlib.import_module(module).draw, tm.each(range(5))).using(fresh=True)
    pipeline.run(cluster=cluster)
    drawn = pipeline.read("draws")
    assert all(is_seeded for _, is_seeded in drawn)
    assert any(parent != cluster.supervisor for parent, _ in drawn)


def test_an_idle_parent_leaves(monkeypatch):
    async def wait_for_its_end():
        parent = parent_process.ParentProcess([Step("json", Conditions.now(), 0.0)], marked(os.environ))
        await asyncio.wait_for(asyncio.shield(parent.life), PATIENCE)
        return parent

    monkeypatch.setattr(parent_process, "IDLE_TIMEOUT", 0.01)
    assert asyncio.run(wait_for_its_end()).refusal is None


def test_a_parent_gives_way_to_a_task_that_needs_the_memory(install):
    name = install()

    def fill(megabytes):
        importlib.import_module(name)
        parent, held = psutil.Process(os.getppid()), b"x" * megabytes * 2**20
        while held and "-I" not in parent.cmdline():
            time.sleep(0.01)
        return parent.pid

    with tm.Cluster("local", site={"cores": 1, "memory": "600MB"}) as small:
        pids = [small.using(fresh=True).submit(fill, size).result(PATIENCE) for size in (0, 400, 0)]
    assert pids[0] == pids[2] != pids[1]
