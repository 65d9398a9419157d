"""How much of what a job was given its worker uses."""

import os
from pathlib import Path
from unittest import mock

import pytest

import teamster as tm
from teamster.backends.local import Local
from teamster.backends.slurm import Slurm
from teamster.fleet.requests import JobRequestFactory
from teamster.model.fields import Gpus
from teamster.model.pool import ExactPool
from teamster.model.shape import Shape
from teamster.model.units import MIB
from teamster.protocol.messages import Grant
from teamster.worker.granted import grant_for

pytestmark = pytest.mark.quick

NODE = {"SLURM_CPUS_ON_NODE": "8", "SLURM_MEM_PER_CPU": "100", "CUDA_VISIBLE_DEVICES": "0,1,2"}


def grant(variables, pool=None, backend=Slurm, **shape):
    spec = JobRequestFactory(backend({}), Path()).spec(pool or tm.Pool(), Shape("p", **shape))
    with mock.patch.dict(os.environ, variables, clear=True):
        return grant_for(spec)


def test_a_worker_takes_the_cores_memory_and_gpus_that_it_was_given():
    assert grant(NODE, memory=100 * MIB, gpus=Gpus(1)) == Grant(8, 800 * MIB, 3)
    assert grant(NODE) == grant({"NCPUS": "8", "PBS_JOBID": "1"}) == Grant(8, None, 0)
    assert grant({"NSLOTS": "8", "NHOSTS": "1"}, memory=100 * MIB) == Grant(8, 100 * MIB, 0)


def test_it_stays_within_the_bounds_of_its_pool():
    pool = tm.Pool(max_cores=4, max_memory="300MB", max_gpus=2)
    assert grant(NODE, pool, memory=100 * MIB, gpus=Gpus(1)) == Grant(4, 300 * MIB, 2)
    assert grant(NODE, tm.Pool(max_cores=1)) is None


@pytest.mark.parametrize(
    "job", [{"pool": ExactPool()}, {"backend": Local}, {"dedicated": True}, {"nodes": 2}, {"processes": 2, "cores": 2}]
)
def test_other_kinds_of_job_keep_their_size(job):
    assert grant(NODE, **job) is None


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_CPUS_ON_NODE": "2"},  # the second thread of one core
        {"NCPUS": "8"},
        {"NSLOTS": "8", "NHOSTS": "2"},
        {"LSB_DJOB_NUMPROC": "8", "LSB_MCPU_HOSTS": "a 1 b 7"},
    ],
)
def test_only_further_cores_of_this_node_count(variables):
    assert grant(variables) is None
