"""What Grid Engine tells about its resources, parallel environments, queues and hosts."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple
from xml.etree import ElementTree

from teamster.backends.commands import Commands, NotInstalled, Reply
from teamster.model.site import Access, Limit, Node, Queue, Site

_MEMORY_NAMES = ("m_mem_free", "h_vmem", "mem_free", "virtual_free", "h_rss", "h_data", "mem_req", "ram_free", "mem")
_GPU_NAMES = ("gpu", "gpus", "ngpus", "gpu_card", "cuda", "nvidia_gpu")
_MAX_HOSTS_ASKED = 16
_USUAL_ENVIRONMENTS = ("smp", "sharedmem", "openmp", "omp", "threaded", "threads", "thread", "shm", "def_slot")


class Resource(NamedTuple):
    """A line of `qconf -sc`."""

    name: str
    shortcut: str
    type: str
    relation: str
    requestable: str
    consumable: str


def is_booked_once(name: str, known: Mapping[str, Resource]) -> bool:
    """Whether a request counts for the whole job on a host, rather than for each slot."""
    consumable = known[name].consumable if name in known else "NO"
    if consumable == "NO":
        # A limit is multiplied by the slots even where it is not booked.
        return not name.startswith(("h_", "s_"))
    return consumable in ("JOB", "HOST")


class Catalogue:
    """The site's names for things, each asked for once. Where qconf is not installed, nothing is known."""

    def __init__(self, commands: Commands) -> None:
        self.commands = commands
        self.qconf = functools.cache(self._qconf)

    def _qconf(self, *arguments: str) -> str:
        try:
            reply = self.commands.run("qconf", *arguments)
        except NotInstalled:
            return ""
        # An outage must not be remembered as a site that has no such thing.
        if reply.status and re.search("commlib|unable to (?:send|contact)|failed receiving", reply.text):
            raise reply.no_answer()
        return "" if reply.status else re.sub(r"\s*\\\n\s*", " ", reply.out)

    def resources(self) -> dict[str, Resource]:
        """By name and by shortcut."""
        rows = [row for line in self.qconf("-sc").splitlines() if len(row := line.split()) > 5 and line[0] != "#"]
        return {name: Resource(*row[:6]) for row in rows for name in row[:2]}

    def memory_resources(self) -> tuple[str, ...]:
        """Those that the site books or insists on. Failing any, `mem_free` at least picks a host with room."""
        known = self.resources()
        asked = [name for name in _MEMORY_NAMES if name in known and known[name].requestable != "NO"]
        booked = [name for name in asked if known[name].consumable != "NO" or known[name].requestable == "FORCED"]
        return tuple(booked) or ("mem_free",)

    def gpu_resource(self) -> str | None:
        known = {name.lower(): name for name, resource in self.resources().items() if resource.consumable != "NO"}
        return next((known[name] for name in _GPU_NAMES if name in known), None if known else _GPU_NAMES[0])

    def queues(self) -> dict[str, dict[str, str]]:
        records = [settings(text) for text in re.split(r"^(?=qname\s)", self.qconf("-sq", "*"), flags=re.M)]
        return {record["qname"]: record for record in records if "qname" in record}

    def environment(self, queue: str | None, rule: str) -> str | None:
        """A parallel environment that the queue offers, and that hands out slots by this rule."""
        names = self.qconf("-spl").split()
        if not self.resources():
            return _USUAL_ENVIRONMENTS[0] if rule == "$pe_slots" else None
        queues = self.queues()
        offering = [queues[name] for name in re.findall(r"(?:^|,)([^,@]+)", queue or "") if name in queues]
        offered = re.findall(r"[^\s,=\[\]]+", " ".join(it.get("pe_list", "") for it in offering or queues.values()))
        for name in dict.fromkeys([*_USUAL_ENVIRONMENTS, *names]):
            if name in names and (name in offered or not queues):
                environment = settings(self.qconf("-sp", name))
                if environment.get("allocation_rule") == rule:
                    return name
        return None

    def describe(self, memory_names: Sequence[str], gpu_name: str | None) -> Site:
        with ThreadPoolExecutor() as threads:
            configuration = threads.submit(self.qconf, "-sconf")
            hosts = read_xml(self.commands.run("qhost", "-xml", "-q"), "qhost")
            queues = self.queues()
            capacities = self._capacities(hosts)

        kinds: dict[str, Counter[tuple[int | None, int | None, int | None]]] = {name: Counter() for name in queues}
        running = set()
        for host in hosts.iter("host"):
            name = host.get("name", "")
            for instance in host.iter("queue"):
                queue = instance.get("name", "")
                values = {value.get("name"): value.text or "" for value in instance}
                own = _pairs(queues.get(queue, {}).get("complex_values", ""))
                kind = _node_of(host, values.get("slots", ""), [capacities.get(name), own], memory_names, gpu_name)
                kinds.setdefault(queue, Counter())[kind] += 1
                if not re.search("[dDuEcos]", values.get("state_string", "")):
                    running.add(queue)

        described = {
            name: Queue(
                nodes=tuple(Node(*kind, number=number) for kind, number in counted.items()),
                max_walltime=_longest(queues.get(name, {})),
                default_walltime=_longest(queues.get(name, {})),
                open=name in running,
                access=self._access(queues.get(name, {})),
            )
            for name, counted in kinds.items()
        }
        # A job that names no queue may land in any that its user may use.
        usable = [queue for queue in described.values() if queue.access != "denied"]
        times = [queue.max_walltime for queue in usable]
        described[""] = Queue(
            nodes=tuple(dict.fromkeys(node for queue in usable for node in queue.nodes)),
            max_walltime=max(filter(None, times), default=None) if all(times) else None,
        )
        caps = {key: int(value) for key, value in settings(configuration.result()).items() if value.isdigit()}
        limits = (Limit(caps["max_u_jobs"], "arrays"),) if caps.get("max_u_jobs") else ()
        return Site(described, max_array=caps.get("max_aj_tasks") or None, limits=limits)

    def _access(self, queue: Mapping[str, str]) -> Access:
        allowed, barred = queue.get("user_lists", "NONE"), queue.get("xuser_lists", "NONE")
        # With brackets, the lists differ from host to host.
        in_allowed = self._membership(allowed) if "[" not in allowed else "maybe"
        in_barred = self._membership(barred) if "[" not in barred else "maybe"
        if in_barred == "yes" or (allowed != "NONE" and in_allowed == "no"):
            return "denied"
        needs_project = queue.get("projects", "NONE") != "NONE"
        if "maybe" in (in_allowed, in_barred) or needs_project or "BATCH" not in queue.get("qtype", "BATCH"):
            return "restricted"
        return "open"

    def _membership(self, lists: str) -> Literal["yes", "maybe", "no"]:
        """Whether the user is on any of these access lists. Only some sites count groups besides the primary one."""
        if lists == "NONE":
            return "no"
        shown = [settings(self.qconf("-su", name)).get("entries") for name in re.findall(r"[^,\s]+", lists)]
        entries = re.findall(r"[^,\s]+", ",".join(filter(None, shown)))
        groups = [f"@{group}" for group in self._groups] if any("@" in entry for entry in entries) else ["@"]

        def is_listed(names: Sequence[str]) -> bool:
            return any(fnmatchcase(name, entry) for name in names for entry in entries)

        if is_listed([self.commands.user, *groups[:1]]):
            return "yes"
        return "maybe" if None in shown or not groups or is_listed(groups) else "no"

    @functools.cached_property
    def _groups(self) -> list[str]:
        return self.commands.optional("id", "-Gn").split()

    def _capacities(self, hosts: ElementTree.Element) -> dict[str, dict[str, str]]:
        """What each host has to book. That takes a call for each, so it is left unknown on all but small clusters."""
        listed = [name for host in hosts.iter("host") if (name := host.get("name", "")) != "global"]
        if len(listed) > _MAX_HOSTS_ASKED:
            return {}
        with ThreadPoolExecutor(4) as threads:
            answers = dict(zip(listed, threads.map(lambda name: self.qconf("-se", name), listed), strict=True))
        return {host: _pairs(settings(text).get("complex_values", "")) or {} for host, text in answers.items() if text}


