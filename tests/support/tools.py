"""Programs from conda-forge, which `testbed/tools` installs."""

import os
from pathlib import Path

import pytest

TOOLS = Path(os.environ.get("TESTBED_TOOLS_DIR", "/var/tmp/teamster-tools"))


def skip_for_want_of(what):
    """In CI, where everything is installed, this is a failure."""
    give_up = pytest.fail if os.environ.get("TEAMSTER_TEST_NO_SKIP") else pytest.skip
    give_up(f"needs {what}")


def tool_prefix(name):
    """The folder that has the tool's `bin`. The test is skipped if it is not installed."""
    if not (TOOLS / name / ".installed").exists():
        skip_for_want_of(f"{name} from conda-forge: run `testbed/tools`")
    return TOOLS / name
