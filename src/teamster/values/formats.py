"""How a value becomes a file, and back."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

from teamster.model import fields
from teamster.model.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Format:
    """A way to store a target's value. The code of both functions is part of the target's fingerprint.

    Args:
        write: Called as `write(value, file)`, with a binary file that is open for writing.
        read: Called as `read(file)`, with a binary file that is open for reading. It returns the value.

    Example:
        text = tm.Format(write=lambda value, file: file.write(value.encode()), read=lambda file: file.read().decode())
        pipeline.add("greeting", str, "hello").using(format=text)
    """

    write: Callable[[Any, IO[bytes]], object]
    read: Callable[[IO[bytes]], Any]

    def __post_init__(self) -> None:
        if not (callable(self.write) and callable(self.read)):
            raise ConfigError("tm.Format needs two functions: write(value, file) and read(file)")


def _write_json(value: object, file: IO[bytes]) -> None:
    file.write(json.dumps(value).encode())


def _write_npy(value: Any, file: IO[bytes]) -> None:
    import numpy

    if type(value) is not numpy.ndarray:
        raise TypeError("it holds plain NumPy arrays only")
    numpy.save(file, value, allow_pickle=False)


def _read_npy(file: IO[bytes]) -> Any:
    import numpy

    return numpy.load(file, allow_pickle=False)


def _write_parquet(value: Any, file: IO[bytes]) -> None:
    if not hasattr(value, "to_parquet"):
        raise TypeError("it holds pandas data frames only")
    value.to_parquet(file)


def _read_parquet(file: IO[bytes]) -> Any:
    import pandas

    return pandas.read_parquet(file)


PICKLE = "pickle"
"""The default. The store has a pickler of its own for it."""

# STORED SPELLINGS: these names are in records and in fingerprints.
NAMED_FORMATS = {
    "json": Format(write=_write_json, read=json.load),
    "npy": Format(write=_write_npy, read=_read_npy),
    "parquet": Format(write=_write_parquet, read=_read_parquet),
}


def check_format(value: object) -> str | Format:
    if isinstance(value, Format):
        return value
    if not isinstance(value, str):
        raise ConfigError(f"{value!r} is not a format; give a name, or tm.Format(write=..., read=...)")
    return fields.one_of(PICKLE, *NAMED_FORMATS)(value)
