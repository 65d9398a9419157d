import os
import warnings
from dataclasses import replace
from pathlib import Path

import pytest

import teamster as tm
from teamster.journal.events import TargetFailed, TargetProgress

from support import write
from support.pipelines import Bench, files_in, layout_of, run


def fragile(sample):
    if os.path.exists(f"{sample}.bad"):
        raise ValueError(f"{sample} is bad")
    return sample


def samples(**settings):
    pipeline = tm.Pipeline()
    cleaned = pipeline.add("cleaned", fragile, tm.each({name: name for name in "abc"})).using(**settings)
    upper = pipeline.add("upper", str.upper, tm.each(cleaned))
    pipeline.add("all", dict, upper)
    pipeline.add("apart", str, 1)
    return pipeline


def failing(pipeline, bench=None, **options):
    bench = bench or Bench()
    with pytest.raises(tm.PipelineFailed) as raised:
        bench.run(pipeline, **options)
    return raised.value, bench.built


def test_stop_starts_nothing_new_and_the_next_run_builds_only_what_is_missing():
    write("b.bad", "")
    error, built = failing(pipeline := samples())
    assert built == ["cleaned[a]", "cleaned[b]"]
    assert list(error.failures) == ["cleaned[b]"]
    assert error.__cause__ is error.failures["cleaned[b]"]
    assert "cleaned[b]: ValueError: b is bad" in str(error)
    assert "teamster debug 'cleaned[b]'" in str(error)
    assert "it failed in the last run: ValueError: b is bad" in pipeline.why("cleaned[b]")
    os.remove("b.bad")
    assert run(pipeline) == ["all", "apart", "cleaned[b]", "cleaned[c]", "upper[a]", "upper[b]", "upper[c]"]


def test_continue_builds_all_that_does_not_depend_on_the_failure():
    write("b.bad", "")
    error, built = failing(pipeline := samples(), bench := Bench(), errors="continue")
    assert built == ["apart", "cleaned[a]", "cleaned[b]", "cleaned[c]", "upper[a]", "upper[c]"]
    assert "Not built: upper, all" in str(error)
    assert pipeline.read("upper[c]") == "C"
    with pytest.raises(tm.TeamsterError, match=r"`cleaned\[b\]` failed in the last run: ValueError"):
        pipeline.read("cleaned")
    last = {event.target: event for event in bench.events if isinstance(event, TargetProgress)}
    counts = {name: (event.total, event.built, event.failed, event.blocked) for name, event in last.items()}
    assert counts == {"cleaned": (3, 2, 1, 0), "upper": (3, 2, 0, 1), "all": (1, 0, 0, 1), "apart": (1, 1, 0, 0)}
    assert [event.label for event in bench.events if isinstance(event, TargetFailed)] == ["cleaned[b]"]


def test_omit_passes_on_what_succeeded_and_the_targets_own_setting_wins():
    write("b.bad", "")
    error, _ = failing(pipeline := samples(errors="omit"), errors="stop")
    assert "Left out: cleaned[b], upper[b]" in str(error)
    assert pipeline.read("all") == pipeline.read("upper") == {"a": "A", "c": "C"}
    assert failing(pipeline)[1] == ["cleaned[b]"]
    os.remove("b.bad")
    assert run(pipeline) == ["all", "cleaned[b]", "upper[b]"]
    assert list(pipeline.read("all")) == ["a", "b", "c"]


def test_the_old_value_of_a_target_that_failed_is_not_read_as_its_value():
    def define(sample):
        (pipeline := tm.Pipeline()).add("one", fragile, sample)
        return pipeline

    write("b.bad", "")
    run(define("a"))
    failing(define("b"))
    with pytest.raises(tm.TeamsterError, match="failed in the last run"):
        tm.read("one")
    assert run(define("a")) == []
    assert tm.read("one") == "a"


def test_huge_and_odd_messages_leave_the_store_small():
    def shout():
        raise ValueError('"quotes"\nlines \udcff' + "x" * 10_000_000)

    (pipeline := tm.Pipeline()).add("loud", shout)
    error, _ = failing(pipeline)
    assert len(str(error)) < 3000
    assert layout_of(pipeline).index.stat().st_size < 5000


