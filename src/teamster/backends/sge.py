"""Grid Engine: Son of Grid Engine, Univa and Altair Grid Engine, and Open Cluster Scheduler."""

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar
from xml.etree import ElementTree

from teamster.backends import launch
from teamster.backends.base import JobRequest, JobStatus, State, Verdict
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
from teamster.backends.commands import Reply
from teamster.backends.sge_options import effects_of, full_name, hard_options, slots_in
from teamster.backends.sge_site import (
    Catalogue,
    Resource,
    is_booked_once,
    numbers,
    read_size,
    read_time,
    read_xml,
    settings,
)
from teamster.model import fields
from teamster.model.errors import Cause, ConfigError
from teamster.model.site import OptionEffects, Site
from teamster.model.units import MIB

_LAUNCHER = "qrsh -inherit -nostdin {host}"
_ADDRESS_SPACE_LIMITS = {"h_vmem", "s_vmem", "h_data"}
_ADDRESS_SPACE_OVERHEAD = 512 * MIB
_REASON_LIFETIME = 30.0  # seconds: reasons take a second command, which is not worth running at every poll
_FAILURES: dict[int, Cause] = {
    19: "node",
    20: "node",
    21: "node",
    22: "node",
    25: "preempted",
    44: "walltime",
    45: "walltime",
    46: "memory",
}
_LIMIT_ENFORCED = 37


