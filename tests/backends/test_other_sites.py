"""What LSF, Grid Engine and HTCondor tell of a site, and what raw options fix on every batch system."""

import json
import re

import pytest

import teamster as tm
from teamster.backends import htcondor
from teamster.backends.base import NoAnswer
from teamster.model.errors import ConfigError
from teamster.model.fields import Gpus
from teamster.model.resources import Resources
from teamster.model.routing import Router
from teamster.model.site import Minimum, Node, OptionEffects, Queue, Site
from teamster.model.units import GIB, MIB
from teamster.sites.first_config import config_text

from support.sites import LIVE, queue, request
from support.transcripts import replaying, says

quick = pytest.mark.quick


# Options


@quick
@pytest.mark.parametrize(
    ("name", "site", "option", "effects"),
    [
        ("pbs", {}, "#PBS -lwalltime=10:00,place=scatter:excl", {"walltime": 600, "whole_nodes": True}),
        ("pbs", {}, "-l select=2:ncpus=4:mem=2gb+1:mem=4gb -M me@lab -p 5", {"memory": 2 * GIB}),
        ("pbs", {}, "-l pmem=512mb -qlong", {"memory_per_core": 512 * MIB, "changes_queue": True}),
        ("pbs", {}, "-l nodes=1:ppn=2,mem=1gb -W x=NACCESSPOLICY:SINGLEJOB", {"memory": GIB, "whole_nodes": True}),
        ("lsf", {}, "#BSUB -W 1:30/hostA -M 2GB -x", {"walltime": 5400, "memory": 2 * GIB, "whole_nodes": True}),
        ("lsf", {"memory_per": "core"}, "-W45 -M512MB!", {"walltime": 2700, "memory_per_core": 512 * MIB}),
        ("lsf", {}, "-We 10 -M 4000 -q long", {"changes_queue": True}),
        ("sge", {}, "#$ -l h_rt=1:0:0,s_rt=600 -l h_vmem=1G -M me@lab", {"walltime": 600, "memory_per_core": GIB}),
        ("sge", {}, "-pe smp 4 -l h_vmem=1G,excl", {"memory": 4 * GIB, "whole_nodes": True}),
        ("sge", {}, "-l mem_free=1G,exclusive=false -soft -l h_rt=5 -q a -hard -p -5", {}),
        ("sge", {}, "-q long.q", {"changes_queue": True}),
        ("htcondor", {}, "allowed_job_duration = 600", {"walltime": 600}),
        ("htcondor", {}, "Request_Memory = 1.5 GB", {"memory": 1536 * MIB}),
        ("htcondor", {}, "+RequestMemory = 900", {"memory": 900 * MIB}),
        ("htcondor", {}, "request_memory = 2 * MemoryUsage", {}),
        *((name, {}, "'unreadable", {}) for name in ("slurm", "pbs", "lsf", "sge", "htcondor")),
    ],
)
def test_what_options_fix_is_read_without_a_command(name, site, option, effects):
    backend, replay = replaying(name, {}, **site)
    assert backend.option_effects([option]) == OptionEffects(**effects)
    assert replay.calls == []


@quick
@pytest.mark.parametrize(
    ("name", "options", "fitted_time"),
    [
        ("pbs", ["-l walltime=600", "-l select=1:mem=1gb"], "-l walltime=00:30:00"),
        ("lsf", ["-W 10", "-M 1GB"], "-W 0:30"),
        ("sge", ["-l h_rt=600", "-l h_vmem=1G"], "-l h_rt=00:30:00"),
        ("htcondor", ["allowed_job_duration = 600", "request_memory = 1GB"], "allowed_job_duration = 1800"),
    ],
)
def test_time_is_fitted_and_grows_unless_options_fix_it(name, options, fitted_time):
    backend, _ = replaying(name, {})
    site = Site({"": Queue((Node(8, 16 * GIB),), 7 * 86400, 7 * 86400)})
    free, fixed = (Router({"p": tm.Pool(options=it)}, site, 0, True, backend.option_effects) for it in ([], options))
    task = Resources(duration=60, memory=GIB)
    assert fitted_time in backend.script(request(walltime=free.route(task).shapes[0].walltime))
    for size, had in (("duration", 600), ("memory", GIB)):
        assert free.stretch(task, size, had, 2 * had)
        assert fixed.stretch(task, size, had, 2 * had) is None


