"""The reference pages keep in step with the code."""

import re

import pytest
import typer
from typer.testing import CliRunner

from teamster.cli import app
from teamster.journal.events import Event

from support import ROOT

pytestmark = pytest.mark.quick


def flags_of(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}


def flags_in(text):
    return set(re.findall(r"`(--?[a-zA-Z][a-z-]*)`", text))


def test_the_reference_has_every_command_with_exactly_its_flags():
    page, program = (ROOT / "docs/cli.md").read_text(), typer.main.get_command(app)
    sections = dict(re.findall(r"^### `teamster ([\w-]+)(.*?)(?=^##|\Z)", page, re.M | re.S))
    documented = {name: flags_in(text) | ({"-f"} if "`--file`" in text else set()) for name, text in sections.items()}
    assert documented == {name: flags_of(command) for name, command in program.commands.items() if not command.hidden}
    assert flags_in(page.partition("##")[0]) == flags_of(program)


def test_the_journals_format_has_every_event_and_field():
    rows = dict(re.findall(r"^\| `([A-Z]\w+)` \|(.*)", (ROOT / "docs/journal.md").read_text(), re.M))
    documented = {kind: {"time", *re.findall(r"`([a-z_]+)`", row)} for kind, row in rows.items()}
    assert documented == {kind.__name__: set(kind.__struct_fields__) for kind in Event.__subclasses__()}


def test_the_help_lists_every_command_once_under_a_purpose():
    text = CliRunner().invoke(app, ["--help"]).output.partition("Set up a cluster:")[2]
    listed = re.findall(r"^  (\w+) ", text, re.M)
    assert sorted(listed) == sorted(typer.main.get_command(app).commands)
    assert listed.index("init") < listed.index("run") < listed.index("status") < listed.index("clean")
