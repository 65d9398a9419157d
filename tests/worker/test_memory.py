"""Finding the processes of tasks on a node that runs many others."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil

from teamster.worker.memory import ProcessScanner, ProcessTree

MB = 2**20
HOLDER = "import sys; held = b'x' * 60 * 2**20; print(flush=True); sys.stdin.read()"


@contextmanager
def shell():
    """A process that, given a line, starts a grandchild of 60 MB. All end when their input closes."""
    script = 'read line && (sh -c \'"$0" -c "$1"; true\' "$0" "$1"; true); true'
    command = ["sh", "-c", script, sys.executable, HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        yield process


def test_a_late_descendant_counts_for_its_own_tree_alone():
    with shell() as growing, shell() as quiet:
        scanner, trees = ProcessScanner(), [ProcessTree(growing.pid), ProcessTree(quiet.pid)]
        scanner.scan(trees)
        assert trees[0].memory() < 20 * MB
        growing.stdin.write(b"\n")
        growing.stdout.readline()
        scanner.scan(trees)
        assert trees[0].memory() > 60 * MB
        assert trees[1].memory() < 20 * MB


def test_other_processes_are_read_once_however_many_tasks_run(monkeypatch):
    read, ppid, other = [], psutil.Process.ppid, psutil.Process().ppid()
    monkeypatch.setattr(psutil.Process, "ppid", lambda process: read.append(process.pid) or ppid(process))
    monkeypatch.setattr("teamster.worker.memory.RESCAN_INTERVAL", 3600)
    with ExitStack() as stack:
        scanner, trees = ProcessScanner(), [ProcessTree(stack.enter_context(shell()).pid) for _ in range(8)]
        for _ in range(3):
            scanner.scan(trees)
    assert read.count(other) == 1
    assert read.count(trees[0].pid) == 3
