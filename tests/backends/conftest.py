import pytest

from teamster.backends import backend_class

from support import sites


@pytest.fixture
def jobs(system, folder):
    jobs = sites.Jobs(backend_class(sites.backend_name(system))({}), folder)
    yield jobs
    jobs.backend.cancel(list(jobs.requests))
