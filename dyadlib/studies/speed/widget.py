"""A widget that times one layer of the reader's shape on the reader's machine."""

import ipywidgets
import pandas as pd
import torch
from matplotlib.figure import Figure

from dyadlib.kernels import record_backends
from dyadlib.lab.machine import hardware
from dyadlib.lab.style import colour
from dyadlib.lab.timing import keep_freed_memory
from dyadlib.lab.widgets import Explorer, View
from dyadlib.pattern import VARIANTS, Pattern
from dyadlib.studies.speed import layers, workloads
from dyadlib.studies.speed.figures import PHASES
from dyadlib.studies.speed.report import with_speedups
from dyadlib.studies.speed.settings import Settings
from dyadlib.studies.speed.study import Measured
from dyadlib.studies.speed.workloads import DENSE, STOCK

MOST_FEATURES, MOST_TOKENS, MOST_BLOCKS = 16_384, 16_384, 16
# By estimate, these hold a click to half a minute on two cores, and to 1.5 GiB.
MOST_MULTIPLY_ADDS, MOST_ELEMENTS = 2**34, 2**26
_SECONDS, _ROUNDS = 0.5, 5


def shape_widget(settings: Settings, sweeps: Measured) -> Explorer:
    """Until the first click it shows a point of `sweeps`, which was timed in the same way."""
    rows = sweeps.rows[sweeps.rows["varied"] == "tokens"]
    rows = rows[rows["arm"].isin([DENSE, STOCK, "IT-4"])]
    tokens = int(rows["tokens"][rows["tokens"] <= 256].max())
    rows = rows[rows["tokens"] == tokens]
    width = int(rows["width"].iloc[0])

    def number(value: int, most: int, name: str) -> ipywidgets.BoundedIntText:
        return ipywidgets.BoundedIntText(value, min=1, max=most, description=name)

    controls = {
        "inputs": number(width, MOST_FEATURES, "inputs"),
        "outputs": number(4 * width, MOST_FEATURES, "outputs"),
        "tokens": number(tokens, MOST_TOKENS, "tokens"),
        "variant": ipywidgets.Dropdown(
            options=[(each.upper(), each) for each in VARIANTS], description="variant"
        ),
        "n_dyad": number(4, MOST_BLOCKS, "blocks, n"),
    }
    first = _view(rows, Pattern(width, 4 * width, 4), tokens, sweeps.where)
    return Explorer(
        lambda **shape: time_shape(settings.device, **shape), controls, "Time it", first
    )


def time_shape(
    device: str, inputs: int, outputs: int, tokens: int, variant: str, n_dyad: int
) -> View:
    if inputs * outputs * tokens > MOST_MULTIPLY_ADDS:
        raise ValueError(f"inputs × outputs × tokens may be at most {MOST_MULTIPLY_ADDS:,}")
    if inputs * outputs + tokens * (inputs + outputs) > MOST_ELEMENTS:
        raise ValueError(f"weights, input and output may hold at most {MOST_ELEMENTS:,} numbers")
    keep_freed_memory()
    arms = (DENSE, STOCK, f"{variant.upper()}-{n_dyad}")
    modules = {arm: workloads.layer(arm, inputs, outputs, device=device) for arm in arms}
    x, grad = (torch.randn(tokens, size, device=device) for size in (inputs, outputs))
    settings = Settings(device, rounds=_ROUNDS, seconds=_SECONDS)
    with record_backends() as used:
        timings = layers.inference_and_training(modules, x, grad, settings)
    here = hardware()
    where = f"{here['cpu']}, {here['threads']} threads" if device == "cpu" else device
    pattern = Pattern(inputs, outputs, n_dyad, variant)
    rows = pd.DataFrame(layers.as_rows(timings))
    return _view(rows, pattern, tokens, ", ".join([where, *sorted(used)]))


def _view(rows: pd.DataFrame, pattern: Pattern, tokens: int, where: str) -> View:
    rows = with_speedups(rows)
    figure = Figure(figsize=(8, 1.9))
    for axes, phase in zip(figure.subplots(1, 2, sharey=True), PHASES, strict=True):
        own = rows[rows["phase"] == phase]
        low, median, high = (1000 * own[name] for name in ("low", "median", "high"))
        bars = axes.barh(
            own["arm"],
            median,
            xerr=[median - low, high - median],
            color=[colour(arm) for arm in own["arm"]],
            ecolor="#999999",
        )
        axes.bar_label(bars, [f"{ratio:.2f}×" for ratio in own["speedup"]], padding=3)
        axes.set(title=PHASES[phase], xlabel="time (ms): median and quartiles")
        axes.set(xlim=(0, 1.2 * high.max()), ylim=(len(own) - 0.5, -0.5))
        axes.grid(False, axis="y")
    limit = pattern.in_features * pattern.out_features / pattern.nonzeros
    return View(
        f"{pattern.in_features:,} to {pattern.out_features:,} features on {tokens:,} tokens, in "
        f"float32, measured on {where}.\nSpeed-ups are over the quicker dense arm. The ratio of "
        f"FLOPs is {limit:.2f}.",
        figure,
    )
