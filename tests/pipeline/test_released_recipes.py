"""Results of release 0.1.0, whose fingerprints missed some edits, stay current until there is such an edit."""

import functools
from pathlib import Path

import pytest
from msgspec.structs import replace

import teamster as tm
from teamster.fingerprint import Fingerprinter
from teamster.pipeline import maintenance
from teamster.pipeline.plan import context
from teamster.pipeline.remote import build
from teamster.store.index import Store

from support.fingerprints import loaded
from support.pipelines import layout_of, run

pytestmark = pytest.mark.quick

SCRIPT = """
import dataclasses, teamster as tm
@dataclasses.dataclass(frozen=True)
class Row:
    a: {kind}
def make(n): return Row(n)
def use(row): return row.a
pipeline = tm.Pipeline()
pipeline.add("used", use, pipeline.add("made", make, {n}))
pipeline.add("total", len, pipeline.add("each", use, tm.each({{Row(1): Row(2)}})))
"""


def built(source, **fields):
    with loaded(".", {"pipeline.py": source.format(**fields)}) as script:
        return run(script.pipeline)


@pytest.fixture
def as_the_release(monkeypatch):
    def build_old(source, **fields):
        with monkeypatch.context() as patch:
            patch.setattr(context, "Fingerprinter", functools.partial(Fingerprinter, as_released=True))
            patch.setattr(build, "_revision_of", lambda names: 0)
            built(source, **fields)
        with Store.leased(layout_of(tm.Pipeline(root=Path.cwd()))) as store:
            for key in map(bytes.fromhex, store.names("recipe")):
                store.set_recipe(key, replace(store.recipe(key), stands_for=None))

    return build_old


def test_they_stay_current_and_an_edit_that_the_release_missed_counts(as_the_release):
    as_the_release(SCRIPT, kind="int", n=2)
    as_the_release(SCRIPT, kind="int", n=1)
    assert built(SCRIPT, kind="int", n=1) == []
    assert {"made", "used", "each[Row(a=1)]"} <= set(built(SCRIPT, kind="float", n=1))
    assert "made" in built(SCRIPT, kind="float", n=2), "the release's result for 2 was made with int"
    assert built(SCRIPT, kind="int", n=1) == []


def test_an_edit_that_removes_what_the_release_missed_counts_and_survives_clean(as_the_release):
    source = "import teamster as tm\nclass C:\n {body}\npipeline = tm.Pipeline()\npipeline.add('t', dir, C)"
    as_the_release(source, body="__units__ = ['m']")
    assert built(source, body="__units__ = ['m']") == []
    assert built(source, body="pass") == ["t"]
    with loaded(".", {"pipeline.py": source.format(body="pass")}) as script:
        maintenance.clean(layout_of(script.pipeline), script.pipeline, delete=True)
    assert built(source, body="pass") == []
