"""Prints tasks' output on the driver."""

from contextlib import suppress


class EchoPrinter:
    """Owns the width of the unfinished line on standard output, which whatever comes next is written over."""

    def __init__(self) -> None:
        self._unfinished_width = 0

    def show(self, prefix: str, text: str, is_unfinished: bool) -> None:
        lines = [f"[{prefix}] {line}" for line in text.split("\n")]
        width = len(lines[-1])
        if self._unfinished_width:
            lines[0] = "\r" + lines[0].ljust(self._unfinished_width)
        self._unfinished_width = width if is_unfinished else 0
        with suppress(OSError, ValueError):  # a closed pipe must not end the run; the log has the lines
            print("\n".join(lines) + ("" if is_unfinished else "\n"), end="", flush=True)


PRINTER = EchoPrinter()
"""All clusters of a process share its standard output."""
