"""Lays a graph out in layers, top to bottom, for a template to draw as SVG."""

from collections.abc import Hashable, Sequence
from graphlib import TopologicalSorter
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

MOST_NODES, MOST_EDGES = 100, 300
HEIGHT = 28
_PITCH, _GAP, _MARGIN, _LETTER, _LABEL = 56, 20, 8, 7.8, 32


class Link(NamedTuple):
    source: str
    target: str
    conditional: bool = False


class Box(NamedTuple):
    name: str
    label: str
    x: float
    """Of its middle, as is `y`."""
    y: float
    width: float


class Drawing(NamedTuple):
    width: float
    height: float
    boxes: list[Box]
    arrows: list[tuple[Link, str]]
    """Each with its SVG path."""


def _label(name: str) -> str:
    name = {"__start__": "start", "__end__": "end"}.get(name, name)
    return name if len(name) <= _LABEL else f"{name[:14]}…{name[-(_LABEL - 15) :]}"


def _downward(nodes: Sequence[str], links: Sequence[Link]) -> dict[Link, tuple[str, str]]:
    """Each link as (upper, lower). One that closes a cycle is turned round."""
    ends: dict[Link, tuple[str, str]] = {}
    seen: set[str] = set()

    def visit(path: list[str]) -> None:
        seen.add(path[-1])
        for link in links:
            if link.source == path[-1] != link.target:
                ends[link] = (link.target, link.source) if link.target in path else (link.source, link.target)
                if link.target not in seen:
                    visit([*path, link.target])

    for node in nodes:
        if node not in seen:
            visit([node])
    return ends


def lay_out(nodes: Sequence[str], links: Sequence[Link]) -> Drawing:
    ends = _downward(nodes, links)
    parents = {node: [upper for upper, lower in ends.values() if lower == node] for node in nodes}
    depth: dict[str, int] = {}
    for node in TopologicalSorter(parents).static_order():
        depth[node] = max((depth[parent] + 1 for parent in parents[node]), default=0)

    # A link gets a place of its own in each layer that it passes, so it never crosses a box.
    layers: list[list[Hashable]] = [[] for _ in range(max(depth.values()) + 1)]
    widths: dict[Hashable, float] = {node: len(_label(node)) * _LETTER + 26 for node in nodes}
    for node in nodes:
        layers[depth[node]].append(node)
    routes: dict[Link, list[Hashable]] = {}
    above: dict[Hashable, list[Hashable]] = {}
    for link, (upper, lower) in ends.items():
        passed = [(link, level) for level in range(depth[upper] + 1, depth[lower])]
        for place in passed:
            layers[place[1]].append(place)
        routes[link] = [upper, *passed, lower]
        for high, low in pairwise(routes[link]):
            above.setdefault(low, []).append(high)

    # Each wants to be under what leads to it, and neighbours are pushed apart about their middle.
    x: dict[Hashable, float] = {}
    y: dict[Hashable, float] = {}
    for level, layer in enumerate(layers):
        wish = {each: fmean([x[high] for high in above[each]]) if each in above else 0 for each in layer}
        edge = float("-inf")
        for each in sorted(layer, key=wish.__getitem__):
            half = (max(widths.get(each, 0), 104 * (each in widths)) + _GAP) / 2
            x[each], y[each] = max(wish[each], edge + half), _MARGIN + HEIGHT / 2 + level * _PITCH
            edge = x[each] + half
        shift = fmean(x[each] - wish[each] for each in layer)
        x |= {each: x[each] - shift for each in layer}
    left = min(x[each] - widths.get(each, 0) / 2 for each in x) - _MARGIN
    x = {each: round(at - left, 1) for each, at in x.items()}

    arrows = []
    for link in links:
        if link not in routes:
            side, middle = x[link.source] + widths[link.source] / 2, y[link.source]
            arrows.append((link, f"M{side:.1f},{middle - 7} c22,-10 22,24 1,14"))
            continue
        back = ends[link][0] != link.source
        route, sign = (routes[link][::-1], -1) if back else (routes[link], 1)
        points = [(x[each] + 14 * (back and each in widths), y[each]) for each in route]
        path, half, bend = "", sign * HEIGHT / 2, sign * (_PITCH - HEIGHT) * 0.6
        for (x1, y1), (x2, y2) in pairwise(points):
            y1, y2 = y1 + half, y2 - half
            path += f"{'L' if path else 'M'}{x1},{y1} C{x1},{y1 + bend:.1f} {x2},{y2 - bend:.1f} {x2},{y2} "
        arrows.append((link, path))
    boxes = [Box(node, _label(node), x[node], y[node], round(widths[node])) for node in nodes]
    width = max(x[each] + widths.get(each, 0) / 2 for each in x) + _MARGIN + 16
    return Drawing(round(width), max(y.values()) + HEIGHT / 2 + _MARGIN, boxes, arrows)
