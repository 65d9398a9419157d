"""Cuts a task's output into lines for the driver to print."""

from collections.abc import Callable

from teamster.protocol.messages import Echo


class EchoedLog:
    """Owns the position in a slot's log up to which one batch's output has been sent. Runs on the supervisor's loop."""

    def __init__(self, batch: int, position: int, send: Callable[[Echo], None]) -> None:
        self.position = position
        self._batch, self._send = batch, send
        self._redrawn = b""

    def take(self, data: bytes) -> None:
        """Send the whole lines in what follows `position`, and the latest state of a line that is drawn over."""
        lines, newline, rest = data.rpartition(b"\n")
        if newline:
            self.position += len(lines) + 1
            self._redrawn = b""
            self._send_lines(lines)
        if b"\r" in rest:
            self.position += max(rest.rstrip(b"\r").rfind(b"\r"), 0)
            if (visible := _visible(rest)) != self._redrawn:
                self._redrawn = visible
                self._send(Echo(self._batch, visible.decode(errors="replace"), is_unfinished=True))

    def finish(self, data: bytes) -> None:
        if data:
            self._send_lines(data.removesuffix(b"\n"))

    def _send_lines(self, lines: bytes) -> None:
        self._send(Echo(self._batch, b"\n".join(map(_visible, lines.split(b"\n"))).decode(errors="replace")))


def _visible(line: bytes) -> bytes:
    """A progress bar returns to the start of its line, and writes over it."""
    return line.rstrip(b"\r").rpartition(b"\r")[2]
