"""The one account of what a worker has, from which Teamster's tasks and plain Dask tasks both reserve."""

import time
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from teamster.model.shape import Shape
from teamster.protocol.messages import Share

TURN = 1.0
"""When both kinds of task wait for the same thing, each may go on taking it for so long before the other gets it."""
_TOLERANCE = 1e-9
"""Amounts may be fractions, whose sums are not exact."""

Kind = Literal["ours", "plain"]


@dataclass
class _Waiter:
    share: Share
    since: float


class Capacity:
    """Owns one worker's free cores, memory, GPUs and tags, and whose turn it is. It runs on the scheduler's thread.

    A GPU is known by its position among the worker's devices. Plain Dask tasks run in the worker's own process, which
    sees every device. So while any of them asks for a GPU, they hold all the devices together; Dask counts how many of
    them run at once.
    """

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.free_cores = shape.worker_cores
        self._free_memory = shape.worker_memory
        self._free_tags = dict(shape.tags)
        self._device_use = [0.0] * shape.worker_gpus
        """How much of each GPU our tasks have reserved, from 0 to 1."""
        self._kept_for: dict[int, set[str]] = {}
        """For each GPU that our tasks have used, the initializers whose slots are likely still there."""
        self._plain_gpu_tasks = 0
        self.reservations = 0
        """How many our tasks hold."""
        self.plain_reservations = 0
        self._waiters: dict[Kind, _Waiter] = {}
        """In the order of their turns."""

    def has_room(self, share: Share, kind: Kind = "ours") -> bool:
        if share.gpus and not self._has_gpus(share, kind):
            return False
        if self._waiters and self._must_give_way(share, kind):
            return False
        return _fits(share, self.free_cores, self._free_memory, self._free_tags)

    def could_hold(self, share: Share) -> bool:
        """Whether there would be room if nothing were reserved."""
        shape = self._shape
        if share.gpus > shape.worker_gpus:
            return False
        return _fits(share, shape.worker_cores, shape.worker_memory, dict(shape.tags))

    def reserve(self, share: Share, kind: Kind = "ours") -> Share:
        """Returns the share with its devices, which is what `release` takes. Devices that it names already are kept."""
        if self._waiters and self._next_in_turn() == (kind, share):
            self._pass_turn(kind)
        if kind == "ours" and share.gpus and not share.devices:
            share = replace(share, devices=self._choose_devices(share))
        for device in share.devices:
            kept = self._kept_for.setdefault(device, set())
            if share.gpu_fraction == 1:
                kept.clear()
            if share.initializer:
                kept.add(share.initializer)
        self._count(share, kind, 1)
        return share

    def release(self, share: Share, kind: Kind = "ours") -> None:
        self._count(share, kind, -1)

    def forget_kept_slots(self) -> bool:
        """Returns whether our tasks may have left slots on any GPU, which the caller is to end."""
        had_any = bool(self._kept_for)
        self._kept_for.clear()
        return had_any

    def set_waiting(self, share: Share | None, kind: Kind) -> bool:
        """Say what the next task of one kind waits for here, if any does. True if that is news."""
        waiter = self._waiters.get(kind)
        if share == (waiter.share if waiter else None):
            return False
        if share is None:
            del self._waiters[kind]
        else:
            self._waiters[kind] = _Waiter(share, waiter.since if waiter else time.monotonic())
        return True

    def _next_in_turn(self) -> tuple[Kind, Share] | None:
        """The task that the other kind must leave room for."""
        kind, waiter = next(iter(self._waiters.items()))
        return (kind, waiter.share) if time.monotonic() - waiter.since > TURN else None

    def _pass_turn(self, kind: Kind) -> None:
        self._waiters[kind] = self._waiters.pop(kind)
        for waiter in self._waiters.values():
            waiter.since = time.monotonic()

    def _must_give_way(self, share: Share, kind: Kind) -> bool:
        next_in_turn = self._next_in_turn()
        if next_in_turn is None or next_in_turn[0] == kind:
            return False
        other = next_in_turn[1]
        same_tags = dict(share.tags).keys() & dict(other.tags).keys()
        return bool((share.gpus and other.gpus) or same_tags or share.cores + other.cores > self.free_cores)

    def _has_gpus(self, share: Share, kind: Kind) -> bool:
        if kind == "plain":
            return len(self._devices_with_room(1)) == len(self._device_use)
        return not self._plain_gpu_tasks and share.gpus <= len(self._devices_with_room(share.gpu_fraction))

    def _devices_with_room(self, fraction: float) -> list[int]:
        return [device for device, use in enumerate(self._device_use) if use + fraction <= 1 + _TOLERANCE]

    def _choose_devices(self, share: Share) -> tuple[int, ...]:
        """The fullest first, which leaves whole ones free. Then those with its own slots, and those with nobody's."""

        def preference(device: int) -> tuple[float, bool, bool]:
            kept = self._kept_for.get(device, set())
            return -round(self._device_use[device], 6), share.initializer not in kept, bool(kept)

        return tuple(sorted(sorted(self._devices_with_room(share.gpu_fraction), key=preference)[: share.gpus]))

    def _count(self, share: Share, kind: Kind, times: int) -> None:
        if kind == "ours":
            self.reservations += times
        else:
            self.plain_reservations += times
            if share.gpus:
                self._plain_gpu_tasks += times
        self.free_cores -= times * share.cores
        if self._free_memory is not None:
            self._free_memory -= times * (share.memory or 0)
        for device in share.devices:
            self._device_use[device] += times * share.gpu_fraction
        for tag, amount in share.tags:
            self._free_tags[tag] = self._free_tags.get(tag, 0) - times * amount


def _fits(share: Share, cores: int, memory: int | None, tags: dict[str, float]) -> bool:
    return (
        share.cores <= cores
        and (memory is None or (share.memory or 0) <= memory)
        and all(amount <= tags.get(tag, 0) + _TOLERANCE for tag, amount in share.tags)
    )
