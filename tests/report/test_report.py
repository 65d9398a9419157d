import itertools
import json
import random
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import teamster as tm
from teamster.journal import events
from teamster.journal.summary import TargetSummary
from teamster.model.resources import check_request
from teamster.model.units import GIB, MIB
from teamster.pipeline.targets import definition_of
from teamster.report.advice import advise
from teamster.report.findings import findings_of
from teamster.report.graph import Vertex, as_dot, as_mermaid
from teamster.report.layout import BOX_HEIGHT, lay_out
from teamster.report.usage import TargetUse

from support.journals import Script, command
from support.programs import in_browser

NASTY = """</title></pre><img src=x onerror="document.title='hacked'"> & \\ {{ 7*7 }} é"""


def advice_for(size, seconds=10, name="fit", is_built=True, **used):
    run = Script()
    run.plan({name: []})
    run.call(name, run.running_job(cores=64), seconds, size=size, **{"cpu_seconds": seconds} | used)
    run.progress(name, total=2 - is_built, built=1)
    run.end()
    return findings_of(run.state(), run.now).advice


@pytest.mark.parametrize(
    ("size", "used", "request_"),
    [
        ({"memory": 8 * GIB}, {"peak_memory": 100 * MIB}, {"memory": "150MB"}),
        ({"memory": GIB}, {"peak_memory": 3 * GIB}, {"memory": "4GB"}),
        ({"memory": GIB}, {"peak_memory": 600 * MIB}, None),
        ({"memory": 300 * MIB}, {"peak_memory": 20 * MIB}, None),
        ({}, {"peak_memory": GIB}, {"memory": "1.5GB"}),
        ({"cores": 16}, {"cpu_seconds": 29}, {"cores": 3}),
        ({"cores": 4}, {"cpu_seconds": 29}, None),
        ({"cores": 1}, {"cpu_seconds": 39}, {"cores": 4}),
        ({"cores": 16}, {"seconds": 0.5}, None),
        ({"seconds": 86400}, {"seconds": 600}, {"duration": "15m"}),
        ({"seconds": 60}, {"seconds": 7200}, {"duration": "3h"}),
        ({"memory": 8 * GIB, "cores": 8, "seconds": 86400}, {"peak_memory": MIB, "is_built": False}, None),
    ],
)
def test_requests_that_are_far_from_the_use_are_corrected(size, used, request_):
    assert [advice.request for advice in advice_for(size, **used)] == [request_] * bool(request_)


def test_advice_can_be_pasted_below_the_pipeline():
    (advice,) = advice_for({"memory": 8 * GIB, "cores": 8, "seconds": 86400}, name=NASTY, peak_memory=100 * MIB)
    pipeline = tm.Pipeline()
    target = pipeline.add(NASTY, print).using(memory="8GB", gpus=1)
    exec(advice.code, {"pipeline": pipeline})
    assert definition_of(target).request == check_request(
        {"memory": "150MB", "cores": 1, "duration": "1m", "gpus": 1}, ""
    )


