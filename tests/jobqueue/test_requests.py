"""What `teamster.jobqueue` would submit, beside what dask-jobqueue would. Nothing here starts a scheduler or a job."""

import inspect
import json
import re
import shlex
from datetime import timedelta
from unittest import mock

import dask
import pytest
from dask.utils import parse_bytes
from distributed import Security

import teamster as tm
from teamster import jobqueue
from teamster.fleet.requests import JobRequestFactory
from teamster.model.errors import TeamsterWarning
from teamster.model.resources import Resources
from teamster.model.site import Site
from teamster.worker.connection import WORKER_OPTIONS

from support import ROOT, python, write

with mock.patch("dask.config.ensure_file"):  # it would write into the home folder
    import dask_jobqueue

SIZE = {"cores": 8, "memory": "24GB"}
CONDOR = SIZE | {"disk": "1GB"}
CASES = [
    ("SLURM", SIZE),
    ("SLURM", {"cores": 1, "memory": "500MB"}),
    ("SLURM", {"cores": 36, "memory": "100 GiB", "queue": "regular", "account": "myaccount"}),
    ("SLURM", SIZE | {"processes": 1, "walltime": "2-12:00:00"}),
    ("SLURM", SIZE | {"processes": 3, "walltime": "01:30"}),
    ("SLURM", SIZE | {"processes": 8, "walltime": 90, "project": "old"}),
    ("SLURM", SIZE | {"job_cpu": 4, "job_mem": "32G"}),
    ("SLURM", SIZE | {"job_directives_skip": ["--mem"], "job_extra_directives": ["--mem-per-cpu=3G", "--qos=low"]}),
    ("SLURM", SIZE | {"header_skip": ["-t ", "-A"], "account": "x", "job_extra": ["--gres=gpu:1", "-C knl"]}),
    ("SLURM", SIZE | {"job_extra_directives": ["--time=4:00:00", "-p long"], "queue": "short"}),
    ("SLURM", SIZE | {"extra": ["--nthreads", "1", "--memory-limit=2GB"], "queue": "a,b"}),
    ("SLURM", {"cores": 2, "memory": 3_000_000_000, "worker_extra_args": ["--nworkers 1"]}),
    ("SLURM", {"cores": 8.0, "processes": 2, "memory": 2.4e10, "job_cpu": 4.0, "walltime": timedelta(hours=2)}),
    ("SLURM", SIZE | {"job_extra": {"-C fast": None}, "job_directives_skip": {"--mem": None}, "header_skip": {}}),
    ("SLURM", SIZE | {"job_extra_directives": ("--qos=a\n#SBATCH -C b",), "shebang": ""}),
    ("SGE", SIZE),
    ("SGE", SIZE | {"job_extra_directives": frozenset(["-A bill"]), "project": 4711}),
    ("SGE", SIZE | {"queue": "all.q", "project": "genomes", "walltime": "1500000"}),
    ("SGE", SIZE | {"resource_spec": "m_mem_free=3G,h_vmem=4G", "job_extra_directives": ["-pe smp 8"]}),
    ("SGE", SIZE | {"processes": 2, "job_directives_skip": ["h_rt"], "job_extra": ["-l gpu=1", "-N mine"]}),
    ("SGE", {"cores": 1, "memory": "1 GiB", "walltime": "100:00:00", "job_extra_directives": ["-A bill"]}),
    ("PBS", SIZE),
    ("PBS", SIZE | {"queue": "regular", "account": "P0001", "walltime": "02:00:00"}),
    ("PBS", {"cores": 36, "memory": "109GB", "processes": 9, "resource_spec": "select=1:ncpus=36:mem=109GB"}),
    ("PBS", SIZE | {"resource_spec": "nodes=1:ppn=8", "project": "old", "walltime": "45:00"}),
    ("PBS", SIZE | {"job_directives_skip": ["select"], "job_extra_directives": ["-l ncpus=8", "-l mem=24GB"]}),
    ("PBS", {"cores": 2, "memory": "2GB", "resource_spec": "mem=2gb", "job_extra_directives": ["-m abe"]}),
    ("Moab", SIZE | {"queue": "batch", "account": "a1", "walltime": 7200}),
    ("Moab", SIZE | {"processes": 2, "resource_spec": "pmem=3G", "job_extra_directives": ["-d /tmp"]}),
    ("LSF", SIZE | {"lsf_units": "mb"}),
    ("LSF", SIZE | {"lsf_units": "kb", "queue": "general", "project": "cpp", "walltime": "12:00"}),
    ("LSF", SIZE | {"lsf_units": "gb", "ncpus": 4, "mem": 30_000_000_000, "walltime": "90"}),
    ("LSF", SIZE | {"lsf_units": "mb", "job_directives_skip": ["-n ", "-R", "-M"], "job_extra": ["-nnodes 1"]}),
    ("LSF", {"cores": 2, "memory": "4GB", "lsf_units": "mb", "job_extra_directives": ['-gpu "num=1"', "-x"]}),
    ("LSF", SIZE | {"lsf_units": "mb", "project": "a b", "use_stdin": 0, "job_extra_directives": ['-J "a b"']}),
    ("HTCondor", CONDOR),
    ("HTCondor", {"cores": 1, "memory": "2GiB", "disk": "100MB"}),
    ("HTCondor", CONDOR | {"processes": 2, "job_extra_directives": {"+JobFlavour": '"espresso"', "request_gpus": 1}}),
    ("HTCondor", CONDOR | {"job_directives_skip": ["RequestDisk"], "job_extra": {"accounting_group": "physics"}}),
]
SAME = {"-p": "--partition", "-A": "--account", "-t": "--time", "-n": "--ntasks"}
# Names, logs, and how Teamster finds its jobs again.
NOT_COMPARED = {
    "SLURM": "-J --job-name --comment --output --open-mode --no-requeue --nodes",
    "SGE": "-N -S -o -r -V -notify",
    "PBS": "-N -S -o -r -V -j",
    "LSF": "-J -o -rn",
    "HTCondor": "batchname output error shouldtransferfiles getenv notification periodicremove +teamstertag",
}


