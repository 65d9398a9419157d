"""IBM Spectrum LSF."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from teamster.backends import launch
from teamster.backends.base import JobRequest, JobStatus, State, Verdict
from teamster.backends.batch import (
    BatchBackend,
    Directive,
    directive,
    find_tag,
    in_calls,
    mebibytes,
    memory_scope,
    plain_word,
)
from teamster.backends.commands import Reply
from teamster.backends.lsf_options import effects_of, options_in
from teamster.backends.lsf_site import ONE_TRY, describe, parameters
from teamster.model import fields
from teamster.model.errors import Cause, ConfigError
from teamster.model.site import OptionEffects, Site

_LAUNCHER = "blaunch {host}"
_JSRUN = "jsrun -n {nodes} -r 1 -a 1 -c {cores} -g {gpus} -b none -X 1"
_JSRUN_RANKS = "jsrun -n {nodes} -r 1 -p {ranks} -c ALL_CPUS -g ALL_GPUS -b packed:{cores_per_rank}"
# The name comes last, since it may hold the delimiter. Older releases know only the first list.
_BASIC_FIELDS = ("jobid", "jobindex", "stat", "queue", "job_name")
_FIELDS = (*_BASIC_FIELDS[:-1], "run_time", "runtimelimit", "exit_reason", "pend_reason", "job_name")
_STATES: dict[str, State] = {
    "PEND": "pending",
    "WAIT": "pending",
    "PROV": "pending",
    "PSUSP": "stuck",
    "RUN": "running",
    "DONE": "ended",
    "EXIT": "ended",
    "ZOMBI": "ended",
}
# Releases differ in whether they print the keyword, its sentence or both.
_ENDINGS: dict[str, Cause] = {
    r"TERM_(?:MEMLIMIT|SWAP)|memory usage limit|swap usage limit": "memory",
    r"TERM_(?:RUNLIMIT|CPULIMIT|DEADLINE|WINDOW)|run time limit|CPU usage limit|deadline|run window": "walltime",
    r"TERM_(?:PREEMPT|LOAD|RC|REQUEUE_\w+)\b|preempt|requeued|load exceeds": "preempted",
    r"TERM_(?:(?:FORCE_)?(?:OWNER|ADMIN)|BUCKET_KILL)|killed by (?:owner|root)|bkill": "cancelled",
    r"TERM_(?:ZOMBIE|REMOVE_HUNG_JOB)|LSF is not available": "node",
    r"TERM_(?:PROCESSLIMIT|THREADLIMIT|EXTERNAL_SIGNAL)": "unknown",
}
_HOPELESS = r"[Dd]ependency condition invalid or never satisfied"


class Lsf(BatchBackend):
    """Owns what it has learnt of the site's parameters and release. The fleet's threads call it."""

    name = "lsf"
    site_checks: ClassVar[Mapping[str, fields.Check]] = {
        **BatchBackend.site_checks,
        "script_on": fields.one_of("stdin", "argument"),
        "memory_per": memory_scope,
        "reserve_per": memory_scope,
        "whole_nodes": fields.flag,
    }
    spans_nodes = True
    node_variable = launch.NODE_VARIABLE
    warning_signals = ("SIGUSR2", "SIGINT")
    command_names = ("bsub", "bjobs", "bkill", "bhist", "bqueues", "bhosts", "lshosts", "bmgroup", "bparams", "busers")
    prefix = "#BSUB"
    name_option = "-J"
    log_options = ("-o", "-e")
    first_index = 1
    rejection = r"Job not submitted"
    final_refusals = (
        r"(?:No such queue|Bad [\w, ]+|User cannot use the queue|Too many (?:processors|tasks) requested"
        r"|Cannot exceed queue's hard limit\(s\)|Queue (?:does not accept|only accepts) \w+ jobs)\. Job not submitted"
    )
    refusals = (
        (r"Pending job (?:\w+ )?threshold reached|queue has reached its job limit", "limit"),
        (r"Job array index too large", "array_size"),
        (r"Queue has been closed|Request aborted by esub", "never"),
        (
            r"not responding|Cannot connect to LSF|LSF is down|LSF is processing your request"
            r"|Failed in an LSF library call|(?:batch daemon|Batch library) internal error|System call failed"
            r"|Cannot allocate memory|Batch daemon cannot fork|Batch protocol error|XDR encode/decode error"
            r"|Communication timeout|Timeout on connect call|Connection refused by server|Server is not connected",
            None,
        ),
    )

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__(site, submit_via, where)
        if self.site.get("whole_nodes"):
            self.site.setdefault("mpi_launcher", _JSRUN_RANKS)
        self._fields: tuple[str, ...] = _FIELDS
        self._requests: dict[str, JobRequest] = {}
        """By tag."""
        self._parameters = functools.cache(lambda: parameters(self.commands))

    def describe(self) -> Site:
        return describe(self.commands, self._parameters(), self.site.get("whole_nodes", False))

    def effects_of(self, options: Sequence[str]) -> OptionEffects:
        return effects_of(options, limit_is_per_core=self.site.get("memory_per") == "core")

    def discovered(self) -> dict[str, object]:
        return {"reserve_per": self._reserve_per()}

    def job_name(self, request: JobRequest) -> str:
        return super().job_name(request) + (f"[1-{request.count}]" if request.count > 1 else "")

    def directives(self, request: JobRequest) -> Iterator[Directive]:
        yield directive("-J", f'"{self.job_name(request)}"', essential=True)
        if request.queue:
            names = " ".join(plain_word(name, "queue") for name in request.queue.replace(",", " ").split())
            yield directive("-q", f'"{names}"' if " " in names else names)
        if request.account:
            yield directive("-P", plain_word(request.account, "account"))
        if self.site.get("whole_nodes"):
            yield directive("-nnodes", request.nodes)
        else:
            yield directive("-n", request.cores * request.nodes)
            span = "hosts=1" if request.nodes == 1 else f"ptile={request.cores}"
            yield Directive("-R span", f'-R "span[{span}]"')
            yield from self._memory(request)
            if request.gpus:
                model = f":gmodel={request.gpus.model}" if request.gpus.model else ""
                yield directive("-gpu", f'"num={request.gpus.number}:j_exclusive=yes{model}"')
        if request.walltime:
            hours, minutes = divmod(math.ceil(request.walltime / 60), 60)
            yield directive("-W", f"{hours}:{minutes:02}")
        # LSF would add a report that quotes the whole script, so the script writes its own log.
        yield directive("-o", "/dev/null", essential=True)
        yield directive("-rn", essential=True)

    def _memory(self, request: JobRequest) -> Iterator[Directive]:
        """Always with a unit: what a bare number means differs between sites, and even between their hosts."""
        if not request.memory:
            return
        per_core, per_node = mebibytes(request.memory, request.cores), mebibytes(request.memory)
        if (scope := self.site.get("memory_per", "node")) != "none":
            yield Directive("-M", f"-M {per_core if scope == 'core' else per_node * request.nodes}MB")
        if scope == "node" and "-M" not in self.names_in(self.options(request)) | self.skipped(request):
            # Without this, control groups enforce the limit times the number of slots.
            yield directive("-hl")
        if (scope := self._reserve_per()) != "none":
            yield Directive("-R rusage", f'-R "rusage[mem={per_core if scope == "core" else per_node}MB]"')

    def _reserve_per(self) -> str:
        if "reserve_per" in self.site:
            return str(self.site["reserve_per"])
        limit_per = str(self.site.get("memory_per", "node"))
        if limit_per == "none":
            return "none"
        told = [self._parameters().get(f"RESOURCE_RESERVE_PER_{unit}", "").upper() for unit in ("TASK", "SLOT")]
        if "Y" in told:
            return "core"
        return "node" if "N" in told else limit_per

    def option_names(self, line: str) -> set[str]:
        names = set()
        for option, values in options_in(line):
            if option in ("-K", "-I", "-Ip", "-Is"):
                raise ConfigError(
                    f"options: Teamster needs bsub to queue the script and return at once, and {option} prevents "
                    "that; remove it"
                )
            sections = re.findall(r"span|rusage(?=$|\[[^\]]*\bmem\b)", " ".join(values)) if option == "-R" else []
            names |= {f"-R {section}" for section in sections} or {{"-oo": "-o", "-eo": "-e"}.get(option, option)}
        return names

    def spelled_out(self, name: str) -> str:
        if name in ("span", "rusage"):
            return f"-R {name}"
        return name if name.startswith("-") else f"-{name}"

    def displaced(self, names: set[str]) -> set[str]:
        ours = set(names)
        if "-r" in names:
            ours.add("-rn")
        if "-nnodes" in names:
            ours |= {"-n", "-R span"}
        return ours

    def identity(self, request: JobRequest) -> tuple[str, str]:
        return ("${LSB_JOBID}[$LSB_JOBINDEX]", "$LSB_JOBINDEX") if request.count > 1 else ("$LSB_JOBID", "1")

    def launch(self, request: JobRequest) -> tuple[str, str]:
        launcher = self.site.get("launcher", _JSRUN if self.site.get("whole_nodes") else _LAUNCHER)
        return launch.spread(request, launcher, "printf '%s %s\\n' $LSB_MCPU_HOSTS", request.cores)

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        if "-J" in self.skipped(request):
            raise ConfigError("skip_options: -J names a job and makes its array, so it cannot be skipped")
        self._requests[request.tag] = request
        if self.site.get("script_on") == "argument":
            script.chmod(script.stat().st_mode | 0o100)  # the node runs the file itself
            reply = self.commands.run("bsub", str(script), folder=request.directory, env=ONE_TRY)
        else:
            reply = self.commands.run("bsub", stdin=script, folder=request.directory, env=ONE_TRY)
        job = self.accepted(request, reply, r"Job <(\d+)> is submitted.*", r"(\d+)")[1]
        return [f"{job}[{index + 1}]" for index in range(request.count)] if request.count > 1 else [job]

    def poll(self) -> list[JobStatus]:
        reply = self.commands.run("bjobs", "-a", "-o", f"{' '.join(self._fields)} delimiter='^'", env=ONE_TRY)
        if "not a valid field name" in reply.text and self._fields != _BASIC_FIELDS:
            self._fields = _BASIC_FIELDS
            return self.poll()
        return read_queue(reply, self._fields)

    def cancel(self, ids: Sequence[str]) -> None:
        # To bkill, 0 means all of the user's jobs.
        for some in in_calls([job for job in ids if re.fullmatch(r"[1-9]\d*(?:\[\d+\])?", job)]):
            reply = self.commands.run("bkill", *some, env=ONE_TRY)
            answers = re.findall(r"is being|is not found|already finished|No matching job|is in progress", reply.text)
            if reply.status and len(answers) < len(some):
                raise reply.no_answer()

    def cancel_tagged(self, tag: str) -> bool:
        """Without the id 0, bkill takes only the latest match. With it, a wrapper that drops -J would take all jobs."""
        request = self._requests.get(tag)
        if request is None:
            return False
        reply = self.commands.run("bkill", "-J", super().job_name(request), env=ONE_TRY)
        if re.search(r"No matching job|No unfinished job|is not found", reply.text):
            return True
        jobs = re.findall(r"Job <([^>]+)>(?: is being|: Job has already finished|: Operation is in)", reply.text)
        if not jobs:
            raise reply.no_answer()
        return "[" not in jobs[0] or len(jobs) >= request.count

    def explain(self, job_id: str) -> Verdict | None:
        # bhist folds long lines, even within a word.
        history = re.sub(r"\n {10,}", "", self.commands.optional("bhist", "-l", job_id))
        ending = re.search(r"(?:Completed <exit>; )?(TERM_\w+[^;\n]*)", history) or re.search(
            r"(Exited (?:with|by)[^.;\n]*|Done successfully)", history
        )
        return Verdict(read_cause(ending[1]), ending[1]) if ending else None


def read_queue(reply: Reply, columns: Sequence[str] = _FIELDS) -> list[JobStatus]:
    rows = [line.split("^", len(columns) - 1) for line in reply.out.splitlines() if re.match(r"\d+\^", line)]
    # The exit status tells nothing: a site may have it be 255 for an empty listing.
    empty = re.search(r"No (?:unfinished )?job found", reply.text)
    if (not rows and not empty) or (rows and reply.status and "is not found" not in reply.text):
        raise reply.no_answer()
    jobs = []
    for row in rows:
        if len(row) < len(columns):
            raise reply.no_answer()
        record = {
            column: "" if value.strip() == "-" else value.strip() for column, value in zip(columns, row, strict=True)
        }
        array, number, spelled = record["jobid"], int(record["jobindex"] or 0), record["stat"]
        state = _STATES.get(spelled, "unknown")
        reason = record.get("exit_reason" if state == "ended" else "pend_reason", "")
        if state == "pending" and re.search(_HOPELESS, reason):
            state = "stuck"
        cause = read_cause(reason) if state == "ended" else None
        limit, used = _seconds(record.get("runtimelimit", ""), 60), _seconds(record.get("run_time", ""), 1)
        jobs.append(
            JobStatus(
                id=f"{array}[{number}]" if number else array,
                state=state,
                words=spelled,
                tag=find_tag(record["job_name"]),
                index=max(number - 1, 0),
                array=array,
                queue=record["queue"],
                reason=reason,
                time_left=max(limit - used, 0) if state == "running" and limit and used is not None else None,
                cause="node" if spelled == "ZOMBI" else cause,
            )
        )
    return jobs


def read_cause(reason: str) -> Cause | None:
    return next((cause for pattern, cause in _ENDINGS.items() if re.search(pattern, reason)), None)


def _seconds(text: str, unit: int) -> float | None:
    """A time is a number of `unit` seconds or, where the site has asked for that, a clock reading."""
    if reading := re.match(r"(\d+):(\d+):(\d+)", text):
        return int(reading[1]) * 3600.0 + int(reading[2]) * 60 + int(reading[3])
    number = re.match(r"\d+(?:\.\d*)?", text)
    return float(number[0]) * unit if number else None
