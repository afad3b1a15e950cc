"""The MNIST study's figures, drawn from stored results alone."""

from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dyadlib.lab.results import Result
from dyadlib.lab.style import colour, marker
from dyadlib.studies.mnist.report import by_seed, published_accuracy


def learning_curves(results: Sequence[Result]) -> Figure:
    """Training loss and held-out error: the mean over seeds, in a band from lowest to highest."""
    figure, (left, right) = pyplot.subplots(1, 2)
    for arm in dict.fromkeys(result.settings["arm"] for result in results):
        curves = [result.numbers["curve"] for result in results if result.settings["arm"] == arm]
        epochs = curves[0]["epoch"]
        _band(left, arm, epochs, np.array([curve["training_loss"] for curve in curves]))
        _band(right, arm, epochs, 100 - np.array([curve["accuracy"] for curve in curves]))
    left.set(xlabel="epoch", ylabel="training loss (nats)", yscale="log")
    right.set(xlabel="epoch", ylabel=f"{results[0].settings['scored_on']} error (%)")
    right.set_ylim(bottom=0)
    right.legend()
    return figure


def accuracy_and_time(results: Sequence[Result]) -> Figure:
    """One mark for each seed of each arm."""
    figure, (left, right) = pyplot.subplots(1, 2)
    runs = by_seed(results)
    arms = list(runs["arm"].unique())
    for place, arm in enumerate(arms):
        rows = runs[runs["arm"] == arm]
        places = place + np.linspace(-0.25, 0.25, len(rows) + 2)[1:-1]
        for axes, column in ((left, "accuracy"), (right, "training_seconds")):
            axes.scatter(places, rows[column], color=colour(arm), marker=marker(arm))
    paper = published_accuracy().reindex(arms)
    left.scatter(
        range(len(arms)),
        paper,
        s=400,
        marker="_",
        color="#777777",
        label="paper, on test (unverified)",
    )
    left.legend(loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
    left.set_ylabel(f"{results[0].settings['scored_on']} accuracy (%)")
    right.set(ylabel="training time (s)", ylim=(0, 1.1 * runs["training_seconds"].max()))
    for axes in (left, right):
        axes.set(xticks=range(len(arms)), xticklabels=arms, xlim=(-0.5, len(arms) - 0.5))
    return figure


def _band(axes: Axes, arm: str, epochs: Sequence[float], values: np.ndarray) -> None:
    axes.plot(epochs, values.mean(0), color=colour(arm), marker=marker(arm), label=arm)
    axes.fill_between(epochs, values.min(0), values.max(0), color=colour(arm), alpha=0.12, lw=0)
