"""Drivers in processes of their own, for tests that signal or kill them."""

import os
import signal
import subprocess
from contextlib import contextmanager

from support import ROOT


@contextmanager
def start_driver(command, **options):
    """It leads its own process group, as a terminal's foreground job does, and can import `support`."""
    process = subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests")},
        start_new_session=True,
        text=True,
        preexec_fn=_default_signals,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options,
    )
    with process:
        try:
            yield process
        finally:
            process.kill()


def _default_signals():
    """A suite that was started in the background, or under nohup, hands these on as ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
