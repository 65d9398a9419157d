"""PBS as sites configure it: large queues, routing, holds and endings."""

import re
import time
from dataclasses import replace

import pytest

import teamster as tm
from teamster.backends.base import NoAnswer, Refused
from teamster.backends.commands import Commands
from teamster.model.errors import NoPoolFits
from teamster.model.fields import Gpus
from teamster.model.resources import Resources
from teamster.model.routing import Router
from teamster.model.site import Minimum
from teamster.model.units import GIB, MIB
from teamster.sites.first_config import config_text

from support import PATIENCE, shim
from support.fake_site import FakeSite
from support.simulation import simulate
from support.sites import request
from support.transcripts import recorded, replaying, says

quick = pytest.mark.quick

ROUTED = recorded("pbs/route-array-stuck.txt", "qstat -Qf").out
NODES = recorded("pbs/pbsnodes.txt", "pbsnodes").out
EXITING = recorded("pbs/qdel-exiting.txt", "qstat -f").out


def queue_text(name, *settings):
    return f"Queue: {name}\n" + "".join(f"    {line}\n" for line in (*settings, "enabled = True", "started = True"))


def described(queues, server="default_queue = route", nodes=NODES, dialect="pro"):
    replies = {
        "qstat -Bf": says(f"Server: head\n    {server}\n"),
        "qstat -Qf": says(queues),
        "pbsnodes": says(nodes),
        "id -Gn": says("users lab\n"),
    }
    backend, replay = replaying("pbs", replies, dialect=dialect)
    return backend, backend.describe(), replay


def listing(backend, replay, text):
    replay.replies |= {"qselect": says("\n".join(re.findall(r"Job Id: (\S+)", text))), "qstat -f": says(text)}
    return backend.poll()


def shape_for(site, pool=None, **task):
    return Router({"p": pool or tm.Pool()}, site, 0).route(Resources(**task)).shapes[0]


# Polling


@quick
@pytest.mark.parametrize("kind", ["pro", "pro without -E", "torque"])
def test_a_poll_of_700_jobs_takes_one_connection_and_leaves_out_other_users_jobs(kind):
    ids = [f"{number}.head" for number in range(1, 701)]
    own = "".join(f"Job Id: {job}\n    job_state = Q\n" for job in ids)
    refusal = says(err="qstat: invalid option -- 'E'", status=2)
    replies = {
        "qselect": says("\n".join(ids)),
        "qstat -f -t -E": says(own) if kind == "pro" else refusal,
        "qstat -f -t": says(f"{own}Job Id: 7000.head\n    job_state = R\n"),
    }
    backend, replay = replaying("pbs", replies, dialect=kind.split()[0])
    backend.poll()
    replay.calls.clear()
    assert [job.id for job in backend.poll()] == ids
    assert replay.calls[1:] == [f"qstat -f -t -E {' '.join(ids)}" if kind == "pro" else "qstat -f -t"]


@quick
def test_a_grouped_query_for_jobs_that_have_all_gone_is_an_empty_queue():
    for occurrence in range(3):
        gone = recorded("pbs/route-dropped.txt", "qstat -f -t -E", occurrence)
        assert replaying("pbs", {"qselect": says("1.head\n2.head\n"), "qstat -f": gone})[0].poll() == []


@pytest.mark.parametrize("ending", ["echo 'qstat: End of File' >&2; exit 1", "exec sleep 60"])
def test_a_poll_that_fails_or_hangs_does_not_quote_the_variables_of_jobs(ending, tmp_path):
    details = "Job Id: 1.head\n    Variable_List = " + "TOKEN=hunter2,\n\tf=() { hunter2\n}," * 200
    shim(tmp_path, "qstat", f"echo '{details}'; {ending}\n")
    with pytest.raises(NoAnswer, match=r"End of File|did not end") as failure:
        Commands({"qstat": [str(tmp_path / "qstat")]}, (), timeout=1 if "sleep" in ending else 60).run("qstat").output()
    assert "hunter2" not in str(failure.value)


@quick
@pytest.mark.parametrize(
    ("dialect", "old", "new", "state"),
    [
        ("pro", "", "", "pending"),
        ("torque", "", "", "pending"),
        ("pro", "Hold_Types = s", "Hold_Types = us", "stuck"),
        ("pro", "    depend = afterany", "    depend = beforeany", "stuck"),
        ("pro", "Priority = 0", "comment = job held, too many failed attempts to run", "stuck"),
        ("torque", "Hold_Types = s", "Hold_Types = l", "pending"),
        ("torque", "Hold_Types = s", "Hold_Types = ", "pending"),
        ("torque", "Hold_Types = s", "Hold_Types = ul", "stuck"),
    ],
)
def test_a_hold_that_pbs_will_release_is_a_wait(dialect, old, new, state):
    single = recorded("pbs/dependency.txt", "qstat -f").out.replace(old, new)
    array = single.replace("876.head", "9[].head") + "Job Id: 9[0].head\n    job_state = Q\n"
    jobs = listing(*replaying("pbs", {}, dialect=dialect), single + array)
    assert [job.state for job in jobs] == [state, state]
    assert all(job.reason for job in jobs)


