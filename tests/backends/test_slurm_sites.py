"""Slurm as sites configure it: what is read of partitions, and what is then asked for."""

from dataclasses import replace

import pytest

from teamster.backends.base import NoAnswer, Refused
from teamster.backends.slurm import read_queue
from teamster.model.fields import Gpus
from teamster.model.units import GIB
from teamster.sites.first_config import config_text

from support.sites import request
from support.transcripts import replaying, says

pytestmark = pytest.mark.quick


def described(partitions, config="", memory=16384, **site):
    """A backend that has read a site. Each partition has two nodes, and the first is the default."""
    rows = "".join(f"{name}|8|{memory}|(null)|2|n[1-2]\n" for name in partitions)
    lines = [f"PartitionName={name} State=UP {settings}" for name, settings in partitions.items()]
    replies = {
        "sinfo": says(rows),
        "scontrol -a": says("\n".join([lines[0] + " Default=YES", *lines[1:]])),
        "scontrol show config": says(f"ClusterName = c\n{config}\n"),
        "sacctmgr -nP show assoc": says("c|||normal|lab|\n"),
        "id -Gn": says("users lab\n"),
    }
    backend = replaying("slurm", replies)[0]
    backend.site |= site
    return backend, backend.describe()


@pytest.mark.parametrize(
    ("settings", "access"),
    [
        ("AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL", "open"),
        ("AllowGroups=physics,lab AllowAccounts=lab AllowQos=normal,long", "open"),
        ("DenyAccounts=guests DenyQos=free", "open"),
        ("Hidden=YES", "restricted"),
        ("ReqResv=YES", "restricted"),
        ("AllowAccounts=faculty", "restricted"),
        ("AllowGroups=physics", "denied"),
        ("AllowQos=owners", "denied"),
        ("DenyAccounts=lab", "denied"),
        ("DenyQos=normal", "denied"),
    ],
)
def test_init_passes_over_a_partition_that_may_not_be_open_to_the_user(settings, access):
    _, site = described({"compute": settings, "spare": ""})
    assert site.queue("compute").access == access
    assert f'queue = "{"compute" if access == "open" else "spare"}"' in config_text("slurm", site, {})


def test_whole_nodes_minimum_sizes_and_submit_plugins_are_read():
    _, site = described({"a": "OverSubscribe=NO MinNodes=0", "b": "OverSubscribe=EXCLUSIVE MinNodes=2"})
    assert [(queue.whole_nodes, queue.minimum.nodes) for queue in site.queues.values()] == [(False, 1), (True, 2)]
    assert not site.routes_jobs
    _, site = described({"a": "OverSubscribe=NO"}, "SelectType = select/linear\nJobSubmitPlugins = lua")
    assert site.queue("a").whole_nodes and site.routes_jobs


def test_no_memory_is_asked_for_where_slurm_knows_of_none(tmp_path):
    job = request(tmp_path, memory=GIB)
    backend, site = described({"a": ""}, memory=1)
    assert "--mem" not in backend.script(job)
    assert '\nmemory_per = "none"' in config_text("slurm", site, {})
    backend, site = described({"a": ""})
    assert "--mem=1024M" in backend.script(job) and "memory_per" not in config_text("slurm", site, {})


@pytest.mark.parametrize(
    ("config", "settings", "listens"),
    [
        ("PreemptType = preempt/none", "GraceTime=60", False),
        ("PreemptType = preempt/partition_prio", "GraceTime=0", False),
        ("PreemptType = preempt/partition_prio", "GraceTime=60", True),
        ("PreemptType = preempt/qos", "GraceTime=0", True),
    ],
)
def test_a_job_listens_for_preemption_only_where_a_warning_may_come(tmp_path, config, settings, listens):
    backend, _ = described({"a": settings}, config)
    assert ("teamster-preemption" in backend.script(request(tmp_path))) == listens


@pytest.mark.parametrize(
    ("option", "ours"),
    [
        ("--mem-per-c=600M", "--mem="),
        ("--mem-per-g 4G", "--mem="),
        ("--part=other", "--partition="),
        ("--acc=other", "--account="),
        ("--cpus-per-t=4", "--cpus-per-task="),
        ("--gpus-per-n=2", "--gres="),
        ("--gres=shard:2", "gpu"),
        ("--req", "--no-requeue"),
    ],
)
def test_our_directive_gives_way_however_the_users_is_spelled(tmp_path, option, ours):
    backend, _ = described({"a": ""})
    job = request(tmp_path, memory=GIB, queue="a", account="lab", gpus=Gpus(1))
    assert ours in "\n".join(backend.directives_in(backend.script(job)))
    directives = backend.directives_in(backend.script(replace(job, options=(option,))))
    assert [line for line in directives if ours in line and "--output" not in line] == []


@pytest.mark.parametrize(
    ("reason", "alone", "among_several"),
    [
        ("Job's account not permitted to use this partition (a allows x not y)", "stuck", "pending"),
        ("Job's QOS not permitted to use this partition (a denies normal)", "stuck", "pending"),
        ("uid_5_not_in_group_permitted_to_use_this_partition_(a)", "stuck", "pending"),
        ("PartitionTimeLimit", "stuck", "pending"),
        ("QOSMaxCpuPerJobLimit", "stuck", "pending"),
        ("InvalidAccount", "stuck", "stuck"),
        ("ReservationInvalid", "stuck", "stuck"),
        ("JobHeldUser", "stuck", "stuck"),
        ("Resources", "pending", "pending"),
    ],
)
def test_one_partitions_reason_is_not_final_for_a_job_that_names_several(reason, alone, among_several):
    listing = "".join(f"{job}|PENDING|{queue}|N/A|1:00|{reason}|||\n" for job, queue in enumerate(["a", "a,b"]))
    assert [job.state for job in read_queue(says(listing))] == [alone, among_several]


def refusal(tmp_path, text):
    backend = replaying("slurm", {"sbatch": says(f"sbatch: error: {text}\n", status=1)})[0]
    (script := tmp_path / "job.sh").write_text(backend.script(job := request(tmp_path, memory=GIB)))
    with pytest.raises((Refused, NoAnswer)) as raised:
        backend.submit(job, script)
    return raised.value


@pytest.mark.parametrize("text", ["Rate limit exceeded. Retry momentarily", "Controller is in standby mode"])
def test_a_busy_controller_is_no_refusal(tmp_path, text):
    error = refusal(tmp_path, f"Batch job submission failed: {text}")
    assert isinstance(error, NoAnswer) and error.kind == "unavailable"


@pytest.mark.parametrize("text", ["Memory specification can not be satisfied", "Please do not use --mem here"])
def test_a_refusal_about_memory_names_the_setting(tmp_path, text):
    assert "memory_per" in str(refusal(tmp_path, text))
    assert "memory_per" not in str(refusal(tmp_path, "Invalid partition name specified"))
