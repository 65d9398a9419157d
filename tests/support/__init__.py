"""Helpers that tests of every layer share."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 120  # a bound for a loaded machine; no passing test waits this long


def wait_until(condition, patience=PATIENCE):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + patience
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {patience} s"
        time.sleep(0.05)
    return value


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def python(*arguments, check=True, env=None, **options):
    """Run a new interpreter to its end, and return the completed process with its output as text."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}), **options)
    assert not check or done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}{done.stderr}"
    return done


def teamster(*arguments, **options):
    return python("-m", "teamster", *arguments, **options)


def shim(folder, name, body):
    """Write a shell script that stands in for a command once `folder` leads PATH."""
    path = write(Path(folder) / name, "#!/bin/bash\n" + textwrap.dedent(body))
    path.chmod(0o755)
    return path
