"""Printing for programs and for people."""

import sys

import msgspec

from teamster.display.text import Line, as_text, wants_colour


def print_json(value: object, one_line: bool = False) -> None:
    encoded = msgspec.json.encode(value)
    sys.stdout.flush()
    sys.stdout.buffer.write((encoded if one_line else msgspec.json.format(encoded)) + b"\n")
    sys.stdout.buffer.flush()


def print_lines(lines: list[Line]) -> None:
    print(as_text(lines, wants_colour(sys.stdout)), flush=True)


def remark(text: str) -> None:
    """On standard error, so that it stays out of a pipe."""
    print(as_text([[(f"teamster: {text}", "dim")]], wants_colour(sys.stderr)), file=sys.stderr, flush=True)
