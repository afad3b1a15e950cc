"""The best DYAD layer, in least squares: one solve for each class of rows with the same inputs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from dyadlib.layer import DyadLinear
from dyadlib.pattern import Pattern

# Against each input's own variance, and as a number of examples that the prior is worth.
_PRIOR_EXAMPLES = 200.0


class Regression:
    """Weighted statistics of inputs and targets, centred if there is a bias to take the means."""

    def __init__(self, inputs: Tensor, targets: Tensor, weights: Tensor, centred: bool) -> None:
        share = weights / weights.sum()
        self.input_mean, self.target_mean = share @ inputs * centred, share @ targets * centred
        scaled = (inputs - self.input_mean).mul_(share.sqrt()[:, None])
        self.gram = scaled.T @ scaled
        self.cross = scaled.T @ (targets - self.target_mean).mul_(share.sqrt()[:, None])
        variances = self.gram.diagonal()
        self.penalty = _PRIOR_EXAMPLES / len(inputs) * (variances + 1e-3 * variances.mean()) + 1e-20

    def solve(self, columns: Tensor, rows: Tensor | slice, prior: Tensor | None = None) -> Tensor:
        """The (rows, columns) weights that use these inputs alone, drawn towards `prior`."""
        penalty, right = self.penalty[columns], self.cross[columns][:, rows]
        left = self.gram[columns][:, columns] + penalty.diag()
        if prior is not None:
            right = right + penalty[:, None] * prior.T
        # In float64 on the CPU, which every device can be copied to.
        solution = torch.linalg.solve(left.cpu().double(), right.cpu().double())
        return solution.T.to(left)


def row_classes(pattern: Pattern, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Each set of outputs that read the same inputs, with those inputs."""
    rows = torch.arange(pattern.out_features, device="cpu")
    classes = (
        rows // pattern.block_out * pattern.n_dyad + rows % pattern.n_dyad * pattern.strided_out
    )
    mask = pattern.mask().cpu()
    for label in classes.unique():
        members = rows[classes == label]
        yield members.to(device), mask[members[0]].nonzero()[:, 0].to(device)


@torch.no_grad()
def fit_layer(layer: DyadLinear, regression: Regression) -> None:
    """Its present weights are the prior, so what the examples leave open stays as it is."""
    matrix = layer.pattern.expand(layer.weight)
    for rows, columns in row_classes(layer.pattern, matrix.device):
        entries = rows[:, None], columns
        matrix[entries] = regression.solve(columns, rows, matrix[entries])
    layer.weight.copy_(layer.pattern.extract(matrix))
    if layer.bias is not None:
        layer.bias.copy_(regression.target_mean - matrix @ regression.input_mean)
