"""Fitting a feed-forward block: order its units, solve each layer, then descend on all at once."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dyadlib.kernels.activations import activate
from dyadlib.kernels.blocks import split
from dyadlib.kernels.feed_forward import feed_forward
from dyadlib.layer import DyadLinear
from dyadlib.models.fitting.examples import Examples
from dyadlib.models.fitting.ordering import best_order
from dyadlib.models.fitting.ridge import Regression, fit_layer
from dyadlib.pattern import Pattern

_EPOCHS, _STEP_ROWS = 6, 512
_RATE = 0.03  # of each weight's typical size, at the first step


@torch.no_grad()
def start_block(
    layers: Sequence[DyadLinear], dense: Sequence[nn.Linear], activation: str, examples: Examples
) -> None:
    """`layers` and `dense` are up and down, or up, gate and down."""
    inputs, targets, weights = examples
    *ups, down = layers
    before = [linear(inputs) for linear in dense[:-1]]
    regressions = [
        Regression(inputs, values, weights, up.bias is not None)
        for up, values in zip(ups, before, strict=True)
    ]
    hidden = activate(activation, *before)
    del before
    variances = weights @ hidden.sub_(weights @ hidden / len(weights)).square_()
    order = best_order(ups[0].pattern, down.pattern, regressions[-1], dense[-1].weight, variances)
    del hidden

    for up, linear, regression in zip(ups, dense, regressions, strict=False):
        regression.cross, regression.target_mean = (
            regression.cross[:, order],
            regression.target_mean[order],
        )
        up.weight.copy_(up.pattern.extract(linear.weight[order]))
        fit_layer(up, regression)
    down.weight.copy_(down.pattern.extract(dense[-1].weight[:, order]))
    hidden = activate(activation, *(up(inputs) for up in ups))
    fit_layer(down, Regression(hidden, targets, weights, down.bias is not None))


def _by_column(values: Tensor, pattern: Pattern) -> Tensor:
    """For each weight, the value of the input that it reads, as (2n, 1, block_in)."""
    n = pattern.n_dyad
    row = nn.functional.pad(values, (0, n * pattern.block_in - len(values)), value=1.0)[None]
    return torch.cat([split(row, n, False), split(row, n, pattern.strided_in)])


def refine_block(layers: Sequence[DyadLinear], activation: str, examples: Examples) -> None:
    """Adam on the block's squared error. The result is kept only if that error has fallen."""
    inputs, targets, weights = examples
    first = layers[0]
    # Adam does far better on inputs of mean 0 and like sizes. The change is folded back exactly.
    mean = inputs.mean(0) * all(up.bias is not None for up in layers[:-1])
    inputs = inputs - mean
    scale = inputs.square().mean(0).sqrt()
    scale += 0.1 * scale.median() + 1e-20
    inputs /= scale
    column_scale = _by_column(scale, first.pattern)

    with torch.no_grad():
        tensors = [
            (up.weight * column_scale, None if up.bias is None else up(mean)) for up in layers[:-1]
        ]
        down = layers[-1]
        tensors.append((down.weight.clone(), None if down.bias is None else down.bias.clone()))
    projections = [(*pair, layer.pattern) for pair, layer in zip(tensors, layers, strict=True)]
    error_scale = (weights @ targets.square()).sum() / len(weights) + 1e-30

    def error(rows: Tensor | slice) -> Tensor:
        outputs = feed_forward(inputs[rows], projections, activation, "auto", recompute=False)
        return weights[rows] @ (outputs - targets[rows]).square().sum(1) / error_scale

    before = error(slice(None))
    groups = [
        {
            "params": [tensor.requires_grad_() for tensor in pair if tensor is not None],
            "lr": _RATE * pair[0].detach().square().mean().sqrt().item(),
        }
        for pair in tensors
    ]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    generator = torch.Generator().manual_seed(0)
    parts = -(-len(inputs) // _STEP_ROWS)
    steps = _EPOCHS * parts
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / 8, 1 - step / steps)
    )
    with torch.enable_grad():
        for _ in range(_EPOCHS):
            shuffled = torch.randperm(len(inputs), generator=generator, device="cpu")
            for rows in shuffled.to(inputs.device).tensor_split(parts):
                optimiser.zero_grad()
                error(rows).backward()
                optimiser.step()
                schedule.step()

    with torch.no_grad():
        if not error(slice(None)) < before:
            return
        for layer, (weight, bias) in zip(layers, tensors, strict=True):
            layer.weight.copy_(weight if layer is down else weight / column_scale)
            if layer.bias is not None and bias is not None:
                layer.bias.copy_(bias)
                if layer is not down:
                    layer.bias.add_(bias - layer(mean))
