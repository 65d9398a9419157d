"""Runs the jobs of a Hydra multirun as tasks. `hydra_plugins.teamster_launcher` is what Hydra finds."""

import copy
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, configure_log, filter_overrides, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

from teamster.model.errors import ConfigError
from teamster.model.resources import check_request, copy_name_and_request
from teamster.tasks.cluster import Cluster
from teamster.tasks.executor import View
from teamster.tasks.futures import TaskFuture

_logger = logging.getLogger(__name__)


class Multirun:
    """Owns the cluster of one multirun, whose jobs serve all the batches that a sweeper launches. Main thread only."""

    def __init__(self, context: HydraContext, function: TaskFunction, config: DictConfig) -> None:
        self._context, self._function, self._config = context, function, config
        self._cluster = Cluster(config.hydra.launcher.backend)
        self._views: dict[str, View] = {}

    def launch(self, job_overrides: Sequence[Sequence[str]], first_number: int) -> list[JobReturn]:
        """Wait for every job. The failure of one is in what is returned for it, and stops no other."""
        setup_globals()
        configure_log(self._config.hydra.hydra_logging, self._config.hydra.verbose)
        Path(str(self._config.hydra.sweep.dir)).mkdir(parents=True, exist_ok=True)
        _logger.info("Launching %d jobs with Teamster", len(job_overrides))
        configs = [self._job_config(overrides, number) for number, overrides in enumerate(job_overrides, first_number)]
        views = [self._view_for(config) for config in configs]  # a bad request is refused before any job starts
        run = _RunJob(self._context, self._function)
        futures: list[TaskFuture[JobReturn]] = []
        try:
            for view, config in zip(views, configs, strict=True):
                futures.append(view.submit(run, config))
            return [_outcome(future, config) for future, config in zip(futures, configs, strict=True)]
        finally:
            for future in futures:
                future.abort()

    def _job_config(self, overrides: Sequence[str], number: int) -> DictConfig:
        _logger.info("\t#%d : %s", number, " ".join(filter_overrides(overrides)))
        config = self._context.config_loader.load_sweep_config(self._config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = config.hydra.job.num = number
        return config

    def _view_for(self, config: DictConfig) -> View:
        """Resources are read from each job's own configuration, since they may refer to what is swept."""
        settings: Any = OmegaConf.to_container(config.hydra.launcher, resolve=True)
        if settings["backend"] != self._config.hydra.launcher.backend:
            raise ConfigError("hydra.launcher.backend differs between jobs; give the whole multirun one backend")
        resources = {key: value for key, value in settings.items() if key not in ("_target_", "backend")}
        if "ranks" in check_request(resources, "hydra.launcher"):
            raise ConfigError("hydra.launcher: Hydra expects one result from each job; leave out ranks")
        key = repr(resources)  # jobs that ask for the same share one count of `max_parallel`
        if key not in self._views:
            self._views[key] = self._cluster.using(**resources)
        return self._views[key]


class _RunJob:
    """The function of a task. It has the name and the `@tm.task` resources of the application's function."""

    def __init__(self, context: HydraContext, function: TaskFunction) -> None:
        copy_name_and_request(function, self)
        self._context, self._function = context, function
        self._hydra_state = Singleton.get_state()

    def __call__(self, config: DictConfig) -> JobReturn:
        Singleton.set_state(self._hydra_state)
        setup_globals()
        HydraConfig.instance().set_config(config)
        outcome = run_job(self._function, config, "hydra.sweep.dir", "hydra.sweep.subdir", self._context)
        _ = outcome.return_value  # this raises the job's exception, so that the task fails and `retries` applies
        return outcome


def _outcome(future: TaskFuture[JobReturn], config: DictConfig) -> JobReturn:
    error = future.exception()
    if error is None:
        return future.result()
    overrides = list(config.hydra.overrides.task)
    # Hydra raises only the first failure.
    _logger.error("Job #%d (%s) failed: %r", config.hydra.job.num, " ".join(overrides), error)
    own_config = copy.deepcopy(config)
    with open_dict(own_config):
        del own_config["hydra"]
    hydra_config = OmegaConf.masked_copy(config, "hydra")
    failed = JobReturn(overrides, own_config, hydra_config, task_name=config.hydra.job.name, status=JobStatus.FAILED)
    failed.return_value = error
    return failed
