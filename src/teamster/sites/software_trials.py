"""The part of `teamster doctor` that tries the pipeline's software in a job."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

from teamster.model.config import DEFAULT_PIPELINE, Config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.model.resources import DRIVER_POOL, Request, Resources, layered, request_of
from teamster.model.software import SOFTWARE_CHECKS
from teamster.model.units import format_time
from teamster.pipeline.definition import graph_of
from teamster.pipeline.loading import load_pipeline
from teamster.protocol.messages import CallInfo
from teamster.software.preparation import Preparation
from teamster.tasks.client import TaskClient
from teamster.worker.shell import shell

_KEYS_THAT_CHOOSE_A_NODE = ("pool", "gpus", "tags")


@dataclass(frozen=True)
class SoftwareUse:
    """Some software, and the kind of job that is to have it."""

    resources: Resources
    root: Path


def software_uses(config: Config) -> dict[SoftwareUse, list[str]]:
    """Each with the targets that have it. Raises `ConfigError` if there is a pipeline that cannot be loaded."""
    file = config.base / DEFAULT_PIPELINE
    root, requests = config.base, {"[defaults]": config.defaults}
    if file.is_file():
        try:
            with redirect_stdout(sys.stderr):  # the report may be JSON
                graph = graph_of(load_pipeline(file))
        except SystemExit:
            raise ConfigError(f"{file} exits when it is loaded") from None
        root = graph.root
        requests = {
            name: layered(config.defaults, graph.request, request_of(target.function), target.request)
            for name, target in graph.targets.items()
            if target.function is not None and target.picked_from is None
        }
    uses: dict[SoftwareUse, list[str]] = {}
    for name, request in requests.items():
        if (resources := _smallest_task_like(request)).software_request:
            uses.setdefault(SoftwareUse(resources, root), []).append(name)
    return uses


def _smallest_task_like(request: Request) -> Resources:
    kept = [
        key for key in (*SOFTWARE_CHECKS, *_KEYS_THAT_CHOOSE_A_NODE) if key in request and not callable(request[key])
    ]
    return Resources(**{key: request[key] for key in kept}, grow=False)


def is_for_these_pools(use: SoftwareUse, pools: list[str]) -> bool:
    return all(name in (*pools, DRIVER_POOL) for name in use.resources.pool)


def try_software(
    client: TaskClient, uses: list[SoftwareUse], timeout: float, say: Callable[[str], None]
) -> Iterator[tuple[SoftwareUse, str | None]]:
    """Each use, and what went wrong with it."""
    futures: dict[SoftwareUse, Future[str]] = {}
    code = client.prepare(shell)
    for use in uses:
        request = use.resources.software_request
        assert request is not None
        try:
            resources = replace(use.resources, software=Preparation(request, use.root, client.config, say).software)
        except TeamsterError as error:
            yield use, str(error)
        else:
            futures[use] = client.submit(code, ("true",), resources, CallInfo("trying software"))
    deadline = time.monotonic() + timeout
    for use, future in futures.items():
        try:
            failure = future.exception(max(deadline - time.monotonic(), 0))
        except TimeoutError:
            yield use, f"no job has run it within {format_time(timeout)}"
        else:
            yield use, None if failure is None else str(failure)
