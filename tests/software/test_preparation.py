"""Building, pulling and fingerprinting software on the driver."""

import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import teamster as tm
from teamster.fleet.endings import PYTHON_ADVICE
from teamster.model.config import load_config
from teamster.model.software import Container, Software, SoftwareRequest
from teamster.sites.diagnosis import ended_early
from teamster.software.activation import active
from teamster.software.cache import finished, make_once
from teamster.software.containers import binds_for, container_command, paths_in
from teamster.software.preparation import Preparation

from support import shim, teamster, wait_until, write


def prepare(project, said=None, **request):
    return Preparation(
        SoftwareRequest(**request), project, load_config(project), (said if said is not None else []).append
    )


def environment(folder, *packages):
    for package in packages:
        write(folder / "conda-meta" / f"{package}.json", "{}")
    return folder


def test_a_second_run_waits_for_the_build_of_the_first(cache):
    made, may_finish, said = [], threading.Event(), []

    def make(folder):
        made.append(folder)
        folder.mkdir()
        may_finish.wait()

    with ThreadPoolExecutor() as threads:
        runs = [threads.submit(make_once, cache / "name", make, "it", said.append) for _ in range(2)]
        wait_until(lambda: said)
        assert finished(cache / "name") is None
        may_finish.set()
    assert [run.result() for run in runs] == made * 2


def test_what_a_killed_build_left_is_never_used(cache):
    killed = (
        "import os, pathlib, sys; from teamster.software.cache import make_once\n"
        "make_once(pathlib.Path(sys.argv[1]), lambda folder: (folder.mkdir(), os.kill(os.getpid(), 9)), 'it', print)"
    )
    assert subprocess.run([sys.executable, "-c", killed, cache / "name"]).returncode == -9
    folder = make_once(cache / "name", lambda folder: write(folder / "whole", ""), "it", print)
    assert (folder / "whole").exists()
    assert sorted(os.listdir(cache)) == ["name", folder.name]


def test_a_failed_build_quotes_the_solver(project, micromamba, cache):
    write("env.yaml", "channels: [conda-forge, nodefaults]\ndependencies: [tree=0.0.1]\n")
    with pytest.raises(tm.ConfigError, match=r"(?s)cannot make the conda environment of env.yaml.*tree.*0\.0\.1"):
        prepare(project, conda="env.yaml").contents(may_build=True)
    assert not os.listdir(cache / "conda")


