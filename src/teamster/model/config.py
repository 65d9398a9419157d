"""A cluster's settings, from `teamster.toml`, the environment and arguments."""

import os
import re
import stat
import tomllib
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from teamster.model import fields
from teamster.model.errors import ConfigError, TeamsterWarning
from teamster.model.initializer import check_initializer
from teamster.model.pool import POOL_CHECKS, Pool, read_pool
from teamster.model.resources import RESOURCE_CHECKS, Request, check_request, layered
from teamster.model.software import container_settings_for_this_machine, image_url
from teamster.model.units import format_memory, parse_time

CONFIG_NAME = "teamster.toml"
DEFAULT_DIRECTORY = ".teamster"
DEFAULT_PIPELINE = "pipeline.py"
LARGEST_CONFIG = 2**20


TARGET_DEFAULT_CHECKS: dict[str, fields.Check] = {"untracked": fields.several(fields.text)}
CLUSTER_CHECKS: dict[str, fields.Check] = {
    "backend": lambda value: fields.line(value).lower(),
    "pools": fields.table,
    "defaults": fields.table,
    "max_jobs": fields.at_least(1),
    "limits": fields.tags,
    "host": fields.several(fields.line),
    "interface": fields.line,
    "directory": fields.text,
    "keep": lambda value: float(parse_time(value)),
    "site": fields.table,
    "submit_via": fields.line,
    "initializer": lambda value: check_initializer(value).function,
    "dashboard": fields.flag,
    "software_cache": fields.text,
}
_RUN_CHECKS: dict[str, fields.Check] = {"driver": fields.table, "notify": fields.text}
"""Keys that only `teamster.toml` has."""
_DRIVER_KEYS = (
    *("queue", "account", "cores", "memory", "gpus", "walltime"),
    *("setup", "env", "python", "options", "skip_options", "job_name", "template"),
)
_PATH_VARIABLE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)\}|\$)", re.ASCII)
_VARIABLES = {"TEAMSTER_BACKEND": "backend", "TEAMSTER_HOST": "host", "TEAMSTER_SOFTWARE_CACHE": "software_cache"}


@dataclass(frozen=True)
class Config:
    """Checked settings. `site` is left for the backend to check, since each has keys of its own."""

    base: Path
    """The folder of the pipeline or script, where the search for `teamster.toml` began."""
    directory: Path
    """Holds the store and the run folders."""
    file: Path | None = None
    backend: str = "local"
    pools: Mapping[str, Pool] = field(default_factory=dict)
    defaults: Request = field(default_factory=dict)
    target_defaults: Mapping[str, Any] = field(default_factory=dict)
    """The keys of `[defaults]` that only targets take."""
    max_jobs: int | None = None
    limits: Mapping[str, float] = field(default_factory=dict)
    """The tags that are counted over the whole cluster."""
    host: tuple[str, ...] = ()
    interface: str | None = None
    keep: float = 0.0
    site: Mapping[str, Any] = field(default_factory=dict)
    submit_via: str | None = None
    initializer: Callable[[], object] | str | None = None
    dashboard: bool = False
    driver: Pool | None = None
    """The job that holds a detached run's driver."""
    notify: str | None = None
    software_cache: Path | None = None
    """Holds the conda environments that were built, and the images that were pulled."""
    origins: Mapping[str, str] = field(default_factory=dict)
    """Where each key was set, for messages."""


def find_config(folder: Path) -> Path | None:
    return next((path for above in (folder, *folder.parents) if (path := above / CONFIG_NAME).is_file()), None)


