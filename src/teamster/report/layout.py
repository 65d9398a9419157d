"""The graph of targets as a picture: columns from left to right, ordered so that few edges cross."""

from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean

from teamster.report.graph import Vertex

MAX_VERTICES = 200
BOX_HEIGHT = 46
_ROW_GAP = 14
_WAYPOINT_HEIGHT = 4
_COLUMN_GAP = 44
_MARGIN = 6
_LETTER = 7.2
_SWEEPS = 3


@dataclass(eq=False)
class Box:
    """Without a vertex, a waypoint that keeps a long edge clear of the boxes which it passes."""

    vertex: Vertex | None
    column: int
    sources: list["Box"] = field(default_factory=list)
    x: float = 0.0
    y: float = 0.0
    """Of its middle."""
    width: float = 0.0


@dataclass
class Picture:
    boxes: list[Box]
    edges: list[tuple[str, bool]]
    """Each as a path, and whether it ends at a target."""
    width: float
    height: float


def lay_out(vertices: list[Vertex], letters: int) -> Picture:
    """Each vertex must come after its dependencies. Labels are cut at so many `letters`."""
    columns = _columns(vertices)
    followers: defaultdict[Box, list[Box]] = defaultdict(list)
    for column in columns:
        _stack(column)
        for box in column:
            for source in box.sources:
                followers[source].append(box)
    for _ in range(_SWEEPS):
        for column in reversed(columns):
            column.sort(key=lambda box: fmean(other.y for other in followers[box] or [box]))
            _stack(column)
        for column in columns:
            column.sort(key=lambda box: fmean(other.y for other in box.sources or [box]))
            _stack(column)

    height = max(map(_stack, columns)) + 2 * _MARGIN
    left = float(_MARGIN)
    for column in columns:
        labels = [max(len(b.vertex.name) * 1.15, len(b.vertex.detail) * 0.95) for b in column if b.vertex]
        width = max(min(max(labels), letters * 1.15) * _LETTER + 28, 96)
        for box in column:
            box.x, box.y, box.width = left, box.y + height / 2, width
        left += width + _COLUMN_GAP
    boxes = [box for column in columns for box in column]
    edges = [(_path(source, box), box.vertex is not None) for box in boxes for source in box.sources]
    return Picture([box for box in boxes if box.vertex], edges, left - _COLUMN_GAP + _MARGIN, height)


def _columns(vertices: list[Vertex]) -> list[list[Box]]:
    trails: dict[str, list[Box]] = {}
    """Each target's box and then its waypoints, which all edges from it share."""
    for vertex in vertices:
        sources = [trails[name] for name in vertex.dependencies if name in trails]
        box = Box(vertex, max((trail[0].column + 1 for trail in sources), default=0))
        for trail in sources:
            while trail[-1].column < box.column - 1:
                trail.append(Box(None, trail[-1].column + 1, [trail[-1]]))
            box.sources.append(trail[box.column - 1 - trail[0].column])
        trails[vertex.name] = [box]
    columns: defaultdict[int, list[Box]] = defaultdict(list)
    for trail in trails.values():
        for box in trail:
            columns[box.column].append(box)
    return [columns[number] for number in sorted(columns)]


def _stack(column: list[Box]) -> float:
    """Centre the column on 0, and return its height."""
    heights = [BOX_HEIGHT if box.vertex else _WAYPOINT_HEIGHT for box in column]
    total = sum(heights) + _ROW_GAP * (len(column) - 1)
    top = -total / 2
    for box, height in zip(column, heights, strict=True):
        box.y = top + height / 2
        top += height + _ROW_GAP
    return total


def _path(source: Box, box: Box) -> str:
    start, end = source.x + source.width, box.x - (2 if box.vertex else 0)
    middle = (start + end) / 2
    curve = (
        f"M{start:.0f} {source.y:.0f}C{middle:.0f} {source.y:.0f} {middle:.0f} {box.y:.0f} {end - 8:.0f} {box.y:.0f}"
    )
    return f"{curve}H{end if box.vertex else end + box.width:.0f}"
