"""Formats tracebacks. Calls often fail in one place, and finding its lines and columns costs more than they do."""

import traceback
from types import TracebackType
from typing import Any

_MAX_REMEMBERED = 256


class _FormattedStack(traceback.StackSummary):
    text = ""

    def format(self, **_: Any) -> list[str]:
        return [self.text]


_stacks: dict[tuple[object, ...], _FormattedStack] = {}


def format_error(error: BaseException, frames: TracebackType | None) -> str:
    """The text of `traceback.format_exception`, with `frames` in place of the error's own."""
    whole = traceback.TracebackException(type(error), error, frames, limit=0, compact=True)
    waiting = [(whole, error, frames)]
    while waiting:
        part, raised, its_frames = waiting.pop()
        part.stack = _stack_of(its_frames)
        related = [(part.__cause__, raised.__cause__), (part.__context__, raised.__context__)]
        if isinstance(raised, BaseExceptionGroup):
            related += zip(part.exceptions or (), raised.exceptions, strict=False)
        for its_part, other in related:
            if its_part is not None and other is not None:
                waiting.append((its_part, other, other.__traceback__))
    return "".join(whole.format())


def _stack_of(frames: TracebackType | None) -> _FormattedStack:
    places, entry = [], frames
    while entry:
        code = entry.tb_frame.f_code
        places.append((code.co_filename, code, entry.tb_lineno, entry.tb_lasti))
        entry = entry.tb_next
    if (stack := _stacks.get(key := tuple(places))) is None:
        if len(_stacks) >= _MAX_REMEMBERED:
            _stacks.clear()
        summary = traceback.extract_tb(frames)
        stack = _FormattedStack(summary)
        stack.text = "".join(summary.format())
        _stacks[key] = stack
    return stack
