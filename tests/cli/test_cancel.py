"""Which runs `teamster cancel` reaches."""

import json
from pathlib import Path

import pytest

from teamster.fleet.leases import FREE, RunLease

from support import write
from support.journals import Script, command

pytestmark = pytest.mark.quick


def abandoned(directory):
    run = Script(directory)
    (run.folder.path / FREE).touch()
    return run.folder.name


def cancelled(capfd, *arguments):
    return set(json.loads(command(capfd, "cancel", "--json", *arguments).out)["cancelled"])


def test_what_a_killed_check_left_is_reached_from_a_subfolder(capfd, monkeypatch):
    names = {abandoned(f".teamster/{check}") for check in ("doctor", "conformance")}
    monkeypatch.chdir(write("data/notes", "").parent)
    assert cancelled(capfd) == names
    assert cancelled(capfd) == set()


def test_a_project_inside_another_leaves_the_outer_ones_jobs_alone(capfd, monkeypatch):
    outer, directory = abandoned(".teamster"), Path(".teamster").absolute()
    monkeypatch.chdir(write("inner/teamster.toml", "").parent)
    assert cancelled(capfd) == set()
    assert cancelled(capfd, "--directory", directory) == {outer}


@pytest.mark.parametrize("directory", [".teamster", ".teamster/doctor"])
def test_a_live_run_is_named_as_history_lists_it_and_never_by_an_empty_word(capfd, directory):
    folder = Script(directory).folder
    RunLease(folder).take_new()
    assert cancelled(capfd) == set()
    assert "there is no run" in command(capfd, "cancel", "", status=2).err
    assert cancelled(capfd, folder.key) == {folder.name}
