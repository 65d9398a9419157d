"""What PBS tells about its queues, nodes and limits, and the form in which it tells everything."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from teamster.backends.commands import Commands
from teamster.model.site import ACCESS_BEST_FIRST, Access, Limit, Minimum, Node, Queue, Site

Record = Mapping[str, str]


def records(listing: str, heading: str) -> dict[str, Record]:
    """The full listings of qstat and pbsnodes, by name. Their JSON is not used, since odd values break it."""
    found: dict[str, dict[str, str]] = {}
    record: dict[str, str] = {}
    for line in listing.replace("\n\t", "").split("\n"):
        if start := re.fullmatch(rf"{heading}(\S+)\s*", line):
            record = found.setdefault(start[1], {})
        elif setting := re.fullmatch(r" {4,5}([\w.]+) =(.*)", line):
            key, value = setting[1], setting[2].strip()
            if key not in record:
                record[key] = value
            elif value.startswith("["):  # a limit has a line for each of its entries
                record[key] += f",{value}"
    return dict(found)


def read_time(text: str) -> float | None:
    if not re.fullmatch(r"\d+(?::\d+){0,3}", text):
        return None
    parts = reversed(text.split(":"))
    return float(sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False)))


def read_size(text: str) -> int | None:
    match = re.fullmatch(r"(\d+)([kmgtp]?)b?", text.lower())
    return int(match[1]) * 1024 ** " kmgtp".index(match[2] or " ") if match else None


def read_server(commands: Commands) -> Record:
    servers = records(commands.run("qstat", "-Bf").output(), "Server: ")
    return next(({"name": name, **record} for name, record in servers.items()), {})


def describe(commands: Commands, server: Record, gpu_name: str) -> Site:
    queues = records(commands.optional("qstat", "-Qf"), "Queue: ")
    hosts = list(records(commands.optional("pbsnodes", "-a"), "").values())
    has_groups = any(queue.get("acl_group_enable") == "True" for queue in queues.values())
    groups = commands.optional("id", "-Gn").split() if has_groups else []
    limits = list(_limits(server, commands.user, None))
    described = {}
    for name, queue in queues.items():
        settings = {**server, **queue}
        longest = read_time(settings.get("resources_max.walltime", ""))
        destinations = _destinations(queue, server.get("name", ""))
        own = [] if destinations else _hosts_of(name, hosts)
        kinds = Counter(_kind(host, settings, gpu_name) for host in own)
        nodes = tuple(Node(*kind, number=number) for kind, number in kinds.items())
        described[name] = Queue(
            nodes=nodes,
            max_walltime=longest,
            default_walltime=read_time(settings.get("resources_default.walltime", "")) or longest,
            open=queue.get("enabled") == queue.get("started") == "True",
            whole_nodes=_gives_whole_nodes(settings, own),
            minimum=_minimum(queue, nodes, gpu_name),
            access=_access(queue, commands.user, groups),
            schedules_memory=not own or any(read_size(host.get("resources_available.mem", "")) != 0 for host in own),
            routes_to=destinations,
            direct=queue.get("from_route_only") != "True",
        )
        limits += _limits(queue, commands.user, frozenset([name]))
    # qsub refuses an array that is too large for the queue it names, but not one too large for a destination.
    routed = [queues.get(name, {}) for queue in described.values() for name in queue.routes_to]
    sizes = [_number(record, key) for record in [server, *routed] for key in ("max_array_size", "max_job_array_size")]
    return Site(
        queues=described,
        default_queue=server.get("default_queue", ""),
        max_array=min(filter(None, sizes), default=None),
        limits=tuple(limits),
    )


def _destinations(queue: Record, server: str) -> tuple[str, ...]:
    """A queue of another server keeps that server in its name, so nothing is known of it."""
    names = []
    for destination in _entries(queue, "route_destinations"):
        name, _, host = destination.partition("@")
        is_here = not host or re.split("[.:]", host)[0] == server.partition(".")[0]
        names.append(name if is_here else destination)
    return tuple(names)


def _hosts_of(queue: str, hosts: Sequence[Record]) -> list[Record]:
    """Sites tie queues to nodes in many ways. Where that is unclear, a queue is taken to reach every untied node."""
    tied = [host for host in hosts if queue in (host.get("queue"), *_queue_list(host))]
    return tied or [host for host in hosts if "queue" not in host]


def _gives_whole_nodes(settings: Record, hosts: Sequence[Record]) -> bool:
    def is_whole(host: Record) -> bool:
        sharing, place = host.get("sharing", ""), settings.get("resources_default.place", "")
        if sharing == "ignore_excl":
            return False
        # Plain `excl` covers one vnode, and a host may have several.
        is_divided = host.get("resources_available.vnode") == "<various>"
        return ("exclhost" if is_divided else "excl") in f"{sharing} {place}"

    return bool(hosts) and all(map(is_whole, hosts))


def _minimum(queue: Record, nodes: Sequence[Node], gpu_name: str) -> Minimum:
    """PBS bounds the sizes of the whole job, so they are spread over as many nodes as they need."""
    cores = _number(queue, "resources_min.ncpus") or _number(queue, "resources_min.procct") or 1
    memory = read_size(queue.get("resources_min.mem", ""))
    largest = max((node.cores or cores for node in nodes), default=cores)
    count = _number(queue, "resources_min.nodect") or _number(queue, "resources_min.nodes") or 1
    count = max(count, math.ceil(cores / largest))
    return Minimum(
        nodes=count,
        cores=math.ceil(cores / count),
        memory=math.ceil(memory / count) if memory else None,
        walltime=read_time(queue.get("resources_min.walltime", "")) or None,
        gpus=math.ceil((_number(queue, f"resources_min.{gpu_name}") or 0) / count),
    )


def _access(queue: Record, user: str, groups: Sequence[str]) -> Access:
    """`groups` starts with the user's primary one. It is empty if they could not be learnt."""
    found: list[Access] = []
    if queue.get("acl_user_enable") == "True":
        found.append(_user_access(_entries(queue, "acl_users"), user))
    if queue.get("acl_group_enable") == "True":
        found.append(_group_access(_entries(queue, "acl_groups"), groups))
    found.sort(key=ACCESS_BEST_FIRST.index)
    if not found:
        return "open"
    return found[0] if queue.get("acl_logic_or") == "True" else found[-1]