@quick
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lsf", "Master batch daemon internal error. Job not submitted."),
        ("lsf", "Batch daemon cannot fork. Job not submitted."),
        ("lsf", "Contacting batch daemon: Communication timeout. Job not submitted."),
        ("pbs", "qsub: Request not allowed: Server shutting down"),
        ("pbs", "qsub: Pbs Server is currently too busy to service this request. Please retry this request."),
    ],
)
def test_a_passing_fault_is_no_refusal(name, message, tmp_path):
    backend, _ = replaying(name, dict.fromkeys(["bsub", "qsub"], says(err=message, status=255)))
    with pytest.raises(NoAnswer) as failure:
        backend.submit(request(), tmp_path)
    assert failure.value.kind == "unavailable"


# LSF


def lsf_site(queues, default="", permitted=(), **site):
    sections = [f"QUEUE: {name}\n 30 20 Open:Active\n\n{text}\n" for name, text in queues.items()]
    replies = {
        "bqueues -l": says("".join(sections)),
        "bqueues -w -u alice": says("\n".join(["QUEUE_NAME PRIO", *permitted]), status=0 if permitted else 255),
        "bhosts -w -X": says("HOST_NAME STATUS JL/U MAX\nc1 ok - 8\nc2 ok - 8\nbig ok - 64\n"),
        "bhosts": says("HOST_NAME STATUS JL/U MAX\nplain ok - 16\nbig ok - 64\n"),
        "bmgroup": says("GROUP_NAME HOSTS\nplain c1 c2\n"),
        "bparams": says(f"DEFAULT_QUEUE = {default}\n"),
    }
    return replaying("lsf", replies, **site)[0].describe()


@quick
def test_a_job_without_a_queue_is_bounded_by_all_of_lsfs_default_queues():
    queues = {
        "short": " CPULIMIT      RUNLIMIT\n 9.0 min of c1   60.0 min of c1\n\nHOSTS: all ~big",
        "long": "DEFAULT LIMITS:\n RUNLIMIT\n 60.0 min\nMAXIMUM LIMITS:\n RUNLIMIT\n 600.0 min\nHOSTS: plain/ big+2",
    }
    site = lsf_site(queues, "short long")
    assert (site.queue("short").nodes, site.queue("short").max_walltime) == ((Node(8, number=2),), 3600)
    for name in (None, "short long", "short,long"):
        assert (site.queue(name).max_walltime, max(node.cores for node in site.queue(name).nodes)) == (36000, 64)
    assert '-q "short long"' in replaying("lsf", {})[0].script(request(queue="short,long"))


@quick
def test_lsfs_limits_on_slots_and_its_whole_nodes_are_read():
    queues = {"few": " TASKLIMIT\n 4\n\nHOSTS: plain", "wide": " PROCLIMIT\n 12 12 16\n\nHOSTS: plain"}
    queues["may"] = "SCHEDULING POLICIES:  FAIRSHARE  EXCLUSIVE"
    site = lsf_site(queues)
    assert (site.queue("few").nodes[0].cores, site.queue("few").minimum) == (4, Minimum())
    assert site.queue("wide").minimum == Minimum(nodes=2, cores=6)
    assert not site.queue("may").whole_nodes
    assert lsf_site(queues, whole_nodes=True).queue("may").whole_nodes


