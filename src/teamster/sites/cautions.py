"""What `teamster doctor` finds that does not stop a job, but wastes time or will stop some later use."""

import time
from collections.abc import Sequence

from teamster.backends.base import Backend, NoAnswer
from teamster.journal.events import Size
from teamster.model.units import counted, format_time
from teamster.sites.probe import ProbeResult, answers
from teamster.worker.granted import is_more

SLOW_LISTING = 3.0
"""A status command that takes longer, every time, delays each change of the jobs."""
_LISTINGS = 3
_LISTING_PAUSE = 1.0
"""A batch system's own listing may be a moment behind its jobs."""


def about_size(asked: Size, found: ProbeResult) -> list[str]:
    if not is_more(found.granted_cores, asked.cores):
        return []
    return [
        f"The job asked for {counted(asked.cores, 'core')} and was given {found.granted_cores}, probably a whole node. "
        "Set the pool's `cores` and `memory` to the node's, so that no more jobs are queued than tasks can fill."
    ]


def about_addresses(addresses: Sequence[str], found: ProbeResult) -> list[str]:
    """`addresses` are the driver's, in the order in which workers try them."""
    answering = [address for address in addresses if address not in found.silent_addresses]
    if not answering or answering[0] == addresses[0]:
        return []
    return [
        f"The driver's first address, {addresses[0]}, does not answer from {found.node}, but {answering[0]} does. "
        "Set `host` or `interface` to that one, so that the driver listens only where it is needed."
    ]


def about_route_to(worker_address: str, found: ProbeResult) -> list[str]:
    if answers(worker_address):
        return []
    return [
        f"The driver cannot reach the worker on {found.node} at {worker_address}. Tasks and pipelines do not need "
        "that, but plain Dask does. Set [site] worker_interface to a network that this host shares, or run the "
        "driver in a job."
    ]


def about_listing(backend: Backend, tag: str) -> list[str]:
    """`tag` names a job that is known to be running."""
    fastest, is_current = float("inf"), False
    for _ in range(_LISTINGS):
        began = time.monotonic()
        try:
            listing = backend.poll()
        except NoAnswer as error:
            return [f"The status command failed: {error}"]
        fastest = min(fastest, time.monotonic() - began)
        is_current |= any(job.tag == tag and job.state != "pending" for job in listing)
        if is_current and fastest <= SLOW_LISTING:
            return []
        time.sleep(_LISTING_PAUSE)
    remedy = "If it is a site's wrapper, name the real command in [site] commands."
    cautions = []
    if not is_current:
        cautions.append(
            "The status command does not show the job as running, though it is: the listing seems to be cached. "
            f"Jobs that end will be noticed late. {remedy}"
        )
    if fastest > SLOW_LISTING:
        cautions.append(f"The status command is slow: it took at least {format_time(fastest)} each time. {remedy}")
    return cautions
