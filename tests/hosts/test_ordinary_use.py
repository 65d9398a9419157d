"""What an ordinary user does on a site whose login host has two networks, with no `host` set."""

import pytest

from support import ROOT

pytestmark = pytest.mark.site


def test_the_standard_example(site):
    site.copy(*(ROOT / "examples/stdlib").glob("*.py"))
    site.run("sed -i -e 's|^PACKAGES = .*|PACKAGES = [\"json\"]|' -e 's|{LIBRARY}/\\*.py|{LIBRARY}/a*.py|' pipeline.py")
    site.run("teamster run")
    assert "json" in (site.disk / "report.md").read_text()
    assert "Everything is up to date" in site.run("teamster run")
    assert set(site.queue().values()) <= {"COMPLETING"}


def test_a_dask_shuffle_between_nodes_at_the_address_that_they_reach(site):
    site.write(
        "shuffle.py",
        """
        import socket
        import dask.dataframe as dd
        import pandas as pd
        from distributed import Client
        import teamster as tm

        frame = pd.DataFrame({"key": [f"k{number % 10}" for number in range(1000)], "value": range(1000)})
        with tm.Cluster(pools={"whole": tm.Pool(cores=2, memory="1500MB")}) as cluster, Client(cluster) as client:
            cluster.scale(2)
            client.wait_for_workers(2)
            shuffled = dd.from_pandas(frame, npartitions=4).shuffle("key", shuffle_method="p2p")
            sums = shuffled.map_partitions(lambda part: part.groupby("key").value.sum()).compute()
            assert sorted(sums.items()) == sorted(frame.groupby("key").value.sum().items())
            assert len(set(client.run(socket.gethostname).values())) == 2
            assert cluster.scheduler_address.startswith("tls://10.77.0.1:"), cluster.scheduler_address
        """,
    )
    site.run("python shuffle.py")


def test_behind_a_firewall_the_error_names_the_remedy_and_that_works(site):
    site.write("pipeline.py", 'import teamster as tm\npipeline = tm.Pipeline()\npipeline.add("answer", abs, -42)\n')
    site.raise_firewall()
    output = site.run("teamster doctor", check=False)
    assert "cannot reach the driver" in output and "inside a job" in output
    site.run("srun --cpus-per-task 2 --mem 2G teamster run")
    assert "42" in site.run("srun teamster read answer")


def test_a_project_on_the_login_hosts_own_disk_is_said_to_be_out_of_the_jobs_sight(site):
    folder = f"/tmp/{site.project.name}"
    site.write("pipeline.py", 'import teamster as tm\npipeline = tm.Pipeline()\npipeline.add("answer", abs, -42)\n')
    output = site.run(f"cp -r . {folder} && cd {folder} && teamster run", check=False)
    assert f"Jobs probably cannot see {folder}" in output and "pool's settings" not in output
    shared = f"echo 'directory = \"{site.project}/state\"' >>teamster.toml"
    assert f"Jobs cannot see {folder}." in site.run(f"{shared} && teamster run", folder=folder, check=False)


def test_an_edit_on_another_host_is_seen_at_once_and_an_output_on_a_nodes_disk_is_named(site):
    site.write(
        "stamps.py",
        """
        import subprocess, time
        from teamster.values.files import stamp

        time.sleep(0.1)  # the stamp of a file that is newer than this includes its content
        before = stamp("input.txt")
        subprocess.run(["ssh", "c4", f"echo more >>{__file__.replace('stamps.py', 'input.txt')}"], check=True)
        assert stamp("input.txt").size == before.size + 5
        """,
    )
    site.write("input.txt", "one")
    site.run("python stamps.py")
    site.write(
        "pipeline.py",
        """
        import teamster as tm

        def make():
            open("/tmp/made.txt", "w").close()
            return tm.File("/tmp/made.txt")

        pipeline = tm.Pipeline()
        pipeline.add("make", make)
        """,
    )
    output = site.run("teamster run", env={"TEAMSTER_FILE_LAG": "6s"}, check=False)
    assert "/tmp/made.txt does not show on login" in output and "jobs probably cannot see it" in output
