"""The driver's code and settings, as a slot needs them."""

from msgspec import Struct, field

from teamster.values import log_levels, overrides


class DriverImport(Struct):
    """What the driver's import of a module started with."""

    variables: dict[bytes, bytes | None]
    """Those that differed from the snapshot's."""
    argv: list[bytes]
    directory: bytes
    files: dict[bytes, bytes | None]
    """The content of each small file that it read, or None for one that it did not find."""


class Snapshot(Struct):
    """Its variables and files may be secret, so it is never logged, nor written to the run's folder."""

    directory: str
    path: list[str]
    modules: dict[str, tuple[str, bytes]]
    """The file and source of each project module, by name."""
    namespaces: dict[str, list[str]]
    """The folders of those of their packages that have no file."""
    initializer: bytes | None
    imports: dict[str, DriverImport]
    variables: dict[bytes, bytes]
    parameters: overrides.DriverParameters = field(default_factory=overrides.state.for_slots)
    log_levels: dict[str, int] = field(default_factory=log_levels.current)
