"""The joblib backend."""

import os
import subprocess
import sys
import threading

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed, parallel_config

import teamster as tm

from support import wait_until, write
from support.tasks import hold, is_running


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with tm.Cluster("local", site={"cores": 2, "memory": "4GB"}, directory=tmp_path_factory.mktemp("joblib")) as shared:
        yield shared


@pytest.mark.parametrize(
    "imports", ["joblib, teamster", "teamster, sys; assert 'joblib' not in sys.modules; import joblib"]
)
def test_the_backend_is_found_whichever_is_imported_first(imports):
    subprocess.run([sys.executable, "-c", f"import {imports}; joblib.parallel_config('teamster', cores=2)"], check=True)


def test_calls_get_their_resources_and_all_cores_means_the_tasks(cluster):
    @tm.task(cores=2)
    def look():
        return tm.context().cores, tm.context().memory, joblib.effective_n_jobs(-1)

    with parallel_config(backend="teamster", cluster=cluster, memory="1GB"):
        assert Parallel()([delayed(look)()]) == [(2, 2**30, min(2, joblib.cpu_count()))]
        assert Parallel()(delayed(pow)(n, 2) for n in range(600)) == [n**2 for n in range(600)]
    assert cluster.submit(joblib.effective_n_jobs, -1).result() == 1


def test_a_large_array_is_pickled_once_and_each_call_has_its_own_copy(cluster):
    pickled = []

    class Counted(np.ndarray):
        def __reduce_ex__(self, protocol):
            pickled.append(self.shape)
            return np.asarray(self).__reduce_ex__(protocol)

    def spoil(data, amount):
        data["x"] += amount
        return data["x"].sum()

    array = np.zeros(100_000).view(Counted)
    with parallel_config(backend="teamster", cluster=cluster), Parallel() as parallel:
        assert parallel(delayed(spoil)({"x": array}, n) for n in range(8)) == [n * 100_000 for n in range(8)]
        assert len(pickled) == 1
        array += 1
        assert parallel([delayed(spoil)({"x": array}, 0)]) == [100_000]


def test_a_failure_is_raised_and_stops_the_other_calls(cluster, tmp_path):
    started = tmp_path / "started"

    def fail():
        wait_until(lambda: started.exists() and started.read_text())
        raise ValueError("no good")

    with parallel_config(backend="teamster", cluster=cluster), pytest.raises(ValueError, match="no good"):
        Parallel()([delayed(hold)(started, tmp_path / "never"), delayed(fail)()])
    wait_until(lambda: not is_running(int(started.read_text())))


def test_a_late_argument_that_cannot_be_pickled_is_an_error_and_no_hang(cluster):
    with parallel_config(backend="teamster", cluster=cluster), pytest.raises(TypeError, match="pickle"):
        Parallel(n_jobs=2)(delayed(bool)(value) for value in [*range(10), threading.Lock()])


@pytest.mark.quick
def test_what_cannot_be_honoured_is_refused_or_told():
    for settings, problem in [({"memroy": "1GB"}, "memory"), ({"ranks": 2}, "ranks"), ({"cluster": "a"}, "tm.Cluster")]:
        with pytest.raises(tm.ConfigError, match=problem):
            parallel_config(backend="teamster", **settings)
    with parallel_config(backend="teamster", cores=2), pytest.warns(tm.TeamsterWarning, match="n_jobs=1"):
        assert Parallel(n_jobs=1)([delayed(os.getpid)()]) == [os.getpid()]


@pytest.mark.slurm
def test_a_grid_search_waits_for_a_slow_queue_and_scores_as_in_one_process(slurm, tmp_path):
    from sklearn.datasets import make_classification
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def scores():
        return list(GridSearchCV(SVC(), {"C": [0.1, 1, 10]}, cv=3).fit(*data).cv_results_["mean_test_score"])

    data = make_classification(300, 20, random_state=0)
    slurm.replace("sbatch", 'exec "$real" --begin=now+3 "$@"')
    pool = '[pools.cpu]\nqueue = "cpu"\ncores = 1\nmemory = "1GB"\nmax_jobs = 1\n'
    write(tmp_path / "teamster.toml", f'backend = "slurm"\n{pool}')
    with parallel_config(backend="teamster", memory="500MB"):
        on_slurm = scores()
    assert slurm.calls("sbatch")
    assert on_slurm == scores()
    (journal,) = tmp_path.glob(".teamster/runs/*/journal.jsonl")
    wait_until(lambda: '"outcome":"finished"' in journal.read_text())  # the backend's own cluster closes
    wait_until(lambda: not slurm.queue())
