"""From the arguments for the scheduler and the site to a cluster's settings."""

import os
import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from teamster.dask_compat.worker_names import WorkerNames
from teamster.engine.options import ConfigWithDask, DaskOptions
from teamster.jobqueue.settings import Settings, blaming, line, warn
from teamster.jobqueue.systems import System
from teamster.model import fields
from teamster.model.config import DEFAULT_DIRECTORY, load_config
from teamster.model.errors import ConfigError
from teamster.model.routing import DEFAULT_POOL

CLUSTER_DEFAULTS = dict.fromkeys(["interface", "protocol", "security", "scheduler_options", "shared_temp_directory"])
_PASSED_ON = (
    *("allowed_failures", "worker_ttl", "idle_timeout", "scheduler_file", "preload", "preload_argv", "validate"),
    *("plugins", "services", "service_kwargs", "http_prefix", "transition_counter_max"),
)
_ADDRESS = re.compile(r"(?:\w+://)?(?:\[([^\]]*)\]|([^:]*))(?::(\d{1,5}))?")


def config_for(settings: Settings, system: System, worker_interface: str | None, names: WorkerNames) -> ConfigWithDask:
    """A `teamster.toml` still gives what is true of the site, but not its pools or what it says of tasks."""
    options = settings.get("scheduler_options", fields.table) or {}
    checks: dict[str, fields.Check] = dict.fromkeys(_PASSED_ON, lambda value: value)
    checks |= {
        "host": _address,
        "dashboard_address": _address,
        "contact_address": _address,
        "port": _port,
        "interface": line,
    }
    checks |= {"dashboard": _flag, "jupyter": _check_jupyter, "protocol": check_protocol, "security": _check_security}
    options = {str(name).replace("-", "_"): value for name, value in options.items()}
    options = fields.checked(options, checks, "scheduler_options")
    settings.get("protocol", check_protocol)
    settings.get("security", _check_security)

    interface = settings.get("interface", line)
    host, port = options.get("host", ("", None))
    port = options.get("port", port or 0)
    dashboard = options.get("dashboard", True if "dashboard_address" in options else None)
    if dashboard and not find_spec("bokeh"):
        warn("there is no dashboard, since Bokeh is not installed; `pip install bokeh` adds it")
        dashboard = False
    shared = settings.get("shared_temp_directory", line)
    arguments = {
        "backend": system.backend,
        "host": None if host in ("", "0.0.0.0", "::") else host,
        "interface": options.get("interface", None if "host" in options else interface) or None,
        "dashboard": dashboard,
        "directory": os.path.join(shared, DEFAULT_DIRECTORY) if shared else None,
    }
    config = load_config(Path.cwd(), arguments, "scheduler_options")
    site = _site(settings, system, dict(config.site))
    if worker_interface or interface:
        site["worker_interface"] = worker_interface or interface
    scheduler = {name: options[name] for name in _PASSED_ON if name in options}
    scheduler["more_plugins"] = [names, *scheduler.pop("plugins", ())]
    scheduler["forwarded_address"] = _contact_address(options.get("contact_address"), port)
    dask = DaskOptions(
        port=port,
        dashboard_port=options.get("dashboard_address", ("", None))[1],
        main_pool=DEFAULT_POOL,
        scheduler=scheduler,
    )
    config = replace(config, site=site, pools={}, defaults={}, initializer=None, keep=0.0)
    return ConfigWithDask(**vars(config), dask=dask)


def _site(settings: Settings, system: System, site: dict[str, Any]) -> dict[str, Any]:
    if system.backend == "sge":
        site["memory_per"] = "none"
    if settings.get("use_stdin", _flag) is False:
        site["script_on"] = "argument"
    for argument, command in (("submit_command_extra", "condor_submit"), ("cancel_command_extra", "condor_rm")):
        if extra := settings.texts(argument):
            site["commands"] = {**site.get("commands", {}), command: [command, *extra]}
    return site


def _address(value: object) -> tuple[str, int | None]:
    text = line(value)
    if text.isdecimal():
        return "", _port(int(text))
    if not (match := _ADDRESS.fullmatch(text)):
        raise ConfigError(f"{value!r} is not an address; write it like 'login1', 'login1:8786' or ':8786'")
    with blaming("its port"):
        return match[1] or match[2] or "", _port(int(match[3])) if match[3] else None


def _contact_address(address: tuple[str, int | None] | None, own_port: int) -> str | None:
    if address is None:
        return None
    host, port = address
    if not (host and (port or own_port)):
        raise ConfigError("scheduler_options: contact_address needs a host and a port; write it like 'login1:8786'")
    return f"tls://[{host}]:{port or own_port}" if ":" in host else f"tls://{host}:{port or own_port}"


def _flag(value: object) -> bool:
    return fields.flag(bool(value) if value in (0, 1) else value)


def _check_jupyter(value: object) -> None:
    if value:
        raise ConfigError("anybody on this machine could run code through it; start Jupyter yourself")


def _port(value: object) -> int:
    if (port := fields.at_least(0)(int(value) if isinstance(value, str) and value.isdecimal() else value)) > 65535:
        raise ConfigError(f"{port} is too large; the most is 65535")
    return port


def check_protocol(value: object) -> None:
    protocol = line(value).removesuffix("://")
    if protocol not in ("", "tcp", "tls"):
        raise ConfigError(f"{value!r} is not offered, since Teamster always uses TLS; for InfiniBand, set interface")
    if protocol == "tcp":
        warn("Teamster always uses TLS, also with protocol='tcp'")


def _check_security(value: object) -> None:
    if not isinstance(value, bool):
        raise ConfigError("Teamster makes its own keys for each run; leave it out, and give clients `cluster.security`")
