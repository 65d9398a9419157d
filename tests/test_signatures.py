"""What type checkers and `help` make of the public names."""

import inspect
import pydoc
import re

import pytest

import teamster as tm
from teamster.model.keywords import FixedResourceKeys, PoolKeys
from teamster.model.pool import POOL_CHECKS
from teamster.model.resources import RESOURCE_CHECKS

from support import ROOT, python, write

PROGRAM = """
    from typing import assert_type
    import teamster as tm

    @tm.task(memory="1GB", cores=lambda x: x)
    def half(x: int) -> float:
        return x / 2

    cluster = tm.Cluster(pools={"p": tm.Pool(queue="cpu", walltime="1h")})
    future = cluster.using(cores=2, memory="1GB").submit(half, 1)
    assert_type(future.result(), float)
    cluster.submit(half, future).abort()
    cluster.submit(half, cluster.put(1))
    target = tm.Pipeline(errors="continue").add("a", half, tm.each([1])).using(memory=lambda x: "1GB")

    cluster.using(memroy="1GB")  # wrong
    cluster.using(cores="two")  # wrong
    target.using(memroy="1GB")  # wrong
    tm.Pipeline(memroy="1GB")  # wrong
    tm.Pool(partition="x")  # wrong
    tm.task(memroy="1GB")  # wrong
"""


def test_mypy_rejects_wrong_keys_and_accepts_futures_as_arguments(tmp_path):
    program = write(tmp_path / "program.py", PROGRAM)
    # From the root, mypy reuses what `make lint` has cached.
    output = python("-m", "mypy", program, cwd=ROOT, check=False).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+): error", output)}
    lines = enumerate(program.read_text().splitlines(), 1)
    assert rejected == {number for number, line in lines if line.endswith("# wrong")}, output


@pytest.mark.quick
@pytest.mark.parametrize(
    ("documented", "keys"),
    [
        (tm.Cluster.using, RESOURCE_CHECKS),
        (tm.Target.using, RESOURCE_CHECKS),
        (tm.task, RESOURCE_CHECKS),
        (tm.Pool, POOL_CHECKS),
    ],
)
def test_help_lists_every_key(documented, keys):
    text = pydoc.render_doc(documented, renderer=pydoc.plaintext)
    assert [key for key in keys if f" {key}: " not in text] == []


@pytest.mark.quick
def test_signatures_have_the_keys_that_are_checked():
    assert FixedResourceKeys.__optional_keys__ == RESOURCE_CHECKS.keys()
    assert PoolKeys.__optional_keys__ == POOL_CHECKS.keys()


@pytest.mark.quick
@pytest.mark.parametrize("name", tm.__all__)
def test_every_public_name_has_a_docstring_with_an_example(name):
    public = getattr(tm, name)
    is_error = inspect.isclass(public) and issubclass(public, Exception)
    assert public.__doc__ and (is_error or "Example" in public.__doc__)
