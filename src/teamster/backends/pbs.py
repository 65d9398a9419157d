"""PBS Professional, OpenPBS and Torque."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from teamster.backends import launch
from teamster.backends.base import JobRequest, JobStatus, Refused, Verdict
from teamster.backends.batch import (
    BatchBackend,
    Directive,
    clock,
    directive,
    find_tag,
    in_calls,
    is_plain,
    mebibytes,
    memory_scope,
    plain_word,
    resource_name,
    resources_in,
)
from teamster.backends.commands import NotInstalled, Reply
from teamster.backends.pbs_jobs import (
    JOB_ID,
    has_ended,
    job_records,
    read_ending,
    read_jobs,
    read_kill_notice,
    says_only_gone,
    seconds_exiting,
)
from teamster.backends.pbs_options import effects_of, options_in
from teamster.backends.pbs_site import Record, describe, read_server, records
from teamster.journal.folder import tail_of
from teamster.model import fields
from teamster.model.errors import ConfigError
from teamster.model.site import OptionEffects, Site

_MAX_SINGLE_QUERIES = 10
"""Where qstat connects once for each id, more jobs than this are read from a listing of the whole server."""
_MAX_GROUPED_IDS = 5000
_SLOW_DELIVERY = 15.0
"""A job that has been exiting for so many seconds, and whose output file has not come, is failing to copy it."""
_NOTICE_BYTES = 20_000


class _Outputs(NamedTuple):
    report: Path
    """The file of `-o`, which PBS delivers when the job has ended."""
    log: Path


class Pbs(BatchBackend):
    """Owns what it has learnt of the server, and where its jobs' output goes. The fleet's threads call it."""

    name = "pbs"
    site_checks: ClassVar[Mapping[str, fields.Check]] = {
        **BatchBackend.site_checks,
        "dialect": fields.one_of("pro", "torque"),
        "memory_resource": resource_name,
        "memory_per": memory_scope,
        "gpu_resource": resource_name,
        "gpu_model_resource": resource_name,
        "gpu_ids": fields.flag,
    }
    spans_nodes = True
    node_variable = launch.NODE_VARIABLE
    command_names = ("qsub", "qstat", "qselect", "qdel", "pbsnodes")
    prefix = "#PBS"
    array_option = "-J"
    name_option = "-N"
    log_options = ("-o", "-e")
    rejection = r"(?m)^qsub: "
    final_refusals = (
        r"qsub: +(?:Unknown (?:queue|resource)|Illegal attribute|Resource invalid|illegal -\w value|invalid option"
        r"|Unauthorized Request|Bad [UG]ID|Job (?:violates|exceeds) queue|Access to queue is denied"
        r"|Job rejected by all)"
    )
    refusals = (
        (r"Array job exceeds|Maximum array size exceeded|Requested array size too large", "array_size"),
        (r"would exceed|Maximum number of jobs", "limit"),
        (
            r"cannot connect to server|End of File|Communication failure|Invalid credential|Premature end"
            r"|Server (?:is )?shutting down|too busy|No free connections|server internal error|qsub: +System error"
            r"|protocol (?:error|failure)",
            None,
        ),
    )

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__(site, submit_via, where)
        self.gives_gpu_ids = self.site.get("gpu_ids", False)
        self._dialect: str | None = self.site.get("dialect")
        self._suffixes: dict[str, str] = {}  # qsub and qstat may spell the server differently
        self._outputs: dict[str, _Outputs] = {}
        self._requests: dict[str, JobRequest] = {}
        """By tag."""
        self._servers = frozenset([""])
        self._described = Site()
        self._keeps_history: bool | None = None
        self._can_group_ids = True
        self._delivery_fails = False

    @property
    def torque(self) -> bool:
        if self._dialect is None:
            try:
                version = self.commands.run("qstat", "--version").text
            except NotInstalled:
                return False
            self._dialect = "torque" if re.search(r"^[Vv]ersion: ", version, re.M) else "pro"
        return self._dialect == "torque"

    def describe(self) -> Site:
        server = read_server(self.commands)
        self._keeps_history = server.get("job_history_enable") == "True"
        self._described = describe(self.commands, server, self.site.get("gpu_resource", "ngpus"))
        return self._described

    def effects_of(self, options: Sequence[str]) -> OptionEffects:
        return effects_of(options, self.site.get("memory_resource", "mem"))

    def discovered(self) -> dict[str, object]:
        return {"dialect": "torque" if self.torque else "pro"}

    def directives(self, request: JobRequest) -> Iterator[Directive]:
        yield directive("-N", self.job_name(request), essential=True)
        yield directive("-S", "/bin/bash", essential=True)
        if request.count > 1:
            yield Directive("-J", f"{'-t' if self.torque else '-J'} 0-{request.count - 1}", essential=True)
        if request.count == 1 or self.torque:  # PBS Pro's arrays must be rerunnable
            yield directive("-r", "n", essential=True)
        if request.queue:
            yield directive("-q", plain_word(request.queue, "queue"))
        if request.account:
            yield directive("-A", plain_word(request.account, "account"))
        resources = dict(self._torque_sizes(request) if self.torque else self._pro_sizes(request))
        if request.walltime:
            resources["walltime"] = clock(request.walltime)
        yield from (Directive(f"-l {name}", f"-l {name}={value}") for name, value in resources.items())
        yield directive("-o", self._report_pattern(request), essential=True)
        yield directive("-j", "oe", essential=True)
        yield directive("-m", "n")
        yield directive("-V", essential=True)

    def _report_pattern(self, request: JobRequest) -> str:
        """PBS delivers this file only at the end, so the script writes its own log and this gets PBS's remarks alone.

        A copy that fails holds the job's nodes for half a minute, so none is asked for where history tells as much.
        """
        if self._keeps_history or self._delivery_fails or not is_plain(request.log_folder):
            return "/dev/null"
        report = f"{request.log_folder / request.tag}.out"
        return report if self.torque or request.count == 1 else f"{report}-^array_index^"

    def _memory_scope(self, request: JobRequest) -> str:
        is_scheduled = self._described.queue(request.queue).schedules_memory
        return str(self.site.get("memory_per", "node" if is_scheduled else "none"))

    def _pro_sizes(self, request: JobRequest) -> Iterator[tuple[str, str]]:
        chunk = [str(request.nodes), f"ncpus={request.cores}"]
        if request.ranks_per_node > 1:
            chunk.append(f"mpiprocs={request.ranks_per_node}")
        scope, skipped = self._memory_scope(request), self.skipped(request)
        if request.memory and scope == "core":
            yield self.site.get("memory_resource", "pmem"), f"{mebibytes(request.memory, request.cores)}mb"
        elif request.memory and scope == "node":
            chunk.append(f"{self.site.get('memory_resource', 'mem')}={mebibytes(request.memory)}mb")
        if request.gpus:
            chunk.append(f"{self.site.get('gpu_resource', 'ngpus')}={request.gpus.number}")
        if request.gpus.model:
            chunk.append(f"{self.gpu_model_resource(request)}={request.gpus.model}")
        yield "select", ":".join(part for part in chunk if f"-l {part.partition('=')[0]}" not in skipped)
        if request.nodes > 1:
            yield "place", "scatter"

    def _torque_sizes(self, request: JobRequest) -> Iterator[tuple[str, str]]:
        gpus = f":{self.site.get('gpu_resource', 'gpus')}={request.gpus.number}" if request.gpus else ""
        feature = f":{request.gpus.model}" if request.gpus.model else ""
        yield "nodes", f"{request.nodes}:ppn={request.cores}{gpus}{feature}"
        scope = self._memory_scope(request)
        if request.memory and scope == "core":
            yield self.site.get("memory_resource", "pmem"), f"{mebibytes(request.memory, request.cores)}mb"
        elif request.memory and scope == "node":
            yield self.site.get("memory_resource", "mem"), f"{mebibytes(request.memory) * request.nodes}mb"

    def option_names(self, line: str) -> set[str]:
        names = set()
        for option, values in options_in(line):
            if option in ("-I", "-z") or "block=true" in values:
                raise ConfigError(
                    f"options: Teamster needs qsub to queue the script and print its id, and {line!r} prevents that; "
                    "remove it"
                )
            requested = resources_in(values) if option == "-l" else []
            names |= {f"-l {name}" for name in requested} or {"-J" if option == "-t" else option}
        return names

    def displaced(self, names: set[str]) -> set[str]:
        # PBS Pro refuses `select` beside any of the older ways to give a size.
        ours = set(names)
        if names & {"-l select", "-l nodes", "-l ncpus", "-l procs"}:
            ours |= {"-l select", "-l nodes"}
        if "-e" in names:
            ours.add("-j")
        return ours

    def identity(self, request: JobRequest) -> tuple[str, str]:
        if request.count == 1:
            return "$PBS_JOBID", "0"
        return "$PBS_JOBID", "$PBS_ARRAYID" if self.torque else "$PBS_ARRAY_INDEX"

    def launch(self, request: JobRequest) -> tuple[str, str]:
        launcher = self.site.get("launcher", "pbsdsh -n {node}" if self.torque else "pbsdsh -n {node} --")
        share = request.cores if self.torque else request.ranks_per_node
        return launch.spread(request, launcher, "sed 's/$/ 1/' \"$PBS_NODEFILE\"", share)

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        self.check_array(request)
        _, at, server = (request.queue or "").partition("@")
        self._servers |= {at + server}
        self._requests[request.tag] = request
        reply = self.commands.run("qsub", str(script), folder=request.directory)
        forms = r"(\d+)(?:\[\])?(\.[\w.@:-]*[A-Za-z][\w.@:-]*)", r"(\d+)(?:\[\])?()"
        try:
            number, suffix = self.accepted(request, reply, *forms).groups()
        except Refused as refusal:
            if "Access to queue is denied" in reply.text and (routes := self._described.routes_into(request.queue)):
                hint = f"Queue {request.queue!r} takes jobs only from a routing queue; set queue = {routes[0]!r}"
                refusal.args = (f"{refusal}\n{hint}",)
            raise
        report = request.log_folder / f"{request.tag}.out"
        if request.count == 1:
            outputs = {number + suffix: _Outputs(report, self.log_file(request, 0))}
        else:
            outputs = {
                f"{number}[{index}]{suffix}": _Outputs(Path(f"{report}-{index}"), self.log_file(request, index))
                for index in range(request.count)
            }
        self._outputs.update(outputs)
        self.watch(outputs)
        return list(outputs)

    def watch(self, ids: Iterable[str]) -> None:
        self._suffixes.update({match[1]: match[3] for job in ids if (match := JOB_ID.fullmatch(job))})

    def poll(self) -> list[JobStatus]:
        listed: dict[str, Record] = {}
        for server in sorted(self._servers):
            # `qstat -u` cuts names short and has no full form, so the user's jobs are selected first.
            if ids := self._select(server):
                listed |= self._records_of(ids, server)
        self._notice_failed_delivery(listed)
        return [self._with_route(job) for job in read_jobs(listed, self.torque, self._suffixes)]

    def _select(self, server: str, *conditions: str) -> list[str]:
        reply = self.commands.run("qselect", "-u", self.commands.user, *(["-q", server] if server else []), *conditions)
        return re.findall(r"^\d+(?:\[\d*\])?(?:\.\S+)?$", reply.output(), re.M)

    def _records_of(self, ids: Sequence[str], server: str) -> dict[str, Record]:
        """Plain qstat opens a connection for each id, and some hundreds of those stall PBS for the whole host."""
        listed: dict[str, Record] = {}
        if self._can_group_ids and not self.torque:  # Torque's -E is another option
            for start in range(0, len(ids), _MAX_GROUPED_IDS):
                reply = self._qstat("-E", *(job + server for job in ids[start : start + _MAX_GROUPED_IDS]))
                if re.search(r"(?:invalid|illegal) option -- '?E", reply.err):
                    self._can_group_ids = False
                    return self._records_of(ids, server)
                listed |= job_records(reply)
            return listed
        if len(ids) <= _MAX_SINGLE_QUERIES:
            return job_records(self._qstat(*(job + server for job in ids)))
        reply = self._qstat(server) if server else self._qstat()
        numbers = set(map(_number_of, ids))
        return {name: record for name, record in job_records(reply).items() if _number_of(name) in numbers}

    def _qstat(self, *arguments: str) -> Reply:
        return self.commands.run("qstat", "-f", "-t", *arguments, env={"TZ": "UTC"})

    def _notice_failed_delivery(self, listed: Mapping[str, Record]) -> None:
        for name, record in listed.items():
            if seconds_exiting(record) > _SLOW_DELIVERY and (match := JOB_ID.fullmatch(name)):
                outputs = self._outputs.get(name.removesuffix(match[3]) + self._suffixes.get(match[1], ""))
                if outputs and not os.path.exists(outputs.report):
                    self._delivery_fails = True

    def _with_route(self, job: JobStatus) -> JobStatus:
        """PBS gives no reason for a job that waits in a routing queue."""
        queue = self._described.queues.get(job.queue)
        if job.state != "pending" or job.reason or not (queue and queue.routes_to):
            return job
        destinations = " or ".join(queue.routes_to)
        return replace(job, reason=f"waits in the routing queue {job.queue!r} until {destinations} takes it")

    def cancel(self, ids: Sequence[str]) -> None:
        plain = [job for job in ids if "[" not in job]
        # A list with a subjob in it can be passed over in silence, or crash the server. One range in a call is safe.
        subjobs = [job for job in ids if "[" in job]
        alone = subjobs if self.torque else _ranges(subjobs)
        for some in [*in_calls(plain), *([job] for job in alone)]:
            self._delete(*some)

    def cancel_tagged(self, tag: str) -> bool:
        """qdel takes only ids, and qselect only whole names. Torque gives each job of an array a name of its own."""
        request = self._requests.get(tag)
        if request is None or (self.torque and request.count > 1):
            return False
        _, at, host = (request.queue or "").partition("@")
        server = at + host
        selected = self._select(server, "-N", self.job_name(request))
        # A number in a wrapper's banner looks like an id, so each must show the tag before it is cancelled.
        listed = self._records_of(selected, server) if selected else {}
        tagged = {_number_of(job) for job, record in listed.items() if find_tag(record.get("Job_Name", "")) == tag}
        ours = [job for job in selected if _number_of(job) in tagged]
        for job in ours:
            self._delete(job + server)
        return ours == selected

    def _delete(self, *ids: str) -> None:
        reply = self.commands.run("qdel", *ids)
        if reply.status and not says_only_gone(reply):
            raise reply.no_answer()

    def explain(self, job_id: str) -> Verdict | None:
        # Where history is off, -x hides even a job that is still listed. To Torque it means XML.
        history = [] if self.torque or self._keeps_history is False else ["-x"]
        listed = records(self.commands.optional("qstat", *history, "-f", job_id), "Job Id: ")
        verdict = next((read_ending(record, self.torque) for record in listed.values() if has_ended(record)), None)
        if verdict and verdict.cause:
            return verdict
        for file in self._outputs.get(job_id, ()):
            if notice := read_kill_notice(tail_of(file, _NOTICE_BYTES)):
                return notice
        return verdict


def _number_of(job_id: str) -> str:
    return re.split(r"\D", job_id, maxsplit=1)[0]


def _ranges(subjobs: Iterable[str]) -> list[str]:
    """Subjobs, with each run of neighbours as one range."""
    matches = [match for job in subjobs if (match := JOB_ID.fullmatch(job)) and match[2]]
    runs: list[tuple[str, str, int, int]] = []
    for number, suffix, index in sorted({(match[1], match[3], int(match[2])) for match in matches}):
        first = index
        if runs and runs[-1][:2] == (number, suffix) and runs[-1][3] == index - 1:
            first = runs.pop()[2]
        runs.append((number, suffix, first, index))
    return [
        f"{number}[{first}]{suffix}" if first == last else f"{number}[{first}-{last}]{suffix}"
        for number, suffix, first, last in runs
    ]
