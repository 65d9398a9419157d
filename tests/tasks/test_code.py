"""A call runs the code that the driver had when it was submitted."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import pytest

from teamster.values.project import source_of, unchanging

from support import python, wait_until, write
from support.tasks import hold, lines

pytestmark = pytest.mark.xdist_group("code")


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    before = set(sys.modules)

    def edit(name, source):
        write(tmp_path / name, source)
        importlib.invalidate_caches()

    yield edit
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]


def test_an_edit_reaches_tasks_with_the_reload_and_not_before(cluster, project, tmp_path):
    project("lab.py", "def answer():\n    return 'old', __file__")
    lab = importlib.import_module("lab")
    gate = cluster.using(cores=4).submit(hold, "started", "go")
    wait_until(lambda: lines("started"))
    project("lab.py", "def answer():\n    return 'new', __file__")
    unreloaded = cluster.submit(lab.answer)
    importlib.reload(lab)
    reloaded = cluster.submit(lab.answer)
    (tmp_path / "lab.py").unlink()
    Path("go").touch()
    assert gate.result() is None
    assert lab.answer()[0] == "new", "though the file kept its size, and probably its second"
    assert (unreloaded.result(), reloaded.result()) == (("old", lab.__file__), ("new", lab.__file__))


def test_modules_that_only_the_task_imports_are_in_the_snapshot(cluster, project):
    project("kit/__init__.py", "")
    project("kit/front.py", "def run():\n    from . import (back,)\n    return back.VALUE")
    project("kit/back.py", "from kit.deep import VALUE")
    project("kit/deep.py", "VALUE = 1")
    project("loose.py", "VALUE = 10")
    front = importlib.import_module("kit.front")

    def both():
        import loose

        return loose.VALUE + front.run()

    gate = cluster.using(cores=4).submit(hold, "started", "go")
    future = cluster.submit(both)
    project("kit/deep.py", "VALUE = 2")
    project("loose.py", "VALUE = 20")
    Path("go").touch()
    assert gate.result() is None and future.result() == 11
    assert "kit.deep" not in sys.modules
    wait_until(lambda: cluster.submit(both).result() == 22)


def test_a_further_import_keeps_the_slots(cluster, project):
    project("first.py", "import os\ndef pid(): return os.getpid()")
    whole = cluster.using(cores=4)
    before = whole.submit(importlib.import_module("first").pid).result()
    project("second.py", "import os\ndef pid(): return os.getpid()")
    assert whole.submit(importlib.import_module("second").pid).result() == before


def test_a_traceback_shows_the_lines_that_ran(cluster, project):
    project("faulty.py", "def run():\n    raise KeyError('as it was')")
    faulty = importlib.import_module("faulty")
    project("faulty.py", "# rewritten\n# since")
    assert "raise KeyError('as it was')" in "".join(traceback.format_exception(cluster.submit(faulty.run).exception()))


def test_so_does_that_of_a_function_that_travels_by_value(cluster):
    error = cluster.submit(lambda: {}["by value"]).exception()
    assert 'lambda: {}["by value"]' in str(error.__cause__)


def test_a_missing_module_is_reported_with_the_interpreter_and_path(cluster):
    error = cluster.submit(importlib.import_module, "nowhere").exception()
    assert type(error) is ModuleNotFoundError and sys.executable in error.__notes__[0]


def test_a_script_run_from_elsewhere_with_its_own_functions_classes_and_initializer(tmp_path):
    write(tmp_path / "sub/util.py", "def double(x): return 2 * x")
    write(tmp_path / "queue.py", "raise ImportError('a file of the user hides a standard module')")
    write(
        tmp_path / "sub/run.py",
        """
        import dataclasses, os
        import teamster as tm
        import util

        MODEL, FACTOR = None, 1

        @dataclasses.dataclass
        class Point:
            x: int
            def scaled(self): return self.x * FACTOR

        def load():
            global MODEL
            MODEL = "loaded"
            with open("loads", "a") as log: print(os.getpid(), file=log)

        def use(point): return Point(util.double(point.scaled())), MODEL

        with tm.Cluster(backend="local", initializer=load, site={"cores": 1}) as cluster:
            first = cluster.submit(use, Point(1)).result()
            FACTOR = 10
            print(first == (Point(2), "loaded"), first[0].scaled(), list(cluster.map(use, [Point(1)])))
        """,
    )
    done = python("sub/run.py")
    assert (done.stdout, done.stderr) == ("True 20 [(Point(x=20), 'loaded')]\n", "")
    assert len(lines("loads")) == 1


def test_code_with_no_file_an_initializer_by_name_and_no_with_block(tmp_path):
    write(tmp_path / "teamster.toml", 'backend = "local"\ninitializer = "setting:prepare"')
    write(tmp_path / "setting.py", "import os\ndef prepare(): os.environ['READY'] = 'yes'")
    cell = "import os, teamster as tm\ndef f(): return os.environ['READY'], os.getppid()\n"
    done = python("-c", cell + "print(*tm.Cluster().submit(f).result())")
    ready, supervisor = done.stdout.split()
    assert (ready, done.stderr) == ("yes", "") and not Path(f"/proc/{supervisor}").exists()


def test_importing_teamster_and_making_a_cluster_import_no_dask():
    code = "import sys, teamster as tm; print(sorted(m for m in sys.modules if m.startswith('teamster')));"
    code += "tm.Cluster('local').close(); print('distributed' in sys.modules, 'dask' in sys.modules)"
    light = ["integrations", "integrations.joblib_hook", "model", "model.version", "values", "values.project"]
    modules = ["teamster", *(f"teamster.{name}" for name in light)]
    assert python("-c", code).stdout == f"{modules}\nFalse False\n"


def test_a_call_that_changes_directory_does_not_move_the_next(cluster, tmp_path):
    def wander(_):
        start = os.getcwd()
        os.chdir("..")
        return start

    assert set(cluster.map(wander, range(200))) == {str(tmp_path)}
    assert {future.result() for future in [cluster.submit(wander, n) for n in range(200)]} == {str(tmp_path)}


def test_resources_can_be_put_on_what_another_decorator_made(cluster, project):
    source = "import functools, teamster as tm\n@tm.task(cores=2)\n@functools.cache\ndef f(): return tm.context().cores"
    project("stacked.py", source)
    assert cluster.submit(importlib.import_module("stacked").f).result() == 2


def test_an_edit_counts_once_ipythons_autoreload_has_patched_it_in(cluster, project, monkeypatch):
    reloader = SimpleNamespace(failed={}, modules_mtimes={})
    magics = SimpleNamespace(registry={"AutoreloadMagics": SimpleNamespace(_reloader=reloader)})
    project("patched.py", "RATE = 1\ndef rate(): return RATE")
    patched = importlib.import_module("patched")
    monkeypatch.setitem(sys.modules, "IPython.extensions.autoreload", SimpleNamespace())
    ipython = SimpleNamespace(get_ipython=lambda: SimpleNamespace(magics_manager=magics))
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    project("patched.py", "RATE = 2\ndef rate(): return RATE")
    assert cluster.submit(patched.rate).result() == 1
    patched.RATE, reloader.modules_mtimes["patched"] = 2, os.stat(patched.__file__).st_mtime
    wait_until(lambda: cluster.submit(patched.rate).result() == 2)


def test_a_module_that_was_never_imported_can_be_held_as_it_was_first_read():
    path = str(write("lazy.py", "old").absolute())
    with unchanging():
        with unchanging():
            assert source_of(path) == b"old"
        write(path, "new")
        assert source_of(path) == b"old"
    assert source_of(path) == b"new"
