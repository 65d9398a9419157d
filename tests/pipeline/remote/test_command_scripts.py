"""The scripts that a target's shell commands run. The calls run in this process."""

import pytest

import teamster as tm

from support import write
from support.pipelines import run


def one(command):
    pipeline = tm.Pipeline()
    pipeline.add("t", tm.shell, command)
    return pipeline


@pytest.mark.parametrize(
    "command",
    [
        "bash -e 'my bin/count' 2> log",
        "# it's a comment\nX=1 my\\ bin/count | cat",
        'chmod +x "my bin/count" && echo $("./my bin/count")',
        "cd 'my bin'; . ./count",
        "bash -o pipefail \\\n count.sh",
    ],
)
def test_a_script_that_a_command_runs_counts(command):
    def edit(number):
        for name in ("my bin/count", "count.sh"):
            write(name, f"#!/bin/sh\necho {number}").chmod(0o755)

    write("log", "")
    edit(1)
    pipeline = one(command)
    assert (run(pipeline), run(pipeline)) == (["t"], [])
    edit(2)
    assert (run(pipeline), pipeline.read("t"), run(pipeline)) == (["t"], "2\n", [])


@pytest.mark.parametrize("command", ["echo true >made.sh; sh made.sh", "echo true | tee made.sh && sh ./made.sh"])
def test_a_script_that_the_command_writes_does_not_count(command):
    write("made.sh", "false")
    pipeline = one(command)
    assert (run(pipeline), run(pipeline)) == (["t"], [])
