import os
import shutil

import pytest

from support import ROOT

FIXTURES = ROOT / "tests/store/fixtures"


@pytest.fixture
def written():
    """What release 0.1.0 wrote for the wide project. `make_wide.py` beside it says how."""
    return FIXTURES / "wide-0.1.0"


@pytest.fixture
def project(written, tmp_path):
    """Puts that project, with its store and its run folders, in the working directory."""
    shutil.copytree(FIXTURES / "wide-project", tmp_path, dirs_exist_ok=True)
    shutil.copytree(written / "directory", tmp_path / ".teamster")
    # The killed run must look long dead, however fresh the checkout is.
    for path in (tmp_path / ".teamster").rglob("*"):
        os.utime(path, (10**9, 10**9))
    return tmp_path
