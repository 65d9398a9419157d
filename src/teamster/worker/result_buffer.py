"""Memory that a slot shares with its supervisor.

The slot writes each outcome here as soon as it has it, with no system call. So the supervisor can pass on finished
results, and hand back unstarted calls, while a slow call holds the slot's interpreter or after one has crashed it.
"""

import mmap

SIZE = 4 * 2**20

# Cells of 64 bits.
PROGRESS = 0
"""Written by the slot: calls finished, shifted left by 32, and the end of their outcomes, so both change at once."""
OUTPUT_START = 1
"""Written by the slot: where its log stood when the current span began."""
STOP = 2
"""Written by either: start no further call."""
INTERRUPTED = 3
"""Written by the supervisor: the job is ending, so an exception from now on is not the task's own fault."""
USED_SCRATCH = 4
"""Written by the slot, or by a child that a task has forked: there is a scratch folder to remove."""
FIRST_OUTCOME = 40


class ResultBuffer:
    """One process's view of that memory: `cells` are the counters and flags, and the outcomes follow them."""

    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, SIZE)
        self.cells = memoryview(self.memory)[:FIRST_OUTCOME].cast("q")

    def reset(self, output_start: int) -> None:
        self.cells[PROGRESS] = FIRST_OUTCOME
        self.cells[OUTPUT_START] = output_start
        self.cells[STOP] = self.cells[INTERRUPTED] = 0

    def progress(self) -> tuple[int, int]:
        """How many calls have finished, and where their outcomes end."""
        return divmod(self.cells[PROGRESS], 2**32)
