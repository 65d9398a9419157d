"""What LSF tells about its queues, hosts and limits."""

import re
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from teamster.backends.commands import Commands
from teamster.model.site import Limit, Node, Queue, Site

# Unless told a number, LSF's commands keep trying for ever.
ONE_TRY = {"LSB_NTRIES": "1"}
_DEFAULT_MAX_ARRAY = 1000


def parameters(commands: Commands) -> dict[str, str]:
    return dict(re.findall(r"^\s*(\w+) = *(.*?)\s*$", commands.optional("bparams", "-a"), re.M))


def describe(commands: Commands, settings: Mapping[str, str]) -> Site:
    listing = commands.run("bqueues", "-l", env=ONE_TRY).output()
    asked = ["bhosts -w", "lshosts -w", "lshosts -gpu -w", "bmgroup -w -r", "busers -w"]
    with ThreadPoolExecutor() as threads:
        slots, sizes, devices, groups, users = threads.map(lambda line: commands.optional(*line.split()), asked)
    gpus = _gpus(devices)
    memory = {row["HOST_NAME"]: _size(row.get("maxmem", "")) for row in _table(sizes, "HOST_NAME")}
    kinds = {
        host: (int(row["MAX"]), memory.get(host), gpus[host] if gpus else None)
        for row in _table(slots, "HOST_NAME")
        if row.get("MAX", "").isdigit() and int(row["MAX"]) and (host := row["HOST_NAME"])
    }
    members = {words[0]: words[1:] for line in groups.splitlines() if (words := line.split())}

    queues, default = {}, settings.get("DEFAULT_QUEUE", "").partition(" ")[0]
    records = re.split(r"^QUEUE: (\S+)", listing, flags=re.M)
    for name, text in zip(records[1::2], records[2::2], strict=True):
        line = re.search(r"^HOSTS:(.*)", text, re.M)
        named = [re.sub(r"/?(?:\+\d+)?!?$", "", word) for word in (line[1] if line else "all").split()]
        hosts = {host for word in named for host in members.get(word, [word])}
        counted = Counter(kind for host, kind in kinds.items() if host in hosts or hosts & {"all", "others"})
        # The default limits come before the maximum ones.
        times = [float(minutes) * 60 for minutes in re.findall(r"^ *RUNLIMIT *\n *([\d.]+) min", text, re.M)]
        bounded = "RUNLIMIT" in text.partition("MAXIMUM LIMITS")[2] or "DEFAULT LIMITS" not in text
        queues[name] = Queue(
            nodes=tuple(Node(*kind, number=number) for kind, number in counted.items()),
            max_walltime=times[-1] if times and bounded else None,
            default_walltime=times[0] if times else None,
            open="Open:Active" in text,
        )
        if "This is the default queue" in text:
            default = default or name
    caps = [row.get("MPJOBS", "") for row in _table(users, "USER/GROUP")]
    size = settings.get("MAX_JOB_ARRAY_SIZE", "")
    return Site(
        queues=queues,
        default_queue=default,
        max_array=int(size) if size.isdigit() else _DEFAULT_MAX_ARRAY,
        limits=tuple(Limit(int(cap), "pending") for cap in caps[:1] if cap.isdigit()),
    )


def _table(listing: str, first: str) -> list[dict[str, str]]:
    rows = [line.split() for line in listing[max(listing.find(first), 0) :].splitlines() if line.strip()]
    return [dict(zip(rows[0], row, strict=False)) for row in rows[1:] if rows[0][0] == first]


def _gpus(listing: str) -> Counter[str]:
    """Each device has a line, and only a host's first has its name."""
    counts: Counter[str] = Counter()
    host = ""
    for name in re.findall(r"^(\S*)[ \t]+\d+[ \t]", listing, re.M):
        counts[host := name or host] += 1
    return counts


def _size(text: str) -> int | None:
    match = re.fullmatch(r"(\d+(?:\.\d*)?)([KMGT])", text)
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2])) if match else None
