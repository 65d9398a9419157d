import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from support import shim, write
from support.tools import TOOLS, skip_for_want_of, tool_prefix


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TEAMSTER_SOFTWARE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A folder beside the cache, so that a container sees only what is bound."""
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def modules(tmp_path, monkeypatch):
    """The modules `greet/1` and `greet/2`. Their PYTHONHOME would break any Python that started with it."""
    if not Path("/etc/profile.d/modules.sh").exists():
        skip_for_want_of("Debian's environment-modules")
    for version in "12":
        program = write(tmp_path / "greet" / version / "greet", f"#!/bin/sh\necho hello {version}\n")
        program.chmod(0o755)
        lines = f"#%Module\nprepend-path PATH {program.parent}\nsetenv PYTHONHOME /nowhere\n"
        write(tmp_path / "modulefiles" / "greet" / version, lines)
    monkeypatch.setenv("MODULEPATH", str(tmp_path / "modulefiles"))


@pytest.fixture
def micromamba(monkeypatch):
    if not shutil.which("micromamba"):
        skip_for_want_of("micromamba")
    if os.access(TOOLS / ".mamba", os.W_OK):  # it has the channel's index already
        monkeypatch.setenv("MAMBA_ROOT_PREFIX", str(TOOLS / ".mamba"))


@pytest.fixture
def apptainer(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{tool_prefix('apptainer') / 'bin'}")
    monkeypatch.setenv("APPTAINER_CACHEDIR", str(tmp_path / "apptainer-cache"))
    monkeypatch.setenv("APPTAINER_CONFIGDIR", str(tmp_path / "apptainer-config"))


@pytest.fixture
def image_folder(tmp_path):
    """The files of an image that has only BusyBox, and `/etc/name` to be known by."""
    if not shutil.which("busybox"):
        skip_for_want_of("Debian's busybox-static")
    folder = tmp_path / "image"
    for name in ("bin", "dev", "proc", "sys", "tmp", "var/tmp", "root"):
        (folder / name).mkdir(parents=True)
    shutil.copy(shutil.which("busybox"), folder / "bin")
    for name in ("sh", "cat", "env", "sleep", "tr"):
        (folder / "bin" / name).symlink_to("busybox")
    write(folder / "etc" / "name", "tiny\n")
    write(folder / "etc" / "passwd", "root:x:0:0::/root:/bin/sh\n")
    write(folder / "etc" / "group", "root:x:0:\n")
    return folder


@pytest.fixture
def image_file(apptainer, image_folder, tmp_path):
    subprocess.run(["apptainer", "--silent", "build", tmp_path / "tiny.sif", image_folder], check=True)
    return tmp_path / "tiny.sif"


@pytest.fixture
def podman(image_folder, monkeypatch):
    """Podman, for an ordinary user who has the image `localhost/tiny:1` and can write the working directory."""
    if not (shutil.which("podman") and shutil.which("runc")):
        skip_for_want_of("Debian's podman and runc")
    with tempfile.TemporaryDirectory(prefix="teamster-podman-", dir="/var/tmp") as name:
        home = Path(name)
        as_user = ""
        for folder in (home, home / "run", home / "project"):
            folder.mkdir(exist_ok=True)
            if os.geteuid() == 0:
                as_user = "setpriv --reuid=nobody --regid=nogroup --clear-groups"
                shutil.chown(folder, "nobody", "nogroup")
        options = "--runtime=runc --cgroup-manager=cgroupfs --storage-driver=vfs --events-backend=none"
        command = shim(home, "podman", f'HOME={home} XDG_RUNTIME_DIR={home}/run exec {as_user} podman {options} "$@"')
        monkeypatch.chdir(home / "project")
        archive = shutil.make_archive(home / "files", "tar", image_folder)
        subprocess.run([command, "import", "--quiet", archive, "localhost/tiny:1"], check=True)
        yield command
        subprocess.run([command, "rmi", "--all", "--force"])  # an image's files may belong to subordinate user ids
        subprocess.run([command, "system", "migrate"])  # this ends the process that holds the user's namespace
