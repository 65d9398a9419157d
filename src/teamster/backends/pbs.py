"""PBS Professional, OpenPBS and Torque."""

import contextlib
import itertools
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from typing import Any, ClassVar

from teamster.backends import launch
from teamster.backends.base import JobRequest, JobStatus, State, Verdict
from teamster.backends.batch import (
    BatchBackend,
    Directive,
    clock,
    directive,
    find_tag,
    flags,
    in_calls,
    is_plain,
    mebibytes,
    memory_scope,
    plain_word,
    resource_name,
    resources_in,
)
from teamster.backends.commands import NotInstalled, Reply
from teamster.backends.pbs_site import Record, describe, read_time, records
from teamster.model import fields
from teamster.model.errors import Cause, ConfigError
from teamster.model.site import Site

_ID = re.compile(r"(\d+)(?:\[(\d*)\])?((?:\.[\w.@:-]+)?)")
_GONE = "Unknown Job Id|Job has finished|finished array subjob|nonexistent job id|for job - (?:COMPLETE|EXITING)"
_EXITS: dict[int, Cause] = {
    -10: "memory",
    -11: "walltime",
    -12: "walltime",
    -26: "memory",
    -27: "memory",
    -28: "walltime",
    -29: "walltime",
}
_PRO_EXITS: dict[int, Cause] = {-4: "node", -11: "preempted", -14: "node", -20: "node"}
_STATES: dict[str, State] = {
    "Q": "pending",
    "W": "pending",
    "T": "pending",
    "R": "running",
    "H": "stuck",
    "C": "ended",
    "F": "ended",
    "X": "ended",
}


class Pbs(BatchBackend):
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
        r"|Unauthorized Request|Bad [UG]ID|Job violates queue|Access to queue is denied|Job rejected by all)"
    )
    refusals = (
        (r"Array job exceeds|Maximum array size exceeded|Requested array size too large", "array_size"),
        (r"would exceed|Maximum number of jobs", "limit"),
        (r"cannot connect to server|End of File|Communication failure|Invalid credential|Premature end", None),
    )

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__(site, submit_via, where)
        self.gives_gpu_ids = self.site.get("gpu_ids", False)
        self._dialect: str | None = self.site.get("dialect")
        self._suffixes: dict[str, str] = {}  # qsub and qstat may spell the server differently
        self._reports: dict[str, Path] = {}
        self._servers = frozenset([""])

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
        return describe(self.commands, self.site.get("gpu_resource", "ngpus"))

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
        # PBS delivers this file only at the end, so the script writes its own log and this gets PBS's remarks alone.
        report = f"{request.tag}.out" if self.torque or request.count == 1 else f"{request.tag}.out-^array_index^"
        yield directive("-o", request.log_folder / report if is_plain(request.log_folder) else "/dev/null", True)
        yield directive("-j", "oe", essential=True)
        yield directive("-m", "n")
        yield directive("-V", essential=True)

    def _pro_sizes(self, request: JobRequest) -> Iterator[tuple[str, str]]:
        chunk = [str(request.nodes), f"ncpus={request.cores}"]
        if request.ranks_per_node > 1:
            chunk.append(f"mpiprocs={request.ranks_per_node}")
        scope, skipped = self.site.get("memory_per", "node"), self.skipped(request)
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
        scope = self.site.get("memory_per", "node")
        if request.memory and scope == "core":
            yield self.site.get("memory_resource", "pmem"), f"{mebibytes(request.memory, request.cores)}mb"
        elif request.memory and scope == "node":
            yield self.site.get("memory_resource", "mem"), f"{mebibytes(request.memory) * request.nodes}mb"

    def option_names(self, line: str) -> set[str]:
        names = set()
        for option, values in flags(line, "-l place=excl"):
            if option in ("-I", "-z") or "block=true" in values:
                raise ConfigError(
                    f"options: with {line!r}, qsub would not just queue the script and name it; remove it"
                )
            requested = resources_in(values) if option == "-l" else []
            names |= {f"-l {name}" for name in requested} or {"-J" if option == "-t" else option}
        return names

    def displaced(self, names: set[str]) -> set[str]:
        # PBS Pro refuses `select` beside any of the older ways to give a size.
        sized = names & {"-l select", "-l nodes", "-l ncpus", "-l procs"}
        return names | ({"-l select", "-l nodes"} if sized else set()) | ({"-j"} if "-e" in names else set())

    def identity(self, request: JobRequest) -> tuple[str, str]:
        return "$PBS_JOBID", "0" if request.count == 1 else "$PBS_ARRAYID" if self.torque else "$PBS_ARRAY_INDEX"

    def launch(self, request: JobRequest) -> tuple[str, str]:
        launcher = self.site.get("launcher", "pbsdsh -n {node}" if self.torque else "pbsdsh -n {node} --")
        share = request.cores if self.torque else request.ranks_per_node
        return launch.spread(request, launcher, "sed 's/$/ 1/' \"$PBS_NODEFILE\"", share)

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        self.check_array(request)
        self._servers |= {"".join((request.queue or "").partition("@")[1:])}
        reply = self.commands.run("qsub", str(script), folder=request.directory)
        job, suffix = self.accepted(
            request, reply, r"(\d+)(?:\[\])?(\.[\w.@:-]*[A-Za-z][\w.@:-]*)", r"(\d+)(?:\[\])?()"
        ).groups()
        report = request.log_folder / f"{request.tag}.out"
        reports = {f"{job}[{index}]{suffix}": Path(f"{report}-{index}") for index in range(request.count)}
        reports = reports if request.count > 1 else {job + suffix: report}
        self._reports.update(reports)
        self.watch(reports)
        return list(reports)

    def watch(self, ids: Iterable[str]) -> None:
        self._suffixes.update({match[1]: match[3] for job in ids if (match := _ID.fullmatch(job))})

    def poll(self) -> list[JobStatus]:
        # `qstat -u` cuts names short and has no full form, so the user's jobs are selected first.
        ids = []
        for server in sorted(self._servers):
            reply = self.commands.run("qselect", "-u", self.commands.user, *(["-q", server] if server else []))
            ids += [
                line + server
                for line in reply.output().splitlines()
                if re.fullmatch(r"\d+(?:\[\d*\])?\.\S+|\d+(?:\[\d*\])?", line)
            ]
        replies = [self.commands.run("qstat", "-f", "-t", *some, env={"TZ": "UTC"}) for some in in_calls(ids)]
        return [job for reply in replies for job in read_queue(reply, self.torque, self._suffixes)]

    def cancel(self, ids: Sequence[str]) -> None:
        plain = [job for job in ids if "[" not in job]
        # A list with a subjob in it can be passed over in silence, or crash the server. One range in a call is safe.
        elements = [job for job in ids if "[" in job]
        for some in [*in_calls(plain), *([job] for job in (elements if self.torque else _ranges(elements)))]:
            reply = self.commands.run("qdel", *some)
            if reply.status and not _only_gone(reply):
                raise reply.no_answer()

    def explain(self, job_id: str) -> Verdict | None:
        history = [] if self.torque else ["-x"]
        for record in records(self.commands.optional("qstat", *history, "-f", job_id), "Job Id: ").values():
            if _STATES.get(record.get("job_state", "")) == "ended":
                return read_ending(record, self.torque)
        with contextlib.suppress(KeyError, OSError):
            if killed := re.search(r"PBS: job killed: (\w+).*", self._reports[job_id].read_text(errors="replace")):
                return Verdict(
                    "memory" if "mem" in killed[1] else "walltime" if killed[1] in ("walltime", "cput") else "unknown",
                    killed[0],
                )
        return None


