"""A detached run on a site that kills what users leave on its login host."""

import pytest

from support import wait_until

pytestmark = pytest.mark.site

SETTINGS = """
    backend = "slurm"
    max_jobs = 1
    notify = "echo $TEAMSTER_EVENT $TEAMSTER_STATE >> notified"
    [driver]
    memory = "500MB"
    walltime = "1m"
"""
SCRIPT = """
    import os, time
    import teamster as tm

    def step(name, *_):
        with open("attempts", "a") as file:
            print(name, file=file)
        while not os.path.exists("go"):
            time.sleep(0.1)

    pipeline = tm.Pipeline(memory="200MB")
    pipeline.add("last", step, "last", pipeline.add("first", step, "first"))
    pipeline.run(detach=True)
"""


@pytest.mark.slow
def test_a_run_passes_to_its_next_driver_and_ends_after_the_users_login_processes_are_killed(site):
    def drivers():
        (journal,) = site.disk.glob(".teamster/runs/*/journal.jsonl")
        return sum('"DriverChanged"' in line and '"job"' in line for line in journal.read_text().splitlines())

    site.write("teamster.toml", SETTINGS)
    site.write("script.py", SCRIPT)
    site.run("python script.py")
    watcher = site.start("teamster attach")
    wait_until((site.disk / "attempts").exists)

    # The login host has process ids of its own, and alice's there are all this test's.
    site.run("kill -KILL $(pgrep -u alice)", user="root", folder="/")
    site.finish(watcher, check=False)
    assert watcher.returncode != 0
    so_far = drivers()
    wait_until(lambda: drivers() > so_far)

    site.write("go", "")
    site.run("teamster attach")
    assert (site.disk / "attempts").read_text().split() == ["first", "last"]
    assert (site.disk / "notified").read_text() == "end finished\n"
    wait_until(lambda: not site.queue())
