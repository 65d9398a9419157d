"""Slurm."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from teamster.backends import script as shell
from teamster.backends.base import JobRequest, JobStatus, NoAnswer, Refused, State, Verdict, fill_in, launcher_line
from teamster.backends.batch import (
    BatchBackend,
    Directive,
    clock,
    find_tag,
    in_calls,
    mebibytes,
    memory_scope,
)
from teamster.backends.commands import Reply
from teamster.backends.slurm_options import CLASHING, GPU_OPTIONS, effects_of, settings_in, value_of
from teamster.backends.slurm_site import describe, read_time
from teamster.model import fields
from teamster.model.errors import Cause, ConfigError
from teamster.model.site import OptionEffects, Queue, Site

# sbatch ranks these variables above directives, so each is passed on only where the script is silent.
_SITE_DEFAULTS = {
    "SBATCH_ACCOUNT": "--account",
    "SBATCH_CLUSTERS": "--clusters",
    "SBATCH_CONSTRAINT": "--constraint",
    "SBATCH_EXPORT": "--export",
    "SBATCH_PARTITION": "--partition",
    "SBATCH_QOS": "--qos",
    "SBATCH_RESERVATION": "--reservation",
    "SBATCH_TIMELIMIT": "--time",
    "SBATCH_WCKEY": "--wckey",
}
_LAUNCHER = (
    "srun --nodes={nodes} --ntasks={nodes} --ntasks-per-node=1 --cpus-per-task={cores} --cpu-bind=none "
    "--overlap --kill-on-bad-exit=1 --wait=0 --export=ALL --mpi=none"
)
_STEP_OPTIONS = (
    "SLURM_MPI_TYPE",
    "SLURM_CPU_BIND",
    "SLURM_CPU_BIND_LIST",
    "SLURM_CPU_BIND_TYPE",
    "SLURM_CPU_BIND_VERBOSE",
)
"""srun passes its own options on in these variables, where the srun of a task would take them for the user's."""

# Free text comes last, since it may hold bars and newlines. The tag is in the comment, the name or the script's path.
_LISTING = "%i|%T|%P|%S|%L|%r|%k|%j|%o"
_ROW = re.compile(r"((\d+)(?:_(\d+)|\+\d+)?)\|(\w+)\|([^|]*)\|([^|]*)\|([^|]*)\|([^|]*)\|(.*)", re.S)
_ENDINGS: dict[str, Cause | None] = {
    "BOOT_FAIL": "node",
    "CANCELLED": "cancelled",
    "COMPLETED": None,
    "DEADLINE": "walltime",
    "FAILED": None,
    "LAUNCH_FAILED": "node",
    "NODE_FAIL": "node",
    "OUT_OF_MEMORY": "memory",
    "PREEMPTED": "preempted",
    "RECONFIG_FAIL": "node",
    "TIMEOUT": "walltime",
}
_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "EXPEDITING", "POWER_UP_NODE"}
_HELD = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_HOPELESS = re.compile(
    r"JobHeld|JobHoldMaxRequeue|.*requeued.held|DependencyNeverSatisfied|Invalid(?:QOS|Account)"
    r"|Reservation(?:Deleted|Invalid)"
)
"""Reasons for waiting that never pass by themselves."""
_HOPELESS_IN_PARTITION = re.compile(
    r"Partition(?:TimeLimit|NodeLimit|Config)|BadConstraints|(?:Account|QOS)NotAllowed|MaxMemPerLimit"
    r"|QOSMin|(?:QOS|Assoc)Max\w+Per(?:Job|Node)|.*permitted.to.use.this.partition"
)
"""The same for one partition. A job that names several shows the reason of any one, and may yet run in another."""

# When Slurm preempts a job, it warns the job's steps and not its script. So an idle step listens for the worker.
_HEAR_PREEMPTION = """\
{ trap - ERR; set +e; srun --overlap --nodes=1 --ntasks=1 --cpus-per-task=1 --cpu-bind=none --mpi=none --export=ALL \\
    --job-name=teamster-preemption sleep 2147483647; [ $? = 143 ] && kill -TERM $$; } </dev/null >/dev/null 2>&1 &"""
_MEMORY_HINT = 'If this site forbids asking for memory in this way, set [site] memory_per to "core" or "none"'


