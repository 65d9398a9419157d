"""Each batch system's states, endings and limits, as recorded or documented."""

import re

import pytest

from teamster.backends import htcondor, lsf, pbs_jobs, pbs_site, sge, slurm
from teamster.backends.base import JobStatus, NoAnswer
from teamster.model.fields import Gpus
from teamster.model.site import Limit
from teamster.model.units import GIB, MIB

from support import ROOT
from support.sites import request
from support.transcripts import entries, recorded, replaying, says

pytestmark = pytest.mark.quick

TAG = "tm-0123abcd-7"
BANNER = "Project 4711: 83% used\n"


@pytest.mark.parametrize(
    ("words", "reasons", "state", "cause"),
    [
        (
            "PENDING",
            "None Priority PartitionDown PartitionInactive QOSMaxJobsPerUserLimit",
            "pending",
            None,
        ),
        ("PENDING", "PartitionTimeLimit JobHeldAdmin QOSMaxCpuPerJobLimit DependencyNeverSatisfied", "stuck", None),
        ("CONFIGURING REQUEUED REQUEUE_FED EXPEDITING", "None", "pending", None),
        ("REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT", "None", "stuck", None),
        ("RUNNING", "None", "running", None),
        ("COMPLETING SUSPENDED STOPPED SIGNALING RESIZING STAGE_OUT REVOKED INVENTED", "None", "unknown", None),
        ("COMPLETED FAILED", "None", "ended", None),
        ("CANCELLED", "PartitionDown", "ended", "cancelled"),
        ("TIMEOUT DEADLINE", "TimeLimit", "ended", "walltime"),
        ("OUT_OF_MEMORY", "OutOfMemory", "ended", "memory"),
        ("NODE_FAIL BOOT_FAIL", "NodeDown", "ended", "node"),
        ("PREEMPTED", "None", "ended", "preempted"),
    ],
)
def test_every_state_of_slurm_has_its_meaning(words, reasons, state, cause):
    for word in words.split():
        for reason in reasons.split():
            [job] = slurm.read_queue(
                says(f"7_3|{word}|cpu|1800000000|1-00:00:05|{reason}|(null)|a|b\nc|/jobs/{TAG}.sh\n")
            )
            assert (job.id, job.state, job.cause, job.tag, job.index) == ("7_3", state, cause, TAG, 3)
            assert job.time_left == (86405 if state == "running" else None)
            assert job.expected_start == (1800000000 if state == "pending" else None)


def test_slurm_asks_the_cluster_that_an_id_names():
    backend, replay = replaying(
        "slurm", {"squeue -M c2": says("CLUSTER: c2\nJOBID|\n5|RUNNING|a|0|1:00|None|||\n"), "scancel": says()}
    )
    backend.cancel(["5;c2", "6_1;c2"])
    assert replay.calls == ["scancel -M c2 5 6_1"]
    assert [job.id for job in backend.poll()] == ["5;c2"]


@pytest.mark.parametrize(
    ("file", "causes"),
    [
        ("accounting", {"68": None, "69": None, "70": None, "74": "cancelled", "75": "cancelled"}),
        ("out-of-memory", {"53": "memory", "55": "memory", "56": "memory", "57": "memory"}),
        ("walltime", {"3": "walltime", "5": "walltime"}),
    ],
)
def test_slurms_accounting_gives_the_cause(file, causes):
    rows = [line.split("|") for line in recorded(f"slurm/{file}.txt", "sacct -P").out.splitlines()]
    listing = "\n".join("|".join(row[column] for column in (0, 2, 3, 6, 9)) for row in rows)
    assert {job: slurm.read_accounting(listing, job).cause for job in causes} == causes
    assert slurm.read_accounting(listing, "7777") is None


