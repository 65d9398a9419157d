"""What Grid Engine tells about its resources, parallel environments, queues and hosts."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple
from xml.etree import ElementTree

from teamster.backends.commands import Commands, NotInstalled, Reply
from teamster.model.site import Limit, Node, Queue, Site

_MEMORY_NAMES = ("m_mem_free", "h_vmem", "mem_free", "virtual_free", "h_rss", "h_data", "mem_req", "ram_free", "mem")
_GPU_NAMES = ("gpu", "gpus", "ngpus", "gpu_card", "cuda", "nvidia_gpu")
_MAX_HOSTS_ASKED = 16
_USUAL_ENVIRONMENTS = ("smp", "sharedmem", "openmp", "omp", "threaded", "threads", "thread", "shm", "def_slot")


class Resource(NamedTuple):
    requestable: str
    consumable: str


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
        return {name: Resource(row[4], row[5]) for row in rows for name in row[:2]}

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
                both = [capacities.get(name, {}), own or {}]
                total = next((it.text for it in host.iter("hostvalue") if it.get("name") == "mem_total"), "")
                booked = [size for it in both for key in memory_names if (size := read_size(it.get(key, "")))]
                counts = [int(count[0]) for it in both if (count := re.match(r"\d+", it.get(gpu_name or "", "")))]
                gpus = min(counts, default=0 if own is not None and name in capacities else None)
                memory = min(booked) if booked else read_size(total or "")
                kinds.setdefault(queue, Counter())[int(values.get("slots") or 0) or None, memory, gpus] += 1
                if not re.search("[dDuEcos]", values.get("state_string", "")):
                    running.add(queue)

        described = {
            name: Queue(
                nodes=tuple(Node(*kind, number=number) for kind, number in counted.items()),
                max_walltime=(longest := read_time(queues.get(name, {}).get("h_rt", ""))),
                default_walltime=longest,
                open=name in running,
            )
            for name, counted in kinds.items()
        }
        # A job that names no queue may land in any.
        times = [queue.max_walltime for queue in described.values()]
        described[""] = Queue(
            nodes=tuple(dict.fromkeys(node for queue in described.values() for node in queue.nodes)),
            max_walltime=max(filter(None, times), default=None) if all(times) else None,
        )
        caps = {key: int(value) for key, value in settings(configuration.result()).items() if value.isdigit()}
        limits = (Limit(caps["max_u_jobs"], "arrays"),) if caps.get("max_u_jobs") else ()
        return Site(described, max_array=caps.get("max_aj_tasks") or None, limits=limits)

    def _capacities(self, hosts: ElementTree.Element) -> dict[str, dict[str, str]]:
        """What each host has to book. That takes a call for each, so it is left unknown on all but small clusters."""
        listed = [name for host in hosts.iter("host") if (name := host.get("name", "")) != "global"]
        if len(listed) > _MAX_HOSTS_ASKED:
            return {}
        with ThreadPoolExecutor(4) as threads:
            answers = dict(zip(listed, threads.map(lambda name: self.qconf("-se", name), listed), strict=True))
        return {host: _pairs(settings(text).get("complex_values", "")) or {} for host, text in answers.items() if text}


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
    return int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** " KMGT".index(match[2].upper() or " "))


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
