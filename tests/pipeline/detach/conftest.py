import pytest

from support.detached import end_detached_runs


@pytest.fixture(autouse=True)
def _no_driver_is_left(tmp_path, _testbeds):
    yield
    end_detached_runs(tmp_path)
