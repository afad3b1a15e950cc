"""The pretraining study's figures, drawn from stored results alone."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dyadlib.lab.arms import DENSE
from dyadlib.lab.results import Result
from dyadlib.lab.style import colour, marker


def loss_curves(results: Sequence[Result]) -> Figure:
    """A row for each model: training loss, validation loss, and the latter's gap to dense.

    Lines are means over seeds, in a band from the lowest to the highest.
    """
    models: dict[str, dict[str, list[Result]]] = {}
    for result in results:
        arms = models.setdefault(result.settings["model"], {})
        arms.setdefault(result.settings["arm"], []).append(result)
    size = (11, 0.6 + 2.6 * len(models))
    figure, rows = pyplot.subplots(len(models), 3, figsize=size, squeeze=False, sharex="row")
    for axes, (model, arms) in zip(rows, models.items(), strict=True):
        _draw_model(axes, model, arms)
    return figure


def cost_figure(costs: pd.DataFrame) -> Figure:
    """A row for each model of a `cost_table`: perplexity against size, FLOPs and time."""
    columns = {
        "parameters": (1e-6, "parameters (millions)"),
        "nominal_tflops": (1, "training TFLOPs, counted as the paper does"),
        "minutes": (1, "training minutes: steps × measured step time"),
    }
    models = costs.groupby("model", sort=False)
    size = (11, 0.6 + 2.8 * len(models))
    figure, rows = pyplot.subplots(len(models), 3, figsize=size, squeeze=False, sharey="row")
    for panels, (model, arms) in zip(rows, models, strict=True):
        for axes, (column, (scale, label)) in zip(panels, columns.items(), strict=True):
            for _, row in arms.iterrows():
                x, arm = scale * row[column], row["arm"]
                axes.vlines(x, row["lowest"], row["highest"], color=colour(arm), lw=1)
                look = {"color": colour(arm), "marker": marker(arm), "markersize": 6}
                axes.plot(x, row["perplexity"], ls="", label=arm, **look)
            axes.set_xlabel(label)
            axes.margins(0.12)
        panels[0].set_ylabel(f"{model}: validation perplexity")
        panels[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _draw_model(axes: Sequence[Axes], model: str, arms: dict[str, list[Result]]) -> None:
    training, validation, gap = axes
    dense = {result.seed: result for result in arms.get(DENSE, ())}
    for arm, runs in arms.items():
        _band(training, arm, *_curves(runs, "train_curve"))
        steps, losses = _curves(runs, "validation_curve")
        _band(validation, arm, steps, losses)
        if arm != DENSE and (twins := [run for run in runs if run.seed in dense]):
            _, paired = _curves([dense[run.seed] for run in twins], "validation_curve")
            _band(gap, arm, steps, _curves(twins, "validation_curve")[1] - paired)
    floor = runs[0].numbers["unigram_loss"]
    validation.axhline(floor, color="#777777", linestyle="--", label="unigram")
    gap.axhline(0, color=colour(DENSE), linewidth=0.8)
    gap.set_visible(bool(dense) and len(arms) > 1)
    last = gap if gap.get_visible() else validation
    last.legend(*validation.get_legend_handles_labels(), loc="center left", bbox_to_anchor=(1, 0.5))
    training.set(title=f"{model}: training", xlabel="step", ylabel="loss (nats per token)")
    validation.set(title="validation", xlabel="step", ylabel="loss (nats per token)")
    gap.set(title="validation, less dense", xlabel="step", ylabel="nats; above 0 is worse")
    training.set_xlim(left=0)


def _curves(runs: Sequence[Result], name: str) -> tuple[np.ndarray, np.ndarray]:
    curves = np.array([run.numbers[name] for run in runs])  # (seeds, points, step and loss)
    return curves[0, :, 0], curves[:, :, 1]


def _band(axes: Axes, arm: str, steps: np.ndarray, values: np.ndarray) -> None:
    # Some arms share a colour. Each starts its marks at another point, so that they all show.
    every = max(1, len(steps) // 8)
    marks, mean = (len(axes.lines) % every, every), values.mean(0)
    axes.plot(steps, mean, color=colour(arm), marker=marker(arm), markevery=marks, label=arm)
    axes.fill_between(steps, values.min(0), values.max(0), color=colour(arm), alpha=0.12, lw=0)
