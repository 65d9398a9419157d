import pytest

from teamster.values.variables import KEPT, JobVariables, inheritance

pytestmark = pytest.mark.quick


def test_a_job_keeps_what_it_or_its_pool_set_and_follows_the_driver_in_the_rest():
    submitted = {b"SAME": b"1", b"SET_UP": b"1", b"UNSET": b"1", b"POOL": b"secret"}
    added = {name.encode(): value.encode() for name, value in inheritance(submitted).items()}
    job = {b"SAME": b"1", b"SET_UP": b"2", b"ADDED": b"1", b"POOL": b"secret", KEPT.encode(): b"POOL OTHER"}
    variables = JobVariables(job | added)
    names = [b"SAME", b"SET_UP", b"UNSET", b"ADDED", b"POOL", b"OTHER", b"NEW"]
    assert [name for name in names if variables.follows_the_driver(name, [])] == [b"SAME", b"NEW"]


def test_a_job_that_inherited_nothing_gets_only_what_it_lacks_and_the_project_names():
    variables = JobVariables({b"HOME": b"/node"})
    sources = [b"A = os.environ['ALPHA'], os.getenv(\"HOME\")"]
    assert [name for name in (b"ALPHA", b"HOME", b"PATH") if variables.follows_the_driver(name, sources)] == [b"ALPHA"]
