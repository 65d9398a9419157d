"""Networks that are cut and nodes that lose power, with timers set short."""

import json

import pytest

from support import wait_until

pytestmark = pytest.mark.site

# Each attempt notes its name ten times a second, until there is a file `release`.
PIPELINE = """
    import os, socket, time
    import teamster as tm

    def beat():
        name = f"{socket.gethostname()}-{os.getpid()}"
        while True:
            with open("beats", "a") as beats:
                print(name, file=beats)
            if "release" in os.listdir():
                return name
            time.sleep(0.1)

    pipeline = tm.Pipeline(memory="400MB")
    pipeline.add("beat", beat)
"""
SHORTEST_TCP_TIMEOUT = {"DASK_DISTRIBUTED__COMM__TIMEOUTS__TCP": "11s"}


def start(site, reconnect_timeout, pipeline=PIPELINE):
    site.write("teamster.toml", f'backend = "slurm"\nmax_jobs = 1\n[site]\nreconnect_timeout = "{reconnect_timeout}"\n')
    site.write("pipeline.py", pipeline)
    return site.start("exec teamster run", env=SHORTEST_TCP_TIMEOUT)


def beats(site):
    path = site.disk / "beats"
    return path.read_text().split() if path.exists() else []


def attempts(site):
    """The attempts in the order of their beats. One that overlaps with another appears more than once."""
    names = beats(site)
    return [name for place, name in enumerate(names) if names[place - 1 : place] != [name]]


def node_of(attempt):
    return attempt.partition("-")[0]


def logs(site):
    return "".join(log.read_text() for log in site.disk.glob(".teamster/runs/*/logs/*.log"))


def test_a_cut_that_breaks_the_connection_costs_no_attempt(site):
    driver = start(site, "2m")
    (attempt,) = wait_until(lambda: attempts(site))
    site.cut("login")
    wait_until(lambda: "the connection to the driver is lost" in logs(site))
    wait_until(lambda: f"on {node_of(attempt)} has been silent" in site.run("teamster status"))
    site.write("release", "")  # so the result comes to be while there is no connection
    site.mend("login")
    assert "was lost" not in site.finish(driver)
    assert attempts(site) == [attempt] and attempt in site.run("teamster read beat")


def test_after_a_long_cut_the_first_attempt_is_dead_before_the_second_starts(site):
    driver = start(site, "4s")
    (first,) = wait_until(lambda: attempts(site))
    site.cut(node_of(first))
    wait_until(lambda: len(attempts(site)) > 1)
    count = len(beats(site))
    wait_until(lambda: len(beats(site)) > count + 10)
    site.write("release", "")
    site.finish(driver)
    assert len(attempts(site)) == 2 and attempts(site)[1] in site.run("teamster read beat")


def test_a_later_driver_starts_no_attempt_beside_an_orphan_that_it_cannot_reach(site):
    driver = start(site, "4s")
    (first,) = wait_until(lambda: attempts(site))
    (journal,) = site.disk.glob(".teamster/runs/*/journal.jsonl")
    site.run(f"kill -KILL {json.loads(journal.read_text().splitlines()[0])['pid']}")
    site.finish(driver, check=False)
    site.cut(node_of(first))
    driver = site.start("teamster run --backend local")
    wait_until(lambda: len(attempts(site)) > 1)
    count = len(beats(site))
    wait_until(lambda: len(beats(site)) > count + 10)
    site.write("release", "")
    assert f"on {node_of(first)} may still be running `beat`" in site.finish(driver)
    assert len(attempts(site)) == 2


def test_a_crashed_node_is_named_and_holds_up_neither_the_next_job_nor_the_exit(site):
    driver = start(site, "8s")
    (first,) = wait_until(lambda: attempts(site))
    (dead_job,) = site.queue()
    site.crash(node_of(first))
    site.write("release", "")
    output = site.finish(driver)
    assert f"was lost with its node (cause: node): {node_of(first)} " in output
    assert "may still be in the queue" not in output and dead_job in site.queue()
    assert len(attempts(site)) == 2


def test_a_job_that_starts_during_a_cut_waits_for_its_driver(site):
    site.write("teamster.toml", 'backend = "slurm"\n[pools.p]\nmemory = "400MB"\nsetup = "source ./setup.sh"\n')
    # The second job stays in its setup until there is a file `release`.
    hold = "if [[ $(ls) == *hold* ]]; then touch held; until [[ $(ls) == *release* ]]; do sleep 0.1; done; fi"
    site.write("setup.sh", hold)
    site.write(
        "calls.py",
        """
        import pathlib, teamster as tm

        with tm.Cluster() as cluster:
            alone = cluster.using(dedicated=True)
            alone.submit(int).result()
            pathlib.Path("hold").touch()
            alone.submit(int).result()
        """,
    )
    driver = site.start("exec python calls.py")
    wait_until((site.disk / "held").exists)
    site.cut("login")
    site.write("release", "")
    wait_until(lambda: "does not answer yet" in logs(site))
    site.mend("login")
    site.finish(driver)
    assert len(list(site.disk.glob(".teamster/runs/*/jobs/*.record.json"))) == 2


MPI_PIPELINE = """
    import teamster as tm

    # The program's last rank notes its name ten times a second, and each rank runs until there is a file `release`.
    BEAT = '[ $SLURM_PROCID = 0 ] || echo $(hostname)-$$ >>beats'
    with open("program", "w") as program:
        program.write(f"until ls | grep -q release; do {BEAT}; sleep 0.1; done")

    pipeline = tm.Pipeline(memory="400MB", ranks=2, cores=2)
    pipeline.add("beat", tm.mpi, "sh program")
"""


def test_an_mpi_rank_on_a_node_that_is_cut_off_is_dead_before_the_second_attempt_starts(site):
    driver = start(site, "4s", MPI_PIPELINE)
    (first,) = wait_until(lambda: attempts(site))
    site.cut(node_of(first))
    wait_until(lambda: len(attempts(site)) > 1)
    count = len(beats(site))
    wait_until(lambda: len(beats(site)) > count + 10)
    site.write("release", "")
    site.finish(driver)
    assert len(attempts(site)) == 2
