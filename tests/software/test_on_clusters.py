"""Software in real slots, with the real tools."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest

import teamster as tm
from teamster.software.interpreter import NEEDED_PACKAGES

from support import shim, teamster, wait_until, write
from support.tools import skip_for_want_of

AWKWARD = 'it\'s $(touch pwned) `id`\n"$HOME" \\n'
ONE_JOB = 'backend = "slurm"\n[pools.cpu]\nqueue = "cpu"\ncores = 1\nmemory = "600MB"\nmax_jobs = 1\n'


def built(pipeline_folder):
    """How many branches of each target the latest run has built."""
    journal = max((pipeline_folder / ".teamster" / "runs").glob("*/journal.jsonl"), key=os.path.getmtime)
    events = [json.loads(line) for line in journal.read_text().splitlines()]
    return {event["target"] for event in events if event.get("built")}


def test_variables_and_modules_reach_their_tasks_and_no_others(project, modules, monkeypatch):
    def look():
        return os.environ.get("GIVEN"), tm.shell("greet || true").strip(), os.environ.get("LATER")

    with tm.Cluster(site={"cores": 1}) as cluster:
        first = cluster.using(env={"GIVEN": AWKWARD}, modules="greet/1")
        assert first.submit(look).result() == (AWKWARD, "hello 1", None)
        monkeypatch.setenv("LATER", "yes")
        monkeypatch.setenv("GIVEN", "the driver's")
        assert first.submit(look).result() == (AWKWARD, "hello 1", "yes")
        assert cluster.submit(look).result() == ("the driver's", "", "yes")
        assert list(cluster.map(tm.task(modules=["greet/2"])(lambda _: look()[1]), "ab")) == ["hello 2"] * 2
        with cluster.gang(1, modules="greet/2") as gang:
            assert gang.run(tm.shell, "greet") == ["hello 2\n"]
        with pytest.raises(tm.ConfigError, match="the module greet/3 cannot be loaded"):
            cluster.using(modules="greet/3").submit(look)
    assert not Path("pwned").exists()


def test_variables_from_several_places_add_up(project):
    @tm.task(env={"V_TASK": "task", "V_ALL": "task"})
    def look():
        return {name: value for name, value in os.environ.items() if name.startswith("V_")}

    write("teamster.toml", '[defaults]\nenv = {V_FILE = "file", V_ALL = "file"}\n')
    expected = {"V_FILE": "file", "V_TASK": "task", "V_OUTER": "outer", "V_ALL": "last"}
    pipeline = tm.Pipeline(root=project, env={"V_OUTER": "outer"})
    pipeline.add("a", look).using(env={"V_ALL": "last"}, version=1)
    with tm.Cluster(site={"cores": 1}) as cluster:
        assert cluster.using(env={"V_OUTER": "outer"}).using(env={"V_ALL": "last"}).submit(look).result() == expected
        pipeline.run(cluster=cluster)
    assert tm.read("a", project) == expected


@pytest.mark.slurm
def test_two_versions_of_a_tool_share_a_job_and_an_edit_rebuilds_one(project, micromamba, slurm, cache):
    def environment(name, version):
        text = f"\ufeffname: {name}\r\nchannels: [conda-forge, nodefaults]\r\ndependencies:\r\n  - tree={version}\r\n"
        write(project / "envs" / f"{name}.yaml", text)

    environment("old", "2.0.3")
    environment("new", "2.2.1")
    write("teamster.toml", ONE_JOB)
    write(
        "pipeline.py",
        """
        import teamster as tm

        def version():
            return tm.shell("tree --version").split()[1], tm.context().job_id

        pipeline = tm.Pipeline(memory="200MB")
        pipeline.add("old", version).using(conda="envs/old.yaml")
        pipeline.add("new", tm.task(conda="envs/new.yaml")(lambda: version()))
        """,
    )
    assert "building the conda environment of envs/old.yaml" in teamster("run").stderr
    (old, old_job), (new, new_job) = tm.read("old", project), tm.read("new", project)
    assert (old, new, old_job) == ("v2.0.3", "v2.2.1", new_job)

    environment("new", "2.1.1")
    environments = sorted(os.listdir(cache / "conda"))
    assert "the package `tree` changed" in teamster("why", "new").stdout
    assert sorted(os.listdir(cache / "conda")) == environments

    # The run also has another cache, as on another machine.
    shutil.rmtree(cache)
    teamster("run", "--backend", "local")
    assert built(project) == {"new"}
    assert tm.read("new", project)[0] == "v2.1.1"


@pytest.mark.slurm
def test_an_image_and_a_module_give_the_same_on_slurm_and_here(project, image_file, modules, slurm, tmp_path):
    data = write(tmp_path / "else, where: too" / "reads.txt", "acgt\n")
    (project / "linked.txt").symlink_to(write(tmp_path / "linked" / "real.txt", "linked\n"))
    # Without these, Apptainer would bind /tmp, and so all of this test's files.
    write("teamster.toml", ONE_JOB + 'setup = "true"\n[site]\ncontainer_options = "--containall"\n')
    write(
        "pipeline.py",
        f"""
        import teamster as tm

        def count(reads, linked):
            out = tm.context().output / "out.txt"
            command = 'cat /etc/name {{linked}} - < {{reads}} | tr a A > {{out}}; printf %s "$GIVEN $OMP_NUM_THREADS"'
            return tm.shell(command, reads=reads, linked=linked, out=out), out.read_text()

        pipeline = tm.Pipeline(memory="200MB")
        inside = pipeline.add("inside", count, tm.File({str(data)!r}), tm.File("linked.txt"))
        inside.using(container={str(image_file)!r}, env={{"GIVEN": {AWKWARD!r}, "API_TOKEN": "hunter" + "2" * 9}})
        pipeline.add("greeting", tm.shell, "greet").using(modules="greet/1")
        """,
    )
    for backend in ("slurm", "local"):
        said = teamster("run", "--backend", backend).stderr
        assert tm.read("inside", project) == (f"{AWKWARD} 1", "tiny\nlinked\nAcgt\n")
        assert tm.read("greeting", project) == "hello 1\n"
        assert ("does not apply `setup` of [pools.cpu]" in said) == (backend == "local")
        kept = [file for file in (project / ".teamster").rglob("*") if file.is_file()]
        assert not [file for file in kept if b"hunter222222222" in file.read_bytes()]
        shutil.rmtree(".teamster")
    assert not Path("pwned").exists()


@pytest.mark.slurm
def test_missing_software_stops_a_run_before_any_job(project, modules, slurm):
    write("teamster.toml", ONE_JOB)
    pipeline = tm.Pipeline(root=project)
    second = pipeline.add("second", len, pipeline.add("first", str))
    for software, message in [({"modules": "nope"}, "module nope cannot"), ({"container": "no.sif"}, "does not exist")]:
        second.using(**{"modules": [], **software})
        with pytest.raises(tm.PipelineFailed, match=message):
            pipeline.run()
    assert not slurm.calls("sbatch")


def bare_environment(folder):
    """A virtual environment with Teamster and what a slot needs, but no Dask. Returns its site-packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for name in ("teamster", *NEEDED_PACKAGES):
        (packages / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
    return packages


def test_two_versions_of_numpy_run_in_one_pipeline(project):
    uv = shutil.which("uv", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}") or skip_for_want_of("uv")
    versions = {"old": "1.26.4" if sys.version_info < (3, 13) else "2.2.6", "new": "2.3.5"}
    for name, version in versions.items():
        bare_environment(project / name)
        install = [uv, "pip", "install", "--quiet", "--python", name, "--only-binary=numpy", f"numpy=={version}"]
        if subprocess.run(install).returncode:
            skip_for_want_of("NumPy from a package index")
    write(
        "pipeline.py",
        """
        import importlib.util
        import teamster as tm

        def measure(before):
            import numpy
            return [*before, numpy.__version__, importlib.util.find_spec("distributed")]

        pipeline = tm.Pipeline()
        old = pipeline.add("old", measure, []).using(python="old/bin/python")
        pipeline.add("new", measure, old).using(python="new")
        """,
    )
    teamster("run")
    assert tm.read("new", project) == [versions["old"], None, versions["new"], None]

    record = next((project / "new").glob("lib/*/site-packages/numpy-*.dist-info"))
    record.rename(record.with_name("numpy-9.0.dist-info"))
    assert "the package `numpy` changed" in teamster("why", "new").stdout


def test_an_unfit_interpreter_is_refused_with_the_remedy(project):
    packages = bare_environment(project / "bare")
    (packages / "msgspec").unlink()
    older = shim(project, "older", f'exec {sys.executable} -c "import sys; sys.version_info = (3, 9, 0)\n$2"')
    with tm.Cluster() as cluster:
        with pytest.raises(tm.ConfigError, match=r"lacks msgspec\. Add Teamster .* --no-deps teamster=="):
            cluster.using(python="bare/bin/python").submit(int)
        with pytest.raises(tm.ConfigError, match=r"is Python 3\.9, but the driver has 3\.1"):
            cluster.using(python=older).submit(int)


def test_a_function_and_mpi_ranks_run_inside_an_image(project, apptainer, image_folder):
    if not shutil.which("mpirun"):
        skip_for_want_of("mpirun")
    bare_environment(project / "bare")
    # The image borrows this machine's Python.
    sources = {Path(importlib.util.find_spec(name).origin).parents[1] for name in ("teamster", *NEEDED_PACKAGES)}
    borrowed = [path for path in ("/usr", "/lib", "/lib64", sys.base_prefix, *sources) if os.path.exists(path)]
    site = {"cores": 2, "container_options": [f"--bind {path}" for path in borrowed]}
    with tm.Cluster(site=site) as cluster:
        inside = cluster.using(container=image_folder, env={"GIVEN": AWKWARD})
        look = inside.using(python=project / "bare" / "bin" / "python").submit(
            lambda: (Path("/etc/name").read_text(), os.environ["GIVEN"])
        )
        assert look.result() == ("tiny\n", AWKWARD)
        assert inside.using(ranks=2).submit(tm.mpi, "cat /etc/name").result() == "tiny\ntiny\n"
        with pytest.raises(subprocess.CalledProcessError):
            inside.submit(tm.shell, "cat /etc/nothing | cat").result()


def test_podman_runs_a_command_and_ends_it_with_its_task(podman, image_folder):
    site = {"container_runtime": [podman], "container_options": "--network=none"}
    write("input.txt", "from the project\n")
    seconds = str(10**6 + os.getpid())

    def sleepers():
        return [each for each in psutil.process_iter(["cmdline"]) if each.info["cmdline"] == ["sleep", seconds]]

    with tm.Cluster(site=site) as cluster:
        inside = cluster.using(container="localhost/tiny:1", env={"GIVEN": AWKWARD})
        said = inside.submit(tm.shell, 'cat /etc/name input.txt; printf %s "$GIVEN"').result()
        assert said == f"tiny\nfrom the project\n{AWKWARD}"
        subprocess.run([podman, "save", "--quiet", "--output", "tiny.tar", "localhost/tiny:1"], check=True)
        assert cluster.using(container="tiny.tar").submit(tm.shell, "cat /etc/name").result() == "tiny\n"
        shutil.copytree(image_folder, "folder", symlinks=True)
        subprocess.run(["chown", "-hR", f"{os.stat('.').st_uid}:{os.stat('.').st_gid}", "folder"], check=True)
        assert cluster.using(container="folder").submit(tm.shell, "cat /etc/name").result() == "tiny\n"
        endless = inside.submit(tm.shell, f"trap '' TERM; sleep {seconds}; true")
        wait_until(sleepers)
        endless.abort()
        wait_until(lambda: not sleepers())