class Slurm(BatchBackend):
    name = "slurm"
    site_checks: ClassVar[Mapping[str, fields.Check]] = {
        **BatchBackend.site_checks,
        "memory_per": memory_scope,
        "launcher": launcher_line("nodes", "cores", "gpus"),
    }
    spans_nodes = True
    node_variable = "SLURMD_NODENAME"
    # srun ignores --ntasks-per-node where the last node has fewer ranks, and spreads them evenly.
    default_mpi_launcher = (
        "srun --overlap --nodes={nodes} --ntasks={ranks} --distribution=plane={ranks_per_node} "
        "--cpus-per-task={cores_per_rank} --kill-on-bad-exit=1 --export=ALL"
    )
    command_names = ("sbatch", "squeue", "scancel", "sacct", "sinfo", "scontrol", "sacctmgr")
    prefix = "#SBATCH"
    array_option = "--array"
    log_options = ("--output", "--error")
    rejection = r"Batch job submission failed|allocation failure"
    final_refusals = (
        r"(?:sbatch: error|submission failed): (?:Invalid (?:partition|account|feature|qos|generic resource|wckey"
        r"|license|node name|--\S+ specification)|Requested (?:node configuration is not|time limit is invalid"
        r"|reservation is invalid)|\w+ (?:count )?specification (?:can not be satisfied|invalid)|No partition specified"
        r"|User's group not permitted|More processors requested|Failed to validate job spec)"
        r"|sbatch: (?:unrecognized|invalid) option"
    )
    refusals = (
        (r"(?:Max|Grp)Submit\w*Limit|MaxSubmitJobsPer|job queue full|Resource temporarily unavailable", "limit"),
        (r"error: (?:QOS|Assoc|Max)\w+$|error: (?:QOS|Assoc|Max)\w+\n", "never"),
        (r"violates accounting/QOS policy", "limit"),
        (r"Invalid job array specification", "array_size"),
        (
            r"Socket timed out|Unable to contact|Unexpected message|Zero Bytes|Communication \w+ failure"
            r"|Rate limit exceeded|standby mode"
            r"|authentication error|backup controller|Transport endpoint|I/O error writing",
            None,
        ),
        (r"Required partition not available|System submissions disabled", "limit"),
    )

    def __init__(self, site: Mapping[str, Any], submit_via: str | None = None, where: str = "[site]") -> None:
        super().__init__(site, submit_via, where)
        # Those that our jobs are on, with "" for the one that commands reach by default. Replaced, never changed,
        # since a poll may be reading it.
        self._clusters: frozenset[str] = frozenset()
        self._named_by_tag: set[str] = set()
        """The tags of the submissions whose jobs have no other name."""
        self._described = Site()

    def describe(self) -> Site:
        self._described = describe(self.commands)
        return self._described

    def effects_of(self, options: Sequence[str]) -> OptionEffects:
        return effects_of(options)

    def _queue_of(self, request: JobRequest) -> Queue:
        return self._described.queue(value_of(self.options(request), "--partition") or request.queue)

    def preamble(self, request: JobRequest) -> list[str]:
        # The workers of several nodes are a step already. A template may not `exec` the worker, whose pid is needed.
        becomes_worker = request.template is None or re.search(r"^\s*exec .*command", request.template, re.M)
        if request.nodes == 1 and becomes_worker and self._queue_of(request).warns_of_preemption:
            return [_HEAR_PREEMPTION]
        return []

    def directives(self, request: JobRequest) -> Iterator[Directive]:
        def directive(option: str, value: object, essential: bool = False) -> Directive:
            return Directive(option, f"{option}={_quoted(str(value))}", essential)

        yield directive("--job-name", self.job_name(request), essential=True)
        yield directive("--comment", request.tag, essential=True)
        if request.count > 1:
            yield directive("--array", f"0-{request.count - 1}", essential=True)
        if request.queue:
            yield directive("--partition", request.queue)
        if request.account:
            yield directive("--account", request.account)
        yield directive("--nodes", request.nodes)
        yield directive("--ntasks" if request.nodes == 1 else "--ntasks-per-node", 1)
        yield directive("--cpus-per-task", request.cores)
        memory_per = self.site.get("memory_per", "node" if self._queue_of(request).schedules_memory else "none")
        if request.memory and memory_per == "node":
            yield directive("--mem", f"{mebibytes(request.memory)}M")
        elif request.memory and memory_per == "core":
            yield directive("--mem-per-cpu", f"{mebibytes(request.memory, request.cores)}M")
        if request.gpus:
            # Only the last --gres counts, so the user's for another resource must not push ours out.
            theirs = value_of(self.options(request), "--gres")
            if theirs and not re.search(r"\b(?:gpu|shard|mps)\b", theirs):
                yield directive("--gpus-per-node", request.gpus)
            else:
                yield directive("--gres", f"gpu:{request.gpus}")
        if request.walltime:
            yield directive("--time", clock(request.walltime))
        # A backslash turns Slurm's patterns off. The script then opens its log itself.
        folder = str(request.log_folder)
        log = f"{folder.replace('%', '%%')}/{request.tag}.{'%a' if request.count > 1 else 0}.log"
        if folder.isprintable() and "\\" not in folder:
            yield directive("--output", log, essential=True)._replace(opens_log=True)
        else:
            yield directive("--output", os.devnull, essential=True)
        yield directive("--open-mode", "append", essential=True)
        yield Directive("--no-requeue", "--no-requeue", essential=True)

    def option_names(self, line: str) -> set[str]:
        names = {name for name, _ in settings_in(line)}
        if not line.startswith("-"):
            raise ConfigError(f"options: {line!r} is not an option of sbatch; write it like '--constraint=fast'")
        if waits := names & {"--wait", "--wrap", "--test-only"}:
            raise ConfigError(
                f"options: Teamster needs sbatch to queue the script and return at once, and {waits.pop()} prevents "
                "that; remove it"
            )
        return names

    def spelled_out(self, name: str) -> str:
        if name.startswith("-"):
            return name
        return f"-{name}" if len(name) == 1 else f"--{name}"

    def displaced(self, names: set[str]) -> set[str]:
        gpus = {"--gres", "--gpus-per-node"} if names & GPU_OPTIONS else set()
        return names.union(gpus, *(group for group in CLASHING if group & names))

    def identity(self, request: JobRequest) -> tuple[str, str]:
        cluster = ";$SLURM_CLUSTER_NAME" if _clusters_asked(self.options(request)) else ""
        if request.count == 1:
            return f"$SLURM_JOB_ID{cluster}", "0"
        return f"${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID{cluster}", "$SLURM_ARRAY_TASK_ID"

    def launch(self, request: JobRequest) -> tuple[str, str]:
        sizes = {"nodes": request.nodes, "cores": request.cores, "gpus": request.gpus.number}
        launcher = fill_in(self.site.get("launcher", _LAUNCHER), sizes)
        # The workers get these as the script has them, whether set or not.
        unset = " ".join(f"-u {name}" for name in _STEP_OPTIONS)
        restored = " ".join(f'${{{name}+"{name}=${name}"}}' for name in _STEP_OPTIONS)
        # The shell keeps `env` from taking an interpreter with "=" in its path for one more variable.
        worker = f"""/bin/bash -c 'exec "$@"' teamster {shell.join(request.command)}"""
        return "", f"{launcher} env {unset} {restored} {worker}"

    def submit(self, request: JobRequest, script: Path) -> list[str]:
        self.check_array(request)
        lines = self.directives_in(script.read_text(errors="replace"))
        stated = self.names_in(lines)
        self._clusters |= set(filter(None, _clusters_asked(lines).split(",")))
        if value_of(lines, "--job-name") == request.tag:
            self._named_by_tag.add(request.tag)
        keep = [variable for variable, option in _SITE_DEFAULTS.items() if option not in stated]
        # No flags, not even --parsable: sites' wrappers reject some, and the sentence stands out among banners.
        reply = self.commands.run("sbatch", str(script), folder=request.directory, keep=keep)
        try:
            job, cluster = self.accepted(
                request, reply, r"Submitted batch job (\d+)(?:(?: on cluster |;)(\S+))?", r"(\d+)(?:;(\S+))?"
            ).groups()
        except Refused as refusal:
            if refusal.kind == "never" and self._may_forbid_memory(request, reply.text):
                refusal.args = (f"{refusal}\n{_MEMORY_HINT}",)
            raise
        suffix = f";{cluster}" if cluster else ""
        ids = [f"{job}_{index}{suffix}" for index in range(request.count)] if request.count > 1 else [job + suffix]
        self.watch(ids[:1])
        return ids

    def _may_forbid_memory(self, request: JobRequest, refusal: str) -> bool:
        """Whether a refusal may be about our way of asking for memory, and not about the amount."""
        if "can not be satisfied" in refusal and any(node.memory for node in self._queue_of(request).nodes):
            return False
        return bool(request.memory and re.search(r"--mem\b|\bmemory\b", refusal, re.I))

    def watch(self, ids: Iterable[str]) -> None:
        self._clusters |= {job.partition(";")[2] for job in ids}

    def poll(self) -> list[JobStatus]:
        jobs: dict[str, JobStatus] = {}
        for cluster in sorted(self._clusters) or [""]:
            # The heading stays in: it tells an empty queue from an empty answer.
            arguments = [*_on(cluster), "--all", "-r", "-t", "all", "-u", self.commands.user, "-o", _LISTING]
            reply = self.commands.run("squeue", *arguments, env={"SLURM_TIME_FORMAT": "%s"})
            jobs |= {job.id: job for job in read_queue(reply, cluster)}
        return list(jobs.values())

    def cancel(self, ids: Sequence[str]) -> None:
        self.watch(ids)
        by_cluster: dict[str, list[str]] = {}
        for job, _, cluster in (job.partition(";") for job in ids):
            by_cluster.setdefault(cluster, []).append(job)
        failures = []
        for cluster, jobs in by_cluster.items():
            for some in in_calls(jobs):
                reply = self.commands.run("scancel", *_on(cluster), *some)
                errors = [line for line in reply.text.splitlines() if "error" in line.lower()]
                gone = errors and all(re.search("Invalid job id specified|already complet", line) for line in errors)
                if reply.status and not gone:
                    failures.append(reply.no_answer())
        if failures:
            raise failures[0]

    def cancel_tagged(self, tag: str) -> bool:
        for cluster in sorted(self._clusters) or [""]:
            if tag in self._named_by_tag:
                self.commands.run("scancel", *_on(cluster), f"--user={self.commands.user}", f"--name={tag}").output()
                continue
            # scancel cannot select by comment.
            jobs = self.commands.run("scontrol", *_on(cluster), "--all", "--oneliner", "show", "job").output()
            ours = rf"(?m)^JobId=(\d+) (?=.* UserId={re.escape(self.commands.user)}\().* Comment={tag}(?!\S)"
            self.cancel([f"{job};{cluster}" if cluster else job for job in re.findall(ours, jobs)])
        return True

    def explain(self, job_id: str) -> Verdict | None:
        job, _, cluster = job_id.partition(";")
        columns = "JobID,State,ExitCode,Elapsed,MaxRSS"
        verdict = read_accounting(self.commands.optional("sacct", *_on(cluster), "-nP", "-o", columns, "-j", job), job)
        may_have_grace = any(queue.warns_of_preemption for queue in self._described.queues.values())
        if may_have_grace and not (verdict and verdict.cause):
            # A job that ends within its grace is listed as completed. Only the controller knows what ended it.
            shown = self.commands.optional("scontrol", *_on(cluster), "--oneliner", "show", "job", job)
            if preempted := re.search(r" PreemptTime=(\d\S*)", shown):
                return Verdict("preempted", f"preempted at {preempted[1]}, and ended within its grace")
        return verdict


