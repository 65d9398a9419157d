"""The figures of a report. `teamster report --json` prints these records, so their fields are public."""

from msgspec import Struct

from teamster.journal.events import SizesChosen
from teamster.journal.state import LossRecord, RunState
from teamster.journal.summary import Summary, summarize
from teamster.report.advice import Advice, advise
from teamster.report.usage import PoolUse, TargetUse, use_by_pool, use_by_target


class ReportData(Struct):
    status: Summary
    targets: list[TargetUse]
    pools: list[PoolUse]
    retries: list[LossRecord]
    advice: list[Advice]
    autosize: list[SizesChosen]


def findings_of(run: RunState, now: float) -> ReportData:
    """`run` must have kept its batches."""
    status = summarize(run, now)
    until = status.started + status.seconds
    uses = use_by_target(run, until)
    states = {target.name: target for target in status.targets}
    grown = {retry.target for retry in run.retries if retry.cause == "memory"}
    starved = {failure.target for failure in status.failures if failure.cause == "memory"}
    # A pipeline's own helper tasks, such as "hashing files", are the only calls with a space in their function's name.
    own = [use for use in uses if states[use.name].kind == "target" or " " not in use.name]
    sizes = {name: group.sizes for name, group in run.groups.items() if group.sizes}
    advice = [advise(use, states[use.name], use.name in grown, use.name in starved, sizes.get(use.name)) for use in own]
    return ReportData(
        status,
        uses,
        use_by_pool(run, until),
        list(run.retries),
        [each for each in advice if each],
        list(sizes.values()),
    )
