"""What the log of a job that is not listed proves."""

import errno
import os

import pytest

import teamster as tm
from teamster.backends.slurm import Slurm
from teamster.fleet.client import QueueClient
from teamster.fleet.endings import shows_end
from teamster.fleet.jobs import Job, Submission
from teamster.journal.folder import RunFolder
from teamster.model.shape import Shape

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("line", "has_ended"),
    [
        ("job.sh: line 9: /opt/python: No such file or directory", True),
        ("/opt/python: Error while finding module specification for 'teamster.worker'", True),
        ("/opt/python: /lib64/libz.so.1: no version information available (required by /opt/python)", False),
    ],
)
def test_only_a_fatal_message_of_the_interpreter_ends_a_job(line, has_ended):
    assert shows_end(line, "/opt/python") == has_ended


def test_a_file_system_in_trouble_proves_nothing(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.ESTALE, "Stale file handle")

    client = QueueClient(Slurm({}), {"p": tm.Pool()}, tmp_path, RunFolder.create(tmp_path))
    job = Job(Submission("tm-00000000-1", Shape("p"), 1, 0.0), 0, Shape("p"), 0.0)
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", fail)
        traced = client.trace([job])
    assert traced == (set(), set())