def _longest(queue: Mapping[str, str]) -> float | None:
    """A request for `h_rt` must be within the queue's. Hosts may have their own, of which the longest counts."""
    times = [read_time(entry.rpartition("=")[2]) for entry in re.findall(r"[^,\[\]\s]+", queue.get("h_rt", ""))]
    return max(filter(None, times), default=None) if all(times) else None


def _node_of(
    host: ElementTree.Element,
    slots: str,
    capacities: Sequence[Mapping[str, str] | None],
    memory_names: Sequence[str],
    gpu_name: str | None,
) -> tuple[int | None, int | None, int | None]:
    """The cores, memory and GPUs of a queue on a host. `capacities` has the host's and the queue's, where known."""
    known = [capacity for capacity in capacities if capacity is not None]
    booked = [size for capacity in known for name in memory_names if (size := read_size(capacity.get(name, "")))]
    total = next((value.text for value in host.iter("hostvalue") if value.get("name") == "mem_total"), "")
    counts = [int(count[0]) for capacity in known if (count := re.match(r"\d+", capacity.get(gpu_name or "", "")))]
    gpus = min(counts, default=0 if len(known) == len(capacities) else None)
    return int(slots or 0) or None, min(booked) if booked else read_size(total or ""), gpus


def settings(text: str) -> dict[str, str]:
    """qconf's and qacct's lines of a key and a value."""
    return dict(re.findall(r"^(\w+)[ \t]+(.*?)\s*$", text, re.M))


def read_xml(reply: Reply, root: str) -> ElementTree.Element:
    """The document among whatever else a wrapper prints."""
    document = re.search(rf"<{root}\b.*</{root}>", reply.output(), re.S)
    try:
        return ElementTree.fromstring(re.sub(r"[\x00-\x08\x0b-\x1f]", "", document[0] if document else ""))
    except ElementTree.ParseError:
        raise reply.no_answer() from None


def read_size(text: str) -> int | None:
    """Capital suffixes are binary and small ones decimal."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d*)?)([kmgtKMGT]?)B?", text)):
        return None
    base = 1024 if match[2].isupper() else 1000
    return int(float(match[1]) * base ** " KMGT".index(match[2].upper() or " "))


def read_time(text: str) -> float | None:
    if not (match := re.fullmatch(r"(?:(\d*):(\d*):)?(\d+(?:\.\d*)?)s?", text)):
        return None
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), (3600, 60, 1), strict=True))


def numbers(ranges: str) -> Iterator[int]:
    """The elements in a list such as `1,3-9:2`."""
    for first, last, step in re.findall(r"(\d+)(?:-(\d+)(?::(\d+))?)?", ranges):
        yield from range(int(first), int(last or first) + 1, int(step or 1))


def _pairs(values: str) -> dict[str, str] | None:
    """None where the values differ from host to host."""
    return None if "[" in values else dict(re.findall(r"([\w.-]+)=([^\s,]+)", values))
