"""The batch systems. Each is commands, parsers and a template behind `base.Backend`."""

from importlib import import_module
from typing import cast

from teamster.backends.base import Backend
from teamster.model.config import Config
from teamster.model.errors import ConfigError
from teamster.model.fields import suggest

ENTRY_POINTS = "teamster.backends"
_BUILT_IN = {
    "local": "local:Local",
    "allocation": "allocation:Allocation",
    "slurm": "slurm:Slurm",
    "sge": "sge:GridEngine",
    "pbs": "pbs:Pbs",
    "lsf": "lsf:Lsf",
    "htcondor": "htcondor:HTCondor",
}


def backend_class(name: str, where: str = "backend") -> type[Backend]:
    """A built-in backend, or one that an installed package offers through an entry point."""
    if name in _BUILT_IN:
        module, attribute = _BUILT_IN[name].split(":")
        return cast(type[Backend], getattr(import_module(f"teamster.backends.{module}"), attribute))
    from importlib.metadata import entry_points

    offered = entry_points(group=ENTRY_POINTS)
    if name not in offered.names:
        raise ConfigError(f"{where}: {name!r} is not a known backend; {suggest(name, {*_BUILT_IN, *offered.names})}")
    return cast(type[Backend], offered[name].load())


def open_backend(config: Config) -> Backend:
    backend = backend_class(config.backend, f"{config.origins.get('backend', 'Cluster()')}: backend")
    return backend(config.site, config.submit_via, f"{config.origins.get('site', 'Cluster()')}: [site]")
