"""Running a batch system's commands, here and through ssh."""

import getpass
import os
import shutil
import socket
import subprocess
import sys

import psutil
import pytest

from teamster.backends import backend_class
from teamster.backends.base import NoAnswer
from teamster.backends.commands import Commands
from teamster.model.errors import ConfigError

from support import shim, teamster, wait_until, write
from support.sites import Jobs

AWKWARD = ["a b", "$HOME", "it's", '"', "`id`", "x\ny", "é", "*", ""]


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    """The prefix that leads to an sshd of our own, on loopback."""
    if not (sshd := shutil.which("sshd", path="/usr/sbin:/usr/local/sbin")) or not shutil.which("ssh"):
        (pytest.fail if os.environ.get("TEAMSTER_TEST_NO_SKIP") else pytest.skip)("needs openssh-server")
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = f"""
        ListenAddress 127.0.0.1:{port}
        HostKey {folder}/host
        AuthorizedKeysFile {folder}/user.pub
        PidFile none
        StrictModes no
        PasswordAuthentication no
        PermitUserRC no
        Banner {write(folder / "banner", "Project 4711: 83% used")}
        SetEnv HOME={folder} SQUEUE_PARTITION=gpu SLURM_CONF={os.devnull} SGE_ROOT={folder}/none
    """
    known = write(folder / "known", f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    with subprocess.Popen([sshd, "-D", "-E", folder / "log", "-f", write(folder / "config", settings)]) as server:
        wait_until(lambda: (folder / "log").exists() and "listening" in (folder / "log").read_text())
        options = f"-F none -o BatchMode=yes -o IdentityAgent=none -o UserKnownHostsFile={known}"
        yield f"ssh {options} -i {folder}/user -p {port} {getpass.getuser()}@127.0.0.1"
        server.terminate()


@pytest.fixture(params=["here", "ssh", "env"])
def commands(request):
    via = request.getfixturevalue("ssh").split() if request.param == "ssh" else ["env"] * (request.param == "env")
    return Commands({"show": [sys.executable, "-S", "-c"]}, via, timeout=120)


def test_arguments_input_folder_and_status_arrive_unchanged(commands, tmp_path):
    folder = tmp_path / "it's $HOME"
    given = write(folder / "in put", "text")
    code = "import os, sys; print(ascii([sys.argv[1:], input(), os.getcwd(), os.environ['X']])); sys.exit('oh')"
    reply = commands.run("show", code, *AWKWARD, stdin=given, folder=folder, env={"X": "a 'b"})
    assert (reply.status, reply.out, reply.err) == (1, ascii([AWKWARD, "text", str(folder), "a 'b"]) + "\n", "oh\n")


def test_the_drivers_own_job_and_the_users_filters_are_left_behind(commands, monkeypatch):
    dropped = "SLURM_JOB_ID SRUN_CPUS_PER_TASK SQUEUE_PARTITION PE_HOSTFILE PBS_JOBID LSB_JOBINDEX BSUB_QUIET PMI_RANK"
    dropped = [*dropped.split(), "CUDA_VISIBLE_DEVICES", "MKL_NUM_THREADS", "TMPDIR"]
    for name in dropped:
        monkeypatch.setenv(name, "/tmp")
    seen = {line.partition("=")[0] for line in commands.run("env").out.splitlines()}
    assert "SLURM_CONF" in seen
    assert not seen.intersection(dropped)


def test_a_missing_command_names_the_settings_that_help(commands):
    with pytest.raises(ConfigError, match=r"no-such-command.*\[site\] commands"):
        commands.run("no-such-command")


def test_a_prefix_that_runs_nothing_is_no_empty_answer(ssh):
    for via in (["true"], [*ssh.split()[:1], "-n", *ssh.split()[1:]]):
        with pytest.raises(NoAnswer, match="did not get to run squeue"):
            Commands({}, via, timeout=120).run("squeue")


def test_a_connection_that_breaks_off_is_no_refusal():
    with pytest.raises(NoAnswer, match="broke off"):
        Commands({}, ["env"], timeout=120).run("sh", "-c", "echo half; kill -9 $PPID")


@pytest.mark.slurm
def test_init_and_doctor_work_through_ssh(ssh, slurm):
    teamster("init", "--submit-via", f"{ssh} env SLURM_CONF={os.environ['SLURM_CONF']}")
    assert "All is well" in teamster("doctor", "cpu").stdout
    assert slurm.calls() == []


def test_a_hung_command_is_ended_with_its_children(tmp_path):
    hangs = shim(tmp_path, "hangs", "sleep 200 & echo $! >child; wait\n")

    def has_left_a_child():
        with pytest.raises(NoAnswer, match="command_timeout"):
            Commands({}, (), timeout=0.3).run(str(hangs))
        return (tmp_path / "child").exists() and (tmp_path / "child").read_text()

    child = int(wait_until(has_left_a_child))
    wait_until(lambda: not os.path.exists(f"/proc/{child}/cwd"))


def test_a_daemon_that_a_command_leaves_behind_is_not_waited_for():
    daemon = psutil.Process(int(Commands({}, (), timeout=100).run("sh", "-c", "sleep 200 & echo $!").out))
    assert daemon.status() != psutil.STATUS_ZOMBIE
    daemon.kill()


def test_ctrl_c_cannot_reach_a_command():
    session = Commands({}, (), timeout=100).run(sys.executable, "-Sc", "import os; print(os.getsid(0))").out
    assert int(session) != os.getsid(0)


@pytest.mark.slurm
def test_slurm_is_driven_through_ssh_from_a_host_that_lacks_its_commands(ssh, tmp_path, monkeypatch):
    (only_ssh := tmp_path / "bin").mkdir()
    (only_ssh / "ssh").symlink_to(shutil.which("ssh"))
    monkeypatch.setenv("PATH", str(only_ssh))
    (folder := tmp_path / "a b's").mkdir()
    backend = backend_class("slurm")({}, f"{ssh} env SLURM_CONF={os.environ['SLURM_CONF']}")
    jobs = Jobs(backend, folder)
    ids = jobs.submit('echo "up in $PWD"; exec sleep 200', count=2)
    try:
        assert backend.describe().default_queue == "cpu"
        jobs.wait_for_log(ids[1], f"up in {folder}")
        assert set(jobs.alive()) == set(ids)
    finally:
        backend.cancel(ids)
    jobs.wait_for(lambda alive: not alive)


@pytest.mark.slurm
def test_a_replaced_command_can_add_flags_and_print_what_it_likes(slurm, tmp_path):
    wrapper = shim(tmp_path, "site sbatch", 'echo 4711 hours left >&2; sbatch "$@" | awk "{print \\$NF}"; echo Bye\n')
    jobs = Jobs(backend_class("slurm")({"commands": {"sbatch": f"'{wrapper}' -p closed"}}), tmp_path)
    [job] = jobs.submit()
    assert jobs.alive()[job].queue == "closed"
