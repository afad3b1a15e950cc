"""A widget that removes a circuit's edges, weakest first. It reads stored results alone."""

import ipywidgets
import numpy as np
from matplotlib.figure import Figure

from dyadlib.lab.circuit_curves import EDGES, GLOBAL, Curves
from dyadlib.lab.intervals import interval
from dyadlib.lab.style import colour
from dyadlib.lab.widgets import Explorer, View
from dyadlib.studies.circuits.circuit_figure import draw_circuit, strongest_edges
from dyadlib.studies.circuits.report import Report

_FIRST_EDGES = 25  # at most, in the first picture


def edges_widget(live: Report, recorded: Report) -> Explorer:
    found = [
        (f"{origin}: {_name(curves)}", curves)
        for origin, report in (("this run", live), ("recorded", recorded))
        for panel in report.panels
        for curves in panel.versions
        if not curves.obstacle
    ]
    if not found:
        return Explorer(lambda: View("No model here can do its task, so none has a circuit."), {})
    choice = ipywidgets.Dropdown(
        options=[(name, index) for index, (name, _) in enumerate(found)],
        description="circuit",
        layout={"width": "42em"},
    )
    # Models differ in the counts that were run, so each takes its nearest.
    counts = sorted({int(count) for _, curves in found for count in curves.counts(EDGES)})
    kept = ipywidgets.SelectionSlider(
        options=[(f"{count:,}", count) for count in counts],
        value=max((count for count in counts if count <= _FIRST_EDGES), default=counts[0]),
        description="edges kept",
        continuous_update=False,
        layout={"width": "30em"},
    )
    return Explorer(
        lambda circuit, kept: circuit_view(found[circuit][1], kept),
        {"circuit": choice, "kept": kept},
    )


def circuit_view(curves: Curves, kept: int) -> View:
    """The global ranking's circuit at the count that was run, nearest to `kept`."""
    counts, effect = curves.counts(EDGES), curves.effect(EDGES, GLOBAL)
    at = int(np.abs(counts - kept).argmin())
    kept, (value, low, high) = int(counts[at]), interval(effect[at])
    edges = strongest_edges(curves)

    figure = Figure()
    graph, curve = figure.subplots(1, 2, width_ratios=(3, 1))
    rows = draw_circuit(graph, edges[:kept], among=edges)
    figure.set_size_inches(10, max(4, 1 + 0.26 * rows))
    curve.plot(counts, effect[:, 0], color=colour(curves.version), marker=".")
    curve.plot([kept, kept], [low, high], color="black", lw=1)
    curve.plot(kept, value, "o", color="black", markerfacecolor="white", markersize=8)
    curve.axhline(curves.rule.threshold, color="#444444", linestyle="--", linewidth=1)
    curve.set(xscale="log", xlabel="edges kept", ylabel="explained effect", box_aspect=1.2)
    drawn = f" The strongest {len(edges)} are drawn." * (kept > len(edges))
    return View(
        f"{_name(curves)}: {kept:,} of {int(counts[-1]):,} edges explain {value:.2f} of the "
        f"effect\n(95% interval {low:.2f} to {high:.2f}, measured on {curves.prompts} prompts)."
        + drawn,
        figure,
    )


def _name(curves: Curves) -> str:
    settings = curves.result.settings
    marks = ", integrated" * bool(settings["integration_steps"]) + " [SAMPLE]" * curves.is_sample
    return f"{curves.version} {settings['model']} on {settings['task']}{marks}"
