"""The graph of targets, with each target's branches folded into one vertex, in Mermaid and DOT."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from msgspec import Struct

from teamster.display.tables import target_words
from teamster.display.text import as_text
from teamster.journal.summary import TargetSummary
from teamster.model.units import counted

if TYPE_CHECKING:
    from teamster.pipeline.explain import Explanation

_GREEN, _AMBER, _GREY = ("#d3f2dd", "#218358"), ("#ffefc2", "#ab6400"), ("#eef0f3", "#7a818c")
COLOURS = {
    "current": _GREEN,
    "built": _GREEN,
    "outdated": _AMBER,
    "queued": _AMBER,
    "unfinished": _AMBER,
    "running": ("#d5ebff", "#0d74ce"),
    "waiting": _GREY,
    "blocked": _GREY,
    "failed": ("#ffdbdc", "#ce2c31"),
}
"""The fill and the outline for each state."""
_INK = "#1c2024"


class Vertex(Struct):
    name: str
    state: str
    branches: int | None
    detail: str
    dependencies: list[str]


def vertices_of_run(targets: Iterable[TargetSummary]) -> list[Vertex]:
    return [
        Vertex(t.name, t.state, None if t.total == 1 else t.total, as_text([target_words(t)]), t.dependencies)
        for t in targets
    ]


def vertices_of_explanations(explanations: "Iterable[Explanation]") -> list[Vertex]:
    words = {"current": "up to date", "waiting": "may be outdated"}
    vertices = []
    for target in explanations:
        detail = words.get(target.state, target.state)
        if target.branches is not None:
            affected = target.outdated_branches or target.waiting_branches
            branches = counted(target.branches, "branch")
            detail = f"{detail}: {affected:,} of {branches}" if affected else f"{detail}: {branches}"
        vertices.append(Vertex(target.name, target.state, target.branches, detail, target.dependencies))
    return vertices


def _edges(vertices: list[Vertex]) -> list[tuple[int, int]]:
    place = {vertex.name: index for index, vertex in enumerate(vertices)}
    return [(place[name], to) for to, vertex in enumerate(vertices) for name in vertex.dependencies if name in place]


def as_mermaid(vertices: list[Vertex]) -> str:
    def quoted(text: str) -> str:
        return re.sub(r"[^\w ,.-]", lambda match: f"#{ord(match[0])};", text)

    lines = ["flowchart LR"]
    for index, vertex in enumerate(vertices):
        label = f'"{quoted(vertex.name)}<br>{quoted(vertex.detail.replace(": ", " - "))}"'
        lines.append(f"    n{index}[{label if vertex.branches is None else f'[{label}]'}]:::{vertex.state}")
    lines += [f"    n{source} --> n{target}" for source, target in _edges(vertices)]
    for state in dict.fromkeys(vertex.state for vertex in vertices):
        lines.append(f"    classDef {state} fill:{COLOURS[state][0]},stroke:{COLOURS[state][1]},color:{_INK}")
    return "\n".join(lines)


def as_dot(vertices: list[Vertex]) -> str:
    def quoted(text: str) -> str:
        return text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")

    lines = ["digraph pipeline {", "    rankdir=LR;", '    node [shape=box, style=filled, fontname="sans-serif"];']
    for index, vertex in enumerate(vertices):
        fill, outline = COLOURS[vertex.state]
        label = f"{quoted(vertex.name)}\\n{quoted(vertex.detail)}"
        stack = "" if vertex.branches is None else ", shape=box3d"
        lines.append(f'    n{index} [label="{label}", fillcolor="{fill}", color="{outline}"{stack}];')
    lines += [f"    n{source} -> n{target};" for source, target in _edges(vertices)]
    return "\n".join([*lines, "}"])