def _user_access(entries: Sequence[str], user: str) -> Access:
    """Each entry is `[+|-]user[@host]`, and the first that matches counts. A sign alone is for everyone else."""
    for entry in entries:
        if fnmatchcase(user, entry.lstrip("+-").partition("@")[0] or "*"):
            if not entry.startswith("-"):
                return "open"
            return "restricted" if "@" in entry else "denied"
    return "denied" if entries else "restricted"


def _group_access(entries: Sequence[str], groups: Sequence[str]) -> Access:
    allowed = {entry.removeprefix("+") for entry in entries}
    if groups and groups[0] in allowed:
        return "open"
    # Another of the user's groups may count only if the job names it.
    is_known = entries and groups and "" not in allowed
    return "denied" if is_known and allowed.isdisjoint(groups) else "restricted"


def _limits(record: Record, user: str, queues: frozenset[str] | None) -> Iterator[Limit]:
    """A cap on all users together also bounds one user's array."""
    for key in ("max_queued", "queued_jobs_threshold"):
        caps = dict(re.findall(r"\[\s*([uo]:[^=\s]+)\s*=\s*(\d+)", record.get(key, "")))
        given = [caps.get(f"u:{user}") or caps.get("u:PBS_GENERIC"), caps.get("o:PBS_ALL")]
        if binding := [int(cap) for cap in given if cap]:
            yield Limit(min(binding), "jobs" if key == "max_queued" else "pending", queues)
    older = [_number(record, "max_user_queuable"), _number(record, "max_queuable")]
    if cap := min(filter(None, older), default=None):
        yield Limit(cap, "jobs", queues)


def _kind(host: Record, settings: Record, gpu_name: str) -> tuple[int | None, int | None, int | None]:
    """The cores, memory and GPUs that a job can have on a host, within its queue's limits."""
    if "np" in host:  # Torque
        physical = re.search(r"physmem=(\w+)", host.get("status", ""))
        cores = [_number(host, "np"), _number(settings, "resources_max.procct")]
        memory = read_size(physical[1]) if physical else None
        gpus = _number(host, "gpus") or 0
    else:
        cores = [_number(host, "resources_available.ncpus"), _number(settings, "resources_max.ncpus")]
        memory = read_size(host.get("resources_available.mem", ""))
        gpus = _number(host, f"resources_available.{gpu_name}") or 0
    most_gpus = _number(settings, f"resources_max.{gpu_name}")
    return (
        min(filter(None, cores), default=None),
        min(filter(None, [memory, read_size(settings.get("resources_max.mem", ""))]), default=None),
        gpus if most_gpus is None else min(gpus, most_gpus),
    )


def _entries(record: Record, key: str) -> list[str]:
    return re.findall(r"[^,\s]+", record.get(key, ""))


def _queue_list(host: Record) -> list[str]:
    return (host.get("resources_available.Qlist") or host.get("resources_available.qlist", "")).split(",")


def _number(record: Record, key: str) -> int | None:
    return int(record[key]) if record.get(key, "").isdigit() else None
