"""Replies to submit, status and cancel commands, as real batch systems printed them or their manuals say."""

import re
from collections import Counter

import pytest

from teamster.backends.base import NoAnswer, Refused

from support import ROOT
from support.sites import request
from support.transcripts import entries, recorded, replaying, says

pytestmark = pytest.mark.quick

SUBMIT = {"slurm": "sbatch", "sge": "qsub", "pbs": "qsub", "lsf": "bsub", "htcondor": "condor_submit"}
CANCEL = {"slurm": "scancel", "sge": "qdel", "pbs": "qdel", "lsf": "bkill", "htcondor": "condor_rm"}


def outcome(name, reply, tmp_path, count=2, **site):
    """The ids of a submission that got this reply, or its kind of refusal, or "unknown"."""
    backend, _ = replaying(name, {SUBMIT[name]: reply}, **site)
    (tmp_path / "job.sh").write_text("#!/bin/sh\n")
    try:
        return backend.submit(request(count=count), tmp_path / "job.sh")
    except Refused as refusal:
        assert str(refusal) == reply.text
        return refusal.kind
    except NoAnswer:
        return "unknown"


def plain_calls(name, command):
    """Every recorded call of a command whose output went through nothing else."""
    for file in sorted((ROOT / "tests" / "transcripts" / name).glob("*.txt")):
        for line, reply in entries(f"{name}/{file.name}"):
            if re.fullmatch(rf"(?:(?:echo|printf) [^;]*\| )?{command}\b[^;|>]*", re.sub("'[^']*'", "''", line)):
                yield file.stem, line, reply


@pytest.mark.parametrize("name", ["slurm", "sge", "pbs", "htcondor"])
def test_every_recorded_submission_is_understood(name, tmp_path):
    seen = Counter()
    for file, line, reply in plain_calls(name, SUBMIT[name]):
        if re.search("--test-only|--wait|-W |-Q |-sync|-w v|-queue 0", line):  # these print no id, or wait for the job
            continue
        result = outcome(name, reply, tmp_path)
        if reply.status == 0:
            assert isinstance(result, list), line
            number = re.search(r"(?:cluster )(\d+)", reply.out) or re.search(r"(\d+)", reply.out)
            assert [re.match(r"\d+", job)[0] for job in result] == [number[1]] * 2, line
            result = "accepted"
        elif file == "controller-down" or "nosuch@" in line:
            assert result == "unknown", line
        elif re.search(r"--array=(0-1001|1001|5-1)|-t 1-(5|1001)$|-J 0-10000|-queue 5", line):
            assert result == "array_size", line
        elif "limit" in file:
            assert result == ("array_limit" if name == "sge" else "limit"), line
        else:
            assert result == "never", line
        seen[result] += 1
    assert seen["accepted"] > 20
    assert len(seen) == 5


def test_every_recorded_wording_of_a_pbs_limit_is_back_pressure(tmp_path):
    refusals = {reply.err for _, reply in entries("pbs/submit-limit.txt") if reply.err}
    assert len(refusals) == 11
    assert {outcome("pbs", says(err=words, status=38), tmp_path) for words in refusals} == {"limit"}


@pytest.mark.parametrize("name", ["slurm", "sge", "pbs", "htcondor"])
def test_cancelling_what_is_gone_is_no_error_but_an_outage_is(name):
    ids = {"pbs": ["5.head"], "htcondor": ["5.0"]}.get(name, ["5"])
    calls = [
        call for call in plain_calls(name, CANCEL[name]) if not re.search(r"nonsense|77\]|3,4|\$|1083|l$", call[1])
    ]
    assert len(calls) > 10
    for _, line, reply in calls:
        backend, _ = replaying(name, {CANCEL[name]: reply})
        if re.search("refused|Unable to contact|timed out|double free", reply.text):
            with pytest.raises(NoAnswer):
                backend.cancel(ids)
        else:
            assert backend.cancel(ids) is None, line


@pytest.mark.parametrize(
    ("name", "replies"),
    [
        ("slurm", {"squeue": recorded("slurm/controller-down.txt", "squeue -h")}),
        ("slurm", {"squeue": says()}),
        ("slurm", {"squeue": says("Project 4711: 83% used\n")}),
        ("sge", {"qstat": recorded("sge/controller-down.txt", "qstat -xml")}),
        ("sge", {"qstat": says()}),
        ("sge", {"qstat": says(recorded("sge/status-array.txt", "qstat -xml", 1).out[:-20])}),
        ("pbs", {"qselect": recorded("pbs/controller-down.txt", "qselect")}),
        ("pbs", {"qselect": says("1.head\n"), "qstat -f": recorded("pbs/controller-down.txt", "qstat -f -F")}),
        ("pbs", {"qselect": says("1.head\n"), "qstat -f": says()}),
        ("lsf", {"bjobs": says(err="LSF daemon (LIM) not responding ... still trying", status=255)}),
        ("lsf", {"bjobs": says()}),
        ("lsf", {"bjobs": says("12^0^RU")}),
        ("htcondor", {"condor_q": says(err="Error: Can't find address for schedd", status=1)}),
        ("htcondor", {"condor_q": says('[\n{\n  "ClusterId": 8,\n')}),
    ],
)
def test_a_failed_or_garbled_poll_is_never_an_empty_queue(name, replies):
    with pytest.raises(NoAnswer):
        replaying(name, replies)[0].poll()


