"""A task's own software: what users write, and what a job is told once the driver has made it ready."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from teamster.model import fields
from teamster.model.errors import ConfigError

Variables = tuple[tuple[str, str], ...]
RUNTIMES = ("apptainer", "singularity", "podman", "docker")


def _place(value: object) -> object:
    """A `Path` stays one, since only text has its variables filled in. False turns off what a default has set."""
    if value is False:
        return ""
    line = fields.line(value)
    return line if isinstance(value, str) else Path(line)


def _modules(value: object) -> tuple[str, ...]:
    names = tuple(name for line in fields.several(fields.line)(value) for name in line.split())
    for name in names:
        if name.startswith("-") or name == "module":
            raise ConfigError(f'{name!r} cannot name a module; write only names, such as ["gcc/12", "samtools"]')
    return names


def _variables(value: object) -> Variables:
    if isinstance(value, tuple) and all(isinstance(pair, tuple) for pair in value):  # checked before
        value = dict(value)
    # The usual messages quote the value, which may be secret here.
    if not isinstance(value, Mapping):
        raise ConfigError('write a table of names and values, such as {"LC_ALL": "C"}')
    for name, given in value.items():
        if "=" in str(name):
            raise ConfigError(f"a name holds `=` after {str(name).partition('=')[0]!r}; give the value separately")
        try:
            fields.environment({"NAME": given})
        except ConfigError:
            raise ConfigError(f"the value of {name} must be a number, a path, or text without NUL") from None
    return tuple(sorted(fields.environment(value).items()))


SOFTWARE_CHECKS: dict[str, fields.Check] = {
    "conda": _place,
    "container": _place,
    "modules": _modules,
    "env": _variables,
    "python": _place,
}


def _words(value: object) -> tuple[str, ...]:
    """A list of words, or text that is split as the shell would."""
    if isinstance(value, list | tuple):
        return tuple(map(fields.line, value))
    try:
        return tuple(shlex.split(fields.line(value)))
    except ValueError as error:
        raise ConfigError(f"{value!r} cannot be split into words: {error}") from None


def _runtime(value: object) -> tuple[str, ...]:
    words = _words(value)
    if not words or not os.path.basename(words[0]).startswith(RUNTIMES):
        raise ConfigError(f"{value!r} is not a container runtime; write the name or path of {', '.join(RUNTIMES)}")
    return words


def _options(value: object) -> tuple[str, ...]:
    return tuple(word for line in fields.several(fields.line)(value) for word in _words(line))


SITE_CHECKS: dict[str, fields.Check] = {
    "container_runtime": _runtime,
    "container_options": _options,
    "check_modules": fields.flag,
}


def container_settings_for_this_machine(site: Mapping[str, Any]) -> dict[str, Any]:
    """Those of another backend's `[site]`. They hold on its login node, but not on a laptop with another runtime."""
    given = {key: site[key] for key in ("container_runtime", "container_options") if key in site}
    runtime = fields.checked(given, SITE_CHECKS, "[site]").get("container_runtime")
    if runtime and not shutil.which(os.path.expanduser(os.path.expandvars(runtime[0]))):
        return {}
    return given


class SoftwareRequest(NamedTuple):
    """The software keys of a request, as the user wrote them."""

    conda: str | Path = ""
    container: str | Path = ""
    modules: tuple[str, ...] = ()
    env: Variables = ()
    python: str | Path = ""


def software_in(request: Mapping[str, Any]) -> SoftwareRequest | None:
    """None if the request asks for no software."""
    given = {key: request[key] for key in SOFTWARE_CHECKS if request.get(key)}
    return SoftwareRequest(**given) if given else None


def image_url(container: str | Path) -> str | None:
    """None if it is a path. A name with a tag, such as `ubuntu:24.04`, is in a Docker registry."""
    if not isinstance(container, str):
        return None
    if re.match(r"[a-z][a-z0-9+-]*://|(docker|oci)-(archive|daemon):", container):
        return container
    if re.fullmatch(r"[a-z0-9][\w./:-]*[:@][\w.:-]+", container) and not container.endswith((".sif", ".simg", ".tar")):
        return f"docker://{container}"
    return None


@dataclass(frozen=True, slots=True)
class Container:
    """An image, and how to run it."""

    image: str
    """An absolute path, or the id that Podman or Docker has for it."""
    runtime: tuple[str, ...]
    options: tuple[str, ...] = ()
    binds: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Software:
    """Software that is ready to use. Its variables may be secret, so it is never logged or stored."""

    conda: str = ""
    """The folder of the environment."""
    container: Container | None = None
    modules: tuple[str, ...] = ()
    env: Variables = field(default=(), repr=False)
    python: str = ""
    stamps: tuple[tuple[str, str], ...] = ()
    """For a target: the paths that its fingerprint was made from, each with its `stamp_of` at that time."""
    digest: str = ""
    """For a target: that of its content. A slot that has imported an earlier content is then not used again."""
