"""Choosing the order of a block's hidden units, which decides the inputs and outputs each keeps."""

import torch
from torch import Tensor

from dyadlib.models.fitting.ridge import Regression, row_classes
from dyadlib.pattern import Pattern


def best_order(
    up: Pattern, down: Pattern, regression: Regression, outgoing: Tensor, variances: Tensor
) -> Tensor:
    """For each position, the hidden unit to put there.

    Args:
        regression: of the units' values before the activation, on the block's inputs.
        outgoing: the dense down projection's matrix.
        variances: of the units' values after the activation.
    """
    device, n = outgoing.device, up.n_dyad
    positions = torch.arange(up.out_features, device=device)
    places = positions // up.block_out * n + positions % n  # alike for both projections
    labels, capacities = places.unique(return_counts=True)
    examples = torch.stack([positions[places == label][0] for label in labels])

    explained = outgoing.new_empty(len(positions), len(labels))
    for rows, columns in row_classes(up, device):
        part = (regression.solve(columns, slice(None)).T * regression.cross[columns]).sum(0)
        explained[:, torch.isin(examples, rows)] = part[:, None]
    explained /= explained.amax(1, keepdim=True).clamp(min=1e-30)
    reached = outgoing.square().T @ (down.mask().to(device)[:, examples] > 0).float()
    scores = variances[:, None] * explained * reached

    chosen = _assign(_priced(scores, capacities), capacities.tolist())
    order = torch.empty_like(positions)
    order[places.argsort(stable=True)] = torch.tensor(chosen, device=device).argsort(stable=True)
    return order


def _priced(scores: Tensor, capacities: Tensor) -> Tensor:
    """How sure each unit is of each place once places are rationed, by Sinkhorn's iteration."""
    scores = scores / scores.std(1, correction=0).mean().clamp(min=1e-30)
    prices, room = torch.zeros_like(scores[0]), capacities.log()
    for temperature in torch.logspace(1, -2, 300, device="cpu").tolist():
        plan = ((scores - prices) / temperature).log_softmax(1)
        prices += temperature * (plan.logsumexp(0) - room)
    return plan


def _assign(gains: Tensor, capacities: list[int]) -> list[int]:
    """A place for each unit, taking the largest gains first."""
    chosen = [-1] * len(gains)
    for pair in gains.flatten().argsort(descending=True, stable=True).tolist():
        unit, place = divmod(pair, len(capacities))
        if chosen[unit] < 0 and capacities[place]:
            chosen[unit] = place
            capacities[place] -= 1
    return chosen