def test_slurms_limits_and_usable_sizes_are_read_and_accounting_is_optional():
    replies = {
        "sinfo": says("a|64|257000|gpu:a100:2(S:0),gpu:v100:1,mps:100|9|r[01-03]n[1-3],x\nb|8|1|(null)|1|y\n"),
        "scontrol -a": says(
            "PartitionName=a Default=YES QoS=small MaxTime=UNLIMITED State=UP\nPartitionName=b MaxTime=30:00\n"
        ),
        "scontrol -o show node r01n1,y": says("NodeName=r01n1 CPUEfctv=62 MemSpecLimit=7000\n"),
        "scontrol show config": says(
            "ClusterName = c\nAccountingStorageEnforce = limits\n"
            "MaxArraySize = 900\nSchedulerParameters = max_array_tasks=50\n"
        ),
    }
    accounting = {
        "sacctmgr -nP show qos": says("small|5|02:00:00\nnormal|40|1-00:00:00\nlong||\n"),
        "sacctmgr -nP show assoc": says("c||70|normal,long|lab|3-00:00:00\nother||900|long|lab|10\n"),
    }
    site = replaying("slurm", replies | accounting)[0].describe()
    [node] = site.queue(None).nodes
    assert (node.cores, node.memory, node.gpus, node.gpu_models, node.number) == (
        62,
        250000 * MIB,
        3,
        ("a100", "v100"),
        9,
    )
    assert (site.queue("a").max_walltime, site.queue("b").max_walltime, site.queue("b").nodes[0].memory) == (
        7200,
        1800,
        None,
    )
    assert site.max_array == 50 and site.walltime_limits == (86400, 3 * 86400)
    assert site.limits == (Limit(5, queues={"a"}), Limit(70, queues={"b"}))
    assert replaying("slurm", replies)[0].describe().limits == ()


def test_grid_engines_ranges_are_spread_into_elements():
    listing = recorded("sge/status-array.txt", "qstat -xml", 1).out
    jobs = sge.read_queue(says(BANNER + listing + BANNER), 0)
    assert [(job.id, job.state) for job in jobs] == [(f"7.{n}", "running" if n < 3 else "pending") for n in range(1, 9)]
    for ranges, numbers in {"3,4,6,7": [3, 4, 6, 7], "3,4,6-10:2": [3, 4, 6, 8, 10]}.items():
        assert [job.index + 1 for job in sge.read_queue(says(listing.replace("3-8:1", ranges)), 0)[2:]] == numbers
    states = {"pending": "qw Rq t", "running": "r Rr", "stuck": "Eqw hqw hRq Ehqw", "unknown": "dr dt s S T Rs new"}
    for state, words in states.items():
        for word in words.split():
            assert sge.read_queue(says(listing.replace(">qw<", f">{word}<")), 0)[-1].state == state, word


def test_grid_engines_reasons_leave_out_other_queues():
    def reason(file, command, words="qw", queue=""):
        return sge.read_reason(recorded(f"sge/{file}.txt", command).out, JobStatus("1", "pending", words, queue=queue))

    assert reason("submit-rejected", "qstat -j 38", queue="closed.q").endswith("because it is disabled")
    assert reason("submit-limit", "qstat -j 17", queue="cpu.q") == "job dropped because of user limitations"
    assert (
        reason("error-state", "qstat -j 10", "Eqw")
        == "error: can't chdir to /no/such/folder: No such file or directory"
    )


@pytest.mark.parametrize(
    ("file", "job", "asked", "cause"),
    [
        ("walltime", 1, "h_rt=5,h_vmem=1G", "walltime"),
        ("walltime", 3, "h_vmem=1G", "walltime"),
        ("out-of-memory", 43, "h_vmem=200M", "memory"),
        ("out-of-memory", 43, "h_rt=600", "memory"),
        ("out-of-memory", 43, "arch=x", "unknown"),
        ("accounting", 2, "h_rt=600", None),
        ("accounting", 6, "h_rt=600", None),
        ("requeue", 46, "h_rt=600", None),
    ],
)
def test_grid_engines_one_code_for_two_limits_is_told_apart(file, job, asked, cause):
    assert (
        sge.read_accounting(f"{recorded(f'sge/{file}.txt', f'qacct -j {job} ').out}category -l {asked}\n").cause
        == cause
    )


def pbs_queue(reply):
    return pbs_jobs.read_jobs(pbs_jobs.job_records(reply), False, {})


def test_pbs_lists_subjobs_but_not_their_parent():
    jobs = pbs_queue(recorded("pbs/status.txt", "qstat -tfw"))
    assert [(job.id, job.state, job.index, job.reason, job.cause) for job in jobs] == [
        ("1076[0].head", "ended", 0, jobs[0].reason, "cancelled"),
        ("1076[1].head", "running", 1, "", None),
        ("1076[2].head", "pending", 2, "", None),
        ("1077.head", "stuck", 0, "held", None),
        ("1078.head", "pending", 0, "Not Running: Not enough free nodes available", None),
    ]
    assert jobs[0].reason.endswith("terminated by alice@head")
    comments = re.sub("(Job Id.*)", r"\1\n    job_state = Q", recorded("pbs/submit-rejected.txt", "qstat -fw").out)
    assert [job.state for job in pbs_queue(says(comments))] == [
        "stuck",
        "pending",
        "stuck",
        "stuck",
        "stuck",
        "pending",
    ]


