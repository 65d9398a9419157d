"""Loading a pipeline from its file, as the commands do."""

import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

import cloudpickle

from teamster.model.config import load_config
from teamster.model.errors import ConfigError, TeamsterError
from teamster.pipeline.definition import Pipeline, file_being_loaded
from teamster.store.index import Store
from teamster.store.last_overrides import last_overrides
from teamster.store.projects import layout_to_read
from teamster.tasks import garbage_collection
from teamster.values import project
from teamster.values.overrides import Overrides
from teamster.values.overrides import state as parameters

MODULE = "__pipeline__"
"""Not `__main__`, so the file's guarded part stays out. Its functions travel by value, as a script's do."""


def load_pipeline(file: Path, overrides: Overrides | None = None, may_be_unknown: bool = False) -> Pipeline:
    """Run the file as `python` would, from its own folder, which stays the working directory.

    An override of a parameter that the pipeline does not have is an error, unless `may_be_unknown`.
    """
    file = _pipeline_file(file)
    if not file.is_file():
        raise ConfigError(f"there is no {file}. Go to the pipeline's folder, or name its file with -f")
    os.chdir(file.parent)
    sys.path.insert(0, str(file.parent))
    module = sys.modules[MODULE] = ModuleType(MODULE)
    cloudpickle.register_pickle_by_value(module)
    module.__file__ = str(file)
    project.remember(str(file))
    parameters.start(overrides or Overrides())
    loading = file_being_loaded.set(file)
    arguments, sys.argv = sys.argv, [str(file)]
    try:
        with garbage_collection.relaxed():
            exec(compile(project.source_of(str(file)), str(file), "exec", dont_inherit=True), vars(module))
    except TeamsterError as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        raise ConfigError(f"{file}, line {lines[-1]}: {error}") from error
    except Exception as error:
        below = error.__traceback__ and error.__traceback__.tb_next
        trace = "".join(traceback.format_exception(type(error), error, below)).rstrip()
        raise ConfigError(f"{file} cannot be loaded:\n{trace}") from error
    finally:
        file_being_loaded.reset(loading)
        sys.argv = arguments
    if not may_be_unknown:
        parameters.refuse_unknown()
    return _pipeline_in(vars(module), file)


def overrides_of_last_run(file: Path) -> Overrides | None:
    """Found without running the file."""
    file = _pipeline_file(file)
    layout = layout_to_read(load_config(file.parent)) if file.is_file() else None
    last = last_overrides(Store(layout), file.name) if layout else None
    return last.overrides if last else None


def _pipeline_file(file: Path) -> Path:
    return Path(os.path.abspath(file / "pipeline.py" if file.is_dir() else file))


def _pipeline_in(namespace: dict[str, object], file: Path) -> Pipeline:
    if isinstance(named := namespace.get("pipeline"), Pipeline):
        return named
    found = {id(value): (name, value) for name, value in namespace.items() if isinstance(value, Pipeline)}
    if not found:
        raise ConfigError(
            f"{file} defines no pipeline; write `pipeline = tm.Pipeline()` at its top level, outside "
            '`if __name__ == "__main__":`, and declare its command-line settings with `tm.params`'
        )
    if len(found) > 1:
        names = ", ".join(f"`{name}`" for name, _ in found.values())
        raise ConfigError(f"{file} defines several pipelines ({names}); call the one to use `pipeline`")
    return found.popitem()[1][1]
