from pathlib import Path

import pytest

import teamster as tm
from teamster.pipeline.command_file import CommandFile

from support import teamster


def read(data):
    Path("jobs.txt").write_bytes(data)
    return CommandFile.read("jobs.txt")


def ran():
    words = sorted(Path("ran").read_text().splitlines())
    Path("ran").write_text("")
    return words


def test_a_second_run_repeats_only_the_lines_that_failed_or_are_new():
    Path("note.sh").write_text("echo twice >> ran")
    lines = [
        "# a comment",
        "sh note.sh",
        "",
        "echo tried >> ran; echo 'no flag yet'; test -e flag",
        "sh note.sh",
        """echo '{command} {{x}} "$HOME"' {a,b} | tee -a ran""",
    ]
    Path("jobs.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
    teamster("each", "jobs.txt", "--retries", "1", "--memory", "100MB", "--detach")
    first = teamster("attach", check=False)
    assert first.returncode == 1 and "Traceback" not in first.stderr
    assert f"1 of 4 commands failed:\n  line 4: {lines[3]}\n    exit status 1\n    no flag yet" in first.stderr
    assert ran() == ["tried", "tried", "twice", "twice", '{command} {{x}} "$HOME" a b']

    Path("flag").touch()
    Path("note.sh").write_text("echo edited >> ran")  # only a line's text counts
    Path("jobs.txt").write_text("\n".join([*reversed(lines), "echo new >> ran"]))
    teamster("each", "./jobs.txt")
    assert ran() == ["new", "tried"]
    assert teamster("logs", "jobs.txt:1").stdout == '{command} {{x}} "$HOME" a b\n'


@pytest.mark.quick
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_file_is_read_as_people_save_it(end):
    lines = [
        "\ufeff#!/bin/bash",
        "  a 'x\u2028y' # why\t",
        " \t",
        "  # b \\",
        "c \\",
        "  d",
        "\ufeffe \\\\",
        "f\\ ",
        "",
    ]
    commands = read(end.join(lines).encode()).commands.values()
    assert list(commands) == [(2, "a 'x\u2028y' # why"), (5, "c \\\n  d"), (7, "e \\\\"), (8, "f\\ ")]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("a\ncafé".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a".encode("utf-16-le"), "line 1: this is not UTF-8"),
        (b"# nothing\n\n", "holds no command"),
        (b"a\nb \\\n", "line 2: it ends in a backslash"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_with_its_line(data, message):
    with pytest.raises(tm.ConfigError, match=message):
        read(data)


@pytest.mark.quick
def test_every_failure_is_listed_by_its_line_number():
    file = read(b"false\n" * 20)
    failures = {file.branch_at(number): OSError("no") for number in [20, 19, 18, 15, *range(1, 11)]}
    text = str(file.by_line_number(tm.PipelineFailed("", failures)))
    assert text.startswith("14 of 20 commands failed:\n  line 1: false") and "also lines 15, 18-20\n" in text


@pytest.mark.quick
def test_labels_are_stored_spellings():
    assert list(read(b"gzip 'a [1].txt'\n" * 2).commands) == ["gzip a 1 .txt 2f894f844d", "gzip a 1 .txt 2f894f844d-2"]
