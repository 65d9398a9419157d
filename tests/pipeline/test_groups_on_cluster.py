"""Groups, skips and partial runs through the commands, on the `local` backend."""

import json
from pathlib import Path

import teamster as tm

from support import teamster, write

PIPELINE = """
    import teamster as tm

    def align(lane):
        return tm.File(lane).read_text().encode("ascii").decode()

    def merge(parts):
        return "".join(parts.values())

    def split(sample):
        if len(sample) < 2:
            raise tm.Skip(f"<{tm.context().key}> is too short")
        return {"regions": {"chr1": sample[0], "chr2": sample[1:]}}

    pipeline = tm.Pipeline()
    lanes = {tuple(name): tm.File(name) for name in ("A1", "A2", "B1", "C1", "C2")}
    merged = pipeline.add("merge", merge, tm.group(pipeline.add("align", align, tm.each(lanes)), by=0))
    regions = pipeline.add("split", split, tm.each(merged)).pick("regions")
    pipeline.add("concat", merge, tm.group(pipeline.add("call", str.upper, tm.flatten(regions)), by=0))
"""


def rows(*arguments):
    return [" ".join(line.split()) for line in teamster(*arguments).stdout.splitlines()]


def test_one_sample_first_and_then_the_rest_with_a_skip_and_a_failed_lane(monkeypatch):
    monkeypatch.setenv("TEAMSTER_BACKEND", "local")
    write("pipeline.py", PIPELINE)
    for name, text in {"A1": "a", "A2": "c", "B1": "g", "C1": "tt", "C2": "\N{SNOWMAN}"}.items():
        Path(name).write_text(text, encoding="utf-8")

    teamster("run", "call", "--first", "2")
    assert json.loads(teamster("read", "call[A,*]", "--json").stdout) == {"A,chr1": "A", "A,chr2": "C"}
    assert "merge 1 built, 2 left outdated" in rows("status")
    assert any(row.startswith("align 3 of 5 align[B,1], align[C,1], align[C,2]") for row in rows("run", "-n"))

    assert teamster("run", "--errors", "omit", check=False).returncode == 1
    status = rows("status")
    assert "split[B] was skipped: <B> is too short" in status and "concat 2 built, 1 skipped" in status
    assert "its group lacks `align[C,2]`" in teamster("read", "merge").stderr
    teamster("report")
    page = Path("report.html").read_text()
    assert "&lt;B&gt; is too short" in page and "its group lacks `align[C,2]`" in page


def test_skips_picks_and_flatten_with_ranks():
    def simulate(sample):
        rank = tm.context().rank
        if sample == f"skipped by {rank}":
            raise tm.Skip(sample)
        return {"rank": rank, "sample": sample}

    pipeline = tm.Pipeline()
    gangs = pipeline.add("gangs", simulate, tm.each({"A": "a", "B": "skipped by 0", "C": "skipped by 1"})).using(
        ranks=2
    )
    parts = pipeline.add("parts", lambda part: part["sample"] * (part["rank"] + 1), tm.flatten(gangs))
    pipeline.add("joined", lambda parts: "-".join(parts.values()), tm.group(parts, by=0))
    pipeline.add("last", lambda part: part["rank"], tm.each(gangs.pick(1)))
    with tm.Cluster("local", site={"cores": 2}) as cluster:
        pipeline.run(cluster=cluster)
    assert pipeline.read("parts") == {("A", 0): "a", ("A", 1): "aa"}
    assert (pipeline.read("joined"), pipeline.read("last")) == ({"A": "a-aa"}, {"A": 1})
    assert "skipped by 1" in pipeline.why("joined[C]")
    assert pipeline.outdated() == []
