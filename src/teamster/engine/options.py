"""Settings of Dask's that only `teamster.jobqueue` gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from teamster.model.config import Config


@dataclass(frozen=True)
class DaskOptions:
    port: int = 0
    dashboard_port: int | None = None
    main_pool: str | None = None
    """Takes the tasks that ask for no resources, whatever it costs or offers."""
    scheduler: Mapping[str, Any] = field(default_factory=dict)
    """Further arguments of `BaseScheduler`."""
    lifetimes: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By pool: after how long a job is replaced, and by how much that varies."""
    to_retire: set[str] = field(default_factory=set)
    """The addresses of workers whose jobs the user has asked to end."""
    haste: dict[str, float] = field(default_factory=dict)
    """By pool: how many times the usual number of jobs the same work calls for."""


@dataclass(frozen=True)
class ConfigWithDask(Config):
    dask: DaskOptions = field(default_factory=DaskOptions)


def dask_options(config: Config) -> DaskOptions:
    return config.dask if isinstance(config, ConfigWithDask) else DaskOptions()
