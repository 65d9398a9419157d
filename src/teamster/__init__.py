"""Tasks and cached pipelines on batch clusters, each task with the resources it asks for."""

from importlib import import_module

from teamster.integrations import joblib_hook as _joblib_hook
from teamster.model.version import VERSION as _VERSION
from teamster.values import project as _project

TYPE_CHECKING = False  # importing `typing` would double the time this file takes
if TYPE_CHECKING:
    from teamster.model.errors import ConfigError as ConfigError
    from teamster.model.errors import NoPoolFits as NoPoolFits
    from teamster.model.errors import PipelineFailed as PipelineFailed
    from teamster.model.errors import PoolFailed as PoolFailed
    from teamster.model.errors import Skip as Skip
    from teamster.model.errors import TaskDied as TaskDied
    from teamster.model.errors import TeamsterError as TeamsterError
    from teamster.model.errors import TeamsterWarning as TeamsterWarning
    from teamster.model.pool import Pool as Pool
    from teamster.model.resources import task as task
    from teamster.pipeline.definition import Pipeline as Pipeline
    from teamster.pipeline.definition import provenance as provenance
    from teamster.pipeline.definition import read as read
    from teamster.pipeline.targets import Target as Target
    from teamster.pipeline.targets import cross as cross
    from teamster.pipeline.targets import each as each
    from teamster.pipeline.targets import flatten as flatten
    from teamster.pipeline.targets import group as group
    from teamster.runs.handle import Run as Run
    from teamster.tasks.cluster import Cluster as Cluster
    from teamster.values.files import File as File
    from teamster.values.formats import Format as Format
    from teamster.values.parameters import params as params
    from teamster.worker.context import context as context
    from teamster.worker.shell import mpi as mpi
    from teamster.worker.shell import shell as shell

__version__ = _VERSION

# Each public name is imported on first use, so that a slot or a status command pays only for what it needs.
_HOMES = {
    "Cluster": "tasks.cluster",
    "ConfigError": "model.errors",
    "File": "values.files",
    "Format": "values.formats",
    "NoPoolFits": "model.errors",
    "Pipeline": "pipeline.definition",
    "PipelineFailed": "model.errors",
    "Pool": "model.pool",
    "PoolFailed": "model.errors",
    "Run": "runs.handle",
    "Skip": "model.errors",
    "Target": "pipeline.targets",
    "TaskDied": "model.errors",
    "TeamsterError": "model.errors",
    "TeamsterWarning": "model.errors",
    "context": "worker.context",
    "cross": "pipeline.targets",
    "each": "pipeline.targets",
    "flatten": "pipeline.targets",
    "group": "pipeline.targets",
    "params": "values.parameters",
    "provenance": "pipeline.definition",
    "read": "pipeline.definition",
    "mpi": "worker.shell",
    "shell": "worker.shell",
    "task": "model.resources",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'teamster' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"teamster.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_project.watch_imports()
_joblib_hook.install()