def test_pbs_names_are_unfolded_and_ids_keep_the_spelling_that_qsub_gave():
    folded = recorded("pbs/status-json.txt", "qstat -f 1114").out.split("Job Id")[1]
    assert pbs_site.records(f"Job Id{folded}", "Job Id: ")["1114.head"]["Job_Name"] == "long-name-" * 8
    backend, _ = replaying("pbs", {"qselect": says("1114.head\n"), "qstat -f": says(f"Job Id{folded}")})
    backend.watch(["1114"])
    assert [job.id for job in backend.poll()] == ["1114"]


def test_pbs_endings_have_their_causes():
    listing = "".join(reply.out for line, reply in entries("pbs/endings.txt") if line.startswith("qstat -x"))
    causes = {
        job[:4]: pbs_jobs.read_ending(record, False).cause
        for job, record in pbs_site.records(listing, "Job Id: ").items()
    }
    cancelled = dict.fromkeys(map(str, range(2003, 2009)), "cancelled")
    assert {job: cause for job, cause in causes.items() if cause} == {"2000": "walltime", "2002": "memory", **cancelled}
    assert [pbs_jobs.read_ending({"exit_status": code}, True).cause for code in ("-10", "-11", "1")] == [
        "memory",
        "walltime",
        None,
    ]


def test_pbs_never_gets_a_subjob_in_a_list():
    backend, replay = replaying("pbs", {"qdel": says()}, dialect="pro")
    backend.cancel(["7[3].head", "5.head", "7[1].head", "7[2].head", "7[5].head", "8[6].head", "6.head"])
    assert replay.calls == ["qdel 5.head 6.head", "qdel 7[1-3].head", "qdel 7[5].head", "qdel 8[6].head"]


def test_pbs_limits_are_the_users_own():
    queue = recorded("pbs/submit-limit.txt", "qstat -Qf workq | grep max_").out
    threshold = recorded("pbs/submit-limit.txt", "qstat -Qf workq | grep threshold").out
    server = recorded("pbs/submit-limit.txt", "qstat -Bf | grep").out + "    max_queued = [u:alice=9]\n"
    replies = {"qstat -Bf": says(f"Server: head\n{server}"), "qstat -Qf": says(f"Queue: workq\n{queue}{threshold}")}
    site = replaying("pbs", replies)[0].describe()
    assert site.limits == (Limit(9), Limit(2, "jobs", {"workq"}), Limit(2, "pending", {"workq"}))
    assert site.max_array == 10000


def test_every_documented_state_and_ending_of_lsf_has_its_meaning():
    states = {
        "pending": "PEND WAIT",
        "stuck": "PSUSP",
        "running": "RUN",
        "unknown": "USUSP SSUSP UNKWN NEW",
        "ended": "DONE EXIT ZOMBI",
    }
    for state, words in states.items():
        for word in words.split():
            [job] = lsf.read_queue(says(f"12^4^{word}^q^90 second(s)^10.0/host^-^-^a^b.{TAG}[4]\n"))
            assert (job.id, job.state, job.tag, job.index) == ("12[4]", state, TAG, 3)
            assert job.time_left == (510 if word == "RUN" else None)
    endings = {
        "walltime": "RUNLIMIT CPULIMIT DEADLINE WINDOW",
        "memory": "MEMLIMIT SWAP",
        "cancelled": "OWNER ADMIN FORCE_OWNER FORCE_ADMIN BUCKET_KILL",
        "preempted": "PREEMPT LOAD RC REQUEUE_OWNER REQUEUE_ADMIN",
        "node": "ZOMBIE REMOVE_HUNG_JOB",
        "unknown": "PROCESSLIMIT THREADLIMIT EXTERNAL_SIGNAL",
        None: "CWD_NOTEXIST PRE_EXEC_FAIL",
    }
    documented = re.findall(r"`TERM_(\w+)`", (ROOT / "tests/transcripts/lsf/README.md").read_text())
    expected = {word: cause for cause, words in endings.items() for word in words.split()}
    assert {word: lsf.read_cause(f"TERM_{word}: job killed") for word in documented} == expected


