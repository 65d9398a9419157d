"""Dividing the variables that name GPUs."""

import pytest

from teamster.model.gpus import CUDA, HIP, LEVEL_ZERO, OPENCL, ROCR, VisibleGpus

pytestmark = pytest.mark.quick
SLURM_DEFAULT = dict.fromkeys((CUDA, ROCR, OPENCL, LEVEL_ZERO), "0,1")


@pytest.mark.parametrize(
    ("given", "is_amd", "ids", "for_last"),
    [
        ({CUDA: "GPU-a, GPU-b"}, False, ["GPU-a", "GPU-b"], {CUDA: "GPU-b"}),
        ({ROCR: "2,3"}, False, ["2", "3"], {ROCR: "3"}),
        ({HIP: "2,3"}, True, ["2", "3"], {HIP: "3"}),
        ({OPENCL: "2,3"}, True, ["2", "3"], {OPENCL: "3"}),
        ({LEVEL_ZERO: "0.0,0.1"}, False, ["0.0", "0.1"], {LEVEL_ZERO: "0.1"}),
        ({ROCR: "4,5,6", HIP: "2,1"}, False, ["6", "5"], {ROCR: "5", HIP: "0"}),
        ({ROCR: "2,3", OPENCL: "2,3"}, False, ["2", "3"], {ROCR: "3", OPENCL: "0"}),
        ({CUDA: "GPU-a,GPU-b", OPENCL: "4,5"}, False, ["GPU-a", "GPU-b"], {CUDA: "GPU-b", OPENCL: "5"}),
        (SLURM_DEFAULT, False, ["0", "1"], {CUDA: "1", OPENCL: "1", LEVEL_ZERO: "1"}),
        (SLURM_DEFAULT, True, ["0", "1"], {ROCR: "1", CUDA: "0", OPENCL: "0", LEVEL_ZERO: "1"}),
    ],
)
def test_a_task_sees_only_its_share(given, is_amd, ids, for_last):
    visible = VisibleGpus(given, is_amd)
    assert visible.ids == ids
    assert visible.variables_for(ids[-1:]) == for_last
    # A worker takes its share of the job's first, and divides that again.
    of_worker = VisibleGpus(given | visible.variables_for(ids[::-1]), is_amd)
    assert of_worker.ids == ids[::-1]
    assert of_worker.variables_for(ids[-1:]) == for_last


def test_a_task_without_gpus_sees_none():
    assert VisibleGpus({}).variables_for([]) == {CUDA: ""}
    hidden = VisibleGpus(SLURM_DEFAULT).variables_for([])
    assert hidden == {CUDA: "", ROCR: "", OPENCL: "", LEVEL_ZERO: "-1"}
    assert VisibleGpus(hidden).ids == []