@quick
@pytest.mark.parametrize(
    ("text", "permitted", "access"),
    [
        ("USERS: all", (), "open"),
        ("USERS: bob alice", (), "open"),
        ("USERS: all ~alice", (), "denied"),
        ("USERS: physics/", (), "restricted"),
        ("USERS: physics/", ("normal", "spare"), "open"),
        ("USERS: physics/", ("spare",), "denied"),
        ("SCHEDULING POLICIES:  ONLY_INTERACTIVE\nUSERS: all", ("normal", "spare"), "denied"),
    ],
)
def test_init_passes_over_an_lsf_queue_that_may_not_be_open_to_the_user(text, permitted, access):
    site = lsf_site({"normal": text, "spare": "USERS: all"}, "normal", permitted)
    assert site.queue("normal").access == access
    assert f'[pools.cpu]\nqueue = "{"normal" if access == "open" else "spare"}"' in config_text("lsf", site, {})


# Grid Engine


def grid_engine(setting="", slots=32, gpu_type="RSMAP"):
    instances = "".join(f'<queue name="{it}"><queuevalue name="slots">{slots}</queuevalue></queue>' for it in "ab")
    replies = {
        "qconf -sc": says(f"gpu gpu {gpu_type} <= YES YES 0 0\nwhole w BOOL EXCL YES YES 0 0\n"),
        "qconf -sq": says(f"qname a\n{setting}\nqname b\n"),
        "qconf -su ours": says("name ours\nentries bob,@users\n"),
        "qconf -su second": says("name second\nentries @lab\n"),
        "qconf -su theirs": says("name theirs\nentries bob,@physics\n"),
        "qhost": says(f'<qhost><host name="n1">{instances}</host></qhost>'),
        "id -Gn": says("users lab\n"),
    }
    backend, replay = replaying("sge", replies, parallel_environment="smp")
    return backend, backend.describe(), replay


@quick
@pytest.mark.parametrize(
    ("setting", "access"),
    [
        ("user_lists NONE", "open"),
        ("user_lists theirs ours", "open"),
        ("xuser_lists theirs", "open"),
        ("user_lists theirs", "denied"),
        ("xuser_lists ours", "denied"),
        ("user_lists second", "restricted"),
        ("user_lists unreadable", "restricted"),
        ("user_lists theirs,[n1=ours]", "restricted"),
        ("projects physics", "restricted"),
    ],
)
def test_a_job_for_grid_engine_queues_that_all_leave_the_user_out_is_stuck(setting, access):
    def entry(number, queues):
        asked = "".join(f"<hard_req_queue>{name}</hard_req_queue>" for name in queues)
        return f"<job_list><JB_job_number>{number}</JB_job_number><state>qw</state>{asked}</job_list>"

    backend, site, replay = grid_engine(setting)
    assert site.queue("a").access == access
    replay.replies["qstat -xml"] = says(f"<job_info>{entry(1, 'a')}{entry(2, 'ab')}{entry(3, '')}</job_info>")
    assert [job.state for job in backend.poll()] == ["stuck" if access == "denied" else "pending", "pending", "pending"]


@quick
def test_grid_engines_own_names_for_a_whole_node_and_its_longest_time_are_read():
    backend, site, _ = grid_engine("h_rt 1:00:00,[@long=48:00:00]")
    assert backend.option_effects(["-l w=true"]).whole_nodes
    assert site.queue("a").max_walltime == 48 * 3600


@quick
@pytest.mark.parametrize("gpus", [1, 2, 3])
@pytest.mark.parametrize("largest", [12, 32])
def test_the_shares_of_a_resource_map_add_up_to_whole_gpus(gpus, largest):
    backend, _, _ = grid_engine(slots=largest)
    for cores in range(2, 13):
        script = backend.script(request(cores=cores, gpus=Gpus(gpus)))
        slots, share = int(re.search(r"-pe smp (\d+)", script)[1]), float(re.search(r"-l gpu=(\S+)", script)[1])
        assert share * slots == gpus
        assert cores <= slots <= min(largest, 2 * cores - 1)
        assert largest == 12 or (share * 1024).is_integer()


