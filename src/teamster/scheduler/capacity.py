"""The one account of what a worker has, and of what is reserved."""

from msgspec.structs import replace

from teamster.model.shape import Shape
from teamster.protocol.messages import Share

_TOLERANCE = 1e-9
"""Amounts may be fractions, whose sums are not exact."""


class Capacity:
    """Owns one worker's free cores, memory, GPUs and tags. It runs on the scheduler's thread.

    A GPU is known by its position among the worker's devices.
    """

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self.free_cores = shape.worker_cores
        self._free_memory = shape.worker_memory
        self._free_tags = dict(shape.tags)
        self._device_use = [0.0] * shape.worker_gpus
        """How much of each GPU is reserved, from 0 to 1."""
        self.reservations = 0

    def has_room(self, share: Share) -> bool:
        if share.gpus and share.gpus > len(self._free_devices()):
            return False
        return _fits(share, self.free_cores, self._free_memory, self._free_tags)

    def could_hold(self, share: Share) -> bool:
        """Whether there would be room if nothing were reserved."""
        shape = self._shape
        if share.gpus > shape.worker_gpus:
            return False
        return _fits(share, shape.worker_cores, shape.worker_memory, dict(shape.tags))

    def reserve(self, share: Share) -> Share:
        """Returns the share with its devices, which is what `release` takes. Devices that it names already are kept."""
        if share.gpus and not share.devices:
            share = replace(share, devices=tuple(self._free_devices()[: share.gpus]))
        self._count(share, 1)
        return share

    def release(self, share: Share) -> None:
        self._count(share, -1)

    def _free_devices(self) -> list[int]:
        return [device for device, use in enumerate(self._device_use) if use < _TOLERANCE]

    def _count(self, share: Share, times: int) -> None:
        self.reservations += times
        self.free_cores -= times * share.cores
        if self._free_memory is not None:
            self._free_memory -= times * (share.memory or 0)
        for device in share.devices:
            self._device_use[device] += times
        for tag, amount in share.tags:
            self._free_tags[tag] = self._free_tags.get(tag, 0) - times * amount


def _fits(share: Share, cores: int, memory: int | None, tags: dict[str, float]) -> bool:
    return (
        share.cores <= cores
        and (memory is None or (share.memory or 0) <= memory)
        and all(amount <= tags.get(tag, 0) + _TOLERANCE for tag, amount in share.tags)
    )
