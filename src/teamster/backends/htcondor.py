"""HTCondor. Its jobs run the same script as any other's; the script's directives become the submit description."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from teamster.backends.base import JobRequest, JobStatus, State, Verdict
from teamster.backends.batch import BatchBackend, Directive, in_calls, mebibytes, plain_word, resource_name
from teamster.backends.commands import Reply
from teamster.model import fields
from teamster.model.errors import Cause, ConfigError
from teamster.model.site import Limit, Node, OptionEffects, Queue, Site
from teamster.model.units import GIB, MIB

Ad = Mapping[str, Any]

_JOB = (
    "ClusterId,ProcId,JobStatus,TeamsterTag,HoldReason,HoldReasonCode,LastRejMatchReason,"
    "AllowedJobDuration,JobCurrentStartDate,FileSystemDomain,Requirements"
)
_ENDING = "JobStatus,ExitCode,ExitSignal,ExitBySignal,RemoveReason,LastHoldReason,LastHoldReasonCode,MemoryUsage"
_SLOT = "Machine,TotalSlotCpus,TotalSlotMemory,TotalSlotGPUs,FileSystemDomain"
_STATES: dict[int, tuple[State, str]] = {
    1: ("pending", "Idle"),
    2: ("running", "Running"),
    3: ("unknown", "Removed"),
    4: ("ended", "Completed"),
    5: ("stuck", "Held"),
    6: ("unknown", "TransferringOutput"),
    7: ("unknown", "Suspended"),
}
_OUT_OF_RESOURCES = 34
_HOLDS: dict[int, Cause] = {_OUT_OF_RESOURCES: "memory", 46: "walltime", 47: "walltime"}
_SPOOLING = 16
# An evicted job would start again under the same id, and a held one would outlive a driver that died.
_REMOVE = "(JobStatus == 1 && NumJobStarts > 0) || (JobStatus == 5 && time() - EnteredCurrentStatus > 3600)"
# A submit command can also be written as the job attribute that it sets.
_SYNONYMS = {
    spelling: command
    for command, attribute in {
        "batch_name": "jobbatchname",
        "request_cpus": "requestcpus",
        "request_gpus": "requestgpus",
        "request_memory": "requestmemory",
        "allowed_job_duration": "allowedjobduration",
        "allowed_execute_duration": "allowedexecuteduration",
    }.items()
    for spelling in (attribute, f"+{attribute}")
}
_OURS = {"executable", "arguments", "transfer_executable", "max_materialize", "max_idle"}
# HTCondor's own default is the size of the executable, which no worker fits in.
_MEMORY_PER_CORE = GIB


class HTCondor(BatchBackend):
    """Owns what it has learnt of the pool's machines. The fleet's threads call it."""

    name = "htcondor"
    site_checks: ClassVar[Mapping[str, fields.Check]] = {
        **{key: check for key, check in BatchBackend.site_checks.items() if key != "launcher"},
        "queue_attribute": resource_name,
    }
    command_names = ("condor_submit", "condor_q", "condor_rm", "condor_history", "condor_status", "condor_config_val")
    prefix = "#CONDOR"
    log_options = ("error",)
    rejection = r"(?m)^ERROR: (?:Failed to|on Line|Parse error|Executable)"
    final_refusals = r"ERROR: (?:Parse error|Failed to parse|on Line \d+ of submit file)"
    refusals = (
        (r"MAX_JOBS_PER_SUBMISSION", "array_size"),
        (r"MAX_JOBS_PER_OWNER|MAX_JOBS_SUBMITTED", "limit"),
        (r"Failed to commit job submission.*\n.*(?:requirement|ERROR: (?!SECMAN|CEDAR))", "never"),
        (r"Can't find address|Failed to (?:connect|commit|create)|CEDAR:|SECMAN:", None),
    )

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__(site, submit_via, where)
        self._domains: list[str] = []
        """The machines' file system domains, the commonest first."""

    def describe(self) -> Site:
        reply = self.commands.run("condor_status", "-json", "-constraint", "DynamicSlot =!= true", "-attributes", _SLOT)
        slots = read_ads(reply)
        domains = Counter(str(ad["FileSystemDomain"]).lower() for ad in slots if "FileSystemDomain" in ad)
        self._domains = [domain for domain, _ in domains.most_common()]
        kinds = Counter(
            (_whole(ad, "TotalSlotCpus"), _whole(ad, "TotalSlotMemory"), _whole(ad, "TotalSlotGPUs") or 0)
            for ad in slots
        )
        nodes = (
            Node(cores, memory and memory * MIB, gpus, number=count) for (cores, memory, gpus), count in kinds.items()
        )
        names = "MAX_JOBS_PER_OWNER", "MAX_JOBS_PER_SUBMISSION"
        caps = [
            int(cap)
            for cap in re.findall(r"^\d+$", self.commands.optional("condor_config_val", "-schedd", *names), re.M)
        ]
        per_owner, per_submission = caps if len(caps) == len(names) else (0, 0)
        return Site(
            {"": Queue(tuple(nodes))}, max_array=per_submission or None, limits=(Limit(per_owner),) if per_owner else ()
        )

    def effects_of(self, options: Sequence[str]) -> OptionEffects:
        """An expression fixes no amount that is known here."""
        values = {name: line.partition("=")[2].strip() for line in options for name in self.option_names(line)}
        times = [values.get(name, "") for name in ("allowed_job_duration", "allowed_execute_duration")]
        size = re.fullmatch(r"(\d+(?:\.\d*)?) *(?:([KMGT])B?)?", values.get("request_memory", "").upper())
        return OptionEffects(
            walltime=min((float(seconds) for seconds in times if seconds.isdigit() and int(seconds)), default=None),
            memory=int(float(size[1]) * 1024 ** " KMGT".index(size[2] or "M")) if size else None,
        )

    def directives(self, request: JobRequest) -> Iterator[Directive]:
        def directive(key: str, value: object, essential: bool = False) -> Directive:
            return Directive(key.lower(), f"{key} = {value}", essential)

        yield directive("batch_name", re.sub(r'["\\]', "_", _literal(self.job_name(request))), essential=True)
        yield directive("+TeamsterTag", f'"{request.tag}"', essential=True)
        if request.queue and "queue_attribute" not in self.site:
            raise ConfigError(
                f"queue = {request.queue!r}: HTCondor has no queues. Remove it and choose machines with options like "
                "'requirements = ...', or name the job attribute that stands for a queue in [site] queue_attribute"
            )
        if request.queue:
            yield directive(f"+{self.site['queue_attribute']}", f'"{plain_word(request.queue, "queue")}"')
        if request.account:
            yield directive("accounting_group", plain_word(request.account, "account"))
        yield directive("request_cpus", request.cores)
        yield directive("request_memory", f"{mebibytes(request.memory or request.cores * _MEMORY_PER_CORE)}MB")
        if request.gpus:
            yield directive("request_gpus", request.gpus.number)
        if request.gpus.model:
            yield directive("require_gpus", f'regexp("{request.gpus.model}", DeviceName, "i")')
        if request.walltime:
            yield directive("allowed_job_duration", math.ceil(request.walltime))
        if str(request.log_folder).isprintable():
            log = f"{_literal(request.log_folder)}/{request.tag}.$(ProcId).log"
            yield directive("output", log, essential=True)
            yield directive("error", log, essential=True)._replace(opens_log=True)
        yield directive("should_transfer_files", "NO", essential=True)
        yield directive("getenv", "true", essential=True)
        yield directive("notification", "never")
        yield directive("periodic_remove", _REMOVE, essential=True)

    def option_names(self, line: str) -> set[str]:
        if not (setting := re.match(r"(\+?[\w.]+)\s*=", line)) or line.endswith("\\"):
            raise ConfigError(
                f"options: {line!r} is not a line of a submit description; write it like 'request_disk = 1GB'"
            )
        name = re.sub(r"^my\.", "+", setting[1].lower())
        if name in _OURS:
            raise ConfigError(f"options: Teamster starts and counts its jobs itself; remove {setting[1]}")
        return {_SYNONYMS.get(name, name)}

    def spelled_out(self, name: str) -> str:
        return f"{name} ="

    def identity(self, request: JobRequest) -> tuple[str, str]:
        return "$1.$2", "$2"

    def preamble(self, request: JobRequest) -> list[str]:
        return ["set --  # a file that `setup` sources would take the job's id for its own arguments"]

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        if not str(script).isprintable():
            raise ConfigError(
                f"HTCondor cannot be given the path {str(script)!r}; set `directory` to one without control characters"
            )
        quoted = _literal(script).replace("'", "''").replace('"', '""')
        description = script.with_suffix(".sub")
        lines = [
            "executable = /bin/bash",
            "transfer_executable = false",
            f"arguments = \"'{quoted}' $(ClusterId) $(ProcId)\"",
            *self.directives_in(script.read_text(errors="surrogateescape")),
            f"queue {request.count}\n",
        ]
        description.write_text("\n".join(lines), errors="surrogateescape")
        reply = self.commands.run("condor_submit", str(description), folder=request.directory)
        job = self.accepted(
            request, reply, r"\d+ job\(s\) submitted to cluster (\d+)\.", r"(\d+)\.0 - \d+\.\d+", r"(\d+)\.?"
        )[1]
        return [f"{job}.{index}" for index in range(request.count)]

    def poll(self) -> list[JobStatus]:
        return read_queue(self.commands.run("condor_q", "-json", "-attributes", _JOB), time.time(), self._domains)

    def cancel(self, ids: Sequence[str]) -> None:
        for some in in_calls(ids):
            reply = self.commands.run("condor_rm", *some)
            answers = re.findall(
                r"^Job \S+ (?:not found|(?:already )?marked for removal|already completed)", reply.text, re.M
            )
            if reply.status and len(answers) < len(some):
                raise reply.no_answer()

    def cancel_tagged(self, tag: str) -> bool:
        reply = self.commands.run("condor_rm", "-constraint", f'TeamsterTag == "{tag}"')
        if reply.status and "Couldn't find/remove all jobs matching" not in reply.text:
            raise reply.no_answer()
        return True

    def explain(self, job_id: str) -> Verdict | None:
        listing = self.commands.optional("condor_history", job_id, "-limit", "1", "-json", "-attributes", _ENDING)
        return next(map(read_ending, _ads(listing) or []), None)