@quick
def test_only_a_resource_map_changes_the_slots_and_one_that_cannot_be_divided_is_refused():
    assert "-pe smp 3\n" in grid_engine(gpu_type="INT")[0].script(request(cores=3, gpus=Gpus(1)))
    with pytest.raises(ConfigError, match="power of two"):
        grid_engine(slots=49)[0].script(request(cores=49, gpus=Gpus(1)))


@pytest.mark.parametrize("system", [LIVE[1], "pbs"])
def test_a_job_that_depends_on_another_waits_and_then_runs(system, jobs):
    [first] = jobs.submit(queue=queue(system, "closed"))
    option = f"-hold_jid {first}" if system == "sge" else f"-W depend=afterany:{first}"
    [second] = jobs.submit("echo ran", options=(option,))
    listed = jobs.alive()[second]
    assert listed.state == "pending"
    assert "waits for a dependency" in listed.reason
    jobs.backend.cancel([first])
    jobs.wait_for_log(second, "ran")


# Cancelling by tag


@pytest.mark.parametrize("system", ["pbs", "lsf"])
def test_one_submission_is_cancelled_by_its_tag_and_no_other(system, jobs):
    first, other = (jobs.submit(queue="closed", count=2, name="my jobs") for _ in range(2))
    tag = jobs.requests[first[0]][0].tag
    assert jobs.backend.cancel_tagged(tag)
    assert list(jobs.alive()) == other
    assert jobs.backend.cancel_tagged(tag)
    assert not jobs.backend.cancel_tagged("tm-00000000-1")


@quick
def test_pbs_cancels_no_selected_job_that_lacks_the_tag(tmp_path):
    job = request()
    listing = f"Job Id: 4711.head\n    Job_Name = thesis\nJob Id: 5.head\n    Job_Name = {job.tag}\n"
    replies = {"qsub": says("5.head"), "qselect": says("4711\n5.head\n"), "qstat -f": says(listing), "qdel": says()}
    backend, replay = replaying("pbs", replies, dialect="pro")
    backend.submit(job, tmp_path)
    assert not backend.cancel_tagged(job.tag)
    assert [call for call in replay.calls if "qdel" in call] == ["qdel 5.head"]


# HTCondor


@pytest.mark.parametrize("system", [LIVE[2]])
def test_a_job_in_another_file_system_domain_says_so_and_the_remedy_works(system, jobs, monkeypatch):
    jobs.backend.describe()
    monkeypatch.setenv("_CONDOR_FILESYSTEM_DOMAIN", "elsewhere.example")
    [idle] = jobs.submit(memory=100 * MIB)
    reason = jobs.alive()[idle].reason
    assert "FileSystemDomain 'elsewhere.example'" in reason
    [cured] = jobs.submit("echo ran", memory=100 * MIB, options=(re.search("'(requirements.*)'", reason)[1],))
    jobs.wait_for_log(cured, "ran")
    assert jobs.alive()[idle].state == "pending"


@quick
@pytest.mark.parametrize(
    ("code", "reason", "cause"),
    [
        (34, "Error from slot1_1@disk-3: Job has gone over cgroup memory limit of 128 megabytes", "memory"),
        (34, "Error from slot1_1@n1: Job has exceeded request_disk", "unknown"),
        (21, "Error from slot1_1@n1: disk usage exceeded allocated disk", "unknown"),
    ],
)
def test_a_hold_for_disk_is_no_reason_to_ask_for_more_memory(code, reason, cause):
    ad = {"ClusterId": 1, "ProcId": 0, "JobStatus": 5, "HoldReasonCode": code, "HoldReason": reason}
    [job] = htcondor.read_queue(says(json.dumps([ad], indent=0)), 0)
    assert (job.cause, job.reason) == (cause, reason)
    assert htcondor.read_ending({"JobStatus": 3, "LastHoldReasonCode": code, "LastHoldReason": reason}).cause == cause