def load_config(base: Path, arguments: Mapping[str, Any] | None = None, where: str = "Cluster()") -> Config:
    """Arguments win over the environment, and that over the nearest file at or above `base`."""
    base = base.absolute()
    file = find_config(base)
    layers = [(str(file), file.parent, _read_file(file))] if file else []
    layers += [(name, base, {key: os.environ[name]}) for name, key in _VARIABLES.items() if os.environ.get(name)]
    layers.append((where, Path.cwd(), dict(arguments or {})))

    settings: dict[str, Any] = {"directory": base / DEFAULT_DIRECTORY}
    origins: dict[str, str] = {}
    meant_for: dict[str, str | None] = {}
    for origin, folder, values in layers:
        layer = _check_layer(values, origin, folder)
        if "defaults" in layer:
            layer["defaults"] = layered(settings.get("defaults", {}), layer["defaults"])
            layer["target_defaults"] = settings.get("target_defaults", {}) | layer["target_defaults"]
        if "limits" in layer:
            layer["limits"] = settings.get("limits", {}) | layer["limits"]
        settings |= layer
        origins |= dict.fromkeys(layer, origin)
        meant_for |= dict.fromkeys(layer.keys() & {"site", "submit_via", "driver"}, settings.get("backend"))
    for key, backend in meant_for.items():
        if backend not in (None, settings.get("backend")):  # it describes a batch system that has been overridden
            dropped = settings.pop(key)
            if key == "site" and (kept := container_settings_for_this_machine(dropped)):
                settings[key] = kept
    for folder in (base, settings["directory"]):
        if re.search(r"[\n\ud800-\udfff]", str(folder)):  # Dask cannot read keys from there, nor a message name it
            raise ConfigError(f"the path {str(folder)!a} holds a line break or is not UTF-8; rename that folder")
    return Config(base=base, file=file, origins=origins, **settings)


def _check_layer(values: Mapping[str, Any], origin: str, folder: Path) -> dict[str, Any]:
    for key in values.keys() - {*CLUSTER_CHECKS, *_RUN_CHECKS, "pool"}:  # "pool" is more likely a typo of "pools"
        homes = {"a pool, under `pools`": POOL_CHECKS, "tasks, under `defaults`": RESOURCE_CHECKS}
        if fitting := [home for home, checks in homes.items() if key in checks]:
            raise ConfigError(f"{origin}: unknown key {key!r} at the top level; set it for {', or for '.join(fitting)}")
    layer = fields.checked(values, CLUSTER_CHECKS | _RUN_CHECKS, origin)
    if "driver" in layer:
        layer["driver"] = anchored(_driver_pool(layer["driver"], f"{origin}: [driver]"), folder)
    if "defaults" in layer:
        given, where = layer["defaults"], f"{origin}: [defaults]"
        for_targets = {key: given.pop(key) for key in TARGET_DEFAULT_CHECKS if key in given}
        layer["target_defaults"] = fields.checked(for_targets, TARGET_DEFAULT_CHECKS, where)
        layer["defaults"] = _with_software_anchored(check_request(given, where), folder, where)
    if "software_cache" in layer:
        layer["software_cache"] = folder / expand_path(values["software_cache"], f"{origin}: software_cache")
    if "directory" in layer:
        layer["directory"] = _directory(values["directory"], folder, f"{origin}: directory")
    if "pools" in layer:
        layer["pools"] = {
            name: anchored(read_pool(name, pool, f"{origin}: [pools.{name}]"), folder)
            for name, pool in layer["pools"].items()
        }
    return layer


def _with_software_anchored(defaults: Request, folder: Path, where: str) -> Request:
    """Paths start from the folder of the settings. A URL, and an interpreter's bare name, are no paths."""
    paths = {key: defaults[key] for key in ("conda", "container", "python") if defaults.get(key)}
    if image_url(paths.get("container", "")):
        del paths["container"]
    if "python" in paths and "/" not in str(paths["python"]) and not (folder / paths["python"] / "pyvenv.cfg").exists():
        del paths["python"]
    return {**defaults, **{key: folder / expand_path(path, f"{where}: {key}") for key, path in paths.items()}}