class GridEngine(BatchBackend):
    """Owns what it has learnt of the site, and the latest reasons for waiting. The fleet's threads call it."""

    name = "sge"
    site_checks: ClassVar[Mapping[str, fields.Check]] = {
        **BatchBackend.site_checks,
        "parallel_environment": plain_word,
        "multi_node_environment": plain_word,
        "memory_resource": fields.several(resource_name),
        "memory_per": memory_scope,
        "gpu_resource": resource_name,
        "gpu_model_resource": resource_name,
        "gpu_ids": fields.flag,
    }
    spans_nodes = True
    node_variable = launch.NODE_VARIABLE
    warning_signals = ("SIGUSR2",)
    command_names = ("qsub", "qstat", "qdel", "qacct", "qconf", "qhost")
    prefix = "#$"
    array_option = "-t"
    name_option = "-N"
    log_options = ("-o", "-e")
    first_index = 1
    rejection = r"(?m)Unable to run job|^qsub: "
    final_refusals = (
        r"Unable to run job: .*(?:unknown (?:queue|resource)|no suitable queues|does not exist|is not a \w+ \w+)"
    )
    refusals = (
        (r"jobs are allowed (?:per user|in the system)|Only \d+ jobs are allowed", "array_limit"),
        (r"job with more than \d+ tasks", "array_size"),
        (r"commlib error|unable to (?:send message|contact qmaster)|failed receiving gdi|rejected for now", None),
    )

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__(site, submit_via, where)
        self.gives_gpu_ids = self.site.get("gpu_ids", False)
        self._catalogue = Catalogue(self.commands)
        self._reasons: dict[tuple[str, str], tuple[float, str]] = {}
        """By submission and state: until when a reason holds, and the reason."""
        self._described = Site()
        self._resources: Mapping[str, Resource] = {}

    def describe(self) -> Site:
        if _ADDRESS_SPACE_LIMITS.intersection(self._memory_resources()):
            self.worker_overhead = _ADDRESS_SPACE_OVERHEAD
        self._resources = self._catalogue.resources()
        self._described = self._catalogue.describe(self._memory_resources(), self._gpu_resource())
        return self._described

    def effects_of(self, options: Sequence[str]) -> OptionEffects:
        return effects_of(options, self._resources, self.site.get("memory_per"))

    def discovered(self) -> dict[str, object]:
        return {
            "parallel_environment": self._catalogue.environment(None, "$pe_slots"),
            "memory_resource": list(self._catalogue.memory_resources()),
            "gpu_resource": self._catalogue.gpu_resource(),
        }

    def job_name(self, request: JobRequest) -> str:
        name = super().job_name(request)
        return name if name[0].isalpha() else f"_{name}"

    def script(self, request: JobRequest) -> str:
        return super().script(replace(request, cores=self._slots_for(request)))

    def _slots_for(self, request: JobRequest) -> int:
        """The job's cores, or a few more where its GPUs' ids would otherwise be lost.

        Open Cluster Scheduler grants as many ids of a resource map as share times slots, cut to a whole number. So the
        share must be a fraction that a float holds exactly.
        """
        if not (request.gpus and self._shares_gpu_ids()):
            return request.cores
        slots = request.cores
        while (slots // math.gcd(slots, request.gpus.number)).bit_count() != 1:
            slots += 1
        hosts = [node for node in self._described.queue(request.queue).nodes if node.gpus != 0]
        fits = not hosts or any(slots <= (node.cores or slots) for node in hosts)
        return slots if fits and request.nodes == 1 else request.cores

    def _shares_gpu_ids(self) -> bool:
        name, known = self._gpu_resource() or "", self._catalogue.resources()
        return name in known and known[name].type == "RSMAP" and not is_booked_once(name, known)

    def _gpu_share(self, name: str, gpus: int, slots: int) -> str:
        """Most sites charge GPUs for each slot."""
        if self._booked_once(name):
            return str(gpus)
        if not self._shares_gpu_ids():
            # Rounded down, the shares never come to more than the host has.
            return f"{math.floor(gpus / slots * 1e6) / 1e6:f}".rstrip("0").rstrip(".")
        # Where the slots could not be chosen, all the digits of a third, say, still multiply to a whole number.
        if gpus / slots * slots != gpus:
            raise ConfigError(
                f"{name} is charged for each slot, and {gpus} of it cannot be divided exactly among {slots} slots; "
                "ask for a number of cores that is a power of two"
            )
        return repr(gpus / slots).removesuffix(".0")

    def directives(self, request: JobRequest) -> Iterator[Directive]:
        def resource(name: str, value: object) -> Directive:
            return Directive(f"-l {full_name(name, self._catalogue.resources())}", f"-l {name}={value}")

        theirs = self.names_in(self.options(request)) | self.skipped(request)
        yield directive("-N", self.job_name(request), essential=True)
        yield directive("-S", "/bin/bash", essential=True)
        if request.count > 1:
            yield directive("-t", f"1-{request.count}", essential=True)
        if request.queue:
            yield directive("-q", plain_word(request.queue, "queue"))
        if request.account:
            is_project = request.account in self._catalogue.qconf("-sprjl").split()
            yield directive("-P" if is_project else "-A", plain_word(request.account, "account"))
        slots = request.cores
        if "-pe" in theirs:
            slots = max((slots_in(self.options(request)) or 1) // request.nodes, 1)
        elif request.cores * request.nodes > 1:
            yield directive("-pe", f"{self._environment(request)} {request.cores * request.nodes}")
        if request.memory:
            for name in self._memory_resources():
                scope = self.site.get("memory_per") or ("node" if self._booked_once(name) else "core")
                yield resource(name, f"{mebibytes(request.memory, slots if scope == 'core' else 1)}M")
        if request.gpus:
            name = self._gpu_resource() or ""
            if not name and not any("gpu" in option.lower() for option in theirs):
                raise ConfigError(
                    "no resource of this Grid Engine is known to count GPUs; name it in [site] gpu_resource"
                )
            if name:
                yield resource(name, self._gpu_share(name, request.gpus.number, slots))
            if request.gpus.model:
                yield resource(self.gpu_model_resource(request), request.gpus.model)
        if request.walltime:
            yield resource("h_rt", clock(request.walltime))
        if is_plain(request.log_folder):
            log = f"{request.log_folder}/{request.tag}.{'$TASK_ID' if request.count > 1 else 1}.log"
            yield Directive("-o", f"-o {log}", essential=True, opens_log=True)
        else:
            yield directive("-o", "/dev/null", essential=True)
        yield directive("-j", "y", essential=True)
        yield directive("-r", "n", essential=True)
        if is_plain(request.directory):
            yield directive("-cwd", essential=True)
        yield from (directive(option, essential=True) for option in ("-V", "-notify"))

    def option_names(self, line: str) -> set[str]:
        names = set()
        for option, values in hard_options(line):
            if option == "-sync" and values[:1] not in (["n"], ["no"]):
                raise ConfigError(
                    "options: Teamster needs qsub to queue the script and return at once, and -sync prevents that; "
                    "remove it"
                )
            requested = resources_in(values) if option == "-l" else []
            names |= {f"-l {full_name(name, self._catalogue.resources())}" for name in requested} or {option}
        return names

    def displaced(self, names: set[str]) -> set[str]:
        clashes = {"-wd": "-cwd", "-e": "-j"}
        return names | {clashes[name] for name in names & clashes.keys()}

    def identity(self, request: JobRequest) -> tuple[str, str]:
        return ("$JOB_ID.$SGE_TASK_ID", "$SGE_TASK_ID") if request.count > 1 else ("$JOB_ID", "1")

    def preamble(self, request: JobRequest) -> list[str]:
        return [
            "trap '' USR1  # with -notify, this announces a mere suspension",
            'if [ "$(ulimit -v)" != unlimited ]; then  # each thread would reserve a heap and a stack against h_vmem',
            "    export MALLOC_ARENA_MAX=${MALLOC_ARENA_MAX:-1}; ulimit -S -s 8192 2>/dev/null",
            "fi",
        ]

    def launch(self, request: JobRequest) -> tuple[str, str]:
        return launch.spread(request, self.site.get("launcher", _LAUNCHER), 'cat "$PE_HOSTFILE"', request.cores)

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        self.check_array(request)
        reply = self.commands.run("qsub", str(script), folder=request.directory)
        forms = r'Your job(?:-array)? (\d+)(?:\.[\d:-]+)? \(".*"\) has been submitted\.?', r"(\d+)(?:\.\d+-\d+:\d+)?"
        job = self.accepted(request, reply, *forms)[1]
        return [f"{job}.{index + 1}" for index in range(request.count)] if request.count > 1 else [job]

    def poll(self) -> list[JobStatus]:
        reply = self.commands.run("qstat", "-xml", "-r", "-u", self.commands.user, env={"TZ": "UTC"})
        return [self._stuck_if_barred(job) for job in self._with_reasons(read_queue(reply, time.time()))]

    def cancel(self, ids: Sequence[str]) -> None:
        for some in in_calls(ids):
            reply = self.commands.run("qdel", *some)
            answered = re.search("does not exist|already in deletion|has deleted|has registered", reply.text)
            if reply.status and (not answered or re.search("unable to|commlib|privileges", reply.text)):
                raise reply.no_answer()

    def cancel_tagged(self, tag: str) -> bool:
        self.cancel([f"*{tag}"])  # qdel takes a pattern for the names of jobs
        return True

    def explain(self, job_id: str) -> Verdict | None:
        job, _, element = job_id.partition(".")
        return read_accounting(self.commands.optional("qacct", "-j", job, *(["-t", element] if element else [])))

    def _stuck_if_barred(self, job: JobStatus) -> JobStatus:
        """qsub accepts a job for queues that its user may not use, and it then waits for ever."""
        if job.state != "pending" or not job.queue:
            return job
        barred = re.findall(r'has no permission for cluster queue "([^"]+)"', job.reason)
        if set(job.queue.split(",")) <= set(barred):
            return replace(job, state="stuck")
        # The scheduler's own reasons are often switched off.
        if not job.reason and self._described.queue(job.queue).access == "denied":
            return replace(job, state="stuck", reason=f"the access lists of {job.queue} leave you out")
        return job

    def _with_reasons(self, jobs: list[JobStatus]) -> list[JobStatus]:
        now = time.monotonic()
        waiting = {(job.array, job.words): job for job in jobs if _needs_reason(job)}
        # The scheduler has not looked at a new job yet, so its reason is first asked for at the next poll.
        known = {}
        for key, job in waiting.items():
            known[key] = self._reasons.get(key, (-math.inf if job.state == "stuck" else now, ""))
        if due := [key for key, (until, _) in known.items() if until < now]:
            arrays = ",".join(dict.fromkeys(array for array, _ in due))
            records = re.split(r"^job_number:\s*(\d+)", self.commands.optional("qstat", "-j", arrays), flags=re.M)
            details = dict(zip(records[1::2], records[2::2], strict=True))
            for key in due:
                reason = read_reason(details.get(key[0], ""), waiting[key])
                known[key] = now + (_REASON_LIFETIME if reason else _REASON_LIFETIME / 6), reason
        self._reasons = known
        return [replace(job, reason=known.get((job.array, job.words), (0, ""))[1] or job.reason) for job in jobs]

    def _memory_resources(self) -> tuple[str, ...]:
        if self.site.get("memory_per") == "none":
            return ()
        return self.site.get("memory_resource") or self._catalogue.memory_resources()

    def _gpu_resource(self) -> str | None:
        return self.site.get("gpu_resource") or self._catalogue.gpu_resource()

    def _booked_once(self, name: str) -> bool:
        return is_booked_once(name, self._catalogue.resources())

    def _environment(self, request: JobRequest) -> str:
        key, rule = "parallel_environment", "$pe_slots"
        if request.nodes > 1:
            key, rule = "multi_node_environment", str(request.cores)
        if name := self.site.get(key) or self._catalogue.environment(request.queue, rule):
            return name
        raise ConfigError(
            f"no parallel environment of {request.queue or 'any queue'} is known to give {request.cores} slots on "
            f"{'one host' if request.nodes == 1 else 'each host'} (allocation_rule {rule}); name one in [site] {key}. "
            f"There are: {', '.join(self._catalogue.qconf('-spl').split()) or 'none'}"
        )


def _needs_reason(job: JobStatus) -> bool:
    return bool(job.tag) and (job.state == "stuck" or (job.state == "pending" and not job.reason))


def read_queue(reply: Reply, now: float) -> list[JobStatus]:
    """The listing of `qstat -xml`, with times in UTC."""
    jobs = {}
    for entry in read_xml(reply, "job_info").iter("job_list"):
        array, letters = entry.findtext("JB_job_number", ""), entry.findtext("state", "")
        state, reason = _state_of(entry)
        limits = [read_time(it.text or "") for it in entry.iter("hard_request") if it.get("name") == "h_rt"]
        time_left = None
        if state == "running" and limits and limits[0] and (started := _moment(entry.findtext("JAT_start_time", ""))):
            time_left = max(started + limits[0] - now, 0)
        given = entry.findtext("queue_name")
        queues = [given] if given else [asked.text or "" for asked in entry.iter("hard_req_queue")]
        for number in list(numbers(entry.findtext("tasks", ""))) or [0]:
            job = f"{array}.{number}" if number else array
            jobs[job] = JobStatus(
                id=job,
                state=state,
                words=letters,
                tag=find_tag(entry.findtext("JB_name", "")),
                index=max(number - 1, 0),
                array=array,
                queue=",".join(dict.fromkeys(queue.partition("@")[0] for queue in queues)),
                reason=reason,
                time_left=time_left,
            )
    return list(jobs.values())


def _state_of(entry: ElementTree.Element) -> tuple[State, str]:
    """With the reason for it, where the listing tells."""
    letters = entry.findtext("state", "")
    if "z" in letters:
        return "ended", ""
    if "d" in letters:
        return "unknown", ""
    if "E" in letters:
        return "stuck", "in an error state"
    if "h" in letters and "q" in letters:
        awaited = [job.text or "" for kind in ("predecessor_jobs", "ad_predecessor_jobs") for job in entry.iter(kind)]
        return ("pending", f"waits for a dependency (job {', '.join(awaited)})") if awaited else ("stuck", "held")
    if letters in ("qw", "w", "Rq", "t", "Rt"):
        return "pending", ""
    return "running" if letters in ("r", "Rr", "hr") else "unknown", ""


def read_reason(details: str, job: JobStatus) -> str:
    """Why a job waits, from `qstat -j`, without what it says of queues that the job did not ask for."""
    if error := re.search(r"^error reason[ \d]*:\s*(?:.*?\]:\s*)?(.*)", details, re.M):
        return error[1] if "E" in job.words else ""
    lines = dict.fromkeys(line.strip() for line in details.partition("scheduling info:")[2].splitlines())
    asked = "|".join(map(re.escape, job.queue.split(",")))
    elsewhere = rf'^queue instance "(?!(?:{asked})@)|hard queue list|^=+$' if job.queue else "^=+$"
    own = [line for line in lines if line and not re.search(elsewhere, line)]
    return "; ".join(sorted(own, key=lambda line: line.startswith("queue instance"))[:3])


def read_accounting(listing: str) -> Verdict | None:
    # Ids are reused, and a rescheduled job has a record for each start. The last is ours.
    record = settings(re.split(r"^=+$", listing, flags=re.M)[-1])
    if not (code := re.match(r"\d+", record.get("failed", ""))):
        return None
    asked = dict(re.findall(r"(\w+)=([^\s,]+)", record.get("category", "")))
    lasted, time_limit = read_time(record.get("ru_wallclock", "")), read_time(asked.get("h_rt", ""))
    peak, memory_limit = read_size(record.get("maxvmem", "")), read_size(asked.get("h_vmem", ""))
    cause = _FAILURES.get(int(code[0]))
    if cause is None and time_limit and (lasted or 0) >= time_limit:
        cause = "walltime"
    elif int(code[0]) == _LIMIT_ENFORCED:
        # One code stands for both limits.
        over = peak and memory_limit and peak >= memory_limit * int(record.get("slots", 1))
        cause = "walltime" if memory_limit else "unknown"
        if over or time_limit:  # a time limit that was reached has been dealt with above
            cause = "memory"
    elif cause is None and record.get("deleted_by", "NONE") != "NONE":
        cause = "cancelled"
    keys = [key for key in ("failed", "exit_status", "ru_wallclock", "maxvmem") if key in record]
    return Verdict(cause, ", ".join(f"{key} {' '.join(record[key].split())}" for key in keys))


def _moment(text: str) -> float | None:
    try:
        return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()
    except ValueError:
        return None
