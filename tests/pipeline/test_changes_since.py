"""What `why` says of changes that outdate nothing."""

import sys

import pytest

import teamster as tm
from teamster.pipeline.remote import provenance as in_slot

from support import write
from support.pipelines import run

pytestmark = pytest.mark.quick


def only(name):
    (result,) = tm.provenance(name).results
    return result


def import_gadget():
    __import__("gadget")


def test_why_tells_of_changed_packages(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    write(folder / "gadget.py", "")
    write(folder / "Fine_Gadget-1.0.dist-info" / "RECORD", "gadget.py,,\n")
    monkeypatch.syspath_prepend(folder)
    for name, value in vars(in_slot.Placements()).items():
        monkeypatch.setattr(in_slot.placements, name, value)
    pipeline = tm.Pipeline()
    pipeline.add("uses", import_gadget)
    run(pipeline)
    del sys.modules["gadget"]
    assert only("uses").packages["fine-gadget"] == "1.0" and not pipeline.why("uses").changed_since
    (folder / "Fine_Gadget-1.0.dist-info").rename(folder / "Fine_Gadget-2.0.dist-info")
    assert pipeline.why("uses").state == "current"
    assert "the package fine-gadget was 1.0, and is now 2.0" in pipeline.why("uses")


def test_why_tells_of_a_pools_setup_and_env():
    def configure(version, backend="slurm"):
        write("teamster.toml", f'backend = "{backend}"\n[pools.cpu]\nsetup = ["load {version}"]\nenv.V = "{version}"\n')

    pipeline = tm.Pipeline()
    pipeline.add("one", int)
    configure("v1")
    run(pipeline, pool="cpu")
    assert (only("one").setup, only("one").env, pipeline.why("one").changed_since) == (["load v1"], {"V": "v1"}, [])
    configure("v2")
    assert pipeline.why("one").changed_since == [
        "the `setup` of pool `cpu` was `load v1`, and is now `load v2`",
        "V in the `env` of pool `cpu` was 'v1', and is now 'v2'",
    ]
    pipeline.add("two", int)
    run(pipeline, pool="cpu", backend="local")
    assert only("two").setup == []
    assert "on `local`, without the `setup` and `env` of pool `cpu`" in pipeline.why("two")
