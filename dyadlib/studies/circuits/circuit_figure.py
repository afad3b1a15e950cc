"""A circuit as a graph: the embedding at the bottom, the logits at the top."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch

from dyadlib.lab.circuit_curves import EDGES, GLOBAL, Curves

_Link = tuple[str, str, str, float]  # source, target node, which of its inputs, score
_INPUTS = {
    "q": ("to a query", "#0072B2"),
    "k": ("to a key", "#009E73"),
    "v": ("to a value", "#D55E00"),
    "": ("to an MLP or the logits", "#555555"),
}


class Edge(NamedTuple):
    source: str
    target: str
    score: float


def circuit_size(curves: Curves) -> int:
    """The fewest edges of the global ranking that were run and reached the threshold."""
    counts = curves.counts(EDGES)
    reached = counts[curves.effect(EDGES, GLOBAL)[:, 0] >= curves.rule.threshold]
    return int(reached[0] if len(reached) else counts[-1])


def strongest_edges(curves: Curves) -> list[Edge]:
    rows = map(str.split, curves.result.numbers["strongest_edges"])
    return [Edge(source, target, float(score)) for source, target, score in rows]


def circuit_figure(edges: Sequence[Edge]) -> Figure:
    figure, axes = pyplot.subplots()
    figure.set_size_inches(9, 1.5 + 0.36 * draw_circuit(axes, edges, edges))
    return figure


def draw_circuit(axes: Axes, edges: Sequence[Edge], among: Sequence[Edge]) -> int:
    """Lay out all of `among`, so that nodes stay put as `edges` vary. Return the rows used."""
    sources = {edge.source for edge in among}
    links = list(_links(edges, sources))
    places = _places(_nodes(_links(among, sources)))
    rows = 1 + max(row for _, row in places.values())
    largest = max(abs(edge.score) for edge in among) or 1
    for source, target, part, score in reversed(links):
        strength = (abs(score) / largest) ** 0.5
        is_upright = places[source][0] == places[target][0]  # it would hide behind others
        bend = 0.25 * is_upright + 0.03 * (3 - list(_INPUTS).index(part))
        axes.add_patch(
            FancyArrowPatch(
                places[source],
                places[target],
                arrowstyle="-",
                connectionstyle=f"arc3,rad={bend}",
                color=_INPUTS[part][1],
                alpha=0.3 + 0.6 * strength,
                linewidth=0.3 + 3.5 * strength,
                linestyle="-" if score >= 0 else ":",
            )
        )
    for node in sorted(_nodes(links)):
        fill = "white" if node.startswith("a") else "#EEEEEE"
        box = {"boxstyle": "round,pad=0.25", "facecolor": fill, "linewidth": 0.6}
        axes.text(*places[node], node, ha="center", va="center", fontsize=8, bbox=box)
    axes.set(xlim=(-0.1, 1.15), ylim=(-0.7, rows - 0.3))
    axes.set_axis_off()
    keys = [Line2D([], [], color=ink, label=name) for name, ink in _INPUTS.values()]
    keys.append(Line2D([], [], color="#555555", linestyle=":", label="lowers the metric"))
    axes.figure.legend(handles=keys, loc="outside lower center", ncols=len(keys))
    return rows


def _nodes(links: Iterable[_Link]) -> set[str]:
    return {node for source, target, *_ in links for node in (source, target)}


def _links(edges: Sequence[Edge], sources: set[str]) -> Iterator[_Link]:
    """An edge to a shared key or value is drawn to those of its heads that pass anything on."""
    for source, target, score in edges:
        if not target.startswith("a"):
            yield source, target, "", score
            continue
        layer, heads, part = target.split(".")
        first, _, last = heads.partition("-")
        nodes = [f"{layer}.{head}" for head in range(int(first), int(last or first) + 1)]
        for node in [node for node in nodes if node in sources] or nodes[:1]:
            yield source, node, part, score


def _places(nodes: Iterable[str]) -> dict[str, tuple[float, int]]:
    """A row for each depth that is in use. Heads stand by their number, and MLPs to their right."""

    def depth(node: str) -> float:
        if node in ("embedding", "logits"):
            return -1 if node == "embedding" else float("inf")
        return int(node[1:].partition(".")[0]) + node.startswith("m") / 2

    heads = {node: int(node.partition(".")[2]) for node in nodes if node.startswith("a")}
    columns, depths = sorted(set(heads.values())), sorted(set(map(depth, nodes)))
    across = {
        node: 0.85 * (columns.index(head) + 0.5) / len(columns) for node, head in heads.items()
    }
    return {
        node: (across.get(node, 1.0 if node.startswith("m") else 0.5), depths.index(depth(node)))
        for node in nodes
    }
