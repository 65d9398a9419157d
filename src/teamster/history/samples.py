"""What history keeps of calls. These are written as arrays; a file that does not decode counts as empty."""

from typing import Annotated

from msgspec import Meta, Struct

_Amount = Annotated[int, Meta(ge=0)]
_Number = Annotated[float, Meta(ge=0)]


class Sample(Struct, array_like=True, frozen=True, gc=False):
    """One call that succeeded."""

    input_size: _Amount
    seconds: _Number
    peak_memory: _Amount = 0
    """0 if it is unknown."""
    cores_busy: _Number = 0.0
    branch: bytes | None = None
    """The branch's id. None for a call that cannot be recognised in a later run."""
    code: bytes = b""


class StoredHistory(Struct, array_like=True):
    """All that is kept of one target or function."""

    samples: list[Sample] = []
    """A fair choice of its calls, the newest last."""
    standouts: list[Sample] = []
    """The longest and the largest branches, which a fair choice may miss."""
    branches: _Amount | None = None
    mean_seconds: _Number = 0.0
    memory_floor: _Amount = 0
    floor_runs: _Amount = 0
    """For how many more runs that holds."""
