"""Stores that earlier versions wrote stay readable, and up to date."""

import shutil
from pathlib import Path

import pytest

from teamster.store.layout import FORMAT

from support import python

FIXTURES = Path(__file__).parent / "fixtures"
CHECK = """
import teamster as tm
from teamster.pipeline.remote.seeds import seed_of
from pipeline import pipeline
from steps import Table

assert tm.read("inputs") == [tm.File("data/a.txt"), tm.File("data/b.txt")]
assert tm.read("tables[data/b.txt]") == Table(tm.File("data/b.txt"), [3, 4, 5])
assert tm.read("scaled") == {("data/a.txt", "double"): [2, 4], ("data/b.txt", "double"): [6, 8, 10]}
assert tm.read("report").read_text() == "2 lists"
assert tm.read("blobs")["file"] == b"x" * 1100
assert tm.read("sizes") == {"record": 1, "segment": 200, "file": 1100}
assert tm.read("text") == "own"
assert tm.read("seed") == seed_of("seed", b"")
assert "a warning" in pipeline.why("report")
assert pipeline.outdated() == [], pipeline.why(pipeline.outdated()[0])
pipeline.run()
assert tm.read("orphan") == 1
"""


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_a_released_store_opens_and_nothing_in_it_is_outdated(version, tmp_path):
    shutil.copytree(FIXTURES / "project", tmp_path, dirs_exist_ok=True)
    shutil.copytree(FIXTURES / f"format-{version}", ".teamster/store")
    python("-c", CHECK)
