"""A release of Dask that has changed its internals refuses plain Dask, and leaves tasks and pipelines working."""

import ast
import inspect
import re
import shutil
import sys
from importlib import import_module
from pathlib import Path

import dask
import distributed
import pytest

import teamster
from teamster.dask_compat import check
from teamster.dask_compat.extensions import extensions
from teamster.dask_compat.pool_scheduler import PoolScheduler

from support import python, write

SOURCE = Path(teamster.__file__).parent
TABLES = [check.FOR_TASKS, check.FOR_PLAIN_DASK]
ENTRIES = [(place, entry) for table in TABLES for place, entries in table.items() for entry in entries]
DOCUMENTED = {"dask", "dask.config", "dask.utils", "distributed", "distributed.protocol"}


def name_in(entry):
    return re.match(r"(?:async )?(\w+)", entry)[1]


def owner_of(place):
    module, _, name = place.partition(":")
    return getattr(import_module(module), name) if name else import_module(module)


def replace_owner(patch, place, attributes):
    """Put a module or class with only these attributes in its place."""
    module, _, name = place.partition(":")
    if name:
        patch.setattr(import_module(module), name, type(name, (), attributes))
    else:
        patch.setitem(sys.modules, module, type("Module", (), attributes))


@pytest.mark.quick
def test_the_installed_release_has_everything():
    assert check.differences(check.FOR_TASKS) == [] and check.plain_dask_refusal() is None


@pytest.mark.quick
def test_each_name_that_goes_is_noticed():
    for place, entry in ENTRIES:
        entries = [other for where, other in ENTRIES if where == place]
        kept = {name_in(other): getattr(owner_of(place), name_in(other), None) for other in entries}
        del kept[name_in(entry)]
        with pytest.MonkeyPatch.context() as patch:
            replace_owner(patch, place, kept)
            assert set(check.differences({place: entries})) == {f"{place.replace(':', '.')}.{name_in(entry)} is gone"}


@pytest.mark.quick
def test_each_module_that_goes_is_noticed():
    for place in check.FOR_PLAIN_DASK:
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, place.partition(":")[0], None)
            assert f"{place.replace(':', '.')} is gone" in check.differences(check.FOR_PLAIN_DASK)


def with_parameters(names, is_async):
    scope = {}
    exec(f"{'async ' * is_async}def function({', '.join(names)}): pass", scope)
    return scope["function"]


@pytest.mark.quick
def test_each_signature_that_changes_is_noticed():
    for place, entry in ENTRIES:
        if "(" not in entry:
            continue
        names, is_async = re.findall(r"\w+", entry.partition("(")[2]), entry.startswith("async ")
        variants = [
            (names, is_async, False),
            (names, not is_async, True),
            ([*names, "new"], is_async, "..." not in entry),
        ]
        variants += [
            ([each.replace(name, "renamed", each == name) for each in names], is_async, True) for name in names
        ]
        for changed, changed_async, is_noticed in variants:
            with pytest.MonkeyPatch.context() as patch:
                replace_owner(patch, place, {name_in(entry): with_parameters(changed, changed_async)})
                assert bool(check.differences({place: [entry]})) == is_noticed, (entry, changed)


@pytest.mark.quick
def test_every_override_is_listed():
    listed = {name_in(entry) for _, entry in ENTRIES} | {"__init__"}
    for extended in (PoolScheduler, *extensions().values()):
        ours = [each for each in inspect.getmro(extended) if each.__module__.startswith("teamster")]
        theirs = inspect.getmro(extended)[len(ours)]
        methods = {name for each in ours for name, value in vars(each).items() if inspect.isfunction(value)}
        assert {name for name in methods if hasattr(theirs, name)} <= listed


@pytest.mark.quick
def test_internals_are_imported_in_one_package_and_are_listed():
    listed = {f"{place}:{name_in(entry)}" for place, entry in ENTRIES} | {place for place, _ in ENTRIES}
    listed.add("distributed.comm.inproc:global_manager")  # optional
    for file in SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            is_dask = isinstance(node, ast.ImportFrom) and re.match(r"(dask|distributed)\b", node.module or "")
            if is_dask and node.module not in DOCUMENTED:
                assert file.parent.name == "dask_compat", f"{file} imports {node.module}"
                assert {f"{node.module}:{each.name}" for each in node.names} <= listed


PROGRAM = """
    import teamster as tm

    def double(n):
        return 2 * n

    with tm.Cluster("local") as cluster:
        assert cluster.submit(len, cluster.submit(bytes, 3_000_000)).result() == 3_000_000
        assert list(cluster.map(double, range(3))) == [0, 2, 4]
        cluster.wait_for_workers(1)
        from distributed import Client
        from teamster.jobqueue import SLURMCluster

        for start in (lambda: Client(cluster).close(), lambda: SLURMCluster(cores=1, memory="1GB")):
            try:
                start()
                print("accepted")
            except tm.TeamsterError as error:
                print(error)
    pipeline = tm.Pipeline()
    pipeline.add("total", sum, pipeline.add("doubled", double, tm.each([1, 2, 3])))
    pipeline.run()
    assert tm.read("total") == 12
"""
RENAMED = (
    "_task_to_msg|_exit_processing_common|_apply_annotations|decide_worker|check_idle_saturated|HLGExpr|NestedContainer"
    "|HeapSet|ToPickle|barrier_key|DEFAULT_EXTENSIONS|SpansSchedulerExtension|global_manager|stream_comms|Logs"
    "|batched_stream|resource_restrictions|format_dashboard_link|get_ip_interface|nprocesses_nthreads"
)


@pytest.mark.parametrize("is_changed", [False, True])
def test_tasks_and_pipelines_run(is_changed, tmp_path):
    """The changed release is a copy of the installed one, with names replaced throughout."""
    pattern = re.compile(rf"\b({RENAMED})\b".encode())
    for package in (dask, distributed) if is_changed else ():
        copy = tmp_path / "changed" / package.__name__
        shutil.copytree(Path(package.__file__).parent, copy, ignore=shutil.ignore_patterns("tests", "dataframe"))
        for file in copy.rglob("*.py"):
            text, count = pattern.subn(rb"\1_new", file.read_bytes())
            if count:
                file.write_bytes(text)
    write("teamster.toml", 'backend = "local"')
    printed = python(write("program.py", PROGRAM), env={"PYTHONPATH": str(tmp_path / "changed")}).stdout.splitlines()
    refusal = r"Teamster cannot run plain Dask .* is gone.* pip install .* pipelines work as they are"
    assert len([line for line in printed if re.fullmatch(refusal if is_changed else "accepted", line)]) == 2
