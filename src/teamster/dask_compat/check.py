"""What Teamster relies on inside Dask, and whether the installed release has it.

Each table maps a module, or `module:Class`, to names in it. `name(a, b)` is a function with just these parameters, in
this order. With `...` at the end it may have more: we pass those on, or leave them at their defaults.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Any

from teamster.model.errors import TeamsterError

OLDEST, NEWEST_TESTED = "2025.5", "2026.11"

Table = Mapping[str, Sequence[str]]

FOR_TASKS: Table = {
    "distributed:Scheduler": [
        *("handlers", "stream_handlers", "listeners", "status", "tasks", "workers", "running", "clients"),
        *("async listen(...)", "async close(...)", "async finished(...)"),
        "worker_send(worker, msg, ...)",
        "update_data(who_has, nbytes, client, ...)",
        "client_releases_keys(keys, client, stimulus_id, ...)",
        "request_remove_replicas(addr, keys, stimulus_id)",
        "async remove_worker(address, stimulus_id, ...)",
    ],
    "distributed:Worker": [
        *("stream_handlers", "scheduler", "rpc", "data"),
        *("batched_send(msg, ...)", "update_data(data, ...)"),
    ],
    "distributed.spill:SpillBuffer": ["fast", "evict()"],
    "distributed.utils_comm": ["async gather_from_workers(who_has, rpc, who, ...)"],
}
"""Without these a driver cannot talk to its workers."""

FOR_PLAIN_DASK: Table = {
    "dask._expr:HLGExpr": ["hlg", "low_level_optimizer", "_optimized_dsk", "walk()"],
    "dask._task_spec": ["Alias", "DataNode", "NestedContainer"],
    "dask.core": ["flatten(seq, ...)", "literal"],
    "dask.highlevelgraph:HighLevelGraph": ["layers", "cull(keys)"],
    "dask.task_spec": ["Task"],
    "dask.task_spec:Task": ["func"],
    "dask.typing": ["Key"],
    "distributed.collections:HeapSet": ["add(value)", "discard(value)", "peek()"],
    "distributed.deploy.utils": ["nprocesses_nthreads(n)"],
    "distributed.protocol.pickle": ["dumps(x, buffer_callback, ...)"],
    "distributed.protocol.serialize": ["ToPickle", "deserialize", "register_serialization_family(name, dumps, loads)"],
    "distributed.protocol.serialize:Serialized": ["header", "frames"],
    "distributed.scheduler": [
        *("DEFAULT_EXTENSIONS", "Recs"),
        "decide_worker(ts, all_workers, valid_workers, objective)",
    ],
    "distributed.scheduler:ClientState": ["client_key", "wants_what"],
    "distributed.scheduler:TaskGroup": ["span_id"],
    "distributed.scheduler:TaskPrefix": ["name", "duration_average", "max_exec_time"],
    "distributed.scheduler:TaskState": [
        *("key", "state", "priority", "prefix", "group", "run_spec", "actor", "dependencies", "dependents", "waiters"),
        *("who_has", "processing_on", "resource_restrictions", "worker_restrictions", "host_restrictions"),
        *("loose_restrictions", "get_nbytes()"),
    ],
    "distributed.scheduler:WorkerState": [
        *("address", "name", "status", "nthreads", "nbytes", "memory_limit", "resources", "used_resources"),
        *("processing", "long_running", "has_what", "needs_what", "actors", "host", "last_seen"),
    ],
    "distributed:Scheduler": [
        *(
            "aliases",
            "bandwidth",
            "clients",
            "extensions",
            "idle",
            "idle_task_count",
            "loop",
            "plugins",
            "queued",
            "worker_plugins",
        ),
        # Called.
        "_reschedule(key, worker, stimulus_id, ...)",
        "client_releases_keys(keys, client, stimulus_id, ...)",
        "client_send(client, msg, ...)",
        "async gather_on_worker(worker_address, who_has, ...)",
        "identity(n_workers, ...)",
        "async register_worker_plugin(comm, plugin, name, idempotent, ...)",
        "async unregister_worker_plugin(comm, name, ...)",
        "request_remove_replicas(addr, keys, stimulus_id, ...)",
        "transition(key, finish, stimulus_id, ...)",
        "transitions(recommendations, stimulus_id, ...)",
        "worker_objective(ts, ws, ...)",
        # Overridden.
        "_apply_annotations(tasks, ...)",
        "_create_taskstate_from_graph(start, dsk, keys, ordered, client, annotations_by_type, global_annotations, "
        "stimulus_id, submitting_task, span_metadata, user_priority, actors, fifo_timeout, code)",
        "_exit_processing_common(ts)",
        "_task_to_msg(ts)",
        "add_resources(worker, resources)",
        "async broadcast(nanny, ...)",
        "async register_nanny_plugin(comm, plugin, name, idempotent)",
        "async unregister_nanny_plugin(comm, name)",
        "bulk_schedule_unrunnable_after_adding_worker(ws)",
        "check_idle_saturated(ws, occ)",
        "decide_worker_non_rootish(ts)",
        "decide_worker_rootish_queuing_disabled(ts)",
        "async gather(keys, ...)",
        "is_rootish(ts)",
        "async remove_worker(address, stimulus_id, expected, close)",
        "async restart(client, timeout, wait_for_workers, stimulus_id)",
        "async scatter(data, workers, broadcast, ...)",
        "stimulus_queue_slots_maybe_opened(stimulus_id)",
        "update_data(...)",
        "async update_graph(client, expr_ser, ...)",
        "valid_workers(ts)",
        "worker_send(worker, msg)",
    ],
    "distributed.shuffle._core": ["barrier_key(shuffle_id)"],
    "distributed.shuffle._core:SchedulerShuffleState": ["participating_workers", "archived"],
    "distributed.shuffle._scheduler_plugin:ShuffleSchedulerPlugin": ["active_shuffles", "_calculate_worker_for(spec)"],
    "distributed.spans:SpansSchedulerExtension": ["observe_tasks(tss, ...)", "_ensure_span(name, ids, ...)"],
    "distributed.stealing:WorkStealing": [
        "steal_time_ratio(ts)",
        "move_task_confirm(key, state, stimulus_id, worker)",
    ],
    "distributed.worker_state_machine:StealRequestEvent": ["key"],
    "distributed.utils": ["Log", "Logs"],
    "distributed.versions": ["error_message(scheduler, workers, ...)"],
}
"""For `Client(cluster)` and `teamster.jobqueue`."""


class UnsupportedDask(TeamsterError):
    """The installed Dask lacks something that Teamster relies on."""


def require_for_tasks() -> None:
    if found := differences(FOR_TASKS):
        raise UnsupportedDask(f"Teamster cannot run on {_explain(found)}")


def require_for_plain_dask() -> None:
    if refusal := plain_dask_refusal():
        raise UnsupportedDask(refusal)


@cache
def plain_dask_refusal() -> str | None:
    """Why plain Dask cannot be used with the installed release, or None if it can."""
    found = differences(FOR_PLAIN_DASK)
    if not found:
        try:
            import_module("teamster.dask_compat.pool_scheduler")
        except Exception as error:  # such as a class that can no longer be extended
            found = [repr(error)]
    if not found:
        return None
    return (
        f"Teamster cannot run plain Dask (Client(cluster), teamster.jobqueue) on {_explain(found)}. "
        "Teamster's own tasks and pipelines work as they are"
    )


def _explain(found: list[str]) -> str:
    from importlib.metadata import version

    more = f"; and {len(found) - 3} more" if len(found) > 3 else ""
    return (
        f"distributed {version('distributed')}: {'; '.join(found[:3])}{more}. Upgrade Teamster, or install a release "
        f"that it knows: pip install 'distributed>={OLDEST},<={NEWEST_TESTED}.99'"
    )


def differences(table: Table) -> list[str]:
    """A phrase for each entry of the table that the installed Dask does not match."""
    return list(_differences(table))


def _differences(table: Table) -> Iterator[str]:
    for place, entries in table.items():
        module, _, class_name = place.partition(":")
        label = place.replace(":", ".")
        try:
            owner = import_module(module)
            if class_name:
                owner = getattr(owner, class_name)
        except (ImportError, AttributeError):
            yield f"{label} is gone"
            continue
        for entry in entries:
            name, is_function, parameters = entry.removeprefix("async ").removesuffix(")").partition("(")
            if not (hasattr(owner, name) or (not is_function and _instances_have(owner, name))):
                yield f"{label}.{name} is gone"
            elif is_function:
                wanted = [each for each in parameters.split(", ") if each]
                if not _matches(getattr(owner, name), wanted, entry.startswith("async ")):
                    yield f"{label}.{name} is no longer `{entry}`"


def _instances_have(owner: Any, name: str) -> bool:
    """Whether a class declares the attribute, or names it in its constructor."""
    for each in getattr(owner, "__mro__", ()):
        constructor = getattr(inspect.unwrap(each.__init__), "__code__", None)
        named = constructor.co_names if constructor else ()
        # Dask's expressions list their attributes in `_parameters`.
        if name in (*named, *inspect.get_annotations(each), *vars(each).get("_parameters", ())):
            return True
    return False


def _matches(function: Any, wanted: list[str], is_async: bool) -> bool:
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    if is_async != inspect.iscoroutinefunction(inspect.unwrap(function)):
        return False
    names = [name for name in parameters if name != "self"]
    if wanted[-1:] != ["..."]:
        return names == wanted
    return [name for name in names if name in wanted] == wanted[:-1]
