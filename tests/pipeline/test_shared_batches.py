"""Batches that hold the calls of several targets, or calls that fail. Each call must be treated as if it were alone."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from teamster.journal.state import RunState

from support import python, teamster, wait_until, write

# An attempt's output folder is named after its batch.
PRELUDE = """
import functools, json, os, time
from pathlib import Path
import teamster as tm

def batch():
    return tm.context().output.suffix

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture(autouse=True)
def _two_cores(_own_folder):
    write("teamster.toml", 'backend = "local"\n[site]\ncores = 2\n')


def script(name, text):
    write(name, text)
    Path(name).write_text(PRELUDE + Path(name).read_text())


def latest_run():
    run = RunState(max(Path(".teamster/runs").glob("*/journal.jsonl")), keep_batches=True)
    run.catch_up()
    return run


def test_targets_share_batches_whatever_their_function_and_keep_what_is_their_own():
    script(
        "script.py",
        """
        seen = []

        def work(n):
            print("output of", n)
            seen.append(n)
            read = int(Path(f"in/{n % 2}").read_text())
            return sum(seen), read, tm.context().seed, str(tm.context().directory), batch()

        def closure(n):
            return lambda: work(n)

        pipeline = tm.Pipeline()
        for n in range(120):
            pipeline.add(f"plain{n}", work, n)
            pipeline.add(f"partial{n}", functools.partial(work, n))
            pipeline.add(f"closure{n}", closure(n))
            pipeline.add(f"branched{n}", work, tm.each([n]))
        """
        + "".join(
            f"\n        def own{n}(): return work({n})\n        pipeline.add('own{n}', own{n})" for n in range(120)
        )
        + """
        pipeline.run()
        values = {name: pipeline.read(name) for name in [f"{kind}{n}" for n in range(120) for kind in KINDS]}
        Path("in/1").write_text("333")
        print(json.dumps([values, pipeline.outdated()]))
        """.replace("KINDS", repr(kinds := ("plain", "partial", "closure", "own", "branched"))),
    )
    write("in/0", "10")
    write("in/1", "11")
    values, outdated = json.loads(python("script.py").stdout)
    values = {name: value[0] if name.startswith("branched") else value for name, value in values.items()}

    for kind in kinds:
        assert [values[f"{kind}{n}"][:2] for n in range(120)] == [[n, 10 + n % 2] for n in range(120)]
        assert len({values[f"{kind}{n}"][4] for n in range(120)}) < 60
    assert len({value[2] for value in values.values()}) == len({value[3] for value in values.values()}) == 600
    assert set(outdated) == {f"{kind}{n}" for kind in kinds for n in range(1, 120, 2)}

    run = latest_run()
    assert {name: (group.done, group.failed) for name, group in run.groups.items()} == dict.fromkeys(values, (1, 0))
    for batch in run.batches:
        if batch.end.done:
            (output,) = batch.outputs.values()
            written = Path(output.file).read_bytes()[output.start : output.end].decode()
            assert written == f"output of {values[batch.start.group][0]}\n"
    assert teamster("logs", "closure77").stdout.endswith("output of 77\n")


def test_each_target_has_its_own_copy_of_large_globals_and_the_slot_frees_the_earlier_ones():
    script(
        "script.py",
        """
        import gc, psutil

        table = bytearray(20 * 2**20)

        def change():
            table[0] += 1
            return table[0]

        def work(n):
            gc.collect(1)  # as in any long call, this copy becomes too old for the frequent collections
            return change(), psutil.Process().memory_info().rss / len(table)

        pipeline = tm.Pipeline(cores=2)
        for n in range(10):
            pipeline.add(f"t{n}", work, n)
        pipeline.run()
        print(json.dumps([pipeline.read(f"t{n}") for n in range(10)]))
        """,
    )
    counts, copies = zip(*json.loads(python("script.py").stdout), strict=True)
    assert counts == (1,) * 10
    assert max(copies) - min(copies) < 4


def test_calls_that_fail_share_batches_and_keep_their_own_tracebacks_and_retries():
    script(
        "script.py",
        """
        def fail(n):
            if n % 2:
                raise ValueError(n, batch(), tm.context().attempt)
            raise KeyError(n, batch(), tm.context().attempt)

        def describe(errors):
            return [[*error.args, str(error.__cause__)] for error in errors]

        with tm.Cluster() as cluster:
            pipeline = tm.Pipeline(errors="continue")
            pipeline.add("branches", fail, tm.each(range(300))).using(retries=1)
            for n in range(300):
                pipeline.add(f"single{n}", fail, n)
            try:
                pipeline.run(cluster=cluster)
            except tm.PipelineFailed as error:
                failures = error.failures
            with cluster.using(retries=2) as view:
                submitted = [future.exception() for future in [view.submit(fail, n) for n in range(300)]]
            found = {
                "branches": describe(error for name, error in failures.items() if name.startswith("branches")),
                "singles": describe(failures[f"single{n}"] for n in range(300)),
                "submit": describe(submitted),
                "map": describe(cluster.map(lambda n: fail(n), range(300), return_exceptions=True)),
            }
        print(json.dumps(found))
        """,
    )
    found = json.loads(python("script.py").stdout)
    for way, last_attempt in {"branches": 2, "singles": 1, "submit": 3, "map": 1}.items():
        assert sorted(n for n, *_ in found[way]) == list(range(300))
        assert len({batch for _, batch, *_ in found[way]}) < 100, way
        for n, _, attempt, traceback in found[way]:
            kind, other = ("ValueError", "KeyError") if n % 2 else ("KeyError", "ValueError")
            assert attempt == last_attempt
            assert f"raise {kind}(n" in traceback
            assert f"{kind}: ({n}, " in traceback
            assert other not in traceback


