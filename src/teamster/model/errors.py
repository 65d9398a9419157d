"""The errors that Teamster raises."""

from typing import Literal

Cause = Literal["memory", "walltime", "timeout", "crash", "preempted", "node", "cancelled", "unknown"]


class TeamsterError(Exception):
    """The base of every error of Teamster's own."""


class TeamsterWarning(UserWarning):
    """A request is met only in part, or something is amiss that does not stop the work."""


class ConfigError(TeamsterError):
    """A setting or a request is wrong."""


class NoPoolFits(TeamsterError):
    """No pool can hold a task."""


class PoolFailed(TeamsterError):
    """A pool's jobs are refused, or end before they connect."""


class TaskDied(TeamsterError):
    """A task's process was killed or lost; `cause` says by what."""

    def __init__(self, message: str, cause: Cause = "unknown") -> None:
        super().__init__(message)
        self.cause = cause


class PipelineFailed(TeamsterError):
    """Targets failed; `failures` has each one's error, by the name of the target or branch."""

    def __init__(self, message: str, failures: dict[str, BaseException] | None = None) -> None:
        super().__init__(message)
        self.failures = failures or {}


# Fingerprints name this class by its module, so it must stay here.
class Skip(Exception):
    """Raise it in a pipeline's task to say that the branch has no value, and that this is no failure.

    The skip is cached like a value. Branches that need this one are skipped too; groups and whole reads leave it out.

    Args:
        reason: What `status`, `why` and the report show.

    Example:
        def check(sample):
            if sample.reads < 1000:
                raise tm.Skip(f"only {sample.reads} reads")
            return sample
    """

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
