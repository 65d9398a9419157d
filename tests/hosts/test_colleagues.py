"""Two users in one project."""

import pytest

pytestmark = pytest.mark.site

PIPELINE = """
import os
import teamster as tm

def greet(name):
    print("greeting", name)
    path = tm.context().output / "greeting.txt"
    path.write_text(name * 200)
    return {"file": tm.File(path), "text": name * 200}

pipeline = tm.Pipeline()
names = os.environ.get("NAMES", "a").split()
pipeline.add("greet", greet, tm.each({name: name for name in names})).pick("file").publish("results/{key}.txt")
"""


def test_a_colleague_sees_a_run_and_carries_the_project_on(site):
    def alice(command):
        return site.run(f"umask 002; {command}")

    def bob(command, **options):
        return site.run(f"umask 002; {command}", user="bob", **options)

    site.write("pipeline.py", PIPELINE)
    site.run("chgrp -R bob . && chmod 2775 . && chmod o+x ..", user="root")  # his group stands for the lab's
    alice("teamster run --keep 10m")
    (run,) = (site.disk / ".teamster/runs").iterdir()
    (her_job,) = site.queue()

    seen = bob("teamster status; teamster why; teamster logs 'greet[a]'; teamster read greet; cat results/a.txt")
    for text in (run.name, "Everything is up to date", "greeting a", "a" * 200):
        assert text in seen
    assert "Permission denied" in bob(f"ls .teamster/runs/{run.name}/jobs", check=False)

    assert "another user" in bob("NAMES='b' teamster run && teamster clean --yes && teamster cancel")
    assert site.queue()[her_job] == "RUNNING"
    assert [path.name for path in (site.disk / "results").iterdir()] == ["b.txt"]
    assert "Cancelled 1 job" in alice("teamster cancel")
    assert "greeting b" in alice("teamster logs 'greet[b]'")

    bob("chmod 700 .teamster/runs/*/ 2>/dev/null; true")
    assert "belongs to bob" in site.run("teamster status", check=False)
