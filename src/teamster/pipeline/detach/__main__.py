"""A detached driver: `python -m teamster.pipeline.detach RUN_FOLDER TAG` in a job, or with `--pipe FD` for TAG."""

import os
import signal
import sys
from pathlib import Path

if __name__ == "__main__":
    # The launcher waits for this process, so the driver is nobody's child.
    if sys.argv[2] == "--pipe" and os.fork():
        os._exit(0)
    early_signals: list[int] = []
    if sys.argv[2] != "--pipe":  # a driver that is cancelled as it starts must still queue its successor
        signal.signal(signal.SIGTERM, lambda number, _: early_signals.append(number))

    from teamster.journal.folder import RunFolder
    from teamster.pipeline.detach.driver import drive_in_background, drive_in_job

    if sys.argv[2] == "--pipe":
        drive_in_background(RunFolder(Path(sys.argv[1])), int(sys.argv[3]))
    else:
        drive_in_job(RunFolder(Path(sys.argv[1])), sys.argv[2], early_signals)
