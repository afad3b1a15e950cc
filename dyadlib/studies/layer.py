"""The layer itself: its patterns, its costs, and its agreement with the dense matrix."""

from typing import Any

import ipywidgets
import pandas as pd
import torch
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from dyadlib import DyadLinear
from dyadlib.kernels import extension, record_backends
from dyadlib.lab.results import Result
from dyadlib.lab.run import Run
from dyadlib.lab.widgets import Explorer, View
from dyadlib.pattern import VARIANTS, Pattern

_VERSION = 1
_MOST_FEATURES, _MOST_DRAWN, _MOST_BLOCKS = 8192, 256, 16
_HOLDERS = {"neither": "#F2F2F2", "U": "#56B4E9", "V": "#E69F00", "both": "#000000"}
_KEYS = [Patch(color=colour, label=name) for name, colour in _HOLDERS.items()]
_TOKENS = 100
TOLERANCE = 1e-5  # float32 sums of a few thousand terms stay well inside it


def check_sizes(in_features: int, out_features: int, n_dyad: int) -> None:
    Pattern(in_features, out_features, n_dyad)
    if not all(1 <= size <= _MOST_FEATURES for size in (in_features, out_features)):
        raise ValueError(f"in_features and out_features must lie between 1 and {_MOST_FEATURES}")
    if n_dyad > _MOST_BLOCKS:
        raise ValueError(f"this notebook draws n_dyad up to {_MOST_BLOCKS}, got {n_dyad}")


def patterns(n_dyad: int) -> Figure:
    """Who holds each entry of a small square matrix, in each variant."""
    size = 2 * n_dyad**2
    figure, axes = pyplot.subplots(1, len(VARIANTS), figsize=(8, 3.7), sharey=True)
    for axis, variant in zip(axes, VARIANTS, strict=True):
        _draw_pattern(axis, Pattern(size, size, n_dyad, variant))
        edges = range(0, size, size // min(n_dyad, 4))
        axis.set(title=variant.upper(), xticks=edges, yticks=edges)
        axis.label_outer()
    figure.legend(handles=_KEYS, loc="outside lower center", ncols=len(_KEYS))
    return figure


def pattern_widget() -> Explorer:
    def slider(value: int, most: int, name: str) -> ipywidgets.IntSlider:
        return ipywidgets.IntSlider(value, 1, most, description=name, continuous_update=False)

    variants = [(variant.upper(), variant) for variant in VARIANTS]
    controls = {
        "variant": ipywidgets.Dropdown(options=variants, description="variant"),
        "n_dyad": slider(3, _MOST_BLOCKS, "blocks, n"),
        "in_features": slider(72, _MOST_DRAWN, "inputs"),
        "out_features": slider(36, _MOST_DRAWN, "outputs"),
    }
    return Explorer(lambda **chosen: _pattern_view(Pattern(**chosen)), controls)


def _pattern_view(pattern: Pattern) -> View:
    figure = Figure(figsize=(7, 3.4))
    _draw_pattern(figure.subplots(), pattern)
    figure.legend(handles=_KEYS, loc="outside right center")
    dense = pattern.in_features * pattern.out_features
    return View(
        f"{pattern.variant.upper()}-{pattern.n_dyad}, {pattern.in_features} to "
        f"{pattern.out_features}: {pattern.parameters:,} weights, {pattern.parameters / dense:.1%} "
        f"of dense's. They fill {pattern.nonzeros / dense:.1%} of the matrix.",
        figure,
    )


def _draw_pattern(axis: Axes, pattern: Pattern) -> None:
    marks = torch.ones(pattern.weight_shape)
    marks[pattern.n_dyad :] = 2
    holders, shades = pattern.expand(marks).numpy(), ListedColormap([*_HOLDERS.values()])
    axis.imshow(holders, cmap=shades, vmin=0, vmax=3, interpolation="nearest")
    axis.set(xlabel="input", ylabel="output")
    for side in (axis.xaxis, axis.yaxis):
        side.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axis.grid(False)


def costs(in_features: int, out_features: int, n_dyads: list[int]) -> pd.DataFrame:
    """Weights, and FLOPs a token at two for each multiply-add. Biases are left out."""
    dense = in_features * out_features
    counts = {"dense": (dense, dense)}
    for n in sorted(set(n_dyads)):
        for variant in VARIANTS:
            pattern = Pattern(in_features, out_features, n, variant)
            counts[f"{variant.upper()}-{n}"] = (pattern.parameters, pattern.nonzeros)
    return pd.DataFrame(
        {
            "layer": name,
            "weights": weights,
            "flops_in_paper": 2 * weights,
            "flops_merged": 2 * merged,
            "limit_in_paper": round(dense / weights, 2),
            "limit_merged": round(dense / merged, 2),
        }
        for name, (weights, merged) in counts.items()
    )


def check_against_dense(run: Run, in_features: int, out_features: int, n_dyad: int) -> Result:
    """Each backend's largest errors in float32, against the dense matrix in float64."""
    backends = ["sequential", "cat", "torch", *(["native"] if extension.module else [])]

    def compute(key: str) -> dict[str, Any]:
        torch.manual_seed(0)
        rows, every = [], set()
        for variant in VARIANTS:
            layer = DyadLinear(in_features, out_features, n_dyad=n_dyad, variant=variant)
            for layer.backend in backends:
                with record_backends() as used:
                    errors = _errors(layer)
                rows.append({"variant": variant.upper(), "backend": ", ".join(used), **errors})
                every |= used
        return {"errors": rows, "backends": sorted(every)}

    settings = {"sizes": [in_features, out_features], "n_dyad": n_dyad, "backends": backends}
    # A check is never reused: it is about the code that is installed now.
    return run.results.get_or_run(
        "layer", _VERSION, settings, 0, [], compute, reuse_if=lambda result: False
    )


def _errors(layer: DyadLinear) -> dict[str, float]:
    assert layer.bias is not None
    ours = [torch.randn(_TOKENS, layer.in_features, requires_grad=True), layer.weight, layer.bias]
    x, weight, bias = twins = [tensor.detach().double().requires_grad_() for tensor in ours]
    y, expected = layer(ours[0]), x @ layer.pattern.expand(weight).T + bias
    grad = torch.randn_like(y)
    found = [y, *torch.autograd.grad(y, ours, grad)]
    wanted = [expected, *torch.autograd.grad(expected, twins, grad.double())]
    names = ["output", "input_grad", "weight_grad", "bias_grad"]
    return {
        name: ((got - true).abs().max() / true.abs().max()).item()
        for name, got, true in zip(names, found, wanted, strict=True)
    }


def error_table(result: Result) -> pd.DataFrame:
    frame = pd.DataFrame(result.numbers["errors"])
    return frame.map(lambda value: f"{value:.1e}" if isinstance(value, float) else value)


def worst_error(result: Result) -> float:
    return float(pd.DataFrame(result.numbers["errors"]).max(numeric_only=True).max())


def answer(in_features: int, out_features: int, n_dyad: int, result: Result) -> str:
    pattern, dense = Pattern(in_features, out_features, n_dyad), in_features * out_features
    return (
        f"At n={n_dyad}, DYAD-IT stores {pattern.parameters / dense:.1%} of the dense weights and "
        f"needs {pattern.nonzeros / dense:.1%} of the multiply-adds,\nso it can be at most "
        f"{dense / pattern.nonzeros:.2f} times as fast. Every backend computed the dense matrix's "
        f"function,\nwith a relative error of at most {worst_error(result):.1e}."
    )