def _driver_pool(settings: Mapping[str, Any], where: str) -> Pool:
    for key in settings:
        if key in POOL_CHECKS and key not in _DRIVER_KEYS:
            raise ConfigError(f"{where}: {key} has no meaning for the driver's one job; remove it")
    return read_pool("job", settings, where)


def _directory(given: str | os.PathLike[str], folder: Path, where: str) -> Path:
    # Release 0.1.0 took `$SCRATCH` for the name of a folder, and the results that it put there still count.
    literal = folder / given
    if isinstance(given, str) and "$" in given and os.path.exists(literal / "store" / "format.json"):
        warnings.warn(
            f"{where}: a store exists in a folder that is literally named {literal}, so it is used and the variable "
            "is not expanded. To use the expanded path, move that folder there",
            TeamsterWarning,
            stacklevel=1,
        )
        return literal
    return folder / expand_path(given, where)


def absolute_folder(path: str | os.PathLike[str], where: str) -> Path:
    """A folder that the user named. One that exists under that very name is not expanded."""
    return Path(os.path.abspath(path if os.path.isdir(path) else expand_path(path, where)))


def folders_to_search(root: str | os.PathLike[str] | None, script: Path | None, where: str) -> list[Path]:
    """Where a project may be: in `root` if that is given, or else beside the script, here or above."""
    if root is not None:
        return [absolute_folder(root, where)]
    folders = [Path.cwd(), *Path.cwd().parents]
    return [script.parent, *folders] if script else folders


def expand_path(path: str | os.PathLike[str], where: str) -> str:
    """Fill in `~`, `$NAME` and `${NAME}` from this process's environment. `$$` is a dollar sign.

    In a `Path` only `~` is filled in: a program may have found it on the disk, dollar signs and all.
    """
    if not isinstance(path, str):
        return os.path.expanduser(path)

    def value_of(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name is None:
            return "$"
        if not os.environ.get(name):
            raise ConfigError(
                f"{where}: {path!r} uses the variable {name}, which is not set or is empty. "
                "Set it, write the path out, or write $$ for a dollar sign"
            )
        return os.environ[name]

    if re.search(r"\$[{(]", _PATH_VARIABLE.sub("", path)):
        raise ConfigError(f"{where}: {path!r} needs a shell, and none reads it; use only $NAME and ${{NAME}}")
    start, slash, rest = path.partition("/")
    if not start.startswith("~"):
        return _PATH_VARIABLE.sub(value_of, path)
    home = os.path.expanduser(start)
    if home == start:
        raise ConfigError(f"{where}: there is no home folder {start!r}; for a folder of that name, write ./{start}")
    return home + slash + _PATH_VARIABLE.sub(value_of, rest)


def anchored(pool: Pool, folder: Path) -> Pool:
    """Replace the name of a pool's template file by its text. A template given as text starts with `#!`."""
    if pool.template is not None and not pool.template.startswith("#!"):
        pool.template = _read_text(folder / expand_path(pool.template, "a pool's template"))
    if pool.python is not None:
        pool.python = expand_path(pool.python, "a pool's python")
    return pool


def _read_file(file: Path) -> dict[str, Any]:
    content = _read_text(file)
    try:
        return tomllib.loads(content)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        quoted = content.split("\n")[int(place[1]) - 1].strip()[:200] if place else ""
        raise ConfigError(
            f"{file}: {error}" + (f" in `{quoted}`" if quoted else "") + '. Write each setting once, as key = "value", '
            "with straight quotes around text, sizes and times"
        ) from None
    except ValueError:
        raise ConfigError(f"{file} holds a number with too many digits; write a smaller one") from None


def _read_text(file: Path) -> str:
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ConfigError(f"{file} cannot be read, since it is a folder, a device or a pipe; name a plain file")
        if status.st_size > LARGEST_CONFIG:
            raise ConfigError(f"{file} is larger than {format_memory(LARGEST_CONFIG)}; is it the right file?")
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8 (byte {error.start}); save it with that encoding") from None
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}") from None