def test_a_run_that_stops_starts_nothing_after_the_failure_and_a_crash_is_blamed_on_its_own_target():
    script(
        "script.py",
        """
        def work(n, fault):
            with open(f"began-{fault}", "a") as file:
                print(n, file=file)
            if n == 150 and fault == "raise":
                raise ValueError
            if n == 150:
                os._exit(3)

        with tm.Cluster() as cluster:
            for fault, errors in (("raise", "stop"), ("crash", "continue")):
                pipeline = tm.Pipeline(cores=2, errors=errors)
                for n in range(300):
                    pipeline.add(f"{fault}{n}", work, n, fault)
                try:
                    pipeline.run(cluster=cluster)
                except tm.PipelineFailed as error:
                    print(*[f"{name}:{type(error).__name__}" for name, error in error.failures.items()])
        """,
    )
    assert python("script.py").stdout.split() == ["raise150:ValueError", "crash150:TaskDied"]
    assert Path("began-raise").read_text().split() == [str(n) for n in range(151)]
    assert Counter(Path("began-crash").read_text().split()) == Counter(map(str, range(300)))
    groups = latest_run().groups
    assert [name for name, group in groups.items() if group.failed] == ["raise150", "crash150"]


def test_a_failure_that_stops_the_run_also_ends_the_batch_in_another_slot():
    script(
        "script.py",
        """
        from teamster.scheduler import placement

        placement.SLICE = placement.SMALLEST_SLICE = 3600  # so that no batch ends only because it takes long

        def work(n):
            if n == 10:
                Path("waiting").touch()
                while not has_handed_back():
                    time.sleep(0.01)
            Path(f"did{n}").touch()

        def has_handed_back():  # only a report tells the driver how far a batch has come
            (journal,) = Path(".teamster/runs").glob("*/journal.jsonl")
            return any("BatchStarted" in line and '"work10"' in line for line in journal.read_text().splitlines())

        def fail():
            wait_for("waiting")
            raise ValueError

        pipeline = tm.Pipeline()
        pipeline.add("fail", fail).using(priority=1)
        for n in range(30):
            pipeline.add(f"work{n}", work, n)
        try:
            pipeline.run()
        except tm.PipelineFailed as error:
            print(*error.failures)
        """,
    )
    assert python("script.py").stdout.split() == ["fail"]
    assert {path.name for path in Path().glob("did*")} == {f"did{n}" for n in range(11)}


def test_a_long_target_holds_up_no_other_and_status_names_the_one_that_runs_and_those_that_wait():
    write("teamster.toml", 'backend = "local"\n[site]\ncores = 2\n[limits]\nlicence = 1\n')
    script(
        "pipeline.py",
        """
        def work(n):
            if n == 60:
                wait_for("go")
            return n

        def licensed(n):
            wait_for("go")

        pipeline = tm.Pipeline()
        for n in range(200):
            pipeline.add(f"work{n}", work, n)
        after = pipeline.add("after", len, [pipeline[f"work{n}"] for n in range(200) if n != 60])
        for n in range(20):
            pipeline.add(f"licensed{n}", licensed, after).using(tags={"licence": 1})
        """,
    )
    expected = {f"work{n}": "built" for n in range(200)} | {f"licensed{n}": "queued" for n in range(20)}
    expected |= {"work60": "running", "licensed0": "running", "after": "built"}
    with subprocess.Popen([sys.executable, "-m", "teamster", "run", "--quiet"]) as driver:
        try:
            wait_until(lambda: list(Path(".teamster/runs").glob("*/journal.jsonl")))
            wait_until(lambda: [wait.group for wait in latest_run().waits] == [f"licensed{n}" for n in range(1, 20)])
            status = json.loads(teamster("status", "--json").stdout)
            assert {target["name"]: target["state"] for target in status["targets"]} == expected
            assert "[limits] has licence = 1" in teamster("why", "licensed7").stdout
            (record,) = Path(".teamster/runs").glob("*/jobs/*.worker.json")
            assert json.loads(record.read_text())["targets"] == ["*"]
        finally:
            Path("go").touch()
    assert driver.returncode == 0


def test_a_worker_tells_later_drivers_of_every_target_in_its_batches():
    script(
        "script.py",
        """
        pipeline = tm.Pipeline()
        for n in range(100):
            pipeline.add(f"t{n}", abs, n)
        with tm.Cluster() as cluster:
            pipeline.run(cluster=cluster)
            (record,) = Path(".teamster/runs").glob("*/jobs/*.worker.json")
            while len(json.loads(record.read_text())["targets"]) < 100:
                time.sleep(0.01)
        """,
    )
    python("script.py")