def read_ads(reply: Reply) -> list[Ad]:
    """Where nothing matches, HTCondor prints nothing at all."""
    ads = _ads(reply.output())
    if ads is None or (not ads and re.search(r"^(?:Error|-- Failed)", reply.text, re.M | re.I)):
        raise reply.no_answer()
    return ads


def read_queue(reply: Reply, now: float, domains: Sequence[str] = ()) -> list[JobStatus]:
    jobs = []
    for ad in read_ads(reply):
        if "ClusterId" not in ad or "ProcId" not in ad:
            raise reply.no_answer()
        state, spelled = _STATES.get(ad.get("JobStatus", 0), ("unknown", str(ad.get("JobStatus"))))
        if state == "stuck" and ad.get("HoldReasonCode") == _SPOOLING:
            state = "pending"
        reason = ""
        if state == "stuck":
            reason = str(ad.get("HoldReason", "")).strip()
        elif state == "pending":
            reason = _other_domain(ad, domains) or str(ad.get("LastRejMatchReason", "")).strip()
        limit, started = _whole(ad, "AllowedJobDuration"), _whole(ad, "JobCurrentStartDate")
        jobs.append(
            JobStatus(
                id=f"{ad['ClusterId']}.{ad['ProcId']}",
                state=state,
                words=spelled,
                tag=ad.get("TeamsterTag"),
                index=ad["ProcId"],
                array=str(ad["ClusterId"]),
                reason=reason,
                time_left=max(started + limit - now, 0) if state == "running" and limit and started else None,
                cause=_cause(ad.get("HoldReasonCode"), reason) if state == "stuck" else None,
            )
        )
    return jobs