@pytest.mark.parametrize(
    ("name", "replies"),
    [
        ("slurm", {"squeue": says("Welcome!\nJOBID|STATE|PARTITION\n")}),
        ("sge", {"qstat": recorded("sge/status-array.txt", "qstat -xml")}),
        ("pbs", {"qselect": says()}),
        ("pbs", {"qselect": says("1079.head\n"), "qstat -f": recorded("pbs/status.txt", "qstat 1079")}),
        ("pbs", {"qselect": says("1075.head\n"), "qstat -f": recorded("pbs/status.txt", "qstat 1075")}),
        ("lsf", {"bjobs": says(err="No unfinished job found")}),
        ("lsf", {"bjobs": says(err="No job found", status=255)}),
        ("htcondor", {"condor_q": recorded("htcondor/02-status.txt", "condor_q 99999 -json")}),
    ],
)
def test_an_empty_queue_is_no_failure(name, replies):
    assert replaying(name, replies)[0].poll() == []


BANNER = "Project 4711: 83% used\n"


@pytest.mark.parametrize(
    ("name", "line", "ids"),
    [
        ("slurm", "Submitted batch job 12", ["12_0", "12_1"]),
        ("slurm", "12", ["12_0", "12_1"]),
        ("slurm", "12;c2", ["12_0;c2", "12_1;c2"]),
        ("slurm", "Submitted batch job 12 on cluster c2", ["12_0;c2", "12_1;c2"]),
        ("sge", 'Your job-array 12.1-2:1 ("a") has been submitted', ["12.1", "12.2"]),
        ("sge", "12.1-2:1", ["12.1", "12.2"]),
        ("pbs", "12[].head.example.org", ["12[0].head.example.org", "12[1].head.example.org"]),
        ("pbs", "12[]", ["12[0]", "12[1]"]),
        ("lsf", "Job <12> is submitted to queue <medium>", ["12[1]", "12[2]"]),
        (
            "lsf",
            "Job is submitted to <cpp> project.\nJob <12> is submitted to default queue <normal>.",
            ["12[1]", "12[2]"],
        ),
        (
            "lsf",
            "User <a>: Pending job threshold reached. Retrying in 60 seconds...\nJob <12> is submitted to queue <q>.",
            ["12[1]", "12[2]"],
        ),
        ("htcondor", "Submitting job(s)..\n2 job(s) submitted to cluster 12.", ["12.0", "12.1"]),
    ],
)
def test_an_id_is_found_among_banners_in_any_form(name, line, ids, tmp_path):
    assert outcome(name, says(f"{BANNER}{line}\n{BANNER}", BANNER), tmp_path) == ids
    assert outcome(name, says(BANNER, BANNER), tmp_path) == "unknown"
    assert outcome(name, says(f"{line}\n{line.replace('12', '13')}\n"), tmp_path) == "unknown"


POLICY = (
    "\nsbatch: error: Batch job submission failed: Job violates accounting/QOS policy (job submit limit, user's size"
)


@pytest.mark.parametrize(
    ("name", "words", "kind"),
    [
        ("slurm", f"sbatch: error: AssocMaxSubmitJobLimit{POLICY}", "limit"),
        ("slurm", f"sbatch: error: QOSGrpSubmitJobsLimit{POLICY}", "limit"),
        ("slurm", f"sbatch: error: QOSMaxWallDurationPerJobLimit{POLICY}", "never"),
        ("slurm", f"sbatch: error: QOSMinGRES{POLICY}", "never"),
        ("slurm", POLICY, "limit"),
        ("slurm", "sbatch: error: Batch job submission failed: Unexpected Message Received", "unknown"),
        ("slurm", "sbatch: error: you have too many pending jobs", "limit"),
        ("slurm", "4711\nPlease name your project", "never"),
        ("slurm", "Connection to login1 closed by remote host.", "unknown"),
        ("slurm", "Wait your turn", "limit"),
        ("slurm", "Enforcing max jobs per user...OK\nPlease name your project", "never"),
        ("slurm", "Max jobs: 50. If it fails, try again\nsbatch: error: invalid partition specified: x", "never"),
        ("pbs", "Maximum number of jobs per user: 100\nqsub: Unknown queue", "never"),
        ("sge", 'Max jobs: 9\nUnable to run job: unknown resource "x"', "never"),
        ("lsf", "Max jobs: 9\nx: No such queue. Job not submitted.", "never"),
        ("htcondor", "Max jobs: 9\nERROR: Parse error in expression: ", "never"),
        ("pbs", "qsub: submit error (Maximum number of jobs already in queue for user MSG=total 9)", "limit"),
        ("lsf", "Bad runtime specification. Job not submitted", "never"),
        ("lsf", "Group <g>: Pending job threshold reached. Job not submitted.", "limit"),
        ("lsf", "Job array index too large. Job not submitted.", "array_size"),
        ("lsf", "batch system daemon not responding ... still trying", "unknown"),
        ("lsf", "Cannot connect to LSF. Please wait ...", "unknown"),
        ("lsf", "LSF is down. Please wait ...", "unknown"),
    ],
)
def test_documented_refusals_are_told_apart(name, words, kind, tmp_path):
    assert outcome(name, says(err=words, status=1), tmp_path, limit_message="your turn") == kind