# Queues


@quick
def test_jobs_behind_a_routing_queue_are_fitted_to_one_destination():
    _, site, _ = described(ROUTED)
    assert shape_for(site, cores=2, duration=600).walltime == 1800
    assert shape_for(site, cores=4, duration=600).walltime == 1801
    with pytest.raises(NoPoolFits, match=r"4 cores in the queues that 'route' routes to \(small, long\)"):
        shape_for(site, cores=8)
    backend, site, _ = described(ROUTED)
    router = Router({"p": tm.Pool(options=["-l walltime=20:00"])}, site, 0, read_options=backend.option_effects)
    with pytest.raises(NoPoolFits, match=r"no destination of the routing queue 'route'.*'small'.*2 cores.*'long'"):
        router.route(Resources(cores=4))


@quick
def test_arrays_are_bounded_by_the_roomiest_destination_that_takes_them():
    _, site, _ = described(ROUTED.replace("    max_queued", "    max_array_size = 50\n    max_queued"))
    short = shape_for(site, duration=600)
    assert [limit.most for limit in site.limits_on(None, short)] == [3]
    assert site.limits_on("route", short._replace(walltime=3600)) == []
    assert site.limits_on("route", short._replace(walltime=None)) == []
    assert site.max_array == 50


@quick
def test_a_job_in_a_routing_queue_says_so():
    backend, _, replay = described(ROUTED)
    array = recorded("pbs/route-array-stuck.txt", "qstat -f").out
    [job] = listing(backend, replay, f"{array}Job Id: 858[0].head\n    job_state = Q\n")
    assert (job.state, job.reason) == ("pending", "waits in the routing queue 'route' until small or long takes it")


@quick
def test_jobs_that_a_routing_queue_drops_stop_the_pool_and_name_that_queue(monkeypatch):
    site = described(ROUTED)[1]
    monkeypatch.setattr(FakeSite, "describe", lambda self: site)

    async def story(world):
        world.site.habits.lists_ended = False
        world.site.on_end = lambda job: None
        world.site.on_enter = world.site.end
        world.submit(1, 1)
        await world.finish(2000)

    world = simulate(story, {"p": tm.Pool(cores=1)})
    assert world.site.arrays == [1, 1, 1]
    assert "routing queue 'route'" in str(world.errors[0])


@quick
def test_init_and_fitting_heed_minimums_and_queues_that_only_a_route_reaches(tmp_path):
    queues = recorded("pbs/queue-attributes.txt", "qstat -Qf").out
    backend, site, replay = described(queues, "default_queue = workq")
    assert shape_for(site).cores == 4
    assert 'queue = "gpuq"' not in config_text("pbs", site, {})
    pools = {"a": tm.Pool(queue="gpuq"), "b": tm.Pool(queue="route")}
    assert Router(pools, site, 0).route(Resources()).shapes[0].pool == "b"

    replay.replies["qsub"] = recorded("pbs/queue-attributes.txt", "echo true | qsub -q gpuq")
    with pytest.raises(Refused, match="set queue = 'route'"):
        backend.submit(request(queue="gpuq"), tmp_path)


@quick
def test_a_minimum_for_the_whole_job_is_spread_over_nodes():
    sizes = ["resources_min.ncpus = 20", "resources_min.mem = 2gb", "resources_min.ngpus = 4"]
    site = described(queue_text("wide", *sizes), "default_queue = wide")[1]
    assert site.queue("wide").minimum == Minimum(nodes=2, cores=10, memory=GIB, gpus=2)
    site = described(queue_text("gpu", "resources_min.ngpus = 2"), "default_queue = gpu")[1]
    assert shape_for(site, gpus=Gpus(1)).gpus == Gpus(2)


@quick
@pytest.mark.parametrize(
    ("settings", "access"),
    [
        ("acl_users = bob", "open"),
        ("acl_user_enable = True|acl_users = bob,+alice@*", "open"),
        ("acl_user_enable = True|acl_users = -bob,+", "open"),
        ("acl_user_enable = True|acl_users = bob", "denied"),
        ("acl_user_enable = True|acl_users = -alice,+", "denied"),
        ("acl_user_enable = True", "restricted"),
        ("acl_group_enable = True|acl_groups = users", "open"),
        ("acl_group_enable = True|acl_groups = lab", "restricted"),
        ("acl_group_enable = True|acl_groups = physics", "denied"),
        ("acl_user_enable = True|acl_users = bob|acl_group_enable = True|acl_groups = users", "denied"),
        ("acl_user_enable = True|acl_users = b|acl_group_enable = True|acl_groups = users|acl_logic_or = True", "open"),
    ],
)
def test_init_passes_over_a_queue_that_may_not_be_open_to_the_user(settings, access):
    site = described(queue_text("batch", *settings.split("|")) + queue_text("spare"), "default_queue = batch")[1]
    assert site.queue("batch").access == access
    assert f'[pools.cpu]\nqueue = "{"batch" if access == "open" else "spare"}"' in config_text("pbs", site, {})