def read_queue(reply: Reply, torque: bool = False, suffixes: Mapping[str, str] | None = None) -> list[JobStatus]:
    listed = records(reply.out, "Job Id: ")
    # A job that ended since it was selected makes qstat fail, though it lists the others.
    if (reply.status or not listed) and not _only_gone(reply):
        raise reply.no_answer()
    jobs = []
    for name, own in listed.items():
        if not (match := _ID.fullmatch(name)) or match[2] == "":
            continue
        array, index, suffix = match.groups()
        parent = listed.get(f"{array}[]{suffix}", {})
        record = {key: parent[key] for key in ("Job_Name", "queue", "comment") if key in parent} | dict(own)
        words, comment = record.get("job_state", ""), record.get("comment", "")
        state = _STATES.get(words, "unknown")
        if words == "Q" and (comment.startswith("Can Never Run") or parent.get("job_state") == "H"):
            state = "stuck"
        reason = comment if state in ("pending", "stuck") and not comment.startswith("Job Array Began") else ""
        suffix = (suffixes or {}).get(array, suffix)
        jobs.append(
            JobStatus(
                id=array + (f"[{index}]" if index else "") + suffix,
                state=state,
                words=words,
                tag=find_tag(record.get("Job_Name", "")),
                index=int(index or 0),
                array=array + suffix,
                queue=record.get("queue", ""),
                reason=reason or ("held" if state == "stuck" else ""),
                expected_start=_moment(record.get("estimated.start_time", "")) if state == "pending" else None,
                time_left=_time_left(record) if state == "running" else None,
                cause=read_ending(record, torque).cause if state == "ended" else None,
            )
        )
    return jobs


def read_ending(record: Record, torque: bool) -> Verdict:
    status, comment = record.get("Exit_status") or record.get("exit_status", ""), record.get("comment", "")
    code = int(status) if re.fullmatch(r"-?\d+", status) else 0
    cause = _EXITS.get(code) if torque or code <= -26 else _PRO_EXITS.get(code)
    if exceeded := re.search(r"exceeded resource (v?mem|walltime)", comment):
        cause = "walltime" if exceeded[1] == "walltime" else "memory"
    elif cause is None and ("terminated" in comment or record.get("substate") == "91"):
        cause = "cancelled"
    used = record.get("resources_used.mem")
    parts = [comment, status and f"exit status {status}", used and f"memory used {used}"]
    return Verdict(cause, ", ".join(filter(None, parts)) or "finished")


def _time_left(record: Record) -> float | None:
    limit = read_time(record.get("Resource_List.walltime", ""))
    # The time used is brought up to date only every minute or two.
    started = _moment(record.get("stime") or record.get("start_time", ""))
    used = time.time() - started if started else read_time(record.get("resources_used.walltime", ""))
    return max(limit - used, 0) if limit and used is not None else None


def _moment(text: str) -> float | None:
    parsed = parsedate_tz(f"{text} +0000")  # it reads ctime's English names in any locale
    return float(mktime_tz(parsed)) if parsed else None


def _only_gone(reply: Reply) -> bool:
    complaints = [line for line in reply.text.splitlines() if re.match(r"q(?:del|stat):|Connection|Couldn't", line)]
    return bool(complaints) and all(re.search(_GONE, line, re.I) for line in complaints)


def _ranges(elements: Iterable[str]) -> Iterator[str]:
    """Subjobs, with each run of neighbours as one range."""
    parts = sorted(
        {(match[1], match[3], int(match[2])) for job in elements if (match := _ID.fullmatch(job)) and match[2]}
    )
    for (array, suffix, _), run in itertools.groupby(enumerate(parts), lambda it: (*it[1][:2], it[1][2] - it[0])):
        first, *rest = (part[2] for _, part in run)
        yield f"{array}[{first}{f'-{rest[-1]}' if rest else ''}]{suffix}"
