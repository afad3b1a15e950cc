"""The torch backend in eager mode: products that write straight into their result.

Each permutes a tensor at most once a side. Transforms and tracers cannot follow `out=`, so they
get plain_torch.py.
"""

import torch
from torch import Tensor

from dyadlib.kernels import cat, plain_torch
from dyadlib.kernels.blocks import as_rows, split
from dyadlib.pattern import Pattern, Sizes

DEVICES = ("cpu", "cuda")  # whose products take strided results
# Up to here one batched product does better: with a strided result, CPUs run each block alone.
_MOST_TOKENS_BATCHED = 128


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    if x.shape[:-1].numel() <= _MOST_TOKENS_BATCHED:
        return cat.linear(x, weight, bias, pattern)
    y = _product(x, weight.mT, pattern.sizes)
    return y if bias is None else y.add_(bias)


def input_grad(grad: Tensor, weight: Tensor, pattern: Pattern) -> Tensor:
    if grad.shape[:-1].numel() <= _MOST_TOKENS_BATCHED:
        return cat.linear(grad, weight.mT, None, pattern.transposed())
    return _product(grad, weight, pattern.transposed_sizes)


def parameter_grads(
    grad: Tensor, x: Tensor, pattern: Pattern, with_bias: bool
) -> tuple[Tensor, Tensor | None]:
    n = pattern.n_dyad
    grads, rows = as_rows(grad, n * pattern.block_out), as_rows(x, n * pattern.block_in)
    of_weight = x.new_empty(pattern.weight_shape)
    torch.bmm(_slices(grads, n, False).mT, _slices(rows, n, False), out=of_weight[:n])
    for_v = _slices(grads, n, pattern.strided_out).mT, _slices(rows, n, pattern.strided_in)
    torch.bmm(*for_v, out=of_weight[n:])
    return of_weight, plain_torch.bias_grad(grad) if with_bias else None


def _product(x: Tensor, blocks: Tensor, sizes: Sizes) -> Tensor:
    """`blocks` is (2n, inputs of a block, outputs of a block)."""
    _, outputs, n, strided_in, strided_out = sizes
    rows = as_rows(x, n * blocks.shape[1])
    y = rows.new_empty((len(rows), n * blocks.shape[2]))
    torch.bmm(_slices(rows, n, strided_in), blocks[n:], out=_slices(y, n, False))
    if strided_out:
        y = _transposed(y, n, blocks.shape[2])
    _slices(y, n, False).baddbmm_(_slices(rows, n, False), blocks[:n])
    return y[:, :outputs].contiguous().view(*x.shape[:-1], outputs)


def _slices(rows: Tensor, n: int, strided: bool) -> Tensor:
    """(n, tokens, width): a view of the contiguous slices, or a copy of the strided ones."""
    return split(_transposed(rows, rows.shape[1] // n, n) if strided else rows, n, False)


def _transposed(rows: Tensor, height: int, width: int) -> Tensor:
    """Each row, read as a (height, width) matrix and written out by columns."""
    tokens = len(rows)
    if rows.is_cpu and rows.numel():  # its vectorised transpose has twice the speed of a copy
        pixels = rows.contiguous().view(1, tokens, 1, -1).permute(0, 3, 1, 2)  # channels last
        return torch.channel_shuffle(pixels, height).permute(0, 2, 3, 1).reshape(rows.shape)
    return rows.view(tokens, height, width).mT.contiguous().view(rows.shape)
