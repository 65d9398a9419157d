"""Reads bsub's options as users write them."""

import re
from collections.abc import Iterable, Iterator

from teamster.backends.batch import flags, split_joined
from teamster.backends.lsf_site import read_size
from teamster.model.site import OptionEffects

_JOINED = re.compile(r"(-[nMW](?=\d)|-[qPR])(.+)")
"""An option with no space before its value. Many other names, such as `-We`, merely start like one of these."""


def options_in(line: str) -> Iterator[tuple[str, list[str]]]:
    """Each option of a directive, with its values."""
    spaced = re.sub(r"(?<!\S)(-[qPRJ])(?=[\"'])", r"\1 ", line)
    return split_joined(flags(spaced, '-R "select[avx2]"', joined=False), _JOINED)


def effects_of(lines: Iterable[str], limit_is_per_core: bool) -> OptionEffects:
    settings = {option: " ".join(values) for line in lines for option, values in options_in(line)}
    clock = re.match(r"(?:(\d+):)?(\d+)", settings.get("-W", ""))
    minutes = int(clock[1] or 0) * 60 + int(clock[2]) if clock else 0
    # A bare number stays unknown, since its unit differs between sites.
    limit = read_size(settings.get("-M", "").removesuffix("!"))
    return OptionEffects(
        walltime=minutes * 60.0 or None,
        memory=None if limit_is_per_core else limit,
        memory_per_core=limit if limit_is_per_core else None,
        whole_nodes="-x" in settings or "-nnodes" in settings,
        changes_queue="-q" in settings or "-U" in settings,
    )
