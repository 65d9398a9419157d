"""What a notebook shows, in a real Jupyter kernel on Unix sockets."""

import os
import re
import tempfile
import textwrap

import pytest
from jupyter_client import KernelManager

from support import PATIENCE, wait_until
from support.tasks import is_running

pytestmark = pytest.mark.xdist_group("notebook")
NEW_CLUSTER = "cluster = tm.Cluster('local', site={'cores': 2, 'memory': '2GB'})\n"


class Notebook:
    def __init__(self, client):
        self._client = client

    def run(self, code, watch=lambda text: None):
        """All that a cell shows, as text. `watch` sees it grow."""
        shown = []

        def show(message):
            content = message["content"]
            data = content.get("data", {})
            shown.append(content.get("text") or data.get("text/html") or data.get("text/plain") or "")
            shown.extend(content.get("traceback", ()))
            watch("".join(shown))

        self._client.execute_interactive(textwrap.dedent(code), output_hook=show, timeout=PATIENCE)
        return re.sub(r"\x1b\[[0-9;]*m", "", "".join(shown))


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short
        manager = KernelManager(transport="ipc", ip=f"{sockets}/kernel", connection_file=f"{sockets}/kernel.json")
        manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder / "ipython")})
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(PATIENCE)
            book = Notebook(client)
            assert (
                book.run(f"import logging, os, time, teamster as tm\n{NEW_CLUSTER}cluster.submit(int).result()") == "0"
            )
            yield book
        finally:
            client.stop_channels()
            manager.shutdown_kernel()


def test_a_traceback_shows_the_cells_source(notebook):
    notebook.run("def bad(x):\n    return 1 / (x - 1)")
    assert "return 1 / (x - 1)" in notebook.run("list(cluster.map(bad, [3, 2, 1]))")


def test_a_progress_bar_is_shown_while_it_runs_in_the_cell_that_waits(notebook, tmp_path):
    seen = tmp_path / "seen"
    cell = f"""
        def train():
            from tqdm import tqdm
            for step in tqdm(range(2), mininterval=0):
                while step == 1 and not os.path.exists({str(seen)!r}):
                    time.sleep(0.02)
        cluster.using(echo=True).submit(train).result()
    """
    shown = notebook.run(cell, lambda text: "1/2" in text and seen.touch())
    assert re.search(r"\r\[train[^\r\n]*2/2[^\r\n]*\n$", shown)
    assert shown.count("\n") == 1


def test_logging_reaches_the_tasks_log_at_the_drivers_level(notebook):
    notebook.run("""
        def speak():
            for name in ("train", "chatty"):
                logging.getLogger(name).info("some info")
                logging.getLogger(name).debug("some detail")
        def heard(function):
            future = cluster.submit(function)
            future.result()
            print(future.output(), end="")
        def configure():
            logging.basicConfig(format="own %(message)s")
            logging.info("format")
    """)
    assert notebook.run("heard(speak)") == ""
    shown = notebook.run("logging.root.setLevel('INFO'); logging.getLogger('chatty').setLevel('DEBUG'); heard(speak)")
    assert shown.splitlines() == ["INFO:train:some info", "INFO:chatty:some info", "DEBUG:chatty:some detail"]
    assert notebook.run("heard(configure); logging.root.setLevel('WARNING')") == "own format\n"


def test_a_cluster_shows_its_pools_and_jobs_and_showing_starts_nothing(notebook):
    shown = notebook.run("cluster.submit(int).result(); display(cluster)")
    assert "Cluster on local: running" in shown
    assert "<td>1</td><td>0</td><td>2</td>" in shown
    shown = notebook.run("display(tm.Cluster('slurm', pools={'gpu': {'queue': 'a', 'gpus': 1}}))")
    assert "not started" in shown and "<td>gpu</td><td>0</td>" in shown


def test_a_replaced_cluster_closes_once_it_has_no_view_and_no_work(notebook, tmp_path):
    release = tmp_path / "release"
    worker = int(notebook.run("view = cluster.using(cores=1); view.submit(os.getppid).result()"))
    shown = notebook.run(f"{NEW_CLUSTER}cluster.submit(int).result();")
    assert re.search(r"still open.*teamster cancel \S+", shown, re.S)
    notebook.run(f"""
        def wait():
            while not os.path.exists({str(release)!r}):
                time.sleep(0.02)
            return os.getppid()
        future = view.submit(wait)
        del view
        import gc; gc.collect()
        cluster.submit(time.sleep, 1).result()
    """)
    release.touch()
    assert int(notebook.run("future.result()")) == worker
    wait_until(lambda: not is_running(worker))
