import json
import os
import shutil
from pathlib import Path

import pytest

import teamster as tm

from support import ROOT, python, teamster, write
from support.programs import need


def published():
    return sorted(path.parent.name for path in Path("results").glob("*/calls.vcf.gz"))


def built():
    targets = json.loads(teamster("status", "--json").stdout)["targets"]
    return {target["name"]: target["done"] for target in targets if target["done"]}


def add_lane(sample, lane):
    with open("samples.csv", "a") as sheet:
        print(sample, lane, *(f"data/{sample}_{lane}_R{mate}.fq" for mate in (1, 2)), sep=",", file=sheet)


@pytest.mark.slurm
def test_samples_go_their_own_ways_through_failures_new_lanes_and_parameters(slurm, monkeypatch):
    has_programs = all(map(shutil.which, ["bowtie2", "samtools", "bcftools"]))
    need(has_programs and Path("/usr/share/doc/bowtie2/examples/reads").exists(), "bowtie2, samtools and bcftools")
    left_out = shutil.ignore_patterns(".teamster", "data", "results")
    shutil.copytree(ROOT / "examples/variant_calling", ".", ignore=left_out, dirs_exist_ok=True)
    python("make_data.py")
    write("teamster.toml", '[pools.cpu]\ncores = 2\nmemory = "800MB"\nmax_jobs = 1')

    # Sample D is aligned only once sample A is published, so a barrier between the steps would fail it.
    shim = f"""
        #!/bin/bash
        if [[ $* == *D_L1* ]]; then
            timeout 200 bash -c 'until [ -e results/A/calls.vcf.gz ]; do sleep 0.2; done' || exit
        fi
        exec {shutil.which("bowtie2")} "$@"
    """
    write("bin/bowtie2", shim).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    corrupt = Path("data/C_L2_R1.fq")
    reads = corrupt.read_bytes()
    corrupt.write_text("not FASTQ\n")
    first = teamster("run", "--backend", "slurm", "--errors", "continue", check=False)
    assert first.returncode == 1 and "align[C,L2]" in first.stderr
    assert published() == ["A", "B"] and not Path("results/C").exists()
    assert built()["align"] == 5 and "`check[D]` is skipped: only" in teamster("why", "check").stdout

    corrupt.write_bytes(reads)
    teamster("run")
    assert built()["align"] == 1 and not list(Path(".teamster").rglob("lane.bam"))

    add_lane("E", "L1")
    plan = {each["name"]: each for each in json.loads(teamster("run", "--dry-run", "--json").stdout)}
    assert [plan[name]["outdated_branches"] + plan[name]["waiting_branches"] for name in ("align", "merge")] == [1, 1]
    teamster("run")
    assert built() == {"align": 1, "merge": 1, "check": 1, "regions": 1, "call": 3, "concat": 1, "summary": 1}
    assert all(tm.read(f"concat[{sample}]")["variants"] > 10 for sample in "ABCE")

    raised = teamster("run", "--set", "min_reads=2000")
    assert "Removed `results/B/calls.vcf.gz`" in raised.stderr and not Path("results/B").exists()
    assert "and 2,000 are needed" in teamster("why", "check[B]").stdout
    assert "B\t" not in Path("results/summary.tsv").read_text()
    teamster("run")
    assert built() == {} and published() == ["A", "B", "C", "E"]

    # The first lane of this sample was deleted after its merge, and the dry run knows that.
    add_lane("B", "L2")
    assert "2 of 8" in teamster("run", "--dry-run").stdout
