import json
import shutil

import pytest

from support import ROOT, teamster


@pytest.mark.slurm
def test_only_the_largest_model_goes_to_the_large_memory_queue(slurm):
    for name in ("pipeline.py", "models.py", "teamster.toml"):
        shutil.copy(ROOT / "examples/sweep" / name, ".")
    teamster("run", "--backend", "slurm")
    assert json.loads(teamster("read", "best", "--json").stdout)["test"] > 0.95
    (journal,) = slurm.folder.glob(".teamster/runs/*/journal.jsonl")
    batches = [event for event in map(json.loads, journal.read_text().splitlines()) if event["event"] == "BatchStarted"]
    assert [batch["label"] for batch in batches if batch["pool"] == "big"] == ["polynomial[2]"]
    assert slurm.queue() == {}
