"""Lines with a little style, and how they are written for a file, a terminal and a notebook."""

import os
import time
from typing import IO, Literal

Style = Literal["", "bold", "dim", "red", "green", "yellow", "cyan"]
Line = list[tuple[str, Style]]

_ANSI = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_CSS = {
    "bold": "font-weight:bold",
    "dim": "opacity:.6",
    "red": "color:#e5484d",
    "green": "color:#30a46c",
    "yellow": "color:#c77c02",
    "cyan": "color:#0090c0",
}
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


def harmless(text: str) -> str:
    """Escape control characters, so that names and errors from the user's code cannot control the terminal."""
    return text.translate(_CONTROLS)


def is_terminal(stream: IO[str] | None) -> bool:
    return stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"


def wants_colour(stream: IO[str] | None) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def as_text(lines: list[Line], colour: bool = False) -> str:
    def span(text: str, style: Style) -> str:
        return f"\x1b[{_ANSI[style]}m{harmless(text)}\x1b[0m" if colour and style and text else harmless(text)

    return "\n".join("".join(span(*part) for part in line).rstrip() for line in lines)


def as_html(lines: list[Line]) -> str:
    from html import escape

    def span(text: str, style: Style) -> str:
        return f'<span style="{_CSS[style]}">{escape(text)}</span>' if style else escape(text)

    body = "\n".join("".join(span(*part) for part in line) for line in lines)
    return f'<pre style="line-height:1.4;white-space:pre;overflow-x:auto">{body}</pre>'


def joined(parts: Line) -> Line:
    line: Line = []
    for part in parts:
        line += [(", ", ""), part] if line else [part]
    return line


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."


def first_line(text: str) -> str:
    return shortened(text.strip().partition("\n")[0], 300)


def a_few(names: list[str], most: int = 3) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))