def test_an_older_lsf_is_asked_for_fewer_fields():
    old = says(err="<pend_reason> in the format string is not a valid field name", status=255)
    backend, _ = replaying(
        "lsf", {"bjobs -a -o jobid jobindex stat queue job_name": says("12^0^RUN^q^a\n"), "bjobs": old}
    )
    assert [(job.id, job.state) for job in backend.poll()] == [("12", "running")]


def test_bkill_is_never_run_in_a_way_that_means_all_jobs():
    backend, replay = replaying("lsf", {"bkill": says("Job <7[1]> is being terminated", "Job <8> is not found", 255)})
    backend.cancel([])
    backend.cancel(["0", ""])
    backend.cancel(["7[1]", "8"])
    assert replay.calls == ["bkill 7[1] 8"]
    with pytest.raises(NoAnswer):
        backend.cancel(["7[1]", "8", "9"])


def test_htcondors_listing_and_holds_are_read():
    jobs = htcondor.read_queue(recorded("htcondor/02-status.txt", "condor_q 8 -json"), 0)
    assert [(job.id, job.state) for job in jobs] == [("8.1", "running"), ("8.2", "running"), ("8.3", "pending")]
    rows = [line.split("\t") for line in recorded("htcondor/06-deaths.txt", "condor_q -af:jt").out.splitlines()]
    ads = {
        row[0]: {"JobStatus": 3, "LastHoldReasonCode": int(row[3]), "LastHoldReason": row[5]}
        for row in rows
        if row[1] == "5"
    }
    causes = {job: htcondor.read_ending(ad).cause for job, ad in ads.items()}
    assert causes == dict.fromkeys(ads, "cancelled") | {"28.0": "memory", "30.0": "walltime"}
    backend, _ = replaying("htcondor", {"condor_history 8.0": recorded("htcondor/02-status.txt", "condor_history 8 ")})
    assert backend.explain("8.0").words == "Completed with exit code 0"
    assert backend.explain("9.0") is None


COMPLEXES = """\
h_vmem h_vmem MEMORY <= YES {} 0 0
mem_free mf MEMORY <= YES NO 0 0
GPU g INT <= YES {} 0 0
"""


@pytest.mark.parametrize(
    ("consumable", "site", "lines"),
    [
        (("NO", "YES"), {}, ["-pe one 4", "-l mem_free=2048M", "-l GPU=0.25"]),
        (("YES", "JOB"), {}, ["-pe one 4", "-l h_vmem=512M", "-l GPU=1"]),
        (("JOB", "HOST"), {}, ["-pe one 4", "-l h_vmem=2048M", "-l GPU=1"]),
        (("NO", "JOB"), {"memory_resource": "h_vmem"}, ["-pe one 4", "-l h_vmem=512M", "-l GPU=1"]),
        (("YES", "JOB"), {"memory_per": "none", "parallel_environment": "x"}, ["-pe x 4", "-l GPU=1"]),
        (("YES", "JOB"), {"memory_per": "job", "gpu_resource": "card"}, ["-pe one 4", "-l h_vmem=2048M", "-l card=1"]),
    ],
)
def test_grid_engine_is_asked_by_the_sites_own_names_and_shares(consumable, site, lines):
    replies = {
        "qconf -sc": says(COMPLEXES.format(*consumable)),
        "qconf -spl": says("mpi\none\nsmp\n"),
        "qconf -sp mpi": says("allocation_rule $fill_up\n"),
        "qconf -sp ": says("allocation_rule $pe_slots\n"),
        "qconf -sq": says("qname q\npe_list mpi \\\n    one\nqname other\npe_list smp\n"),
    }
    script = replaying("sge", replies, **site)[0].script(request(queue="q", cores=4, memory=2 * GIB, gpus=Gpus(1)))
    assert re.findall(r"^#\$ (-(?:pe|l) .*)", script, re.M) == lines


def test_lsf_can_be_given_the_script_as_an_argument(tmp_path):
    (script := tmp_path / "job.sh").touch()
    for site, call in (({}, "bsub"), ({"script_on": "argument"}, f"bsub {script}")):
        backend, replay = replaying("lsf", {"bsub": says("Job <12> is submitted to queue <q>.")}, **site)
        assert (backend.submit(request(), script), replay.calls) == (["12"], [call])
