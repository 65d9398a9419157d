"""Reads qsub's options for PBS as users write them."""

import re
from collections.abc import Iterable, Iterator

from teamster.backends.batch import flags, split_joined
from teamster.backends.pbs_site import read_size, read_time
from teamster.model.site import OptionEffects

_JOINED = re.compile(r"(-[AaeJjkMmNoPpqrStuvW])(.+)")
"""An option that takes a value, with no space before that value."""
_WHOLE_NODES = re.compile(r"place=\S*\bexcl(?:host)?\b|naccesspolicy[=:]singlejob", re.I)


def options_in(line: str) -> Iterator[tuple[str, list[str]]]:
    """Each option of a directive, with its values."""
    return split_joined(flags(line, "-l place=excl"), _JOINED)


def effects_of(lines: Iterable[str], memory_resource: str) -> OptionEffects:
    options = [(option, ",".join(values)) for line in lines for option, values in options_in(line)]
    requests = ",".join(value for option, value in options if option == "-l")
    resources = dict(re.findall(r"(?:^|,)\s*([\w.-]+)=([^,]*)", requests))
    in_chunks = re.findall(rf"(?:^|[:+]){re.escape(memory_resource)}=(\w+)", resources.get("select", ""))
    sizes = [read_size(size) for size in [*in_chunks, resources.get("mem", "")]]
    return OptionEffects(
        walltime=read_time(resources.get("walltime", "")) or None,
        memory=min(filter(None, sizes), default=None),
        memory_per_core=read_size(resources.get("pmem", "")),
        # -n is Torque's.
        whole_nodes=any(option == "-n" or _WHOLE_NODES.search(value) for option, value in options),
        changes_queue=any(option == "-q" for option, _ in options),
    )
