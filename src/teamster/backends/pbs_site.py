"""What PBS tells about its queues, nodes and limits, and the form in which it tells everything."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from teamster.backends.commands import Commands
from teamster.model.site import Limit, Node, Queue, Site

Record = Mapping[str, str]


def records(listing: str, heading: str) -> dict[str, Record]:
    """The full listings of qstat and pbsnodes, by name. Their JSON is not used, since odd values break it."""
    found: dict[str, dict[str, str]] = {}
    record: dict[str, str] = {}
    for line in listing.replace("\n\t", "").split("\n"):
        if start := re.fullmatch(rf"{heading}(\S+)\s*", line):
            record = found.setdefault(start[1], {})
        elif setting := re.fullmatch(r" {4,5}([\w.]+) = (.*)", line):
            key, value = setting[1], setting[2].strip()
            # A limit has a line for each of its entries.
            record[key] = (
                f"{record[key]},{value}" if key in record and value.startswith("[") else record.get(key, value)
            )
    return dict(found)


def read_time(text: str) -> float | None:
    if not re.fullmatch(r"\d+(?::\d+){0,3}", text):
        return None
    return float(
        sum(int(part) * unit for part, unit in zip(reversed(text.split(":")), (1, 60, 3600, 86400), strict=False))
    )


def read_size(text: str) -> int | None:
    match = re.fullmatch(r"(\d+)([kmgtp]?)b?", text.lower())
    return int(match[1]) << 10 * " kmgtp".index(match[2] or " ") if match else None


def describe(commands: Commands, gpu_name: str) -> Site:
    server = next(iter(records(commands.run("qstat", "-Bf").output(), "Server: ").values()), {})
    queues = records(commands.optional("qstat", "-Qf"), "Queue: ")
    hosts = records(commands.optional("pbsnodes", "-a"), "")
    limits = list(_limits(server, commands.user, None))
    described = {}
    for name, queue in queues.items():
        bounds = {**server, **queue}
        longest = read_time(bounds.get("resources_max.walltime", ""))
        own = [host for host in hosts.values() if name in (host.get("queue"), *_queue_list(host))]
        # Sites tie queues to nodes in many ways. Where that is unclear, a queue is taken to reach every free node.
        kinds = Counter(
            _kind(host, bounds, gpu_name)
            for host in own or hosts.values()
            if own or "queue" not in host or queue.get("queue_type") == "Route"
        )
        described[name] = Queue(
            nodes=tuple(Node(*kind, number=number) for kind, number in kinds.items()),
            max_walltime=longest,
            default_walltime=read_time(bounds.get("resources_default.walltime", "")) or longest,
            open=queue.get("enabled") == queue.get("started") == "True",
        )
        limits += _limits(queue, commands.user, frozenset([name]))
    return Site(
        queues=described,
        default_queue=server.get("default_queue", ""),
        max_array=_number(server, "max_array_size") or _number(server, "max_job_array_size"),
        limits=tuple(limits),
    )


def _limits(record: Record, user: str, queues: frozenset[str] | None) -> Iterator[Limit]:
    for key in ("max_queued", "queued_jobs_threshold"):
        caps = dict(re.findall(r"\[\s*u:([^=\s]+)\s*=\s*(\d+)", record.get(key, "")))
        if most := caps.get(user) or caps.get("PBS_GENERIC"):
            yield Limit(int(most), "jobs" if key == "max_queued" else "pending", queues)
    if torques := _number(record, "max_user_queuable"):
        yield Limit(torques, "jobs", queues)


def _kind(host: Record, bounds: Record, gpu_name: str) -> tuple[int | None, int | None, int | None]:
    if "np" in host:
        physical = re.search(r"physmem=(\w+)", host.get("status", ""))
        return _number(host, "np"), read_size(physical[1]) if physical else None, _number(host, "gpus") or 0
    cores = [_number(host, "resources_available.ncpus"), _number(bounds, "resources_max.ncpus")]
    memory = [read_size(host.get("resources_available.mem", "")), read_size(bounds.get("resources_max.mem", ""))]
    return (
        min(filter(None, cores), default=None),
        min(filter(None, memory), default=None),
        _number(host, f"resources_available.{gpu_name}") or 0,
    )


def _queue_list(host: Record) -> list[str]:
    return (host.get("resources_available.Qlist") or host.get("resources_available.qlist", "")).split(",")


def _number(record: Record, key: str) -> int | None:
    return int(record[key]) if record.get(key, "").isdigit() else None
