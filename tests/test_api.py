import inspect
import re
import tomllib
from collections import Counter

import pytest

import teamster as tm
from teamster.model.config import CLUSTER_CHECKS
from teamster.model.pool import POOL_CHECKS
from teamster.model.resources import RESOURCE_CHECKS

from support import ROOT

pytestmark = pytest.mark.quick


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def test_every_public_name_exists_and_is_in_the_reference():
    assert all(getattr(tm, name) for name in tm.__all__)
    assert [name for name in tm.__all__ if f"tm.{name}" not in page("api.md")] == []


@pytest.mark.parametrize("kind", [tm.Cluster, tm.Pipeline])
def test_every_public_method_is_in_the_reference(kind):
    methods = [name for name, member in vars(kind).items() if inspect.isfunction(member) and not name.startswith("_")]
    assert methods and [name for name in methods if f"{name}(" not in page("api.md")] == []


@pytest.mark.parametrize(
    ("keys", "name"),
    [(RESOURCE_CHECKS, "resources.md"), (POOL_CHECKS, "configuration.md"), (CLUSTER_CHECKS, "configuration.md")],
)
def test_every_key_is_in_its_table(keys, name):
    first_columns = " ".join(line.split("|")[1] for line in page(name).splitlines() if line.startswith("|"))
    assert [key for key in keys if f"`{key}`" not in first_columns and f"`[{key}" not in first_columns] == []


def test_the_version_is_that_of_the_package():
    assert tm.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]


def test_one_class_name_means_one_thing():
    sources = [file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py")]
    names = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.M))
    assert [name for name, count in names.items() if count > 1] == []