@given(st.integers(GIB // 2, 2**43), st.floats(60, 3e6))
def test_advice_reads_back_as_enough_and_is_then_left_alone(peak, seconds):
    def advised(memory, duration):
        use = TargetUse("f", 1, seconds, seconds, duration, memory, peak, 1, 1.0, 1.0, 0, 0.0, 0.0, False)
        return advise(use, TargetSummary("f", "function", "built", None, 1, 0, 0, 0, 0, 0, [], [], None), False, False)

    request = check_request(advised(None, None).request, "")
    assert request["memory"] >= 1.25 * peak and request["duration"] >= 1.5 * seconds
    assert advised(request["memory"], request["duration"]) is None


@pytest.mark.parametrize("remedy", ["it runs again with 8GB", None])
def test_a_target_that_ran_out_of_memory_is_told_to_ask_for_more(remedy):
    run = Script()
    run.plan({"fit": []})
    run.call("fit", job := run.running_job(), 1, size={"memory": GIB}, done=0, peak_memory=900 * MIB)
    lost = {"group": "fit", "label": "fit", "pool": "cpu", "job": "1", "cause": "memory", "message": "it died"}
    run.write(events.TaskLost, **lost, remedy=remedy)
    if remedy:
        run.call("fit", job, 1, size={"memory": 8 * GIB}, attempt=2, peak_memory=1500 * MIB)
    (advice,) = findings_of(run.state(), run.now).advice
    assert (advice.request, advice.verdicts) == ({"memory": "2GB"}, {"memory": "too little"})


def test_hours_are_split_into_used_and_idle(capfd):
    run = Script()
    jobs = run.submit("gpu", count=2, nodes=2, cores=4, gpus=1)
    run.wait(600)
    run.change(jobs[:1], "starting")
    run.call("fit", jobs[0], 1800, "gpu", {"cores": 2, "gpus": 1}, cpu_seconds=2700)
    run.wait(1800)
    run.change(jobs, "ended")
    run.wait(5000)
    run.end()
    (pool,) = json.loads(command(capfd, "report", "--json").out)["pools"]
    hours = {"core_hours": 8, "used_core_hours": 1, "idle_core_hours": 7, "cpu_hours": 0.75}
    hours |= {"gpu_hours": 2, "used_gpu_hours": 0.5, "idle_gpu_hours": 1.5}
    hours |= {"dask_core_hours": 0}
    assert pool == pytest.approx({"name": "gpu", "jobs": 2, "jobs_started": 1, "median_queue_seconds": 600, **hours})
    assert not Path("report.html").exists()


def test_the_report_passes_over_idle_runs_and_spares_a_users_own_file(capfd):
    busy = Script()
    busy.call("fit", busy.running_job(), 1)
    busy.end()
    Script().end()
    Path("report.html").write_text("my thesis")
    assert "--output" in command(capfd, "report", status=2).err
    assert Path("report.html").read_text() == "my thesis"
    command(capfd, "report", "-o", "out/run.html")
    assert busy.folder.name in Path("out/run.html").read_text()
    Path("report.html").unlink()
    command(capfd, "report")
    command(capfd, "report")


def test_the_page_stays_small_at_100_000_branches(capfd):
    run, chance = Script(), random.Random(0)
    run.plan({"a": [], "b": ["a"]})
    run.change(jobs := run.submit(count=200, cores=8), "running")
    for number in range(100_000):
        name = "ab"[number % 2]
        run.call(name, chance.choice(jobs), chance.random(), label=f"{name}[{number}]", peak_memory=GIB)
    run.end()
    command(capfd, "report")
    page = Path("report.html").read_text()
    assert len(page) < 400_000 and page.count("<") < 1000
    assert "50,000" in page and "184 more jobs" in page


def test_in_a_browser_text_stays_text_nothing_is_fetched_and_nothing_overflows(capfd, tmp_path):
    run = Script(command=[NASTY], backend=NASTY)
    run.plan({NASTY: [], "W" * 200: [NASTY], "fit": [NASTY, "W" * 200]})
    job = run.running_job(NASTY, cores=4, gpus=1)
    run.wait(10)
    run.call(NASTY, job, 30, NASTY, {"memory": 8 * GIB, "cores": 2}, label=NASTY, peak_memory=100 * MIB, cpu_seconds=60)
    run.call("fit", job, 10, NASTY, done=0, failed=1)
    run.progress(NASTY, built=1)
    run.progress("fit", total=3, failed=1)
    run.write(events.TargetFailed, target="fit", label=f"fit[{NASTY}]", error=NASTY, traceback=NASTY + "x" * 500)
    run.write(events.Notice, text=NASTY, level="warning")
    run.end("failed")
    command(capfd, "report")
    script = """
        const all = selector => [...document.querySelectorAll(selector)];
        const box = selector => document.querySelector(selector).getBoundingClientRect();
        const [job, task] = [box(".job .idle"), box(".job .c0")];
        return {
            title: document.title,
            intruders: all("img, script, [onerror]").length,
            fetched: window.performance.getEntriesByType("resource").length,
            links: all("[src], [href]").map(e => e.getAttribute("src") || e.getAttribute("href")),
            overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
            sections: Object.fromEntries(all("section").map(e => [e.id, e.textContent])),
            paste: document.querySelector(".paste").innerText,
            task: [(task.left - job.left) / job.width, task.width / job.width, task.height / job.height],
            fill: window.getComputedStyle(document.querySelector(".job .c0")).fill,
        };
    """
    for seen in in_browser(tmp_path / "report.html", script, widths=(1200, 400)):
        assert "hacked" not in seen["title"] and seen["links"] == ["data:,"]
        assert (seen["intruders"], seen["fetched"], seen["overflow"]) == (0, 0, 0)
        assert [id for id, text in seen["sections"].items() if NASTY in text] == [
            "failures", "graph", "timeline", "use", "pools"
        ]  # fmt: skip
        assert "too much: ask for 150MB" in seen["sections"]["use"]
        assert seen["task"] == pytest.approx([0.2, 0.6, 0.5], abs=0.04) and seen["fill"] == "rgb(62, 123, 223)"
        pipeline = tm.Pipeline()
        target = pipeline.add(NASTY, print)
        exec(seen["paste"], {"pipeline": pipeline})
        assert definition_of(target).request == {"memory": 150 * MIB}


@given(st.lists(st.sets(st.integers(0, 20), max_size=4), min_size=1, max_size=20))
def test_boxes_stand_apart_and_right_of_their_dependencies(sources):
    vertices = [Vertex(str(n), "built", None, "", [str(s) for s in own if s < n]) for n, own in enumerate(sources)]
    picture = lay_out(vertices, letters=30)
    boxes = {box.vertex.name: box for box in picture.boxes}
    assert sum(arrives for _, arrives in picture.edges) == sum(len(vertex.dependencies) for vertex in vertices)
    for vertex in vertices:
        assert all(boxes[name].x + boxes[name].width < boxes[vertex.name].x for name in vertex.dependencies)
        assert BOX_HEIGHT / 2 <= boxes[vertex.name].y <= picture.height - BOX_HEIGHT / 2
    for one, other in itertools.combinations(boxes.values(), 2):
        assert one.x != other.x or abs(one.y - other.y) > BOX_HEIGHT


def test_names_stay_text_in_mermaid_and_dot():
    vertices = [Vertex(NASTY, "failed", 3, "1 failed", []), Vertex("end", "waiting", None, "waits", [NASTY])]
    mermaid, dot = as_mermaid(vertices), as_dot(vertices)
    label = re.search(r'n0\[\["([^"<>&]*)<br>1 failed"\]\]:::failed', mermaid)[1]
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == NASTY and "n0 --> n1" in mermaid
    label = re.search(r'n0 \[label="((?:[^"\\]|\\.)*)\\n1 failed"', dot)[1]
    assert re.sub(r"\\(.)", r"\1", label).replace("&amp;", "&") == NASTY and "n0 -> n1;" in dot