@quick
@pytest.mark.parametrize(
    ("place", "sharing", "vnode", "cores"),
    [
        ("free", "default_shared", "c1", 1),
        ("scatter:excl", "default_shared", "c1", 12),
        ("excl", "ignore_excl", "c1", 1),
        ("free", "force_excl", "c1", 12),
        ("free", "force_excl", "<various>", 1),
        ("free", "force_exclhost", "<various>", 12),
    ],
)
def test_a_job_that_holds_a_whole_node_asks_for_all_of_it(place, sharing, vnode, cores):
    nodes = NODES.replace("default_shared", sharing).replace("<various>", vnode)
    site = described(queue_text("q", f"resources_default.place = {place}"), "default_queue = q", nodes)[1]
    assert shape_for(site).cores == cores


@quick
def test_no_memory_is_asked_for_where_nodes_declare_none():
    for memory, asks in (("0kb", False), ("16gb", True)):
        backend, _, _ = described(queue_text("q"), "default_queue = q", NODES.replace("16777216kb", memory))
        assert (":mem=" in backend.script(request(memory=GIB))) == asks


# Endings


def submitted(folder, server="default_queue = q"):
    backend, _, replay = described(queue_text("q"), server)
    replay.replies["qsub"] = says("877.head\n")
    job = request(folder)
    backend.submit(job, folder / "job.sh")
    return backend, replay, job


@quick
def test_an_exiting_job_has_ended_and_cancelling_it_is_no_error(tmp_path):
    backend, replay, _ = submitted(tmp_path)
    [job] = listing(backend, replay, EXITING.replace("Exit_status = 0", "Exit_status = -27"))
    assert (job.state, job.cause, job.words) == ("ended", "memory", "finished")
    assert "exit status -27" in job.reason
    [job] = listing(backend, replay, EXITING.replace("    Exit_status = 0\n", ""))
    assert job.state == "unknown"
    replay.replies["qdel"] = recorded("pbs/qdel-exiting.txt", "qdel")
    backend.cancel(["877.head", "878.head"])
    assert replay.calls[-1] == "qdel 877.head 878.head"


@quick
@pytest.mark.parametrize("file", ["out", "0.log"])
def test_without_history_the_cause_is_read_from_the_jobs_output(file, tmp_path):
    backend, replay, job = submitted(tmp_path)
    replay.replies["qstat -f"] = says("Job Id: 877.head\n    job_state = X\n")
    assert backend.explain("877.head").cause is None
    (tmp_path / f"{job.tag}.{file}").write_text("=>> PBS: job killed: mem 317860kb exceeded limit 102400kb\n")
    assert backend.explain("877.head").cause == "memory"


@quick
def test_no_output_is_copied_where_history_is_kept_or_once_a_copy_has_failed(tmp_path):
    def copies(backend):
        return "-o /dev/null" not in backend.script(replace(job, tag="tm-0123abcd-8"))

    def exiting_for(seconds):
        return re.sub("mtime = .*", f"mtime = {time.asctime(time.gmtime(time.time() - seconds))}", EXITING)

    backend, replay, job = submitted(tmp_path)
    listing(backend, replay, exiting_for(-600))
    assert copies(backend)
    listing(backend, replay, exiting_for(30))
    assert not copies(backend)
    assert not copies(submitted(tmp_path, "job_history_enable = True")[0])


# On the stand-in


def outgrow():
    held = b"x" * (400 * MIB)
    time.sleep(PATIENCE)
    return len(held)


@pytest.mark.parametrize("system", ["pbs"])
def test_a_task_is_not_rerun_on_jobs_that_options_make_alike(system, folder, tmp_path):
    pools = {
        "brief": tm.Pool(options=["-l walltime=00:00:20"]),
        "narrow": tm.Pool(options=["-l select=1:ncpus=1:mem=300mb"]),
    }
    with tm.Cluster(backend="pbs", pools=pools) as cluster:
        too_long = cluster.using(pool="brief").submit(time.sleep, 600)
        too_large = cluster.using(pool="narrow", memory="300MB").submit(outgrow)
        errors = [future.exception(2 * PATIENCE) for future in (too_long, too_large)]
    assert [(type(error), error.cause) for error in errors] == [(tm.TaskDied, "walltime"), (tm.TaskDied, "memory")]
    assert len(list((tmp_path / "pbs" / "jobs").glob("*.json"))) <= 3


@pytest.mark.parametrize("system", ["pbs"])
def test_more_jobs_than_a_destination_takes_still_start_behind_its_routing_queue(system, folder):
    pool = tm.Pool(queue="route", cores=1, walltime="20m", max_jobs=4)
    with tm.Cluster(backend="pbs", pools={"p": pool}) as cluster:
        cluster.scale(4)
        assert cluster.submit(abs, -1).result(PATIENCE) == 1
        assert len(cluster.jobs()) == 3


@pytest.mark.parametrize("system", ["pbs", "torque"])
def test_the_stand_in_sees_one_connection_for_a_listing(system, jobs, tmp_path):
    ids = [job for _ in range(11) for job in jobs.submit(queue="closed")]
    assert list(jobs.alive()) == ids
    assert (tmp_path / system / "connections").read_text().split() == ["qselect", "qstat"]
