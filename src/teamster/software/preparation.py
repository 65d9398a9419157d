"""Making software ready on the driver: building, pulling, checking, and finding out what it consists of."""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from teamster.model.config import Config, expand_path
from teamster.model.errors import ConfigError
from teamster.model.fields import checked
from teamster.model.software import SITE_CHECKS, Container, Software, SoftwareRequest, image_url
from teamster.software import packages, scripts
from teamster.software.cache import Say, default_cache
from teamster.software.conda import EnvironmentFile
from teamster.software.containers import binds_for, find_runtime, means_the_host
from teamster.software.images import Images, archive_in, image_digest
from teamster.software.interpreter import DESCRIBE, python_command
from teamster.software.programs import output_of


@dataclass
class Contents:
    """What decides the results of some software, apart from its modules and the task's variables."""

    packages: dict[str, str] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    """Those that the conda environment sets."""
    image_digest: str = ""
    interpreter: str = ""
    stamps: dict[str, str] = field(default_factory=dict)
    unknown: str = ""
    """Why a part of this is not known yet."""


class Preparation:
    """One request for software. It owns what has been found out about that, and blocks the thread that asks.

    Every method raises `ConfigError` if something is missing or cannot be made.
    """

    def __init__(self, request: SoftwareRequest, root: Path, config: Config, say: Say) -> None:
        """Relative paths start from `root`."""
        self.request = request
        self._root, self._config, self._say = root, config, say
        self._cache = config.software_cache or default_cache()
        given = {key: value for key, value in config.site.items() if key in SITE_CHECKS}
        self._site = checked(given, SITE_CHECKS, "[site]")

    @cached_property
    def software(self) -> Software:
        """What a job needs. It has been tried here, as far as this machine can tell about the nodes."""
        software = replace(self._on_host, conda=self._prefix, python=self._python)
        can_be_tried = self._host_variables is not None
        if self.request.container:
            binds = binds_for([str(self._root), str(self._config.directory), *filter(None, [self._prefix])])
            image = self._images.pull(self._url)[0] if self._url else self._images.from_path(self._image_path)
            options = (*self._images.user_options(), *self._site.get("container_options", ()))
            software = replace(software, container=Container(image, self._runtime, options, tuple(sorted(binds))))
            # Login nodes often have a runtime that may not start containers there.
            can_be_tried = self._runs_here
        if software.python and can_be_tried:
            self._describe_python(software)
        elif software.python:
            python_command(software, "", {})  # it refuses what no node could run
        return software

    def contents(self, may_build: bool) -> Contents:
        """Without `may_build`, nothing is built or pulled, and so a part may stay unknown."""
        found = Contents()
        if self.request.conda:
            self._add_conda(found, may_build)
        if self.request.container:
            self._add_image(found, may_build)
        if self.request.python:
            self._add_python(found)
        return found

    def shown(self, place: str | Path) -> str:
        return str(place).removeprefix(f"{self._root}/")

    # This machine

    @property
    def _runs_here(self) -> bool:
        return self._config.backend == "local"

    @property
    def _on_host(self) -> Software:
        return Software(modules=self.request.modules, env=self.request.env)

    @cached_property
    def _host_variables(self) -> Mapping[str, str] | None:
        """With the modules loaded. None if only a job can load them."""
        on_host = self._on_host
        if self.request.container:
            on_host = replace(on_host, env=tuple(pair for pair in on_host.env if pair[0] != "PATH"))
        try:
            return scripts.activated(on_host, os.environ)
        except ConfigError as error:
            if self._runs_here:
                raise
            if self._nodes_may_have_other_modules():
                return None
            raise ConfigError(f"{error}\nIf only the nodes have it, set `check_modules = false` in [site]") from None

    def _nodes_may_have_other_modules(self) -> bool:
        pools = self._config.pools.values()
        prepared = any("module" in " ".join([*pool.setup, *pool.env]).lower() for pool in pools)
        return prepared or not self._site.get("check_modules", True) or not scripts.has_module_command()

    def _path(self, key: str, given: str | Path) -> Path:
        return Path(os.path.abspath(self._root / expand_path(given, key)))

    def _existing(self, key: str, given: str | Path, wanted: str) -> Path:
        path = self._path(key, given)
        if not (os.path.isfile(path) or os.path.isdir(path)):
            raise ConfigError(f"{key}: {path} does not exist. Give {wanted}; relative paths start from {self._root}")
        if not os.access(path, os.R_OK):
            raise ConfigError(f"{key}: {path} cannot be read; ask its owner for access")
        return path

    # Conda

    @cached_property
    def _conda(self) -> Path | EnvironmentFile:
        path = self._existing("conda", self.request.conda, "an environment file, or the folder of an environment")
        if path.is_file():
            return EnvironmentFile(path, self.shown(path), self._cache)
        if not (path / "conda-meta").is_dir():
            raise ConfigError(
                f"conda: {path} has no conda-meta, so it is not a conda environment. For a virtual environment, "
                "give it as `python`"
            )
        return path.resolve()

    @cached_property
    def _prefix(self) -> str:
        if not self.request.conda:
            return ""
        return str(self._conda if isinstance(self._conda, Path) else self._conda.build(self._say))

    def _add_conda(self, found: Contents, may_build: bool) -> None:
        conda = self._conda
        if isinstance(conda, EnvironmentFile) and not (may_build or conda.is_built):
            solved = None
            with suppress(ConfigError):  # the build will say why
                solved = conda.solve()
            found.packages |= solved or {}
            if solved is None or not conda.solving_tells_all:
                found.unknown = f"the environment of {self.shown(self.request.conda)} has to be built first"
            return
        prefix = Path(self._prefix)
        _stamp(found, prefix / "conda-meta", *packages.site_packages(prefix))
        found.packages |= packages.conda_packages(prefix)
        found.variables = packages.file_variables(prefix)

    # Containers

    @cached_property
    def _url(self) -> str | None:
        url = image_url(self.request.container)
        if url and (archive := archive_in(url)):
            return url.removesuffix(archive) + str(self._existing("container", archive, "the path of an archive"))
        return url

    @cached_property
    def _image_path(self) -> Path:
        wanted = "an image file or folder, or a URL such as docker://ubuntu:24.04"
        return self._existing("container", self.request.container, wanted).resolve()

    @cached_property
    def _runtime(self) -> tuple[str, ...]:
        variables = self._host_variables or os.environ
        if "container_runtime" not in self._site:
            return find_runtime(variables)
        program, *options = self._site["container_runtime"]
        program = expand_path(program, "[site]: container_runtime")
        if self._runs_here and not shutil.which(program, path=variables.get("PATH")):
            raise ConfigError(f"[site]: container_runtime: {program} is not found; install it, or give its full path")
        return (program, *options)

    @cached_property
    def _images(self) -> Images:
        return Images(self._runtime, self._host_variables or os.environ, self._cache, self._say)

    def _add_image(self, found: Contents, may_build: bool) -> None:
        if self._url is None:
            if self._image_path.is_file():
                _stamp(found, self._image_path)
            found.image_digest = image_digest(self._image_path, self._cache)
        elif pulled := (self._images.pull if may_build else self._images.pulled)(self._url):
            found.image_digest = pulled[1]
        else:
            found.unknown = f"the image {self._url} has to be pulled first"

    # Python

    @property
    def _python_is_provided(self) -> bool:
        """Whether the interpreter comes with the other software, whose fingerprint then covers it."""
        request = self.request
        if request.container:
            given = str(request.python)
            return not self._python_is_path or (os.path.isabs(given) and not means_the_host(given))
        return not self._python_is_path and bool(request.conda or request.modules)

    @property
    def _python_is_path(self) -> bool:
        return "/" in str(self.request.python) or (self._root / self.request.python / "pyvenv.cfg").exists()

    @cached_property
    def _python(self) -> str:
        given = self.request.python
        if not given:
            return ""
        if self.request.conda and not self._python_is_path:
            path = Path(self._prefix, "bin", given)
            if not path.exists():
                conda = self.shown(self.request.conda)
                raise ConfigError(f"python: the environment {conda} has no {given}; add `python` to its packages")
            return str(path)
        if self._python_is_provided:
            return str(given)
        if not self._python_is_path:
            if found := shutil.which(given, path=dict(self.request.env).get("PATH")):
                return os.path.abspath(found)
            raise ConfigError(f"python: {given} is not on PATH; give the path of an interpreter")
        path = self._existing("python", given, "the path of an interpreter")
        return str(path / "bin" / "python" if path.is_dir() else path)

    def _add_python(self, found: Contents) -> None:
        if self._python_is_provided:
            found.interpreter = self.shown(self.request.python)
            return
        # Without the conda environment, so that this is the same before and after that is built.
        modules = self.request.modules if self._host_variables is not None else ()
        alone = replace(self._on_host, modules=modules, python=self._python)
        found.interpreter, prefix, folders = self._describe_python(self.software if self.request.container else alone)
        _stamp(found, *(folder for folder in folders if packages.python_packages([folder])))
        own = packages.python_packages(folders) | packages.conda_packages(prefix)
        found.packages |= {f"{name} (python)" if name in found.packages else name: each for name, each in own.items()}

    def _describe_python(self, software: Software) -> tuple[str, Path, list[Path]]:
        """Its version, the folder of its environment, and those in which it finds packages."""
        argv, variables = python_command(software, DESCRIBE, os.environ)
        answer = output_of(argv, f"python: {self.shown(self.request.python)} cannot run tasks", variables)
        try:
            version, prefix, folders = json.loads(answer.splitlines()[-1])
        except (ValueError, IndexError, TypeError):
            raise ConfigError(f"python: {software.python} is not a Python interpreter; give the path of one") from None
        return version, Path(prefix), [Path(folder) for folder in folders]


def _stamp(found: Contents, *paths: Path) -> None:
    found.stamps |= {str(path): packages.stamp_of(str(path)) for path in paths}


class SoftwareForTasks:
    """Owns the software that a cluster's submitted tasks have asked for. Any thread but the scheduler's may use it."""

    def __init__(self, config: Config, say: Say) -> None:
        self._config, self._say = config, say
        self._ready: dict[tuple[object, ...], Software] = {}

    def ready(self, request: SoftwareRequest) -> Software:
        """Relative paths start from the working directory."""
        root = Path.cwd()
        # In a notebook, an environment file or an image may be replaced between two calls.
        image = archive_in(str(request.container)) or request.container
        files = [
            root / expand_path(given, key) for key, given in (("conda", request.conda), ("container", image)) if given
        ]
        key = (request, root, *(packages.stamp_of(str(file)) for file in files if os.path.isfile(file)))
        if key not in self._ready:
            self._ready[key] = Preparation(request, root, self._config, self._say).software
        return self._ready[key]
