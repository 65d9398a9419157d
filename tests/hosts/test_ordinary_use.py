"""What an ordinary user does on a site whose login host has two networks, with no `host` set."""

import pytest

from support import ROOT

pytestmark = pytest.mark.site


def test_the_standard_example(site):
    site.copy(*(ROOT / "examples/stdlib").glob("*.py"))
    site.run("sed -i -e 's|^PACKAGES = .*|PACKAGES = [\"json\"]|' -e 's|{LIBRARY}/\\*.py|{LIBRARY}/a*.py|' pipeline.py")
    site.run("teamster run")
    assert "json" in (site.disk / "report.md").read_text()
    assert "Everything is up to date" in site.run("teamster run")
    assert set(site.queue().values()) <= {"COMPLETING"}
