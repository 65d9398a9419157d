"""Memory that a slot shares with its supervisor.

The slot writes each outcome here as soon as it has it, with no system call. So the supervisor can pass on finished
results, and hand back unstarted calls, while a slow call holds the slot's interpreter or after one has crashed it.
"""

import mmap

from teamster.protocol.messages import LARGEST_BATCH

SIZE = 4 * 2**20
ALWAYS_FITS = 16
"""An outcome must end within `SIZE`, unless it has no more bytes than this, as every number has."""
_ENDS = SIZE + ALWAYS_FITS * LARGEST_BATCH
FILE_SIZE = _ENDS + 8 * (LARGEST_BATCH + 1)

# Cells of 64 bits.
PROGRESS = 0
"""Written by the slot: how many calls have finished."""
OUTPUT_START = 1
"""Written by the slot: where its log stood when the current span began."""
STOP = 2
"""Written by either: start no further call."""
INTERRUPTED = 3
"""Written by the supervisor: the job is ending, so an exception from now on is not the task's own fault."""
USED_SCRATCH = 4
"""Written by the slot, or by a child that a task has forked: there is a scratch folder to remove."""
MADE_DIRECTORY = 5
"""Written by the slot: the number, from 1, of the last call whose `tm.context().directory` did not exist before it."""
FIRST_OUTCOME = 48


class ResultBuffer:
    """One process's view of that memory: `cells` are the counters and flags, and the outcomes follow them."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, FILE_SIZE)
        self.cells = memoryview(self.memory)[:FIRST_OUTCOME].cast("q")
        self.ends = memoryview(self.memory)[_ENDS:].cast("q")
        """For each count of finished calls, where their outcomes end. It is written before that count is."""

    def reset(self, output_start: int) -> None:
        self.cells[PROGRESS], self.ends[0] = 0, FIRST_OUTCOME
        self.cells[OUTPUT_START] = output_start
        self.cells[STOP] = self.cells[INTERRUPTED] = self.cells[MADE_DIRECTORY] = 0

    def note_new_directory(self) -> None:
        self.cells[MADE_DIRECTORY] = self.cells[PROGRESS] + 1

    def has_new_directory(self) -> bool:
        """Whether all that is in the current call's directory comes from this attempt."""
        return self.cells[MADE_DIRECTORY] == self.cells[PROGRESS] + 1

    def progress(self) -> tuple[int, int]:
        """How many calls have finished, and where their outcomes end."""
        done = self.cells[PROGRESS]
        return done, self.ends[done]
