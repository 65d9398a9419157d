"""`teamster doctor` on a site with two networks and firewalled nodes."""

import json

import pytest

pytestmark = pytest.mark.site

ONLY_SSH_AND_SLURM = """
    table inet closed { chain input {
        type filter hook input priority 0; ct state established,related accept
        tcp dport { 22, 6818 } accept; iifname eth0 drop
    }; }
"""


def test_doctor_tries_the_route_both_ways(site):
    site.write("teamster.toml", 'backend = "slurm"\n[pools.p]\noptions = ["--nodelist=c1"]\n')
    site.write("closed.nft", ONLY_SSH_AND_SLURM)
    site.run(f"nft -f {site.disk}/closed.nft", host="c1", user="root", folder="/")
    try:
        output = site.run("teamster doctor --json 2>/dev/null")
    finally:
        site.run("nft delete table inet closed", host="c1", user="root", folder="/")
    found = json.loads(output)
    first_address, route = found["warnings"]["p"]
    assert found["ok"]
    assert "198.51.100.1" in first_address and "does not answer from c1" in first_address
    assert "cannot reach the worker on c1" in route
