"""What is asked for, how users change it, and how the script prepares a job."""

import subprocess

import pytest

from teamster.backends import backend_class
from teamster.backends.base import Refused
from teamster.model.errors import ConfigError
from teamster.model.fields import Gpus
from teamster.model.units import GIB

from support import write
from support.sites import request
from support.transcripts import Replay

NAMES = ["slurm", "sge", "pbs", "lsf", "htcondor"]
SIZES = {"cores": 4, "memory": 24 * GIB + 1, "gpus": Gpus(2), "walltime": 129_600.5, "account": "lab"}


def backend_for(name, **site):
    backend = backend_class(name)(
        site | ({"parallel_environment": "smp", "gpu_resource": "gpu"} if name == "sge" else {})
    )
    Replay(backend, {})
    return backend


def directives(name, site=None, **settings):
    backend = backend_for(name, **site or {})
    return backend.directives_in(backend.script(request(**SIZES | settings)))


def run(tmp_path, inherited=None, **settings):
    made = request(tmp_path, command=("echo", "started"), **settings)
    script = write(tmp_path / "job.sh", backend_for("slurm").script(made))
    script.chmod(0o700)
    env = {"PATH": "/usr/bin:/bin"} | (inherited or {})
    return subprocess.run([script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=env)


@pytest.mark.parametrize(
    ("name", "site", "nodes", "lines"),
    [
        ("slurm", {}, 1, "--account=lab|--cpus-per-task=4|--mem=24577M|--gres=gpu:2|--time=36:00:01|--no-requeue"),
        ("slurm", {"memory_per": "core"}, 3, "--nodes=3|--ntasks-per-node=1|--mem-per-cpu=6145M"),
        ("sge", {}, 1, "-A lab|-pe smp 4|-l mem_free=24577M|-l h_rt=36:00:01|-r n|-S /bin/bash"),
        ("pbs", {}, 1, "-A lab|-l select=1:ncpus=4:mem=24577mb:ngpus=2|-l walltime=36:00:01|-r n"),
        ("pbs", {"memory_per": "none"}, 3, "-l select=3:ncpus=4:ngpus=2|-l place=scatter"),
        ("pbs", {"dialect": "torque"}, 2, "-l nodes=2:ppn=4:gpus=2|-l mem=49154mb"),
        (
            "lsf",
            {},
            1,
            '-P lab|-n 4|-R "span[hosts=1]"|-M 24577MB|-R "rusage[mem=24577MB]"|-W 36:01|-gpu "num=2:j_exclusive=yes"',
        ),
        ("lsf", {"memory_per": "core"}, 2, '-n 8|-R "span[ptile=4]"|-M 6145MB|-R "rusage[mem=6145MB]"'),
        ("lsf", {"reserve_per": "core"}, 1, '-M 24577MB|-hl|-R "rusage[mem=6145MB]"'),
        ("lsf", {"whole_nodes": True}, 2, "-nnodes 2"),
        ("htcondor", {}, 1, "request_cpus = 4|request_memory = 24577MB|request_gpus = 2|allowed_job_duration = 129601"),
    ],
)
def test_sizes_are_rounded_up_and_spelled_with_units(name, site, nodes, lines):
    assert set(lines.split("|")) <= set(directives(name, site, nodes=nodes))


@pytest.mark.parametrize(
    ("name", "option", "gone"),
    [
        ("slurm", "#SBATCH --mem=1G", ["--mem=24577M"]),
        ("slurm", "--mem-per-cpu 1G", ["--mem=24577M"]),
        ("slurm", "-t5 -A other", ["--account=lab", "--time=36:00:01"]),
        ("slurm", "--gpus-per-node=1", ["--gres=gpu:2"]),
        ("slurm", "--mem-bind=local", []),
        ("sge", "#$ -l q_1day=TRUE,h_rt=60", ["-l h_rt=36:00:01"]),
        ("sge", "-soft -l h_rt=60", []),
        ("sge", "-pe mine 4", ["-pe smp 4"]),
        ("pbs", "-l select=1:ncpus=8:host=c1", ["-l select=1:ncpus=4:mem=24577mb:ngpus=2"]),
        ("pbs", "#PBS -lwalltime=10", ["-l walltime=36:00:01"]),
        ("pbs", "-Aother", ["-A lab"]),
        ("sge", "-soft -l h_rt=9 -hard -l mf=1G", ["-l mem_free=24577M"]),
        ("lsf", "-W30 -We 20", ["-W 36:01"]),
        ("lsf", "-M 1GB", ["-M 24577MB", "-hl"]),
        ("lsf", """-R"select[avx] rusage[mem=5GB]" -Pother""", ['-R "rusage[mem=24577MB]"', "-P lab"]),
        ("htcondor", "+RequestMemory = 900", ["request_memory = 24577MB"]),
        ("lsf", '-R "rusage[tmp=5]"', []),
        ("lsf", '#BSUB -R "select[avx] rusage[mem=5GB]"', ['-R "rusage[mem=24577MB]"']),
        ("htcondor", "Request_Memory=1GB", ["request_memory = 24577MB"]),
    ],
)
def test_an_option_replaces_ours_of_the_same_name_and_no_other(name, option, gone):
    kept = [line for line in directives(name) if line not in gone]
    assert len(kept) == len(directives(name)) - len(gone)
    assert directives(name, options=(option,)) == [*kept, option.split(" ", 1)[1] if option[0] == "#" else option]


def test_a_gres_for_something_else_does_not_cost_the_gpus():
    assert {"--gres=scratch:10", "--gpus-per-node=2"} <= set(directives("slurm", options=("--gres=scratch:10",)))


@pytest.mark.parametrize(
    ("name", "skipped", "gone"),
    [
        ("slurm", "--mem", "--mem=24577M"),
        ("slurm", "mem", "--mem=24577M"),
        ("slurm", "-A", "--account=lab"),
        ("sge", "h_rt", "-l h_rt=36:00:01"),
        ("sge", "-pe", "-pe smp 4"),
        ("pbs", "-l walltime", "-l walltime=36:00:01"),
        ("lsf", "-W", "-W 36:01"),
        ("lsf", "rusage", '-R "rusage[mem=24577MB]"'),
        ("htcondor", "getenv", "getenv = true"),
    ],
)
def test_skip_options_drops_exactly_one_of_ours(name, skipped, gone):
    assert set(directives(name)) ^ set(directives(name, skip_options=(skipped,))) == {gone}


def test_skipping_our_mem_leaves_the_users_own():
    assert directives("slurm", skip_options=("--mem",), options=("--mem-per-cpu=1G",))[-1] == "--mem-per-cpu=1G"


def test_a_site_without_arrays_gets_jobs_one_by_one(tmp_path):
    with pytest.raises(Refused) as refusal:
        backend_for("slurm").submit(request(count=2, skip_options=("--array",)), tmp_path)
    assert refusal.value.kind == "array_size"


@pytest.mark.parametrize(
    ("name", "settings", "words"),
    [
        ("slurm", {"options": ("-a 0-3",)}, "remove --array, and set max_jobs"),
        ("slurm", {"options": ("constraint=x",)}, "is not an option of sbatch"),
        ("slurm", {"options": ("--comment='a",)}, "balance its quotes"),
        ("slurm", {"options": ("--wait",)}, "prevents that; remove it"),
        ("sge", {"options": ("-N mine",)}, "remove -N, and set job_name"),
        ("sge", {"options": ("h_rt=5",)}, "does not start with an option"),
        ("sge", {"queue": "a b"}, "queue 'a b' cannot stand in a directive"),
        ("pbs", {"gpus": Gpus(1, "a100")}, r"\[site\] gpu_model_resource"),
        ("lsf", {"options": ("-K",)}, "prevents that; remove it"),
        ("htcondor", {"queue": "cpu"}, "HTCondor has no queues"),
        ("htcondor", {"nodes": 2}, "more than one node"),
        ("htcondor", {"options": ("queue 5",)}, "not a line of a submit description"),
        ("htcondor", {"options": ("executable = x",)}, "remove executable"),
        ("slurm", {"template": "#!/bin/bash\nexec {{ comand }}"}, "did you mean 'command'"),
        ("slurm", {"template": "#!/bin/bash\n{% if %}"}, "template: line 2"),
        ("slurm", {"template": "#!/bin/bash\ntrue"}, "nothing starts the worker"),
        ("slurm", {"template": "#!/bin/csh\n{{ command }}"}, "shell of the sh family"),
        ("slurm", {"template": "#!/bin/sh\n{{ command }}", "setup": ("x",)}, "setup lines would be left out"),
        ("slurm", {"template": "#!/bin/sh\n#SBATCH -p {{ queue }}\n{{ command }}"}, "queue has no value"),
        ("slurm", {"template": "#!/bin/sh\n{{ cores.nope }}{{ command }}"}, "nope"),
        ("pbs", {"template": "#!/bin/sh\n#PBS -N mine\n{{ command }}"}, "template: .* remove -N"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, settings, words):
    with pytest.raises(ConfigError, match=words):
        directives(name, **settings)


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ({"comands": {}}, "did you mean 'commands'"),
        ({"commands": {"sbach": "x"}}, "commands: unknown key 'sbach'; did you mean 'sbatch'"),
        ({"commands": {"sbatch": "a 'b"}}, "is not a command"),
        ({"command_timeout": 30}, "has no unit"),
        ({"launcher": "srun -N {node}"}, "did you mean 'nodes'"),
        ({"limit_message": "("}, "not a regular expression"),
    ],
)
def test_wrong_site_settings_are_named(site, words):
    with pytest.raises(ConfigError, match=words):
        backend_for("slurm", **site)


@pytest.mark.parametrize("name", NAMES)
def test_a_template_gets_what_it_needs_to_be_found_again(name):
    backend = backend_for(name)
    template = "#!/bin/bash\n# mine\necho ${#HOME} {{ cores }} {{ directory | quote }}\nexec {{ command }}\n"
    script = backend.script(request(**SIZES, count=3, template=template, name="fit"))
    header = "\n".join(backend.directives_in(script))
    assert "tm-0123abcd-7" in header
    assert "24577" not in header
    assert script.endswith("cd /work\necho ${#HOME} 4 /work\nexec worker\n")
    whole = "#!/bin/bash\n{{ directives }}\n{{ setup }}\nexec {{ command }}\n"
    assert directives(name, template=whole, count=3) == directives(name, count=3)


@pytest.mark.parametrize(
    ("setup", "message"),
    [
        (["no-such-tool"], "no-such-tool: command not found"),
        (["source /no/such/activate"], "/no/such/activate: No such file"),
        (["cd /no/such && true"], "cd: /no/such: No such file"),
        (["true\nls /no/such\ntrue"], "/no/such': No such file"),
        (["module() { echo Unable to locate $2 >&2; return 1; }", "module load nope"], "Unable to locate nope"),
    ],
)
@pytest.mark.parametrize("template", [None, "#!/bin/bash\n{{ setup }}\nexec {{ command }}"])
def test_a_failed_setup_line_stops_the_job_with_the_shells_message(tmp_path, setup, message, template):
    done = run(tmp_path, setup=tuple(setup), template=template)
    assert done.returncode == 1
    assert message in done.stdout
    assert "started" not in done.stdout


def test_setup_lines_run_as_people_write_them(tmp_path):
    write(tmp_path / "init" / "bash", 'module() { false; echo "loaded $2"; }\n')
    write(tmp_path / "profile", "grep -q nothing /dev/null\necho sourced\n")
    setup = ("module load x\r\n", "[ -f nope ] && . nope", "if true && false; then", ":", "else", ". ./profile", "fi")
    done = run(
        tmp_path, {"MODULESHOME": str(tmp_path)}, setup=(*setup, "true && \\", "echo $GIVEN"), env={"GIVEN": "$1"}
    )
    assert (done.returncode, done.stdout) == (0, "loaded x\nsourced\n$1\nstarted\n")


def test_a_template_for_plain_sh_stops_on_failure_too(tmp_path):
    template = "#!/bin/sh\n{{ setup }}\nexec {{ command }}"
    assert run(tmp_path, template=template, setup=("true",)).stdout == "started\n"
    assert run(tmp_path, template=template, setup=("false",)).returncode == 1


def test_launchers_are_the_sites_to_replace():
    backend = backend_for(
        "pbs", launcher="mpiexec -n {nodes} --depth {cores}", mpi_launcher="aprun -n {ranks} -N {ranks_per_node}"
    )
    assert 'mpiexec -n 3 --depth 8 /bin/bash "$copy"' in backend.script(request(nodes=3, cores=8))
    assert backend.mpi_launcher(6, 2, 4) == ["aprun", "-n", "6", "-N", "2"]
    assert backend_for("lsf").mpi_launcher(6, 2, 4) == ["mpirun", "-n", "6"]
    assert "jsrun -n 3 -r 1 -a 1 -c 8 -g 0 " in backend_for("lsf", whole_nodes=True).script(request(nodes=3, cores=8))
    assert backend_for("lsf", whole_nodes=True).mpi_launcher(6, 2, 4)[:7] == ["jsrun", "-n", "3", "-r", "1", "-p", "6"]
