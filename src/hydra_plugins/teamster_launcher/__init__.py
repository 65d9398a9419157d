"""The launcher that `hydra/launcher=teamster` selects.

Hydra imports this package in every application, so Teamster itself is imported only when the launcher is chosen.
"""

from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

RESOURCE_KEYS = (
    *("cores", "memory", "gpus", "duration", "timeout", "tags", "pool", "retries", "grow", "priority", "max_parallel"),
    *("fresh", "dedicated", "job_name", "options", "echo", "checkpoint", "notice", "autosize"),
    *("conda", "container", "modules", "env", "python"),
)


class TeamsterLauncher(Launcher):  # type: ignore[misc]
    """Runs each job of a multirun as a task. Its settings are read from each job's configuration."""

    def __init__(self, **settings: Any) -> None:
        pass

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from teamster.integrations.hydra_jobs import Multirun

        self._multirun = Multirun(hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._multirun.launch(job_overrides, initial_job_idx)


_DEFAULTS = {"_target_": f"{__name__}.TeamsterLauncher", "backend": None, **dict.fromkeys(RESOURCE_KEYS)}
# A job sets up logging and Hydra's own state for its whole process, so by default it gets a new one.
ConfigStore.instance().store("teamster", _DEFAULTS | {"fresh": True}, group="hydra/launcher", provider="teamster")