def _other_domain(ad: Ad, domains: Sequence[str]) -> str:
    """Why a job that transfers no files matches no machine, if it does not. Machines may yet join, so it can wait."""
    own = str(ad.get("FileSystemDomain", ""))
    must_match = "FileSystemDomain == MY.FileSystemDomain" in str(ad.get("Requirements", ""))
    if not (own and domains and must_match) or own.lower() in domains:
        return ""
    return (
        f"no machine is in its FileSystemDomain {own!r}; they are in {', '.join(domains[:3])}. If they do share this "
        "host's files, add 'requirements = TARGET.FileSystemDomain =!= undefined' to `options`"
    )


def read_ending(ad: Ad) -> Verdict:
    if ad.get("JobStatus") != 3:
        how = f"signal {ad.get('ExitSignal')}" if ad.get("ExitBySignal") else f"exit code {ad.get('ExitCode')}"
        return Verdict(None, f"Completed with {how}")
    if held := ad.get("LastHoldReason"):
        return Verdict(_cause(ad.get("LastHoldReasonCode"), held) or "cancelled", f"Held, then removed: {held}")
    removed = str(ad.get("RemoveReason", ""))
    if "NumJobStarts > 0" in removed:
        return Verdict("preempted", "Evicted, and removed so that it would not start again")
    return Verdict(_cause(None, removed) or "cancelled", f"Removed: {removed}")


def _cause(code: int | None, reason: str) -> Cause | None:
    """Sites' policies share a few codes, and differ in their words."""
    if re.search(r"\b(?:request_?disk|disk|scratch)\b", reason, re.I) and "memory" not in reason.lower():
        # More memory would not help, and the hold's own words say what would.
        return "unknown" if code == _OUT_OF_RESOURCES or re.search("exceed|exhaust", reason, re.I) else None
    if code in _HOLDS:
        return _HOLDS[code or 0]
    if re.search(r"memory (?:usage|limit|exceeded)|out of memory|MemoryUsage|ResidentSetSize", reason, re.I):
        return "memory"
    return "walltime" if re.search(r"wall ?(?:time|clock)|run ?time|job duration", reason, re.I) else None


def _ads(listing: str) -> list[Ad] | None:
    if not (start := re.search(r"^\[\s*$", listing, re.M)):
        return []
    try:
        return list(json.JSONDecoder(strict=False).raw_decode(listing, start.start())[0])
    except ValueError:
        return None


def _whole(ad: Ad, name: str) -> int | None:
    """An attribute may also be an expression, which comes as text."""
    return int(ad[name]) if isinstance(ad.get(name), int | float) else None


def _literal(text: object) -> str:
    return str(text).replace("$", "$(DOLLAR)")
