"""A job, as `Cluster.jobs` shows it."""

from dataclasses import dataclass

from teamster.journal.events import JobState


@dataclass(frozen=True)
class JobInfo:
    """One job of a cluster. Sizes are per node, and None where the site's default applies."""

    id: str | None
    pool: str
    state: JobState
    reason: str
    """Why it is pending, in the batch system's words."""
    cores: int
    memory: int | None
    gpus: int
    nodes: int
    tasks: int
    """How many are running in it."""
