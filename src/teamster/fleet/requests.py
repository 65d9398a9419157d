"""From a pool and a shape to what a backend submits and a worker reads."""

import math
import os
import re
import sys
from dataclasses import replace
from pathlib import Path

import xxhash

from teamster.backends.base import Backend, JobRequest
from teamster.journal.folder import RunFolder
from teamster.model.gpus import GPU_VARIABLES
from teamster.model.pool import ExactPool, Pool
from teamster.model.shape import Shape
from teamster.model.units import MIB
from teamster.protocol.run_files import JobSpec, SizeLimits, versions
from teamster.protocol.worker_lease import RECONNECT_TIMEOUT
from teamster.values import project
from teamster.values.variables import belongs_to_the_job


class JobRequestFactory:
    def __init__(self, backend: Backend, directory: Path) -> None:
        self._backend, self._directory = backend, directory
        self._versions = versions()

    def request(self, pool: Pool, shape: Shape, folder: RunFolder, tag: str, count: int) -> JobRequest:
        python = os.path.expanduser(pool.python) if pool.python else sys.executable
        return JobRequest(
            tag=tag,
            # -P: a file of the user's named like a standard module must not break the worker.
            command=(python, "-P", "-m", "teamster.worker", str(folder.path), tag),
            directory=self._directory,
            log_folder=folder.logs,
            count=count,
            name=shape.job_name or pool.job_name,
            queue=pool.queue,
            account=pool.account,
            cores=shape.cores,
            memory=_whole_mib(shape.memory),
            gpus=shape.gpus,
            walltime=shape.walltime,
            nodes=shape.nodes,
            ranks_per_node=shape.ranks_per_node,
            options=(*pool.options, *shape.options),
            skip_options=pool.skip_options,
            setup=pool.setup,
            env=pool.env,
            template=pool.template,
        )

    def spec(self, pool: Pool, shape: Shape) -> JobSpec:
        backend = self._backend
        assigned = re.findall(r"(?<![\w-])([A-Za-z_]\w*)=", "\n".join(pool.setup))
        assigned = [name for name in assigned if name.endswith("_THREADS") or not belongs_to_the_job(name)]
        return JobSpec(
            pool=shape.pool,
            cores=shape.cores,
            memory=_whole_mib(shape.memory),
            gpus=shape.gpus.number,
            walltime=shape.walltime,
            processes=shape.processes,
            resources={**dict(shape.tags), f"pool-{shape.pool}": 0 if shape.dedicated else shape.worker_cores},
            path=project.search_path(),
            own_variables=[*(name for name in pool.env if name not in GPU_VARIABLES), *assigned],
            gives_gpu_ids=backend.gives_gpu_ids,
            node_variable=backend.node_variable,
            warning_signals=list(backend.warning_signals),
            scratch=backend.site.get("scratch"),
            interface=backend.site.get("worker_interface"),
            versions=self._versions,
            reconnect_timeout=float(backend.site.get("reconnect_timeout", RECONNECT_TIMEOUT)),
            may_grow_to=self._growth_limits(pool, shape),
        )

    def _growth_limits(self, pool: Pool, shape: Shape) -> SizeLimits | None:
        if self._backend.one_job or isinstance(pool, ExactPool) or shape.dedicated or shape.workers > 1:
            return None
        memory = pool.max_memory and int(pool.max_memory)  # `Bytes` cannot be encoded
        return SizeLimits(pool.max_cores, memory, pool.max_gpus.number if pool.max_gpus else None)

    def digest(self, pool: Pool, shape: Shape) -> str:
        """Equal for two runs exactly where one's jobs would do for the other. How many are wanted is no part of it."""
        request = replace(self.request(pool, shape, RunFolder(Path()), "", 1), directory=Path())
        sizes = [getattr(pool, size) for size in ("cores", "memory", "gpus", "max_cores", "max_memory", "max_gpus")]
        settings = (pool.walltime, pool.tags, pool.nodes, pool.processes, pool.max_tasks)
        return xxhash.xxh3_128_hexdigest(repr((request, sizes, settings, self._backend.site, self._versions)).encode())


def _whole_mib(memory: int | None) -> int | None:
    return memory and math.ceil(memory / MIB) * MIB
