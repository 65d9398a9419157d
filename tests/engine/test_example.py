import shutil

import pytest

from support import ROOT, python


@pytest.mark.slurm
def test_the_bag_is_counted_on_one_queue_and_compared_on_the_other(slurm):
    for name in ("similar.py", "teamster.toml"):
        shutil.copy(ROOT / "examples/dask_queues" / name, ".")
    done = python("similar.py", env={"TEAMSTER_BACKEND": "slurm"})
    assert "counted on cpu and compared on bigmem" in done.stdout and "bz2 and lzma" in done.stdout
    assert done.stderr == "" and slurm.queue() == {}
