"""The `checkpoint` of a submitted call."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from teamster.model.arguments import arguments_for, checkpoint_path
from teamster.model.resources import Resources


def checkpoint_of(
    resources: Resources, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> str | None:
    """A relative path starts from the working directory, which is the task's too."""
    setting = resources.checkpoint
    if not callable(setting):
        return checkpoint_path(setting, os.getcwd(), is_computed=False)
    own_args, own_kwargs = arguments_for("checkpoint", setting, function, args, kwargs)
    return checkpoint_path(setting(*own_args, **own_kwargs), os.getcwd(), is_computed=True)
