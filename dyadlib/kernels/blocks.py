"""Moving between features and DYAD's blocks, for the backends written in torch."""

import math

import torch
from torch import Tensor

from dyadlib.pattern import Pattern


def as_rows(x: Tensor, width: int) -> Tensor:
    """(..., features) as (tokens, width), zero-padded on the right."""
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    missing = width - rows.shape[1]
    return torch.nn.functional.pad(rows, (0, missing)) if missing else rows


def split(rows: Tensor, n: int, strided: bool) -> Tensor:
    """A view of (tokens, n * w) as (n, tokens, w): block i's contiguous or strided slice."""
    tokens, width = rows.shape[0], rows.shape[1] // n
    if strided:
        return rows.view(tokens, width, n).permute(2, 0, 1)  # feature k * n + i
    return rows.view(tokens, n, width).permute(1, 0, 2)  # feature i * w + k


def strided_copy(rows: Tensor, n: int) -> Tensor:
    """The strided slices, copied a token at a time, which reads the input only once."""
    return split(rows, n, True).transpose(0, 1).contiguous().transpose(0, 1)


def join(blocks: Tensor, strided: bool) -> Tensor:
    """The inverse of `split`: (n, tokens, w) as (tokens, n * w)."""
    n, tokens, width = blocks.shape
    return blocks.permute((1, 2, 0) if strided else (1, 0, 2)).reshape(tokens, n * width)


def add_halves(from_u: Tensor, from_v: Tensor, pattern: Pattern) -> Tensor:
    """The sum of U's and V's outputs, each (n, tokens, block_out), as (tokens, n * block_out)."""
    if pattern.strided_out:
        return join(from_u, False) + join(from_v, True)
    return join(from_u + from_v, False)


def as_output(rows: Tensor, bias: Tensor | None, x: Tensor, pattern: Pattern) -> Tensor:
    """Drop the surplus outputs, add the bias and restore `x`'s leading dimensions."""
    if rows.shape[1] != pattern.out_features:
        rows = rows[:, : pattern.out_features]
    if bias is not None:
        rows = rows + bias
    return rows.contiguous().view(*x.shape[:-1], pattern.out_features)
