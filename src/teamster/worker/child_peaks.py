"""The memory of the programs that a slot's calls have run. One may come and go between two looks of the supervisor."""

import resource

from teamster.worker.commands import command_log, peak_bytes

_SEEN_BY_SAMPLING = 2.0
"""In a longer batch, the supervisor's samples are a better guide than what an earlier batch's program took."""


class ChildPeaks:
    """The kernel keeps only the largest peak of all children ever, and cannot reset it. Owns who set that record."""

    def __init__(self) -> None:
        self._record = self._faults = 0
        self._record_holder = ""

    def of_batch(self, group: str, seconds: float) -> int:
        """The bytes of the largest child since the last call of this, or 0 if that is unknown."""
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        record = peak_bytes(usage)
        had_children, self._faults = usage.ru_minflt > self._faults, usage.ru_minflt
        of_commands = command_log.take_peak()
        if record > self._record:
            self._record, self._record_holder = record, group
            return record
        if had_children and not of_commands and group == self._record_holder and seconds < _SEEN_BY_SAMPLING:
            return record
        return of_commands
