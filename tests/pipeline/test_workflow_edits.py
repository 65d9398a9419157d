"""A workflow with temporary and published files stays true through random edits, failures, partial runs and cleans."""

import random
from contextlib import suppress
from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline import maintenance
from teamster.pipeline.run import loop, publish, temporary_files

from support import write
from support.pipelines import Killed, files_in, layout_of, run

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::teamster.TeamsterWarning")]


def saved(name, text, folder):
    return tm.File(write(getattr(tm.context(), folder) / name, text))


def align(text, folder):
    if text == "corrupt":
        raise ValueError(text)
    return {"bam": saved("lane.bam", text, folder), "size": len(text)}


def merge(bams, folder):
    return saved("merged.bam", "".join(bam.read_text() for bam in bams.values()), folder)


def check(bam, sizes, least):
    if sum(sizes.values()) < least:
        raise tm.Skip("too few reads")
    return bam


def split(bam, folder):
    return {letter: saved(f"{letter}.bed", letter, folder) for letter in sorted(set(bam.read_text()))}


def call(region, bam):
    return f"{region.read_text()}{bam.read_text().count(region.read_text())}"


def concat(calls, folder):
    return saved("calls.vcf", " ".join(calls.values()), folder)


def define(lanes, least, versions, folder, mode):
    pipeline = tm.Pipeline()

    def add(function, *args, **settings):
        name = function.__name__
        return pipeline.add(name, function, *args).using(version=versions.get(name, 0), **settings)

    aligned = add(align, tm.each(lanes), folder, temporary=True)
    merged = add(merge, tm.group(aligned.pick("bam"), by=0), folder, temporary=True)
    passed = add(check, tm.each(merged), tm.group(aligned.pick("size"), by=0), least)
    regions = add(split, tm.each(passed), folder, temporary=True)
    calls = add(call, tm.flatten(regions), tm.each(passed))
    add(concat, tm.group(calls, by=0), folder).publish("results/{key}", mode=mode)
    return pipeline


def expected(lanes, least):
    files = {}
    for sample in {sample for sample, _ in lanes}:
        texts = [text for key, text in lanes.items() if key[0] == sample]
        reads = "".join(texts)
        if "corrupt" not in texts and len(reads) >= least:
            files[sample] = " ".join(f"{letter}{reads.count(letter)}" for letter in sorted(set(reads)))
    return files


def published():
    return {path.name: path.read_text() for path in Path("results").glob("*")}


@pytest.mark.parametrize("seed", range(8))
def test_published_files_equal_a_plain_evaluation(seed, monkeypatch):
    for module, name in [(loop, "_TICK_SECONDS"), *((m, "_REST_BETWEEN_PASSES") for m in (publish, temporary_files))]:
        monkeypatch.setattr(module, name, 0)
    chance = random.Random(seed)
    folder, mode = chance.choice(["output", "directory"]), chance.choice(["link", "copy", "symlink"])
    lanes, least, versions = {("A", 1): "ac", ("A", 2): "c", ("B", 1): "ca"}, 1, {}

    def maybe_die(bench):
        if chance.random() < 0.25:
            raise Killed

    for step in range(6):
        edit = chance.choice(["lane", "lane", "drop", "least", "version"])
        if edit == "lane":
            lanes[chance.choice("AB"), chance.randint(1, 3)] = chance.choice(["a", "cc", "gca", "corrupt"])
        elif edit == "drop" and len(lanes) > 1:
            del lanes[chance.choice(list(lanes))]
        elif edit == "least":
            least = chance.randint(1, 4)
        else:
            versions[chance.choice(["align", "merge", "check", "split", "call", "concat"])] = chance.randint(0, 2)
        pipeline = define(lanes, least, versions, folder, mode)

        before = chance.choice(["nothing", "first", "target", "kill", "stop", "clean"])
        with suppress(Killed, tm.PipelineFailed):
            if before in ("first", "target"):
                run(pipeline, chance.choice(["merge", "call", "concat"]), first=1 if before == "first" else None)
            elif before in ("kill", "stop"):
                run(pipeline, seed=step, before_call=maybe_die if before == "kill" else None)
        if chance.random() < 0.3:
            maintenance.clean(layout_of(pipeline), pipeline, True)

        try:
            run(pipeline, errors="continue", seed=seed + step)
        except tm.PipelineFailed as failed:
            assert all(isinstance(error, ValueError) for error in failed.failures.values())
            # A file stays after a failure if it is the only copy.
            assert expected(lanes, least).items() <= published().items()
        else:
            assert published() == expected(lanes, least)
            assert run(pipeline) == []
            maintenance.clean(layout_of(pipeline), pipeline, True)
            assert published() == expected(lanes, least)
            assert {path.suffix for path in files_in(layout_of(pipeline).work)} <= {".vcf"}
            assert run(pipeline) == []