def test_warnings_reach_the_driver_and_the_record():
    def grumble(number):
        warnings.warn("too few reads", stacklevel=1)

    (pipeline := tm.Pipeline()).add("grumbles", grumble, tm.each([1, 2]))
    (bench := Bench()).run(pipeline)
    assert bench.notices == ["`grumbles[0]`: UserWarning: too few reads"]
    assert "UserWarning: too few reads" in pipeline.why("grumbles[1]")


def test_a_result_that_names_a_missing_file_or_cannot_be_pickled_fails_its_target():
    pipeline = tm.Pipeline(errors="continue")
    pipeline.add("file", tm.File, "nowhere")
    pipeline.add("generator", lambda: (x for x in "ab"))
    error, _ = failing(pipeline)
    assert "File('nowhere'), which does not exist" in str(error.failures["file"])
    assert "generator" in str(error.failures["generator"])


def test_a_target_starts_with_the_memory_that_it_grew_to_and_says_so():
    def define(memory, version):
        (pipeline := tm.Pipeline()).add("big", str, tm.each([1, 2])).using(memory=memory, version=version)
        return pipeline

    def grow(bench):
        if not bench.ran:
            bench.waiting[0].resources = replace(bench.waiting[0].resources, memory=800 << 20)

    def megabytes(pipeline):
        (bench := Bench()).run(pipeline)
        return [call.resources.memory >> 20 for call in bench.ran], bench.notices

    run(define("200MB", 1), before_call=grow)
    asked, notices = megabytes(define("200MB", 2))
    assert asked == [800, 200]
    assert notices[0].startswith("`big[0]` starts with 800MB, which it needed last time")
    assert megabytes(define("100MB", 3)) == ([100, 100], [])
    assert megabytes(define("1GB", 4)) == ([1024, 1024], [])


@pytest.mark.parametrize("size", [1000, 2_000_000])
def test_a_damaged_value_is_never_read_and_is_rebuilt_when_it_is_needed(size, monkeypatch):
    monkeypatch.setenv("TEAMSTER_FILE_LAG", "0s")
    pipeline = tm.Pipeline()
    blob = pipeline.add("blob", bytes, size)
    run(pipeline)
    layout = layout_of(pipeline)
    with max(files_in(layout.segments) + files_in(layout.values), key=os.path.getsize).open("r+b") as file:
        file.seek(500)
        file.write(b"!")
    with pytest.raises(tm.TeamsterError, match="missing or damaged"):
        pipeline.read("blob")
    pipeline.add("sum", sum, blob)
    assert run(pipeline) == ["blob", "sum", "sum"]
    assert pipeline.read("sum") == 0


def test_a_deleted_value_is_rebuilt():
    (pipeline := tm.Pipeline()).add("blob", bytes, 2_000_000)
    run(pipeline)
    files_in(layout_of(pipeline).values)[0].unlink()
    assert run(pipeline) == ["blob"]


def hide_outputs(monkeypatch, shown_after_listing):
    """A file system on which a job's new files show only once their folder has been listed."""
    hidden, listdir = [], os.listdir

    def listing(path="."):
        while hidden and shown_after_listing:
            os.rename(*hidden.pop())
        return listdir(path)

    monkeypatch.setattr(os, "listdir", listing)

    class Lagging(Bench):
        def submit(self, code, args, resources, info, on_done, subject):
            def hide_then_tell(future):
                for file in [*Path().glob("*.out"), *Path().glob(".teamster/store/values/[0-9a-f]*")]:
                    hidden.append((file.rename(f"hidden{len(hidden)}"), file))
                on_done(future)

            return super().submit(code, args, resources, info, hide_then_tell, subject)

    return Lagging()


def output_and_blob():
    Path("a.out").write_text("text")
    return tm.File("a.out"), bytes(2_000_000)


def test_values_and_outputs_that_show_late_are_waited_for(monkeypatch):
    pipeline = tm.Pipeline()
    pipeline.add("text", lambda made: made[0].read_text(), pipeline.add("made", output_and_blob))
    assert hide_outputs(monkeypatch, shown_after_listing=True).run(pipeline) == ["made", "text"]
    assert pipeline.read("text") == "text"


def test_the_wait_for_an_output_is_bounded(monkeypatch):
    monkeypatch.setenv("TEAMSTER_FILE_LAG", "100ms")
    (pipeline := tm.Pipeline()).add("made", output_and_blob)
    error, _ = failing(pipeline, hide_outputs(monkeypatch, shown_after_listing=False))
    assert "does not show" in str(error)
    assert "TEAMSTER_FILE_LAG" in str(error)
