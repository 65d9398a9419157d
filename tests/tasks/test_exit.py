"""What a driver and a slot leave to Python's last garbage collection."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import PATIENCE, write

LEFT = {
    "file": "kept = open('done', 'w'); kept.write('yes')",
    "file in a cycle": "class Log:\n    file = open('done', 'w')\nLog.file.write('yes')",
    "finalizer": """
class Last:
    def __del__(self, open=open):
        with open('done', 'w') as file:
            file.write('yes')
kept = Last(); kept.cycle = kept
""",
    "generator": """
def steps(open=open):
    try:
        yield
    finally:
        with open('done', 'w') as file:
            file.write('yes')
kept = steps(); next(kept)
""",
    "frozen file": "import json; json.kept = [open('done', 'w')]; json.kept[0].write('yes'); gc.freeze()",
    "file of an exit handler": """
def late():
    global kept
    kept = open('done', 'w'); kept.write('yes')
atexit.register(late)
""",
}
PROGRAM = """
import atexit, gc
{left}
def uses_the_globals(): pass
from teamster.values import last_collection
last_collection.skip_if_needless()
"""


@pytest.mark.parametrize("left", LEFT)
def test_what_is_left_is_finalized(left):
    subprocess.run([sys.executable, "-c", PROGRAM.format(left=LEFT[left])], check=True, timeout=PATIENCE)
    assert Path("done").read_text() == "yes"


def test_a_database_that_is_left_open_is_closed():
    left = """
import sqlite3
class Store:
    db = sqlite3.connect('db')
Store.db.executescript('pragma journal_mode=wal; create table t (x)')
"""
    subprocess.run([sys.executable, "-c", PROGRAM.format(left=left)], check=True, timeout=PATIENCE)
    assert not Path("db-wal").exists()


def test_a_run_that_leaves_nothing_is_spared_the_collection_and_its_worker_starts_before_dask_is_imported():
    script = """
        import atexit, gc, os, sys
        import psutil
        import teamster as tm

        def on_import(event, arguments):
            if event == "import" and arguments[0] == "distributed":
                print("workers:", len(psutil.Process().children()))

        def after_collection(phase, details):
            if phase == "stop" and sys.is_finalizing():
                gc.callbacks.remove(after_collection)
                os.write(1, b"spared: %d" % (gc.get_freeze_count() > 0))

        sys.addaudithook(on_import)
        gc.callbacks.append(after_collection)
        import teamster.tasks.driver
        teamster.tasks.driver.HEAD_START = 60
        pipeline = tm.Pipeline()
        pipeline.add("a", int)
        pipeline.run()
        """
    done = subprocess.run([sys.executable, write(Path("run.py"), script)], capture_output=True, timeout=PATIENCE)
    assert done.stdout.decode().splitlines() == ["workers: 1", "spared: 1"], done.stderr.decode()


ENDS_BADLY = """
import signal
import teamster as tm
cluster = tm.Cluster("local")
client = cluster.task_client
client.expect_signals()
print(client.folder.journal)
client.driver.result_threads.close = lambda: {while_closing}
{last_line}
"""


def run_ending_badly(**parts):
    command = [sys.executable, "-c", ENDS_BADLY.format(**parts)]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    return Path(ended.stdout.strip()).read_text().splitlines()[-1], ended.stderr


def test_an_uncaught_exception_fails_the_run_of_a_cluster_without_a_with_block():
    last_event, _ = run_ending_badly(while_closing="None", last_line="1 / 0")
    assert '"outcome":"failed"' in last_event


def test_sigterm_while_the_program_exits_prints_no_traceback():
    last_event, errors = run_ending_badly(while_closing="signal.raise_signal(signal.SIGTERM)", last_line="")
    assert "RunEnded" in last_event and errors == ""
