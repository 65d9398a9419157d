"""Reads qsub's options for Grid Engine as users write them."""

import re
from collections.abc import Iterable, Iterator, Mapping

from teamster.backends.batch import flags
from teamster.backends.sge_site import Resource, is_booked_once, numbers, read_size, read_time
from teamster.model.site import OptionEffects

_USUAL_SHORTCUTS = {"mf": "mem_free", "vf": "virtual_free", "mfree": "m_mem_free", "excl": "exclusive"}
_MEMORY_LIMITS = ("h_vmem", "s_vmem", "h_data", "h_rss", "m_mem_free")
"""Those that are enforced. Others, such as `mem_free`, only choose a host."""


def hard_options(line: str) -> Iterator[tuple[str, list[str]]]:
    """The options of a directive with their values, except for the soft requests."""
    is_soft = False
    for option, values in flags(line, "-l h_stack=16M"):
        if option in ("-soft", "-hard"):
            is_soft = option == "-soft"
        elif not (is_soft and option in ("-l", "-q")):
            yield option, values


def full_name(name: str, known: Mapping[str, Resource]) -> str:
    """A resource may go by its shortcut."""
    return known[name].name if name in known else _USUAL_SHORTCUTS.get(name, name)


def slots_in(lines: Iterable[str]) -> int | None:
    """The least that their `-pe` asks for."""
    given = [values[-1] for line in lines for option, values in hard_options(line) if option == "-pe" and values]
    return next(numbers(given[-1]), 1) if given else None


def effects_of(lines: Iterable[str], known: Mapping[str, Resource], memory_per: str | None) -> OptionEffects:
    lines = list(lines)
    options = [(option, ",".join(values)) for line in lines for option, values in hard_options(line)]
    requests = ",".join(value for option, value in options if option == "-l")
    asked = {full_name(name, known): value for name, value in re.findall(r"(?:^|,)([\w.-]+)=?([^,]*)", requests)}
    times = [read_time(asked.get(name, "")) for name in ("h_rt", "s_rt")]

    slots = slots_in(lines)
    for_job, for_core = [], []
    for name in _MEMORY_LIMITS:
        if size := read_size(asked.get(name, "")):
            if memory_per == "node" or (memory_per != "core" and is_booked_once(name, known)):
                for_job.append(size)
            elif slots:
                for_job.append(size * slots)
            else:
                for_core.append(size)

    switched_on = [name for name, value in asked.items() if value.lower() in ("", "1", "true")]
    return OptionEffects(
        walltime=min(filter(None, times), default=None),
        memory=min(for_job, default=None),
        memory_per_core=min(for_core, default=None),
        whole_nodes=any(
            known[name].relation == "EXCL" if name in known else name == "exclusive" for name in switched_on
        ),
        changes_queue=any(option in ("-q", "-ar") for option, _ in options) or "qname" in asked,
    )