def test_an_environment_is_built_again_only_for_an_edit_that_matters(project, tmp_path, monkeypatch):
    shim(tmp_path / "bin", "micromamba", 'mkdir -p "$4/conda-meta"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    text = "dependencies:\n  - pip:\n    - -r requirements.txt\n"

    def prefix(text, requirements):
        write("env.yaml", text)
        write("requirements.txt", requirements)
        return prepare(project, conda="env.yaml").software.conda

    first = prefix(text, "a==1")
    assert prefix("\ufeff# why\r\nname: other\r\n" + text.replace("\n", "\r\n"), "a==1") == first
    assert prefix(text, "a==2") != first

    # Another project's `.` is other code, and so is a wheel that was built again.
    for name, is_shared in [("-e .", False), ("a==1", True)]:
        write("other/env.yaml", text)
        write("other/requirements.txt", name)
        assert (prefix(text, name) == prepare(project, conda="other/env.yaml").software.conda) == is_shared
    write("a-1-py3-none-any.whl", "one")
    with_wheel = prefix(text, "a-1-py3-none-any.whl")
    write("a-1-py3-none-any.whl", "another")
    assert prefix(text, "a-1-py3-none-any.whl") != with_wheel

    write("requirements.txt", "a==3")
    assert "has to be built first" in prepare(project, conda="env.yaml").contents(may_build=False).unknown


def test_a_url_is_pulled_once_and_gives_the_same_digest_in_another_cache(podman, apptainer, cache):
    subprocess.run([podman, "save", "--quiet", "--output", "tiny.tar", "localhost/tiny:1"], check=True)
    project = Path.cwd()
    url, said = f"docker-archive:{project}/tiny.tar", []

    assert "has to be pulled" in prepare(project, said, container=url).contents(may_build=False).unknown
    digests = [prepare(project, said, container=url).contents(may_build=True).image_digest for _ in range(2)]
    assert said == [f"pulling the image {url}"]
    shutil.rmtree(cache)
    assert digests == [prepare(project, container=url).contents(may_build=True).image_digest] * 2


def test_why_names_each_change_of_software_and_a_moved_project_has_none(project, tmp_path, modules, monkeypatch):
    shim(tmp_path / "bin", "apptainer", "exit 1")  # the target starts no command
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    environment(project / "env", "tool-1.0-h1_0")
    write("image/etc/name", "one")

    def pipeline(root=project, **changes):
        software = {"conda": "env", "container": "image", "modules": "greet/1", "env": {"DATA": root / "data"}}
        made = tm.Pipeline(root=root)
        made.add("a", tm.task(**software | changes)(int)).using(version=1)
        return made

    pipeline().run()
    shutil.copytree(project, tmp_path / "moved")
    assert pipeline(tmp_path / "moved").outdated() == []
    assert pipeline(modules="greet/2").why("a").reasons == ["its `modules` changed"]
    assert pipeline(env={"DATA": "x"}).why("a").reasons == ["the variable `DATA` changed"]
    assert pipeline(conda=False).why("a").reasons == ["the package `tool` is no longer used"]
    write("image/etc/name", "two")
    write("env/lib/python3.11/site-packages/By_Pip-2.0.dist-info/INSTALLER", "pip")
    assert set(pipeline().why("a").reasons) == {"its `container` changed", "the package `by-pip` is new"}


def test_a_result_is_not_kept_if_its_environment_changed_meanwhile(project):
    environment(project / "env", "tool-1.0-h1_0")
    pipeline = tm.Pipeline(root=project)
    pipeline.add("a", tm.shell, "touch env/conda-meta/more-1-0.json").using(conda="env")
    pipeline.run()
    Path("env/conda-meta/more-1-0.json").unlink()
    assert "changed while it was being built" in str(pipeline.why("a"))


def test_doctor_tries_the_software_in_a_job(project, modules):
    write("broken/etc/conda/activate.d/fail.sh", "echo this node lacks a library; exit 1")
    environment(project / "broken", "tool-1-0")
    write(
        "pipeline.py",
        """
        import teamster as tm

        pipeline = tm.Pipeline()
        pipeline.add("good", int).using(modules="greet/1")
        pipeline.add("bad", int).using(conda="broken")
        """,
    )
    done = teamster("doctor", check=False)
    assert done.returncode == 1
    assert all(text in done.stdout for text in ("ok      good", "FAILED  bad", "this node lacks a library"))


@pytest.mark.quick
def test_a_pools_old_python_is_explained():
    assert ended_early("FAILED", None, "Unknown option: -P\nusage: python3.10 [option]", "/p").advice == PYTHON_ADVICE


@pytest.mark.quick
@pytest.mark.parametrize(
    ("software", "message"),
    [
        ({"env": "TOKEN=hunter2"}, "write a table"),
        ({"env": {"TOKEN": b"hunter2"}}, "the value of TOKEN must be"),
        ({"env": {"A B": "1"}}, "cannot name a variable"),
        ({"modules": "module load gcc"}, "write only names"),
        ({"conda": lambda: "x"}, "cannot be a function"),
    ],
)
def test_bad_settings_are_refused_without_showing_a_value(software, message):
    with pytest.raises(tm.ConfigError, match=message) as refusal:
        tm.task(**software)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.quick
def test_default_paths_start_from_the_settings_file(project):
    write("teamster.toml", '[defaults]\nconda = "env.yaml"\ncontainer = "ubuntu:24.04"\npython = "python"\n')
    (project / "below").mkdir()
    expected = {"conda": project / "env.yaml", "container": "ubuntu:24.04", "python": "python"}
    assert load_config(project / "below").defaults == expected


@pytest.mark.quick
def test_a_container_gets_the_commands_folders_and_gpus_but_no_value_in_its_arguments(tmp_path):
    data = write(tmp_path / "data" / "a.fq", "")
    binds = binds_for(paths_in(f"/usr/bin/tool --in={data} >/dev/null | sed 's/a/b/' /no/such/file"))
    for runtime, gpu_option in [("singularity", "--nv"), ("podman", "nvidia.com/gpu=all"), ("docker", "--gpus")]:
        argv, _ = container_command(Container("id", (runtime,)), binds, True, "export TOKEN=hunter2", {}, "/")
        line = " ".join(argv)
        assert gpu_option in argv
        assert str(data.parent) in line
        assert not any(text in line for text in ("hunter2", "/usr/bin", "/no/such"))


@pytest.mark.quick
def test_another_backend_keeps_the_container_settings_if_their_runtime_is_here(project):
    runtime = project / "apptainer"
    site = {"container_runtime": str(runtime), "container_options": "--bind /reference"}
    lines = [f'{key} = "{value}"' for key, value in site.items()]
    write("teamster.toml", "\n".join(['backend = "slurm"', "[site]", 'scratch = "/local"', *lines]))
    assert load_config(project, {"backend": "local"}).site == {}
    shim(project, "apptainer", "")
    assert load_config(project, {"backend": "local"}).site == site


@pytest.mark.quick
def test_a_package_from_a_folder_counts_by_its_files(project):
    metadata = environment(project / "env", "python-3.11-0") / "lib/python3.11/site-packages/mine-1.0.dist-info"

    def packages(code, place):
        write(metadata / "direct_url.json", place)
        rows = [f"mine.py,sha256={code},9", f"../../../bin/mine,sha256={place},9", "__pycache__/mine.pyc,,"]
        write(metadata / "RECORD", "\n".join([*rows, f"{metadata.name}/direct_url.json,sha256={place},9"]))
        return prepare(project, conda="env").contents(may_build=False).packages

    assert packages("one", "here") == packages("one", "there") != packages("two", "here")


@pytest.mark.parametrize(
    ("info", "is_rootless"), [("Options:\n  seccomp\n  rootless", True), ("  rootless: false", False)]
)
def test_docker_runs_with_the_rights_of_the_user(project, monkeypatch, info, is_rootless):
    docker = shim(project, "docker", f'if [ "$1" = info ]; then echo "{info}"; else echo sha256:abc; fi')
    monkeypatch.setattr(os, "getuid", lambda: 1234)
    monkeypatch.setattr(os, "getgroups", lambda: [77])
    write("teamster.toml", f'[site]\ncontainer_runtime = "{docker}"\n')
    options = prepare(project, container="ubuntu:24.04").software.container.options
    assert options == (("--user", "0:0") if is_rootless else ("--user", f"1234:{os.getgid()}", "--group-add=77"))


@pytest.mark.quick
def test_mpi_refuses_a_container_that_would_hide_the_ranks_from_each_other():
    software = Software(container=Container("/image.sif", ("apptainer",), ("-ec",)))
    with active.applied(software, False), pytest.raises(tm.ConfigError, match="with -ec, which hides"):
        active.rank_in_container("./simulate", [], {})


def test_the_packages_of_a_hosts_interpreter_count_beside_a_container(project):
    answer = json.dumps(["3.11.0", str(project), [str(project / "packages")]])
    runtime = shim(project, "apptainer", f"echo '{answer}'")
    write("teamster.toml", f'[site]\ncontainer_runtime = "{runtime}"\n')
    write("image.sif", "")
    write("packages/numpy-2.0.dist-info/METADATA", "")
    python = shim(project, "python", "")
    assert prepare(project, container="image.sif", python=python).contents(may_build=True).packages == {"numpy": "2.0"}


def test_a_secret_is_in_neither_a_failure_nor_the_journals_command(project):
    write(
        "pipeline.py",
        """
        import os
        import teamster as tm

        tm.params(api_token="")
        pipeline = tm.Pipeline(env={"MY_TOKEN": "hunter" + "2222"})
        pipeline.add("a", lambda: tm.shell("test -z {word}", word=os.environ["MY_TOKEN"]))
        """,
    )
    said = teamster("run", "--set", "api_token=hunter3333", check=False).stderr
    assert "test -z <secret>" in said and "the parameter api_token looks secret" in said
    kept = {file: file.read_bytes() for file in Path(".teamster").rglob("*") if file.is_file()}
    assert not [file for file, content in kept.items() if b"hunter2222" in content]
    assert [file.name for file, content in kept.items() if b"hunter3333" in content] == ["index"]
