"""Places where lines can be drawn over and over: a terminal and a notebook."""

import shutil
import sys
from typing import IO, TYPE_CHECKING, Protocol

from teamster.display.text import Line, as_html, as_text, harmless, is_terminal, wants_colour

if TYPE_CHECKING:
    from IPython.display import DisplayHandle
    from rich.live import Live


class Screen(Protocol):
    @property
    def height(self) -> int: ...

    def draw(self, lines: list[Line]) -> None: ...

    def say(self, lines: list[Line]) -> None:
        """Write lines that stay."""

    def close(self, lines: list[Line]) -> None:
        """Leave these lines in place of what was drawn."""


def screen_for(stream: IO[str]) -> Screen | None:
    """None for a file or a pipe."""
    shell = sys.modules["IPython"].get_ipython() if "ipykernel" in sys.modules else None
    if hasattr(shell, "kernel"):
        return Notebook()
    return Terminal(stream) if is_terminal(stream) else None


class Terminal:
    """Imports nothing until it is first drawn on."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream
        self._live: Live | None = None

    @property
    def height(self) -> int:
        return shutil.get_terminal_size().lines - 2

    def draw(self, lines: list[Line]) -> None:
        from rich.console import Console, Group
        from rich.live import Live
        from rich.text import Text

        if self._live is None:
            system = "standard" if wants_colour(self._stream) else None
            plain = dict.fromkeys(("markup", "highlight", "emoji"), False)
            console = Console(file=self._stream, color_system=system, soft_wrap=True, **plain)  # type: ignore[arg-type]
            # What the program prints goes above the table, unless it was meant for a file.
            self._live = Live(
                console=console, auto_refresh=False, transient=True, redirect_stdout=is_terminal(sys.stdout)
            )
            self._live.start()
        texts = [Text.assemble(*((harmless(text), style) for text, style in line)) for line in lines]
        for text in texts:
            text.truncate(self._live.console.width - 1, overflow="ellipsis")
        self._live.update(Group(*texts), refresh=True)

    def say(self, lines: list[Line]) -> None:
        text = as_text(lines, wants_colour(self._stream))
        if self._live:
            from rich.text import Text

            self._live.console.print(Text.from_ansi(text))
        else:
            print(text, file=self._stream, flush=True)

    def close(self, lines: list[Line]) -> None:
        live, self._live = self._live, None
        if live:
            live.stop()
        if lines:
            self.say(lines)


class Notebook:
    height = 14

    def __init__(self) -> None:
        self._handle: DisplayHandle | None = None
        self._drawn: list[Line] = []

    def draw(self, lines: list[Line]) -> None:
        from IPython.display import display

        if lines != self._drawn:
            self._drawn, bundle = lines, {"text/html": as_html(lines), "text/plain": as_text(lines)}
            if self._handle:
                self._handle.update(bundle, raw=True)
            else:
                self._handle = display(bundle, raw=True, display_id=True)

    def say(self, lines: list[Line]) -> None:
        print(as_text(lines), file=sys.stderr, flush=True)

    def close(self, lines: list[Line]) -> None:
        self.draw(lines)
        self._handle, self._drawn = None, []
