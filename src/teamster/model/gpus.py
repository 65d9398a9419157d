"""The variables that tell a process which GPUs it may use, and how to divide them among tasks."""

import os
from collections.abc import Mapping, Sequence

CUDA = "CUDA_VISIBLE_DEVICES"
ROCR = "ROCR_VISIBLE_DEVICES"
HIP = "HIP_VISIBLE_DEVICES"
OPENCL = "GPU_DEVICE_ORDINAL"
LEVEL_ZERO = "ZE_AFFINITY_MASK"
GPU_VARIABLES = (CUDA, ROCR, HIP, OPENCL, LEVEL_ZERO)


class VisibleGpus:
    """The GPUs that an environment names.

    On AMD hardware the variables stack. ROCR_VISIBLE_DEVICES chooses among the node's GPUs, and the variables of HIP,
    CUDA and OpenCL then hold positions in that choice. So setting all of them to "1" would leave no GPU at all.

    Slurm by default sets the variables of all vendors. Unless the node is known to have AMD's GPUs,
    CUDA_VISIBLE_DEVICES is then divided and ROCR_VISIBLE_DEVICES is left whole, which is right for either vendor.
    """

    def __init__(self, environment: Mapping[str, str], is_amd: bool | None = None) -> None:
        self._given = {name: _split(environment[name]) for name in GPU_VARIABLES if name in environment}
        self.is_told = bool(self._given)
        """Whether any of the variables is set."""
        self.main = next(iter(self._given), CUDA)
        """The variable whose entries are the `ids`."""
        self.stacked: list[str] = []
        """The variables that hold positions in the main one."""
        if ROCR in self._given and (self.main == ROCR or (_has_only_amd_driver() if is_amd is None else is_amd)):
            self.main = ROCR
            self.stacked = [name for name in (HIP, CUDA, OPENCL) if name in self._given]
        self.ids = self._given.get(self.main, [])
        if self.stacked:
            by_position = {str(position): device for position, device in enumerate(self.ids)}
            positions = self._given[self.stacked[0]]
            if set(positions) <= by_position.keys():  # otherwise they merely repeat the main variable's ids
                self.ids = [by_position[position] for position in positions]

    def variables_for(self, ids: Sequence[str]) -> dict[str, str]:
        """What to set so that a process sees only these of the GPUs. Ids are never renumbered in the main variable."""
        if not ids:
            # Level Zero takes an empty mask for no mask, but skips a number that no device has.
            return {name: "-1" if name == LEVEL_ZERO else "" for name in (CUDA, *self._given)}
        variables = {self.main: ",".join(ids)}
        main_ids = self._given.get(self.main, [])
        for name, entries in self._given.items():
            if name in self.stacked:
                variables[name] = ",".join(str(position) for position in range(len(ids)))
            elif name in (self.main, ROCR):
                continue
            elif entries == main_ids:
                variables[name] = variables[self.main]
            elif len(entries) == len(main_ids) and set(ids) <= set(main_ids):
                variables[name] = ",".join(entries[main_ids.index(device)] for device in ids)
        return variables


def _split(text: str) -> list[str]:
    return [entry for entry in text.replace(",", " ").split() if entry != "-1"]


def _has_only_amd_driver() -> bool:
    return os.path.exists("/dev/kfd") and not os.path.exists("/dev/nvidiactl")
