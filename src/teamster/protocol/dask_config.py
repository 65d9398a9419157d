"""What the driver's program has set with `dask.config.set`, on its way to the workers.

Workers read Dask's YAML files and variables for themselves.
"""

import os
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from teamster.journal.folder import RunFolder

KeyPath = tuple[str, ...]
_DRIVER_ONLY = [("annotations",), ("jobqueue",), ("scheduler",), ("distributed", "client", "security-loader")]
_UNSET = "<unset>"


class DaskSetting(NamedTuple):
    pickled: bytes
    from_variable: object
    """What a `DASK_` variable said on the driver. If a job's says otherwise, its pool has set it, and that wins."""


def set_in_code() -> dict[KeyPath, DaskSetting]:
    """The settings that come from neither Dask's defaults, its files nor its variables. Dask is not imported for it."""
    if "dask.config" not in sys.modules:
        return {}
    import dask

    from_files: dict[str, Any] = {}
    dask.config.refresh(from_files, env={})
    from_variables = dask.config.collect_env()
    found = {}
    for path, value in _leaves(dask.config.config, from_files):
        from_variable = _look_up(from_variables, path)
        with suppress(Exception):  # what cannot be compared or pickled, such as a thread pool, is for the driver
            if value != _look_up(from_files, path) and value != from_variable:
                found[path] = DaskSetting(pickle.dumps(value), from_variable)
    return found


def save(folder: RunFolder, settings: dict[KeyPath, DaskSetting]) -> None:
    """Only the user can read the file, since a setting may be a password."""
    if settings:
        with open(os.open(_file(folder), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            pickle.dump(settings, file)


def inherit(folder: RunFolder) -> None:
    """In a worker: take over what the driver saved."""
    import dask

    try:
        settings: dict[KeyPath, DaskSetting] = pickle.loads(_file(folder).read_bytes())
    except FileNotFoundError:
        return
    from_variables = dask.config.collect_env()
    for path, setting in settings.items():
        if _look_up(from_variables, path) not in (setting.from_variable, _UNSET):
            continue
        try:
            value = pickle.loads(setting.pickled)
        except Exception as error:
            print(f"teamster: Dask's setting {'.'.join(path)} cannot be loaded here: {error!r}", file=sys.stderr)
            continue
        for key in reversed(path):
            value = {key: value}
        dask.config.update(dask.config.config, value)


def _leaves(config: Mapping[str, Any], usual: object, above: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    usual = usual if isinstance(usual, Mapping) else {}
    entries = dict(config)
    if above[-2:] == ("nanny", "pre-spawn-environ"):  # to Dask, None means that a variable is left alone
        entries = dict.fromkeys(usual) | entries
    for key, value in entries.items():
        path = (*above, key)
        if path in _DRIVER_ONLY:
            continue
        if isinstance(value, dict):
            yield from _leaves(value, usual.get(key), path)
        else:
            yield path, value


def _look_up(config: Any, path: KeyPath) -> Any:
    from dask.config import canonical_name

    for key in path:
        if not isinstance(config, dict) or (key := canonical_name(key, config)) not in config:
            return _UNSET
        config = config[key]
    return config


def _file(folder: RunFolder) -> Path:
    return folder.path / "dask-config.pickle"