def read_queue(reply: Reply, cluster: str = "") -> list[JobStatus]:
    jobs, headed, listed = [], False, cluster
    for line in re.split(r"\n(?=[\d_+]+\||JOBID\||CLUSTER: )", reply.output()):
        if line.startswith("CLUSTER: ") and cluster in ("", "all"):
            listed = line.split()[1]
        headed |= line.startswith("JOBID|")
        if not (row := _ROW.fullmatch(line)):
            continue
        job, array, index, spelled, queue, start, left, reason, names = row.groups()
        suffix = f";{listed}" if listed else ""
        reason = "" if reason == "None" else reason
        state: State = "unknown"
        if spelled in _ENDINGS:
            state = "ended"
        elif spelled in _HELD or (spelled == "PENDING" and _is_hopeless(reason, queue)):
            state = "stuck"
        elif spelled in _WAITING:
            state = "pending"
        elif spelled == "RUNNING":
            state = "running"
        jobs.append(
            JobStatus(
                id=job + suffix,
                state=state,
                words=spelled,
                tag=find_tag(names),
                index=int(index or 0),
                array=array + suffix,
                queue=queue,
                reason=reason,
                expected_start=float(start) if state == "pending" and start.isdigit() else None,
                time_left=(0.0 if left == "INVALID" else read_time(left)) if state == "running" else None,
                cause=_ENDINGS.get(spelled),
            )
        )
    if not jobs and not headed:
        raise NoAnswer(f"squeue gave no listing: {reply.excerpt}")
    return jobs


