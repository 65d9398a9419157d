"""What LSF tells about its queues, hosts and limits."""

import math
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor

from teamster.backends.commands import Commands
from teamster.model.site import Access, Limit, Minimum, Node, Queue, Site

# Unless told a number, LSF's commands keep trying for ever.
ONE_TRY = {"LSB_NTRIES": "1"}
_DEFAULT_MAX_ARRAY = 1000
_EVERYONE = {"all", "others"}


def parameters(commands: Commands) -> dict[str, str]:
    return dict(re.findall(r"^\s*(\w+) = *(.*?)\s*$", commands.optional("bparams", "-a"), re.M))


def describe(commands: Commands, settings: Mapping[str, str], whole_nodes: bool) -> Site:
    listing = commands.run("bqueues", "-l", env=ONE_TRY).output()
    # Without -X, a condensed host group is listed as one large host.
    asked = ["bhosts -w -X", "lshosts -w", "lshosts -gpu -w", "bmgroup -w -r", "busers -w"]
    asked.append(f"bqueues -w -u {commands.user}")
    with ThreadPoolExecutor() as threads:
        answers = threads.map(lambda line: commands.optional(*line.split()), asked)
        slots, sizes, devices, groups, users, own_queues = answers
    hosts = _hosts(slots, sizes, devices)
    members = {row[0]: row[1:] for line in groups.splitlines() if (row := line.split())}
    permitted = {row["QUEUE_NAME"] for row in _table(own_queues, "QUEUE_NAME")}

    queues, marked_default = {}, []
    records = re.split(r"^QUEUE: (\S+)", listing, flags=re.M)
    for name, text in zip(records[1::2], records[2::2], strict=True):
        least_slots, most_slots = _slot_limits(text)
        own = [hosts[host] for host in _host_names(text, members, hosts)]
        kinds = Counter((min(cores, most_slots or cores), memory, gpus) for cores, memory, gpus in own)
        least_nodes = math.ceil(least_slots / max((cores for cores, _, _ in kinds), default=least_slots))
        default_time, longest = _run_limits(text)
        queues[name] = Queue(
            nodes=tuple(Node(*kind, number=number) for kind, number in kinds.items()),
            max_walltime=longest,
            default_walltime=default_time,
            open="Open:Active" in text,
            # The policy EXCLUSIVE only allows a job to ask for -x.
            whole_nodes=whole_nodes,
            minimum=Minimum(nodes=least_nodes, cores=math.ceil(least_slots / least_nodes)),
            access=_access(name, text, commands.user, permitted),
        )
        if re.search("This is (?:the|one of the) default queue", text):
            marked_default.append(name)
    # A job that names no queue goes to the first of these that takes it.
    defaults = (os.environ.get("LSB_DEFAULTQUEUE") or settings.get("DEFAULT_QUEUE", "")).split() or marked_default
    usable = [name for name in defaults if name in queues and queues[name].access != "denied"]
    caps = [row.get("MPJOBS", "") for row in _table(users, "USER/GROUP")]
    size = settings.get("MAX_JOB_ARRAY_SIZE", "")
    return Site(
        queues=queues,
        default_queue=",".join(usable or defaults),
        max_array=int(size) if size.isdigit() else _DEFAULT_MAX_ARRAY,
        limits=tuple(Limit(int(cap), "pending") for cap in caps[:1] if cap.isdigit()),
    )


def _hosts(slots: str, sizes: str, devices: str) -> dict[str, tuple[int, int | None, int | None]]:
    """The slots, memory and GPUs of each host that takes jobs."""
    gpus = _gpus(devices)
    memory = {row["HOST_NAME"]: read_size(row.get("maxmem", "")) for row in _table(sizes, "HOST_NAME")}
    hosts = {}
    for row in _table(slots, "HOST_NAME"):
        name, most = row["HOST_NAME"], row.get("MAX", "")
        if most.isdigit() and int(most):
            hosts[name] = int(most), memory.get(name), gpus[name] if gpus else None
    return hosts


def _setting(text: str, name: str) -> list[str]:
    line = re.search(rf"^{name}:(.*)", text, re.M)
    return line[1].split() if line else []


def _host_names(text: str, members: Mapping[str, list[str]], known: Collection[str]) -> list[str]:
    """A queue's hosts. An entry is a host or a group, perhaps with a preference, or with `~` to leave it out."""
    included: set[str] = set()
    excluded: set[str] = set()
    for entry in _setting(text, "HOSTS") or ["all"]:
        name = re.sub(r"^~|/?(?:\+\d+)?!?$", "", entry)
        (excluded if entry.startswith("~") else included).update(members.get(name, [name]))
    return [host for host in known if (host in included or included & _EVERYONE) and host not in excluded]


def _run_limits(text: str) -> tuple[float | None, float | None]:
    """A queue's default time and its longest. Without the two headings, its limits are the maximum ones."""
    before, _, maximum = text.partition("MAXIMUM LIMITS")
    if "DEFAULT LIMITS" not in before:
        before, maximum = "", text
    longest = _run_limit(maximum)
    return _run_limit(before) or longest, longest


def _run_limit(section: str) -> float | None:
    """CPULIMIT may share the line, and then comes first."""
    table = re.search(r"^ *(?:CPULIMIT +)?RUNLIMIT *\n(.*)", section, re.M)
    minutes = re.findall(r"([\d.]+) min", table[1]) if table else []
    return float(minutes[-1]) * 60 if minutes else None


def _slot_limits(text: str) -> tuple[int, int | None]:
    """The fewest and the most slots of a job. One number is the most; of two or three, the first is the fewest."""
    table = re.search(r"^ *(?:TASK|PROC)LIMIT *\n *(\d+(?: +\d+){0,2}) *$", text, re.M)
    if not table:
        return 1, None
    counts = [int(count) for count in table[1].split()]
    return max(counts[0], 1) if len(counts) > 1 else 1, counts[-1]


def _access(name: str, text: str, user: str, permitted: Collection[str]) -> Access:
    """`permitted` has the queues that LSF lists for this user, which allows for groups. Empty if it did not answer."""
    users = _setting(text, "USERS") or ["all"]
    if "ONLY_INTERACTIVE" in _setting(text, "SCHEDULING POLICIES"):
        return "denied"
    if permitted:
        return "open" if name in permitted else "denied"
    if f"~{user}" in users:
        return "denied"
    return "open" if user in users or "all" in users else "restricted"


def _table(listing: str, first: str) -> list[dict[str, str]]:
    rows = [line.split() for line in listing[max(listing.find(first), 0) :].splitlines() if line.strip()]
    return [dict(zip(rows[0], row, strict=False)) for row in rows[1:] if rows[0][0] == first]


def _gpus(listing: str) -> Counter[str]:
    """Each device has a line, and only a host's first has its name."""
    counts: Counter[str] = Counter()
    host = ""
    for name in re.findall(r"^(\S*)[ \t]+\d+[ \t]", listing, re.M):
        host = name or host
        counts[host] += 1
    return counts


def read_size(text: str) -> int | None:
    """None without a unit."""
    match = re.fullmatch(r"(\d+(?:\.\d*)?)([KMGT])B?", text.upper())
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2])) if match else None
