"""The script's functions in a task's own process pool, a target's initializer, and errors that name the cause."""

import os
import pickle
import threading

import pytest

import teamster as tm
from teamster.tasks.serialization import References, pack

from support import python, write

POOLS = """
import dataclasses, multiprocessing, threading, teamster as tm
OFFSET = LOCK = None
@dataclasses.dataclass
class Point:
    x: int
def set_offset(offset):
    global OFFSET
    OFFSET = offset
def moved(point):
    return Point(point.x + OFFSET)
def has_lock(_):
    return LOCK is not None
def work():
    global LOCK
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(1, set_offset, (10,)) as pool:
            assert pool.map_async(moved, [Point(1), Point(2)], 1).get(100) == [Point(11), Point(12)], method
    LOCK = threading.Lock()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.map_async(has_lock, [0]).get(100)
with tm.Cluster("local") as cluster:
    print(cluster.submit(work).result())
"""

PIPELINE = """
import glob, teamster as tm
MODEL = None
def load():
    global MODEL
    MODEL = "first " + "".join(open(path).read() for path in sorted(glob.glob("weights/*")))
def predict():
    return MODEL
pipeline = tm.Pipeline()
pipeline.add("with_model", predict).using(initializer=load)
pipeline.add("without", predict)
"""


def test_a_process_pool_in_a_task_runs_the_scripts_functions_with_every_start_method():
    write("script.py", POOLS)
    assert python("script.py").stdout == "[True]\n"


def test_a_reducer_that_is_registered_with_multiprocessing_is_used_for_a_scripts_class_too(cluster):
    def round_trip():
        from multiprocessing.reduction import ForkingPickler

        kind = type("Kind", (type,), {})
        ForkingPickler.register(kind, lambda value: (str, ("reduced",)))
        return pickle.loads(ForkingPickler.dumps(kind("Model", (), {"__module__": "__main__"})))

    assert cluster.submit(round_trip).result() == "reduced"


def test_a_target_is_outdated_by_its_initializers_code_and_by_what_that_read():
    write("teamster.toml", 'backend = "local"')
    write("pipeline.py", PIPELINE)
    os.mkdir("weights")
    check = """
from pipeline import pipeline as p
import teamster as tm
with tm.Cluster() as cluster:
    for name, weights in ("a1", "a2", "b3"):
        open(f"weights/{name}", "w").write(weights)
        p.run(cluster=cluster)
        print(p.read("with_model"), p.read("without"))
    print(p.why("with_model"))
"""
    output = python("-c", check).stdout
    assert output.startswith("first 1 None\nfirst 2 None\nfirst 23 None\n") and "up to date" in output
    write("pipeline.py", PIPELINE.replace("first", "second"))
    why = python("-c", "from pipeline import pipeline as p; print(p.why('with_model'))").stdout
    assert "is outdated" in why and "load" in why


@pytest.mark.quick
def test_a_pickling_error_names_the_variable():
    settings = {"size": 1, "lock": threading.Lock()}

    def helper():
        return settings

    with pytest.raises(TypeError) as caught:
        pack(lambda: helper(), References([], [], set()), "Something")
    assert caught.value.__notes__[-1] == "It is `settings['lock']` (a lock), which helper() uses."


@pytest.mark.quick
def test_a_scripts_cached_function_travels_by_value():
    script = {"__name__": "__main__"}
    exec("import functools\n@functools.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)", script)
    fib = pickle.loads(pack(script["fib"], References([], [], set()), "Something"))
    assert fib(20) == 6765 and fib.cache_info().misses == 21


def test_a_cluster_as_an_argument_points_to_other_ways():
    with tm.Cluster("local") as cluster, pytest.raises(TypeError, match=r"tm\.flatten.*plain Dask") as caught:
        cluster.submit(print, 1, cluster)
    assert caught.value.__notes__[-1] == "It is `args[1]` (a Cluster)."


@pytest.mark.quick
def test_other_tools_names_for_a_queue_point_to_a_pools():
    for make in (tm.task, tm.Cluster):
        with pytest.raises(tm.ConfigError, match="a pool's `queue`"):
            make(slurm_partition="gpu")
    with pytest.raises(tm.ConfigError, match="did you mean 'queue'"):
        tm.Pool(slurm_partition="gpu")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("key", "value", "advice"),
    [("timeout_min", 60, "'duration'"), ("nodes", 2, "'ranks'"), ("checkpoint", True, r"tm.context\(\).directory")],
)
def test_submitits_settings_point_to_ours(key, value, advice):
    with pytest.raises(tm.ConfigError, match=advice):
        tm.task(**{key: value})
