import shutil

import pytest

from teamster.backends import backend_class

from support import sites


@pytest.fixture
def folder(system, _testbeds, _own_folder, tmp_path, monkeypatch):
    made = sites.set_up(system, tmp_path, monkeypatch)
    yield made
    if not made.is_relative_to(tmp_path):
        shutil.rmtree(made, ignore_errors=True)


@pytest.fixture
def jobs(system, folder):
    jobs = sites.Jobs(backend_class(sites.backend_name(system))({}), folder)
    yield jobs
    jobs.backend.cancel(list(jobs.requests))
