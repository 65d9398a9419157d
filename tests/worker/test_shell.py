import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import teamster as tm

AWKWARD = "a b'c\"d $(touch made) `touch made` $HOME; * \\ %j é {other}\nend"


@pytest.mark.parametrize(
    "command",
    [
        "printf %s {value}",
        'printf %s "{value}"',
        "printf %s '{value}'",
        'printf %s "$(printf %s {value})"',
        'printf %s "$(printf %s "{value}")"',
        "# it's a comment\nprintf %s {value}",
        "true \\' && printf %s {value}",
        "x={value}; cat <<END | head -c -1\n$x\nEND",
    ],
)
def test_a_value_stays_text_wherever_its_name_stands(command):
    assert tm.shell(command, value=AWKWARD, other="no") == AWKWARD
    assert not Path("made").exists()


@settings(max_examples=25)
@given(st.text(st.characters(exclude_characters="\0\r", exclude_categories=["Cs"])))
def test_any_text_arrives_as_it_is(text):
    assert tm.shell("printf '%s|' {v} \"{v}\" '{v}'", v=text) == f"{text}|" * 3


def test_only_the_names_passed_are_replaced_and_a_list_gives_words():
    command = "x=1; printf '%s\\n' {files} {a,b} ${x} | awk '{print}'"
    assert tm.shell(command, files=["one two", Path("three")], x=2) == "one two\nthree\na\nb\n1\n"


@pytest.mark.parametrize("command", ["echo oops >&2; false | cat", "echo oops >&2; false; true"])
def test_a_failure_anywhere_raises_with_the_end_of_standard_error(command):
    with pytest.raises(subprocess.CalledProcessError, match=r"status 1\.\noops") as caught:
        tm.shell(command)
    assert isinstance(caught.value, tm.TeamsterError)


@pytest.mark.parametrize(
    ("command", "value", "why"),
    [("echo `echo {v}`", "x", "backticks"), ("cat <<E\n{v}\nE", "x", "here-document"), ("echo {v}", "\0", "NUL")],
)
def test_what_cannot_be_quoted_is_refused_by_name(command, value, why):
    with pytest.raises(tm.ConfigError, match=rf"\{{v\}}.*{why}"):
        tm.shell(command, v=value)


def test_the_sites_module_command_is_at_hand(tmp_path, monkeypatch):
    (tmp_path / "init").mkdir()
    (tmp_path / "init" / "bash").write_text('module() { echo "loaded $2"; }')
    monkeypatch.setenv("MODULESHOME", str(tmp_path))
    monkeypatch.delenv("BASH_FUNC_module%%", raising=False)
    assert tm.shell("module load samtools") == "loaded samtools\n"
