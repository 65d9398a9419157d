"""A batch system whose jobs are Dask workers inside a few processes, so that one machine holds thousands.

Each has the real connection, TLS, heartbeats and link to the driver. Its slot is a stand-in, and it has no watchdog.
"""

import asyncio
import json
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec

from teamster.backends.base import Backend, JobRequest, JobStatus
from teamster.journal.folder import RunFolder
from teamster.model.site import Site
from teamster.protocol import run_files
from teamster.protocol.link import Goodbye, Introduction
from teamster.protocol.messages import Batch, Hello, JobEnding, Leave, Report, Span
from teamster.protocol.worker_lease import LeaseTimes, record_file

HOSTS = 4
MEMORY_CAP = 3 * 2**30
"""For each host, and for the driver."""
STARTING_AT_ONCE = 25
"""In each host. More would only make its workers time out on each other."""


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


class Hosted(Backend):
    """A host is told of each job by a line on its standard input, and prints the id of each that has ended."""

    name = "hosted"

    def __init__(self) -> None:
        super().__init__({})
        self._jobs: dict[str, JobStatus] = {}
        self.submitted = 0
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.hosts = [subprocess.Popen([sys.executable, __file__], **pipes) for _ in range(HOSTS)]
        for host in self.hosts:
            host.stdout.readline()  # it has imported Dask
            threading.Thread(target=self._follow, args=(host,), daemon=True).start()

    def _follow(self, host: subprocess.Popen[str]) -> None:
        for line in host.stdout:
            del self._jobs[line.strip()]
        if host in self.hosts:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)  # its jobs would be waited for in vain

    def _tell(self, job_id: str, *details: object) -> None:
        print(json.dumps([job_id, *details]), file=self.hosts[int(job_id) % HOSTS].stdin)

    def describe(self) -> Site:
        return Site()

    def script(self, request: JobRequest) -> str:
        return ""

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        ids = [str(self.submitted + index) for index in range(request.count)]
        self.submitted += request.count
        for index, job_id in enumerate(ids):
            self._jobs[job_id] = JobStatus(job_id, "running", "running", request.tag, index, array=request.tag)
            self._tell(job_id, request.command[-2], request.tag, index)
        return ids

    def poll(self) -> list[JobStatus]:
        return list(self._jobs.values())

    def cancel(self, ids: Sequence[str]) -> None:
        for job_id in ids:
            self._tell(job_id)

    def close(self) -> None:
        while self.hosts:
            host = self.hosts.pop()
            host.kill()
            host.wait()


async def host_workers() -> None:
    import dask
    from distributed import Worker, get_worker

    from teamster.dask_compat.value_store import ValueStore
    from teamster.worker import connection
    from teamster.worker.link import DriverLink

    modules: dict[str, Any] = {}
    """That module expects one worker in its process, so each gets a copy."""
    leaving: dict[str, asyncio.Event] = {}
    may_start = asyncio.Semaphore(STARTING_AT_ONCE)

    async def run_batch(*arguments: bytes) -> Any:
        return await modules[get_worker().name].run_batch(*arguments)

    class QuietWorker(Worker):
        def start_periodic_callbacks(self) -> None:
            """The others watch the process, and never speak to the driver."""
            for name in self.periodic_callbacks.keys() - {"heartbeat", "keep-alive"}:
                del self.periodic_callbacks[name]
            super().start_periodic_callbacks()

    def connection_for(job: str, *arguments: Any, **options: Any) -> connection.DriverConnection:
        module = modules[job] = module_from_spec(connection.__spec__)
        connection.__spec__.loader.exec_module(module)
        module.Worker = QuietWorker
        return module.DriverConnection(*arguments, name=job, threads=1, memory=None, values=ValueStore(None), **options)

    async def serve(job_id: str, run_folder: str, tag: str, index: int) -> None:
        folder, job = RunFolder(Path(run_folder)), f"{tag}.{index}"

        async def stand_in(batch: Batch, group: str) -> None:
            """Calls of `sleep` take as long as they say. Any other call takes no time, and all return None."""
            spans = msgspec.msgpack.decode(batch.spans, type=list[Span]) if group == "sleep" else []
            seconds = sum(row for span in spans for row in span.rows)
            await asyncio.sleep(seconds)
            outcomes = msgspec.msgpack.encode(None) * batch.calls
            link.send(Report(batch.id, batch.calls, outcomes, batch.calls, True, seconds=seconds, time=1.0))

        async with may_start:
            while not (contact := run_files.load(folder.contact, run_files.Contact)) or not contact.addresses:
                await asyncio.sleep(0.1)
            spec = run_files.load(run_files.spec_file(folder, tag), run_files.JobSpec)
            security = run_files.security(folder)
            tls = security.get_connection_args("worker")["ssl_context"]
            route = await connection.find_route(contact.addresses, tls)
            link = DriverLink(
                connection_for(job, route, None, security, resources=spec.resources),
                LeaseTimes(),
                lambda batch, group: asyncio.create_task(stand_in(batch, group)),
                lambda order: isinstance(order, Leave) and leaving[job_id].set(),
                lambda _: None,
            )
            await link.connect()
        link.send(Introduction(str(record_file(folder.jobs, job)), spec.reconnect_timeout, route.driver_address, True))
        link.send(Hello(job, job_id, "node", None, None, True, [], job))
        pings = asyncio.create_task(link.ping_until_disconnected())
        await leaving[job_id].wait()
        link.send(JobEnding())
        link.send(Goodbye())
        pings.cancel()
        await link.connection.close()
        print(job_id, flush=True)

    dask.config.set({"distributed.admin.system-monitor.log-length": 1})
    lines = asyncio.StreamReader()
    await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
    print("ready", flush=True)
    with mock.patch.object(connection, "run_batch", run_batch):
        async with asyncio.TaskGroup() as jobs:
            async for line in lines:
                job_id, *details = json.loads(line)
                if details:
                    leaving[job_id] = asyncio.Event()
                    jobs.create_task(serve(job_id, *details))
                else:
                    leaving[job_id].set()
            raise SystemExit  # the driver has gone


if __name__ == "__main__":
    cap_memory()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with suppress(SystemExit):
        asyncio.run(host_workers())
