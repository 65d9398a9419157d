"""The report as one HTML file, with no script and nothing to fetch. The template escapes all text."""

import re
from collections import defaultdict
from importlib.resources import files

import jinja2

from teamster.display.sizes import describe_sizes
from teamster.display.tables import by_state, command_of, headline
from teamster.display.text import a_few, first_line, harmless, moment, shortened
from teamster.journal.events import PLAIN_GROUP
from teamster.journal.state import LossRecord, RunState
from teamster.model.config import DEFAULT_DIRECTORY
from teamster.model.units import MIB, counted, format_memory, format_time
from teamster.model.version import VERSION
from teamster.report import layout, timeline
from teamster.report.findings import ReportData
from teamster.report.graph import COLOURS, vertices_of_run

MARK = b'<meta name="generator" content="teamster'
MAX_ROWS = 300
MAX_LOSS_KINDS = 30
_PALETTE = 8
_LETTERS = 30


def render(run: RunState, findings: ReportData) -> str:
    status = findings.status
    by_cost = sorted(findings.targets, key=lambda use: -use.core_hours)
    costliest, listed = {use.name for use in by_cost[:_PALETTE]}, {use.name for use in by_cost[:MAX_ROWS]}
    legend = {name: f"c{n}" for n, name in enumerate(use.name for use in findings.targets if use.name in costliest)}
    if run.plain:
        legend[PLAIN_GROUP] = f"c{len(legend)}" if len(legend) < _PALETTE else "other"
    styles = dict.fromkeys(run.groups, "other") | legend
    planned = set(run.plan)
    targets = [target for target in status.targets if target.name in planned]
    place = {name: index for index, name in enumerate(run.plan)}
    vertices = vertices_of_run(sorted(targets, key=lambda target: place[target.name]))

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: harmless(value) if type(value) is str else value,
    )
    environment.filters |= {
        "memory": _memory,
        "time": format_time,
        "hours": _hours,
        "counted": counted,
        "moment": moment,
        "a_few": a_few,
        "first_line": first_line,
        "shortened": shortened,
    }
    source = files("teamster.report")
    return environment.from_string(source.joinpath("page.html").read_text(encoding="utf-8")).render(
        css=source.joinpath("page.css").read_text(encoding="utf-8"),
        version=VERSION,
        project=run.journal.parents[3].name if run.journal.parents[2].name == DEFAULT_DIRECTORY else "",
        command=shortened(command_of(status), 120),
        headline=headline(status),
        status=status,
        counted_targets=targets or status.targets,
        by_state=by_state(targets),
        advice=findings.advice,
        verdicts={advice.name: advice for advice in findings.advice},
        uses=[use for use in findings.targets if use.name in listed],
        autosize=[describe_sizes(sizes) for sizes in findings.autosize],
        uses_left_out=len(findings.targets) - len(listed),
        pools=findings.pools,
        failures=_alike(status.failures),
        retries=_alike(findings.retries),
        vertices=vertices,
        picture=layout.lay_out(vertices, _LETTERS) if 0 < len(vertices) <= layout.MAX_VERTICES else None,
        timeline=timeline.Timeline(run, status.started, status.seconds, styles),
        legend=legend,
        styles=styles,
        colours=COLOURS,
        limits={
            "rows": MAX_ROWS,
            "losses": MAX_LOSS_KINDS,
            "letters": _LETTERS,
            "box": layout.BOX_HEIGHT,
            "width": timeline.WIDTH,
        },
    )


def _alike(losses: list[LossRecord]) -> list[list[LossRecord]]:
    """Branches that went wrong in the same way, but for their names and numbers, are shown once."""
    groups: defaultdict[tuple[object, ...], list[LossRecord]] = defaultdict(list)
    for loss in losses:
        gist = re.sub(r"\d+", "", first_line(loss.error.replace(loss.name, "")))
        groups[loss.target, loss.cause, gist].append(loss)
    return list(groups.values())


def _memory(size: int) -> str:
    return format_memory(round(size / MIB) * MIB or size)


def _hours(hours: float) -> str:
    if 0 < hours < 0.001:
        return "<0.001"
    if hours >= 100 or not hours:
        return f"{hours:,.0f}"
    if hours >= 10:
        return f"{hours:.1f}"
    return f"{hours:.2f}" if hours >= 1 else f"{hours:.3f}"
