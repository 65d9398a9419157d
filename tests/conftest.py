import os
import shutil
import sys

import pytest
from hypothesis import settings

from support import hosts, sites
from support.programs import need
from support.testbeds import SlurmSpy, environment_of

os.environ["TEAMSTER_HOST"] = "127.0.0.1"
os.environ.pop("TEAMSTER_BACKEND", None)
os.environ["SLURM_CONF"] = os.devnull  # without one, Slurm's commands search DNS for a controller

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("site"):
            item.add_marker(pytest.mark.xdist_group("site"))
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _testbeds(request, monkeypatch):
    """A test marked with a scheduler's name gets that testbed's environment, or is skipped."""
    for name in ("slurm", "sge", "htcondor"):
        if request.node.get_closest_marker(name):
            environment = environment_of(name)
            if environment is None:
                give_up = pytest.fail if os.environ.get("TEAMSTER_TEST_NO_SKIP") else pytest.skip
                give_up(f"needs the {name} testbed: run `testbed/{name} up` as root")
            for key, value in environment.items():
                monkeypatch.setenv(key, value)


@pytest.fixture
def slurm(request, _testbeds, tmp_path, monkeypatch):
    assert request.node.get_closest_marker("slurm"), "mark the test with @pytest.mark.slurm"
    spy = SlurmSpy(tmp_path, monkeypatch)
    yield spy
    spy.cancel_all()


@pytest.fixture
def site(request):
    """A project on the site testbed, which this test has to itself."""
    assert request.node.get_closest_marker("site"), "mark the test with @pytest.mark.site"
    need(hosts.is_up(), "the site testbed: run `testbed/site up` as root")
    with hosts.borrow_site() as borrowed:
        yield borrowed


@pytest.fixture
def folder(system, _testbeds, _own_folder, tmp_path, monkeypatch):
    """A folder from which jobs can be submitted to the batch system that the test's `system` names."""
    made = sites.set_up(system, tmp_path, monkeypatch)
    yield made
    if not made.is_relative_to(tmp_path):
        shutil.rmtree(made, ignore_errors=True)


_PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.posix_spawn", "os.system"}
_processes_started = []
sys.addaudithook(lambda event, args: _processes_started.append(args) if event in _PROCESS_EVENTS else None)


@pytest.fixture(autouse=True)
def _quick_tests_start_no_process(request):
    """Keeps `make quick` quick."""
    _processes_started.clear()
    yield
    if request.node.get_closest_marker("quick"):
        assert not _processes_started, "a test that starts a process cannot be marked `quick`"