@pytest.fixture(autouse=True)
def _no_batch_system(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def ours(system, config=None, **arguments):
    with dask.config.set({"jobqueue": config or {}}):  # without the defaults that dask-jobqueue has put there
        return getattr(jobqueue, f"{system}Cluster")(**arguments)


def binary(text, unit=""):
    number, own_unit = re.fullmatch(r"(\d+)([a-z]?)b?", text.lower()).groups()
    return int(number) * 1024 ** " kmg".index(own_unit or unit or " ")


def in_seconds(text, system):
    days, _, rest = text.rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    in_minutes = system == "LSF" or (system == "SLURM" and len(parts) == 1)
    return int(days or 0) * 86400 + sum(part * 60**place for place, part in enumerate(parts[::-1], in_minutes))


def condor_request(header):
    lines = (line.split(" = ", 1) for line in header.splitlines())
    found = {key.lower().replace("_", ""): value for key, value in lines}
    own = {key: found.pop(key) for key in list(found) if key.startswith("my.")}
    if own:
        found["requestcpus"] = own["my.daskworkercores"]
        found["requestmemory"] = f"{int(own['my.daskworkermemory']) // 2**20}m"
        if "requestdisk" in found:
            found["requestdisk"] = str(int(own["my.daskworkerdisk"]) // 1024)
    return found, binary(found.pop("requestmemory"))


def request_in(header, system, lsf_unit):
    """The directives by name, as the batch system would read them, and the memory in bytes."""
    if system == "HTCondor":
        found, memory = condor_request(header)
    else:
        found = {}
        for line in header.splitlines():
            option, *values = shlex.split(line)[1:]
            option, _, joined = option.partition("=")
            value = joined or " ".join(values)
            if option == "-l":
                found |= dict(part.split("=") for part in re.split(r"[,:](?=[a-z])", value))
            elif (option, value) != ("-m", "n"):
                found[SAME.get(option, option) if system == "SLURM" else option] = value
        memory = next((binary(found.pop(key), lsf_unit) for key in ("--mem", "mem", "-M") if key in found), None)
        found |= {key: in_seconds(found[key], system) for key in ("--time", "h_rt", "walltime", "-W") if key in found}
    ignored = NOT_COMPARED[system.replace("Moab", "PBS")].split()
    return {key: value for key, value in found.items() if key not in ignored}, memory


def our_workers(cluster, pool="default"):
    driver = cluster.task_client.driver
    shape = driver.provider.router(driver.pools, Site()).plain_shape(pool, Resources())
    spec = JobRequestFactory(driver.backend, driver.config.base).spec(driver.pools[pool], shape)
    own = json.loads(driver.pools[pool].env.get(WORKER_OPTIONS, "{}"))
    threads, memory = spec.cores // spec.processes, spec.memory // spec.processes
    return spec.processes, own.get("nthreads", threads), own.get("memory_limit", memory)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("system", "arguments"), CASES)
def test_the_request_and_the_workers_are_dask_jobqueues(system, arguments):
    theirs = getattr(dask_jobqueue, f"{system}Cluster").job_cls("tcp://127.0.0.1:8786", name="one", **arguments)
    their_header = theirs.job_header or "\n".join(f"{key} = {value}" for key, value in theirs.job_header_dict.items())
    cluster = ours(system, **arguments)
    unit = arguments.get("lsf_units", "")[:1]
    (expected, their_memory), (asked, memory) = (
        request_in(it, system, unit) for it in (their_header, cluster.job_header)
    )
    assert asked == expected
    if {"job_mem", "resource_spec"} & arguments.keys() or their_memory is None or "-l mem" in str(arguments):
        assert memory == their_memory
    else:  # dask-jobqueue rounds up to whole units, and on LSF counts them in powers of ten
        wanted = parse_bytes(arguments.get("mem", arguments["memory"]))
        assert wanted <= memory < wanted + 2**20 and memory <= their_memory + 2**20

    command = dict(re.findall(r"--(nworkers|nthreads|memory-limit)[ =](\S+)", theirs._command_template))
    limit = pytest.approx(parse_bytes(command["memory-limit"]), rel=0.005)
    assert our_workers(cluster) == (int(command.get("nworkers", 1)), int(command["nthreads"]), limit)


def test_dasks_config_fills_in_what_arguments_leave_out():
    section = {"cores": 4, "memory": "8GB", "queue": "yaml", "account": 4711, "name": "site", "walltime": None}
    section |= {"job-extra-directives": ["--qos=low"], "job_script_prologue": ["module load x"]}
    cluster = ours("SLURM", {"special": section}, config_name="special", queue="argument")
    asked, _ = request_in(cluster.job_header, "SLURM", "")
    sizes = {"--ntasks": "1", "--cpus-per-task": "4"}
    assert asked == {"--partition": "argument", "--account": "4711", "--qos": "low", **sizes}
    assert cluster.job_name == "site" and "\nmodule load x\n" in cluster.job_script()


def test_an_old_spelling_warns_and_gives_way_to_the_new():
    with pytest.warns(FutureWarning, match="env_extra has been renamed to job_script_prologue") as caught:
        script = ours("SLURM", **SIZE, env_extra=["old line"], job_script_prologue=["new line"]).job_script()
    assert "new line" in script and "old line" not in script and caught[0].filename == __file__


def test_a_walltime_that_yaml_made_a_number_is_pointed_out():
    with pytest.warns(TeamsterWarning, match="43200 minutes"):
        ours("SLURM", {"slurm": {"walltime": 43200}}, **SIZE)


def test_the_script_has_the_users_shell_python_and_folders(tmp_path):
    cluster = ours(
        "SLURM",
        **SIZE,
        shebang="#!/bin/bash -l",
        python="apptainer exec ${IMAGE} {{x}} python",
        local_directory="$TMPDIR/my spill",
        log_directory="my logs",
        job_script_prologue=["module load python", None],
    )
    lines = cluster.job_script().splitlines()
    assert lines[0] == "#!/bin/bash -l" and (tmp_path / "my logs").is_dir()
    assert f'#SBATCH -o "{tmp_path}/my logs/dask-worker-%J.out"' in lines
    assert lines[-3:-1] == ["module load python", 'export DASK_TEMPORARY_DIRECTORY="$TMPDIR/my spill"']
    assert lines[-1].startswith("exec apptainer exec ${IMAGE} {{x}} python -P -m teamster.worker ")


@pytest.mark.parametrize("system", ["SGE", "PBS", "LSF", "HTCondor"])
def test_logs_go_to_the_log_directory(system, tmp_path):
    assert (
        f"{tmp_path}/logs/"
        in ours(system, **(CONDOR if system == "HTCondor" else SIZE), log_directory="logs").job_header
    )


def test_the_sites_settings_come_from_arguments_and_teamster_toml():
    write(
        "teamster.toml", 'backend = "lsf"\nsubmit_via = "env"\n[site]\ncommand_timeout = "5s"\n[pools.other]\ncores = 1'
    )
    driver = ours(
        "LSF", **SIZE, use_stdin=False, interface="ib0", scheduler_options={"host": "127.0.0.1:8786"}
    ).task_client.driver
    assert driver.backend.site == {"command_timeout": 5, "script_on": "argument", "worker_interface": "ib0"}
    assert (driver.config.host, driver.config.interface, driver.config.dask.port) == (("127.0.0.1",), None, 8786)
    assert list(driver.pools) == ["default"] and driver.backend.submit_via == "env"
    site = ours("HTCondor", **CONDOR, submit_command_extra=["-name", "a b"]).task_client.driver.backend.site
    assert site == {"commands": {"condor_submit": ["condor_submit", "-name", "a b"]}}


def test_an_added_pool_inherits_what_it_does_not_set():
    cluster = ours("SLURM", **SIZE, queue="cpu", account="science", processes=4)
    cluster.add_pool("gpu", queue="q_gpu", gpus=2)
    for directive in ("--partition=q_gpu", "--account=science", "--gres=gpu:2", "--cpus-per-task=8"):
        assert f"#SBATCH {directive}\n" in cluster.job_script("gpu")
    assert our_workers(cluster, "gpu")[:2] == (2, 4) and "gpu" not in cluster.job_header
    for name, arguments, words in [("gpu", {}, "already"), ("x", {"gpus": 1, "processes": 2}, "evenly")]:
        with pytest.raises(tm.ConfigError, match=words):
            cluster.add_pool(name, **arguments)


@pytest.mark.parametrize(
    ("system", "arguments", "words"),
    [
        ("SLURM", {"cores": 8}, "how much memory"),
        ("SLURM", SIZE | {"memory": "lots"}, "memory: 'lots' is not a size"),
        ("SLURM", SIZE | {"cores": "8"}, "without quotes"),
        ("SLURM", SIZE | {"partition": "x"}, "did you mean 'queue'"),
        ("SLURM", SIZE | {"walltime": "soon"}, "walltime: 'soon' is not a time"),
        ("SLURM", SIZE | {"queue": "a\nrm x"}, "line break"),
        ("SLURM", SIZE | {"job_cls": object}, "job_extra_directives"),
        ("SLURM", SIZE | {"scheduler_cls": object}, "SchedulerPlugin"),
        ("SLURM", SIZE | {"worker_command": "dask_cuda.cli"}, "gpus=N and processes=N"),
        ("SLURM", SIZE | {"worker_extra_args": ["--tls-key", "x"]}, "--tls-key: Teamster's workers do not take"),
        ("SLURM", SIZE | {"worker_extra_args": ["--resources", "GPU"]}, "like GPU=1"),
        ("SLURM", SIZE | {"worker_extra_args": ["--lifetime"]}, "is not a time"),
        ("SLURM", SIZE | {"worker_extra_args": ["--nthreads", "$N"]}, "no shell expands it"),
        ("SLURM", SIZE | {"worker_extra_args": ["--nworkers=auto"]}, "give `processes`"),
        ("SLURM", SIZE | {"worker_extra_args": ["--preload", "m", "--name", "x"]}, "--name: Teamster's workers do not"),
        ("SLURM", SIZE | {"processes": 9}, "9 processes need as many cores"),
        ("SLURM", SIZE | {"scheduler_options": {"jupyter": True}}, "start Jupyter yourself"),
        ("SLURM", SIZE | {"scheduler_options": {"contact_address": "gateway"}}, "needs a host and a port"),
        ("JobQueue", SIZE, "such as SLURMCluster"),
        ("SLURM", SIZE | {"protocol": "ucx://"}, "always uses TLS"),
        ("SLURM", SIZE | {"security": Security()}, "cluster.security"),
        ("SLURM", SIZE | {"shebang": "#!/bin/tcsh"}, "sh family"),
        ("SLURM", SIZE | {"dashboard_address": ":1"}, "write scheduler_options="),
        ("SLURM", SIZE | {"scheduler_options": {"port": 70000}}, "65535"),
        ("SLURM", SIZE | {"config_name": "slrum"}, "no jobqueue.slrum"),
        ("PBS", SIZE | {"gpus": 1, "resource_spec": "select=1"}, "must ask for the GPUs too"),
        ("HTCondor", SIZE, "how much disk"),
        ("HTCondor", CONDOR | {"job_extra_directives": ["x = 1"]}, "not a table"),
        ("OAR", SIZE, "keep dask-jobqueue"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_alternative(system, arguments, words):
    with pytest.raises(tm.ConfigError, match=re.escape(words)) as refusal:
        ours(system, **arguments)
    assert isinstance(refusal.value, ValueError)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("argument", ["job_script_prologue", "env_extra", "shebang"])
@pytest.mark.parametrize(
    ("system", "directive"),
    [("SLURM", "#SBATCH -p gpu"), ("SGE", "#$ -q gpu"), ("PBS", "#PBS -q gpu"), ("LSF", "#BSUB -q gpu")],
)
def test_directives_among_shell_lines_count(system, directive, argument):
    lines = f"# for GPUs\n\n{directive}\nmodule load cuda"
    value = f"#!/bin/bash\n{lines}" if argument == "shebang" else iter([lines, "echo ready"])
    cluster = ours(system, **SIZE, queue="cpu", **{argument: value})
    assert [line for line in cluster.job_header.splitlines() if line.endswith(("cpu", "gpu"))] == [directive]
    assert "\nmodule load cuda\n" in cluster.job_script()


def test_a_directive_after_a_command_counts_only_on_grid_engine():
    assert "-l gpu=1" in ours("SGE", **SIZE, job_script_prologue=["module load x", "#$ -l gpu=1"]).job_header
    with pytest.warns(TeamsterWarning, match="comes after a command"):
        assert "gres" not in ours("SLURM", **SIZE, job_script_prologue=["true", "#SBATCH --gres=gpu:1"]).job_header


def test_the_values_of_a_dict_of_directives_are_not_lost_in_silence():
    with pytest.warns(TeamsterWarning, match="only the keys of a dict count, not 'low'"):
        ours("SLURM", **SIZE, job_extra_directives={"--qos": "low"})


def test_a_name_is_taken_out_of_a_line_with_other_options():
    cluster = ours("SGE", **SIZE, job_extra_directives=["-N mine -A bill"])
    assert cluster.job_name == "mine" and "#$ -A bill" in cluster.job_header.splitlines()


def test_a_lifetime_in_dasks_config_is_kept_by_the_driver():
    with dask.config.set({"distributed.worker.lifetime.duration": "1h", "distributed.worker.lifetime.stagger": "4m"}):
        workers = ours("SLURM", **SIZE)._pools["default"].workers
    assert (workers.lifetime, workers.stagger, workers.dask) == (3600, 240, {"lifetime": 0})


def test_no_memory_is_no_limit_and_preloads_get_their_arguments():
    arguments = ["--preload", "mine", "--level", 3, "--preload-nanny=first", "--protocol", "tls"]
    cluster = ours("SLURM", cores=1, memory=0, job_mem=0, worker_extra_args=arguments)
    assert "#SBATCH --mem=0" in cluster.job_header.splitlines()
    assert json.loads(cluster.task_client.pools["default"].env[WORKER_OPTIONS]) == {
        "memory_limit": 0,
        "preload": ["mine"],
        "preload_argv": ["--level", "3"],
        "preload_nanny": ["first"],
    }


def test_htcondor_directives_can_replace_and_refer_to_dask_jobqueues_own():
    own = {"MY.DaskWorkerCores": 2, "Output": "$F(MY.JobId).out"}
    lines = ours("HTCondor", **CONDOR, job_extra_directives=own).job_header.splitlines()
    assert {"request_cpus = MY.DaskWorkerCores", 'MY.JobId = "$(ClusterId).$(ProcId)"'} <= set(lines)
    assert "request_cpus = 8" not in lines


@pytest.mark.parametrize("system", ["SLURM", "SGE", "PBS", "Moab", "LSF", "HTCondor"])
def test_every_argument_of_dask_jobqueue_is_in_the_signature_and_the_docstring(system):
    theirs, mine = getattr(dask_jobqueue, f"{system}Cluster"), getattr(jobqueue, f"{system}Cluster")
    wanted = {name for each in (theirs, *theirs.job_cls.__mro__[:-1]) for name in inspect.signature(each).parameters}
    wanted -= {"scheduler", "job_kwargs", "base_class_kwargs", "args", "kwargs"}
    parameters = dict(inspect.signature(mine).parameters)
    [keys] = parameters.pop("arguments").annotation.__args__
    assert {*parameters, *keys.__annotations__} == wanted | {"gpus", "tags"}
    assert wanted <= set(re.findall(r"\w+", mine.__doc__))
    ours(system, **dict.fromkeys(wanted - {"scheduler_cls"}) | (CONDOR if system == "HTCondor" else SIZE))


def test_every_public_attribute_is_there_or_is_a_listed_difference():
    in_instances = ["worker_spec", "new_spec", "scheduler_spec", "scheduler_comm", "periodic_callbacks", "quiet"]
    in_instances += ["shutdown_on_close", "shutdown_scheduler", "shared_temp_directory", "workers", "security"]
    cluster, manual = ours("SLURM", **SIZE), (ROOT / "docs/jobqueue.md").read_text(encoding="utf-8")
    for name in {*dir(dask_jobqueue.SLURMCluster), *in_instances} - set(dir(cluster)):
        if not name.startswith("_"):
            assert f"`{name}`" in manual
            with pytest.raises(AttributeError, match=f"has no {name}; "):
                getattr(cluster, name)
    assert (cluster.plan, cluster.requested, cluster.observed, cluster.worker_spec) == (set(), set(), set(), {})
    assert not cluster.task_client.is_started


def test_dask_jobqueue_is_not_needed():
    script = "from teamster.jobqueue import PBSCluster; print(PBSCluster(cores=1, memory='1GB').job_header)"
    assert "walltime=00:30:00" in python("-c", f"import sys; sys.modules['dask_jobqueue'] = None; {script}").stdout
