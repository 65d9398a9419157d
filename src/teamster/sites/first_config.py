"""`teamster init`: a `teamster.toml` from what the batch system tells about itself."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from teamster.backends import backend_class
from teamster.backends.base import NoAnswer
from teamster.backends.commands import Commands, command_line
from teamster.backends.detect import installed
from teamster.model import fields
from teamster.model.config import CONFIG_NAME
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.site import Minimum, Queue, Site
from teamster.model.units import GIB, MIB, counted, format_memory, format_time

_MAX_QUEUES_LISTED = 20
_LOCAL = """\
# No batch system was found, so tasks run on this machine.
# On a cluster, remove this file and run `teamster init` there.
backend = "local"
"""


def write_config(folder: Path, backend: str | None, submit_via: str | None) -> str:
    """Write the file, and return its text."""
    path = folder / CONFIG_NAME
    exists = ConfigError(
        f"{path} exists already, and is left as it is. Check it with `teamster doctor`, or move it away"
    )
    if os.path.lexists(path):
        raise exists
    name = backend.lower() if backend else find_backend(submit_via)
    if name is None:
        text = _LOCAL
    elif name == "local":
        text = 'backend = "local"\n'
    else:
        text = _text_from_site(name, submit_via)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise exists from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}. Run this in a folder of your own") from None
    return text


def find_backend(submit_via: str | None) -> str | None:
    via = fields.checked_value("--submit-via", submit_via, command_line, "teamster init") or ()
    found = installed(Commands({}, via, timeout=60))
    answering = [name for name, complaint in found.items() if complaint is None]
    if len(answering) > 1:
        raise ConfigError(
            f"{' and '.join(answering)} all answer here; choose one, as in `teamster init --backend {answering[0]}`"
        )
    if found and not answering:
        complaints = "".join(f"\n  {name}: {(complaint or '').splitlines()[-1]}" for name, complaint in found.items())
        raise TeamsterError(
            f"no batch system answers, so nothing was written:{complaints}\n"
            "Try again on a login node, or use this machine with `teamster init --backend local`"
        )
    if via and not found:
        raise ConfigError(f"no batch system's commands were found through {submit_via!r}; name a host that can submit")
    return answering[0] if answering else None


def _text_from_site(name: str, submit_via: str | None) -> str:
    backend = backend_class(name, "--backend")({}, submit_via)
    try:
        return config_text(name, backend.describe(), backend.discovered(), submit_via)
    except NoAnswer as error:
        raise TeamsterError(f"{name} does not answer, so nothing was written; try again later. {error}") from None


def config_text(backend: str, site: Site, discovered: Mapping[str, object], submit_via: str | None = None) -> str:
    lines = ["# Check these settings with `teamster doctor`. Jobs must see this folder.", f"backend = {_toml(backend)}"]
    if submit_via:
        lines.append(f"submit_via = {_toml(submit_via)}")
    lines += ["", "[defaults]  # for tasks that do not say", 'memory = "1GB"']
    lines.append("autosize = true  # learn memory and duration from history; what is asked is only the first guess")
    lines += ["", "# A task goes to the smallest pool that can hold it, and each job is fitted to the tasks that wait."]
    if site.routes_jobs:
        lines.append("# This site may choose the queue itself. If it refuses jobs that name one, remove `queue`.")
    for place, (pool, name) in enumerate(_choose_queues(site).items()):
        queue = site.queue(name)
        lines += [*([""] if place else []), f"[pools.{pool}]", *_pool_lines(pool, name, queue)]
        if place == 0:
            lines += [
                '# account = "my-project"',
                '# setup = ["module load ..."]  # shell lines that each job runs first',
            ]
    if named := [name for name in site.queues if name]:
        lines += ["", "# The queues here:"]
        width = max(map(len, named[:_MAX_QUEUES_LISTED]))
        lines += [f"#   {name:{width}}  {_summary(site.queues[name])}".rstrip() for name in named[:_MAX_QUEUES_LISTED]]
        if len(named) > _MAX_QUEUES_LISTED:
            lines.append(f"#   and {len(named) - _MAX_QUEUES_LISTED} more")
    settings = [f"# {key} = {_toml(value)}" for key, value in discovered.items() if value]
    if site.queues and not any(queue.schedules_memory for queue in site.queues.values()):
        settings.insert(
            0, 'memory_per = "none"  # this site does not schedule memory, and refuses jobs that ask for it'
        )
    if settings:
        lines += ["", "[site]  # Teamster detects these in every run; set one only if it is wrong", *settings]
    return "\n".join(lines) + "\n"


def _choose_queues(site: Site) -> dict[str, str]:
    """A queue for ordinary tasks and, where the site has them, one for more memory and one for GPUs."""
    nameable = {name: site.queue(name) for name, own in site.queues.items() if name and own.direct and own.open}
    usable = {name: queue for name, queue in nameable.items() if queue.open and queue.access != "denied"}
    usable = usable or {"": site.queue(None)}

    def best(names: list[str], hint: str) -> str:
        """By name first, since the largest queues often belong to one group. Restricted queues come last."""
        capped = {name for limit in site.limits for name in limit.queues or ()}
        return max(
            names,
            key=lambda name: (
                usable[name].access == "open",
                not re.search("debug|test|dev|inter|login", name, re.I),
                bool(re.search(hint, name, re.I)),
                usable[name].minimum == Minimum(),
                not usable[name].warns_of_preemption,
                not usable[name].whole_nodes,
                name not in capped,
                sum(node.number or 1 for node in usable[name].nodes),
            ),
        )

    plain = [name for name, queue in usable.items() if not queue.nodes or not all(node.gpus for node in queue.nodes)]
    ordinary = site.default_queue
    if ordinary not in usable or usable[ordinary].access != "open":
        ordinary = best(plain or list(usable), "^(?:all|batch|compute|cpu|general|main|normal|standard)")
    chosen = {"cpu": ordinary}
    if larger := [
        name for name in plain if _most(usable[name], "memory") > 1.5 * _most(usable[ordinary], "memory") > 0
    ]:
        chosen["bigmem"] = best(larger, "mem|fat|large")
    if with_gpus := [name for name, queue in usable.items() if _most(queue, "gpus")]:
        chosen["gpu"] = best(with_gpus, "gpu")
    elif named := [
        name for name in usable if "gpu" in name.lower() and all(node.gpus is None for node in usable[name].nodes)
    ]:
        chosen["gpu"] = best(named, "^gpu")
    return chosen


def _pool_lines(pool: str, name: str, queue: Queue) -> Iterator[str]:
    if name:
        yield f"queue = {_toml(name)}"
    if queue.access == "restricted":
        yield "# This queue is restricted. `teamster doctor` tells whether you may use it."
    if queue.whole_nodes:
        yield "# Each job here holds a whole node, and is filled with tasks."
    if cores := _most(queue, "cores"):
        yield f"max_cores = {cores}"
    if (memory := _most(queue, "memory")) >= MIB:
        yield f'max_memory = "{memory // GIB}GB"' if memory >= 4 * GIB else f'max_memory = "{memory // MIB}MB"'
    if pool == "gpu":
        gpus = _most(queue, "gpus")
        yield f"max_gpus = {gpus}" if gpus else "max_gpus = 1  # a guess, because the queue does not report it"
    if queue.max_walltime:
        longest = format_time(queue.max_walltime)
        yield f'# walltime = "{longest}"  # the most allowed; unset, it follows the tasks\' durations'


def _summary(queue: Queue) -> str:
    models = "/".join(dict.fromkeys(model for node in queue.nodes for model in node.gpu_models))
    parts = [
        (number := sum(node.number or 0 for node in queue.nodes)) and counted(number, "node"),
        (cores := _most(queue, "cores")) and counted(cores, "core"),
        (memory := _most(queue, "memory")) and format_memory(memory),
        (gpus := _most(queue, "gpus")) and counted(gpus, "GPU") + (f" ({models})" if models else ""),
        queue.max_walltime and f"up to {format_time(queue.max_walltime)}",
        queue.whole_nodes and "whole nodes",
        queue.minimum.nodes > 1 and f"at least {queue.minimum.nodes} nodes a job",
        queue.minimum.cores > 1 and f"at least {queue.minimum.cores} cores a job",
        queue.routes_to and f"routes to {', '.join(queue.routes_to)}",
        not queue.direct and "only through a routing queue",
        queue.access == "restricted" and "restricted",
        queue.access == "denied" and "not open to you",
        not queue.open and "closed at present",
    ]
    return ", ".join(str(part) for part in parts if part)


def _most(queue: Queue, size: str) -> int:
    return max((getattr(node, size) or 0 for node in queue.nodes), default=0)


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
