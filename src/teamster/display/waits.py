"""Why something waits, from the target down to the batch system."""

import re
from collections import defaultdict

from teamster.display.reasons import meanings_of
from teamster.display.tables import target_words
from teamster.display.text import a_few, as_text, first_line, harmless
from teamster.journal.events import JobsAhead, Size, Wait
from teamster.journal.state import BatchRecord, RunState
from teamster.journal.summary import TargetSummary, summarize_targets
from teamster.model.units import counted, format_memory, format_time

NOTHING = "Nothing is waiting."
_LOSSES_SHOWN = 3
_DEEPEST_INDENT = 8


def size_words(size: Size) -> str:
    parts = [
        counted(size.cores, "core"),
        size.memory and format_memory(size.memory),
        size.gpus and counted(size.gpus, "GPU"),
        size.seconds and format_time(size.seconds),
    ]
    return ", ".join(part for part in parts if part)


def wait_lines(wait: Wait) -> list[str]:
    verb = "waits" if wait.tasks == 1 else "wait"
    if wait.limit:
        return [f"`{wait.group}`: {counted(wait.tasks, 'task')} {verb} for others to end: {wait.limit}"]
    lines = [f"`{wait.group}`: {counted(wait.tasks, 'task')} ({size_words(wait.size)}) {verb} for a job"]
    for pool, reason in wait.pools.items():
        first, *rest = reason.splitlines() or [""]
        lines += [f"  pool {pool}: {first}", *(f"    {line}" for line in rest)]
        if pending := re.search(r"pending in \S+ \((.*)\)", first):
            lines += [f"    That means: {meaning}." for meaning in meanings_of(pending[1])]
    return lines


def ahead_line(jobs: JobsAhead) -> str:
    count = jobs.held or jobs.ordered
    subject = (
        f"{counted(count, 'idle job' if jobs.held else 'job')} of pool {jobs.pool} {'is' if count == 1 else 'are'}"
    )
    if jobs.held:
        return f"  {subject} held for it, since a new one would not start in time"
    return f"  {subject} ordered ahead for it, to start when it is ready"


def explain_waits(waits: list[Wait]) -> str:
    return harmless("\n".join(line for wait in waits for line in wait_lines(wait))) or NOTHING


class WaitChains:
    """Explains what each target of a live run waits for, down through the targets that it needs."""

    def __init__(self, run: RunState, now: float) -> None:
        self._run, self._now = run, now
        self.targets = {target.name: target for target in summarize_targets(run, run.groups, now)}
        self._waits: defaultdict[str, list[Wait]] = defaultdict(list)
        for wait in run.waits:
            self._waits[wait.group].append(wait)
        self._ahead: defaultdict[str, list[JobsAhead]] = defaultdict(list)
        for jobs in run.ahead:
            self._ahead[jobs.target].append(jobs)

    def reached_from(self, name: str) -> list[tuple[int, TargetSummary]]:
        """The target and all that it waits for, each once and with its depth."""
        found: dict[str, tuple[int, TargetSummary]] = {}
        stack = [(0, name)]
        while stack:
            depth, name = stack.pop()
            if name in self.targets and name not in found:
                found[name] = depth, self.targets[name]
                stack += [(depth + 1, upstream) for upstream in reversed(self.targets[name].waits_for)]
        return list(found.values())

    def unfinished(self) -> list[TargetSummary]:
        return [target for target in self.targets.values() if target.is_due]

    def of(self, name: str) -> str:
        chain = self.reached_from(name)
        lines = ["  " * min(depth, _DEEPEST_INDENT) + line for depth, target in chain for line in self._lines(target)]
        return self._with_warnings(lines)

    def _with_warnings(self, lines: list[str]) -> str:
        warnings = [f"{text[0].upper()}{text[1:]}." for text in self._run.standing_warnings]
        return harmless("\n".join([*lines, *warnings]))

    def of_branch(self, target: str, branch: str) -> str:
        for batch in self._run.groups[target].running.values():
            start = batch.start
            if branch == start.label or branch in start.labels:
                job = self._run.jobs[start.job].id if start.job in self._run.jobs else start.job
                verb = (
                    "is running"
                    if start.label
                    else f"is in a batch of {start.calls:,} calls that run one after another"
                )
                line = f"`{branch}` {verb} in pool {start.pool} (job {job}), for {self._age(batch)}"
                return self._with_warnings([line, *self._lost_attempts(target, branch)])
        if failure := self._run.failures.get(branch):
            return harmless(f"`{branch}` failed in this run: {first_line(failure.error)}")
        return f"`{harmless(branch)}` is not running now. This is the state of its target:\n{self.of(target)}"

    def _lost_attempts(self, target: str, branch: str | None = None) -> list[str]:
        lost = [loss for loss in self._run.retries if loss.target == target and branch in (None, loss.name)]
        return [f"  earlier, {first_line(loss.error)}; {loss.remedy}" for loss in lost[-_LOSSES_SHOWN:]]

    def _age(self, batch: BatchRecord) -> str:
        return format_time(self._now - batch.start.time)

    def of_everything(self) -> str:
        """The targets that others wait for come last, next to the prompt."""
        targets = self.unfinished()
        lines = [line for target in reversed(targets) for line in self._lines(target)]
        is_waiting = self._run.waits or any(target.waiting or target.state != "running" for target in targets)
        return self._with_warnings(lines if is_waiting or self._run.standing_warnings else [NOTHING, *lines])

    def _lines(self, target: TargetSummary) -> list[str]:
        name, lines = f"`{target.name}`", []
        if batches := list(self._run.groups[target.name].running.values()):
            jobs = {self._run.jobs[b.start.job].id: None for b in batches if b.start.job in self._run.jobs}
            longest = self._age(batches[0])
            lines.append(
                f"{name}: {counted(max(target.running, 1), 'task')} running in pool "
                f"{a_few(list({batch.start.pool: None for batch in batches}))} (job {a_few(list(jobs))}), "
                f"{'for' if target.running <= 1 else 'the longest for'} {longest}"
            )
        lines += [line for wait in self._waits[target.name] for line in wait_lines(wait)]
        if target.waits_for:
            lines.append(f"{name} waits for {a_few([f'`{other}`' for other in target.waits_for], 10)}")
        if not lines and target.state == "queued":
            lines.append(f"{name} is being checked or handed to the cluster")
        elif not lines and target.state == "running":
            lines.append(f"{name} has run, but its files are not yet visible on the driver's machine")
        if lines:
            lines += self._lost_attempts(target.name)
        return (lines or outcome_lines(self._run, target)) + list(map(ahead_line, self._ahead[target.name]))


def outcome_lines(run: RunState, target: TargetSummary) -> list[str]:
    failures = [failure for failure in run.failures.values() if failure.target == target.name]
    errors = [f"  {failure.name}: {first_line(failure.error)}" for failure in failures[:10]]
    return [f"`{target.name}`: {as_text([target_words(target)])}", *errors]
