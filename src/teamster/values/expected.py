"""What a fingerprint assumes about the modules that a slot imports."""

from msgspec import Struct
from xxhash import xxh3_128_digest

EVERY_MODULE = "*"
VARIABLE = "$"
"""Starts the name of an environment variable."""


class ImportValue(Struct, frozen=True, array_like=True, order=True):
    """A value that a fingerprint counted as the driver saw it. A slot must come to the same digest."""

    module: str
    name: str
    steps: tuple[str, ...]
    """The keys and attributes that lead to the entry which counted."""
    digest: bytes
    may_be_initialized: bool = False
    """Whether an initializer may have good reason to change it."""
    loaders: tuple[str, ...] = ()
    """The module's functions that have filled it on first use in the driver."""
    keys_looked_up: tuple[str | int, ...] = ()
    """Of a `defaultdict`, the keys that the driver may have added by looking them up."""


def variable_digest(value: str | None) -> bytes:
    return b"" if value is None else xxh3_128_digest(value.encode(errors="surrogatepass"))


class Expectations(Struct, frozen=True, array_like=True):
    values: frozenset[ImportValue] = frozenset()
    unproven: frozenset[str] = frozenset()
    """Modules whose values a slot cannot compare with the driver's. The files that their imports read count instead."""

    def __or__(self, other: "Expectations") -> "Expectations":
        return Expectations(self.values | other.values, self.unproven | other.unproven)
