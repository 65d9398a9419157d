"""What a launcher leaves for the drivers. They read it first of all, so this file imports nothing slow."""

import os
import pickle
from dataclasses import dataclass

from teamster.journal.folder import RunFolder
from teamster.model.config import Config
from teamster.runs.claim import launch_file

MODULE = "teamster.pipeline.detach"
UNDER_WAY = b"under way"
"""What the first driver tells its launcher, unless it sends a pickled error."""


@dataclass
class Launch:
    """Loading it runs none of the user's code."""

    config: Config
    pipeline: bytes
    """A pickled `FrozenPipeline`."""
    targets: list[str]
    labels: dict[str, list[str | None]]
    first: int | None
    errors: str | None
    umask: int


def save_launch(folder: RunFolder, launch: Launch) -> None:
    with open(os.open(launch_file(folder), os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        pickle.dump(launch, file)


def load_launch(folder: RunFolder) -> Launch | None:
    """None once the run is over."""
    try:
        with launch_file(folder).open("rb") as file:
            loaded: Launch = pickle.load(file)
    except FileNotFoundError:
        return None
    return loaded
