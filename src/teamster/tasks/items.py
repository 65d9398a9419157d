"""Saying which item of a `map` an error comes from."""

import io
import pickle
import reprlib
from contextlib import suppress
from typing import Any

from msgspec.msgpack import Ext

from teamster.values import wire

NOT_KEPT = Ext(wire.IN_BLOB, b"")
"""Stands for the row of a call whose arguments are no longer known."""


class _PlainUnpickler(pickle.Unpickler):
    """Loads built-in values and paths. A copy of anything else could run the user's code, such as a `__del__`."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] != "pathlib":
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


def name_item(error: BaseException, function: str, position: int, row: Any) -> None:
    """Add a note with the item's position, and with its value if that is plain. `row` is as `values.wire` has it."""
    note = f"This came from item {position} of the map"
    if (args := _arguments_in(row)) is not None:
        short = reprlib.Repr()
        short.maxstring = short.maxother = 120
        short.maxdict = short.maxlist = short.maxtuple = 10
        short.maxlevel = 3
        note += f": {function}({', '.join(map(short.repr, args))})"
    with suppress(Exception):  # some exceptions are frozen
        error.add_note(note)


def _arguments_in(row: Any) -> tuple[Any, ...] | None:
    if type(row) is not Ext:
        return row if type(row) is tuple else (row,)
    if row.code == wire.PICKLED:
        with suppress(pickle.UnpicklingError):
            return tuple(_PlainUnpickler(io.BytesIO(row.data)).load()[0])
    return None