def _is_hopeless(reason: str, partitions: str) -> bool:
    return bool(_HOPELESS.match(reason) or ("," not in partitions and _HOPELESS_IN_PARTITION.match(reason)))


def read_accounting(listing: str, job: str) -> Verdict | None:
    rows = [row for line in listing.splitlines() if len(row := line.split("|")) == 5]
    steps = [row for row in rows if row[0].startswith(f"{job}.")]
    for name, state, status, elapsed, _ in rows:
        if name == job and (ending := state.partition(" ")[0]) in _ENDINGS:
            summary = f"{state}, exit code {status}, after {elapsed}"
            if peak := next((step[4] for step in steps if step[4]), ""):
                summary += f", MaxRSS {peak}"
            # Under srun only the step is marked.
            if _ENDINGS[ending] is None and any(step[1] == "OUT_OF_MEMORY" for step in steps):
                return Verdict("memory", f"{summary}; a step was OUT_OF_MEMORY")
            return Verdict(_ENDINGS[ending], summary)
    return None


def _on(cluster: str) -> list[str]:
    return ["-M", cluster] if cluster else []


def _quoted(value: str) -> str:
    """sbatch reads directives by rules of its own: double quotes, within which a backslash escapes."""
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.ASCII):
        return value
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'


def _clusters_asked(lines: Iterable[str]) -> str:
    return value_of(lines, "--clusters") or os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS", "")
