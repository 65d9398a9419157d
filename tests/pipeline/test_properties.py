"""Whatever was edited, interrupted or cleaned on the way, a run ends with the values of a run from scratch."""

import random
import shutil
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import teamster as tm
from teamster.pipeline import maintenance

from support.pipelines import Bench, Killed, layout_of, run

TARGETS = 5


def total(value):
    if isinstance(value, tm.File):
        return int(value.read_text())
    if isinstance(value, dict):
        return total(list(value.values()))
    if isinstance(value, list | tuple):
        return sum(place * total(part) for place, part in enumerate(value, 1))
    return len(value) if isinstance(value, bytes) else value


def folded(constant, *inputs):
    if Path("broken").exists() and total(inputs) % 2:
        raise ValueError
    return (constant + total(inputs)) % 3  # equal results are common


def drawn(constant, *inputs):
    return constant + total(inputs) + random.randrange(1000)


def listed(constant, *inputs):
    return [bytes(200 + step % 2) for step in range((constant + total(inputs)) % 4)]


def written(constant, *inputs):
    (path := tm.context().directory / "out").write_text(str(total(inputs) % 5))
    return tm.File(path, temporary=constant % 2 == 0)


small = st.integers(0, 2)
index = st.integers(0, TARGETS - 1)
elements = st.lists(small, max_size=3) | st.dictionaries(st.sampled_from("abc"), small)
argument = st.tuples(st.sampled_from(["whole", "each", "cross", "files"]), index, elements)
target = st.tuples(st.sampled_from([folded, folded, drawn, listed, written]), small, st.lists(argument, max_size=2))
step = st.one_of(
    st.tuples(st.just("replace"), index, target),
    st.tuples(st.just("constant"), index, small),
    st.tuples(st.just("file"), small, st.none() | small),
    st.tuples(st.just("stop"), st.sampled_from([Killed, KeyboardInterrupt]), st.integers(0, 6)),
    st.tuples(st.just("fail"), st.sampled_from(["stop", "continue", "omit"]), st.none()),
    st.tuples(st.sampled_from(["delete", "invalidate", "clean", "run"]), index, st.none()),
)


def define(graph):
    pipeline = tm.Pipeline()
    files = pipeline.files("files", "data/*")
    made, branchable = [], set()
    for number, (function, constant, arguments) in enumerate(graph):
        inputs, marks = [], [tm.each, tm.cross]
        for how, which, written_out in arguments:
            upstream = made[which % number] if number else files
            if how == "whole":
                inputs.append(upstream)
            else:
                over = files if how == "files" else upstream if upstream in branchable else written_out
                inputs.append((tm.cross if how == "cross" else marks.pop(0))(over))
        made.append(pipeline.add(f"t{number}", function, constant, *inputs))
        fans = [how for how, _, _ in arguments if how != "whole"]
        if len(fans) == 1 or (function is listed and not fans):
            branchable.add(made[-1])
    pipeline.add("everything", lambda *values: [total(value) for value in values], *made)
    return pipeline


def take(action, first, second, graph, seed):
    if action == "replace":
        graph[first] = second
    elif action == "constant":
        graph[first] = (graph[first][0], second, graph[first][2])
    elif action == "file":
        Path(f"data/{first}").write_text(str(second)) if second is not None else Path(f"data/{first}").unlink(True)
    elif action == "delete":
        shutil.rmtree(f".teamster/store/work/t{first}", ignore_errors=True)
    elif action == "invalidate":
        with suppress(tm.ConfigError):
            maintenance.invalidate(layout_of(define(graph)), [f"t{first}"])
    elif action == "clean":
        maintenance.clean(layout_of(define(graph)), define(graph), delete=True)
    elif action == "fail":
        Path("broken").touch()
        with suppress(tm.PipelineFailed):
            run(define(graph), seed=seed, errors=first)
        Path("broken").unlink()
    elif action == "stop":

        def interrupt(bench):
            if len(bench.ran) >= second:
                raise first

        with suppress(first):
            run(define(graph), seed=seed, before_call=interrupt)
    else:
        run(define(graph), seed=seed)


@pytest.fixture(autouse=True)
def _no_lag(monkeypatch):
    """An output that is deleted just after a killed run would be waited for."""
    monkeypatch.setenv("TEAMSTER_FILE_LAG", "0s")


@settings(max_examples=60)
@given(st.lists(target, min_size=TARGETS, max_size=TARGETS), st.lists(step, min_size=4, max_size=10), st.integers())
def test_a_run_ends_with_the_values_of_a_run_from_scratch(graph, steps, seed):
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        Path("data").mkdir()
        for name in "01":
            Path("data", name).write_text(name)
        run(define(graph), seed=seed)
        for taken in steps:
            take(*taken, graph, seed)

        pipeline = define(graph)
        foreseen = pipeline.outdated()
        (bench := Bench(seed)).run(pipeline)
        assert {name.partition("[")[0] for name in bench.built} <= {*foreseen, *temporary_makers(graph)}
        assert len(set(bench.built)) == len(bench.built)
        assert pipeline.outdated() == run(pipeline) == []
        values = pipeline.read("everything")

        shutil.rmtree(".teamster")
        run(pipeline)
        assert pipeline.read("everything") == values


def temporary_makers(graph):
    """Whether a deleted temporary file is needed may come out only on the way, and with it what is made from it."""
    numbers = [number for number, (function, constant, _) in enumerate(graph) if function is written and constant != 1]
    return [f"t{number}" for number in range(min(numbers, default=TARGETS), TARGETS)]
