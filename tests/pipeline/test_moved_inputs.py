"""What users are told about raw data that is missing or has moved."""

import os

import pytest

import teamster as tm
from teamster.pipeline import maintenance

from support import write
from support.pipelines import run

pytestmark = pytest.mark.quick

SHAPES = {
    "sheet": lambda folder: tm.each({name: tm.File(f"{folder}/{name}.fq") for name in "AB"}),
    "list": lambda folder: tm.each([tm.File(f"{folder}/{name}.fq") for name in "AB"]),
    "one": lambda folder: tm.File(f"{folder}/A.fq"),
}


def define(argument, **settings):
    pipeline = tm.Pipeline()
    pipeline.add("report", len, pipeline.add("align", tm.File.read_text, argument).using(**settings))
    return pipeline


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_moved_and_archived_data_come_with_remedies_that_work(shape):
    write("raw/A.fq", "a"), write("raw/B.fq", "b")
    run(define(shape("raw")))
    os.rename("raw", "new")
    pipeline = define(shape("new"))
    assert "moved from `raw` to `new`" in pipeline.why("align") and "teamster accept align" in pipeline.why("align")
    maintenance.accept(pipeline, ["align"])
    assert run(pipeline) == []

    os.remove("new/A.fq")
    with pytest.raises(tm.PipelineFailed, match=r'the input `new/A.fq` does not exist.*rerun="never"'):
        run(pipeline)
    assert run(define(shape("new"), rerun="never")) == []


def test_a_typo_in_a_sheet_that_a_target_reads_is_called_an_input():
    pipeline = tm.Pipeline()
    pipeline.add("sheet", lambda: {"B": tm.File("Bb.fq")})
    with pytest.raises(tm.PipelineFailed, match=r"Bb\.fq.*If it is an input, as from a sample sheet"):
        run(pipeline)
