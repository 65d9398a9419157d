"""The size and kind of a job. Jobs of one shape can go in one array."""

from typing import NamedTuple

from teamster.model.fields import Gpus
from teamster.model.resources import Resources
from teamster.model.units import counted, format_memory


class Shape(NamedTuple):
    """Sizes are per node. None leaves one to the site's default."""

    pool: str
    cores: int = 1
    memory: int | None = None
    gpus: Gpus = Gpus()
    walltime: float | None = None
    overhead: int = 0
    """The part of `memory` that is set aside for the workers themselves."""
    tags: tuple[tuple[str, float], ...] = ()
    """Per worker."""
    nodes: int = 1
    processes: int = 1
    job_name: str | None = None
    options: tuple[str, ...] = ()
    dedicated: bool = False
    ranks_per_node: int = 1
    shortened: bool = False
    """Whether `walltime` was fitted to a task's duration, and is less than a job that states none may get."""

    @property
    def workers(self) -> int:
        return self.nodes * self.processes

    @property
    def worker_cores(self) -> int:
        return self.cores // self.processes

    @property
    def worker_memory(self) -> int | None:
        """What one worker can reserve for tasks."""
        return None if self.memory is None else (self.memory - self.overhead) // self.processes

    @property
    def worker_gpus(self) -> int:
        return self.gpus.number // self.processes

    def memory_for(self, task: Resources) -> int | None:
        """What a task reserves here: its request, or else its cores' share."""
        if task.memory or self.worker_memory is None:
            return task.memory
        return self.worker_memory * task.cores // self.worker_cores

    def tasks_at_once(self, task: Resources) -> int:
        """How many such tasks one job runs side by side."""
        if self.dedicated:
            return 1
        tags = dict(self.tags)
        sizes = [(self.worker_cores, task.cores)]
        if self.worker_memory:
            sizes.append((self.worker_memory, self.memory_for(task) or 0))
        fits = [have // need for have, need in sizes if need]
        if task.gpus:
            fits.append(task.gpus.tasks_on(self.worker_gpus))
        fits += [int(tags[name] / amount + 1e-9) for name, amount in task.tags if name in tags]
        return max(min(fits), 1) * self.workers

    def serves(self, other: "Shape") -> bool:
        """Whether a job of this shape may take tasks that were routed to `other`, if it has room for them."""
        return self == other or (
            (self.pool, self.job_name, self.options) == (other.pool, other.job_name, other.options)
            and not (self.dedicated or other.dedicated)
            and (self.memory is None) == (other.memory is None)
            # A task of unknown duration would be killed there, however long its own job could have run.
            and not (self.shortened and other.walltime is None)
            and bool(self.gpus) == bool(other.gpus)
            and other.gpus.model in (None, self.gpus.model)
            # A job that was fitted to a larger task is fine; one fitted to a smaller may lack the overhead.
            and (self.memory or 0) >= (other.memory or 0)
        )

    def __str__(self) -> str:
        size = str(Resources(cores=self.cores, gpus=self.gpus)).split(", ")
        size[1:1] = [format_memory(self.memory)] if self.memory else []
        return (f"{counted(self.nodes, 'node')} of " if self.nodes > 1 else "") + ", ".join(size)
