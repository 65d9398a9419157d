"""Large results between nodes that can reach each other, and between nodes that cannot."""

import pytest

pytestmark = pytest.mark.site

PROGRAM = """
    import socket
    import teamster as tm

    def make():
        return socket.gethostname(), bytes(2**22)

    def use(made):
        return made[0] != socket.gethostname(), len(made[1])

    pools = {name: tm.Pool(cores=1, memory="500MB", options=[f"--nodelist={name}"], min_jobs=1) for name in NODES}
    with tm.Cluster(pools=pools) as cluster:
        one, other = (cluster.using(pool=name) for name in pools)
        print([other.submit(use, one.submit(make)).result() for _ in range(2)])
"""


@pytest.mark.parametrize("interface", ["eth0", "lo"])
def test_a_value_goes_through_the_driver_only_where_workers_cannot_reach_each_other(site, interface):
    site.write("teamster.toml", f'backend = "slurm"\n[site]\nworker_interface = "{interface}"\n')
    site.write("program.py", PROGRAM.replace("NODES", '("c1", "c2")'))
    assert "[(True, 4194304), (True, 4194304)]" in site.run("python program.py")
    (journal,) = site.disk.glob(".teamster/runs/*/journal.jsonl")
    assert ("go through the driver" in journal.read_text()) == (interface == "lo")
