"""A layer's weights in the order in which csrc/frozen_layer.h reads them, and back again.

Outputs that read the same inputs form a group, whose weights are one dense matrix. That is cut into
strips of a tile's width. The layout depends on the CPU, so it is never stored.
"""

from dataclasses import dataclass
from itertools import accumulate, product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from dyadlib.pattern import Pattern

MOST_INT8_BLOCK = 32_768  # inputs: past it, a sum of products of bytes could overflow int32
# Those of every instruction set divide these, so that every CPU rounds the weights alike.
_TERMS, _LANES = 4, 16
_HEADER_BYTES, _LINE_BYTES = 128, 64


class TileShape(NamedTuple):
    lanes: int
    width: int
    bfloat16_terms: int  # of a sum, in one lane
    int8_terms: int


class _Piece(NamedTuple):
    block: int  # of the weight: U's, and then V's
    rows: slice
    columns: slice


class _Group(NamedTuple):
    outputs: range
    pieces: list[_Piece]
    merged: tuple[_Piece, _Piece] | None = None  # entries that U holds, and V too


@dataclass(frozen=True)
class Packed:
    """`memory` starts with csrc/problem.h's `Packed`. The other tensors are views of it."""

    pattern: Pattern
    tile: TileShape
    memory: Tensor
    weights: Tensor
    scales: Tensor
    bias: Tensor | None

    def unpacked(self) -> Tensor:
        """A float32 weight of the same function. Where U and V were merged, U holds their sum."""
        blocks, rows, columns = self.pattern.weight_shape
        weight = self.scales.new_zeros(blocks, rows, _round_up(columns, _TERMS))
        terms, at, first_sum = _terms(self.tile, self.weights.dtype), 0, 0
        for group in _groups(self.pattern):
            views = [weight[piece] for piece in group.pieces]
            depths, count = [view.shape[1] for view in views], len(group.outputs)
            matrix = weight.new_empty(_round_up(count, self.tile.lanes), sum(depths))
            for strip in matrix.split(self.tile.width):
                stored = self.weights[at : (at := at + strip.numel())]
                strip.copy_(stored.view(-1, len(strip), terms).transpose(0, 1).flatten(1))
            if self.weights.dtype is torch.int8:
                matrix *= self.scales[first_sum : (first_sum := first_sum + len(matrix)), None]
            for view, part in zip(views, matrix[:count].split(depths, 1), strict=True):
                view.copy_(part)
        return weight[..., :columns].contiguous()


@torch.no_grad()
def pack(
    weight: Tensor, bias: Tensor | None, pattern: Pattern, dtype: torch.dtype, tile: TileShape
) -> Packed:
    """`dtype` is float32, bfloat16 or int8, which gets a scale for each row of a group."""
    weight = weight.float().masked_fill(pattern.padding(), 0)
    weight = pad(weight, (0, -pattern.block_in % _TERMS))
    strips: list[list[int]] = []
    weights, scales, totals = [], [weight.new_empty(0)], [weight.new_empty(0, dtype=torch.int32)]
    sources: list[list[int]] = [[] for _ in range(pattern.out_features)]
    first_sum = at = 0
    for group in _groups(pattern):
        if group.merged:
            weight[group.merged[0]].add_(weight[group.merged[1]])
        matrix = torch.cat([weight[piece] for piece in group.pieces], 1)
        matrix = pad(matrix, (0, 0, 0, -len(matrix) % tile.lanes))
        if dtype is torch.int8:
            scales.append(matrix.abs().amax(1) / 127)
            matrix = (matrix / scales[-1][:, None]).nan_to_num_(0, 0, 0).round_().clamp_(-127, 127)
            totals.append(matrix.sum(1).int())
        for place, output in enumerate(group.outputs, first_sum):
            sources[output].append(place)
        reads = [number for piece in group.pieces for number in _read_by(piece, pattern)]
        for strip in matrix.to(dtype).split(tile.width):
            weights.append(strip.unflatten(1, (-1, _terms(tile, dtype))).transpose(0, 1).flatten())
            strips.append([first_sum, len(strip), at, *[*reads, *[0] * 6][:9]])
            first_sum, at = first_sum + len(strip), at + strip.nbytes

    spare = (0, -pattern.out_features % tile.lanes)
    is_in_order = all(places == [output] for output, places in enumerate(sources))
    parts = [
        weight.new_tensor(strips, dtype=torch.int64),
        pad(weight.new_tensor(sources, dtype=torch.int32).T, spare)[: 0 if is_in_order else None],
        pad(weight.new_zeros(pattern.out_features) if bias is None else bias.float(), spare),
        *map(torch.cat, (scales, totals, weights)),
    ]
    sizes = (_round_up(part.nbytes, _LINE_BYTES) for part in parts)
    *starts, end = accumulate(sizes, initial=_HEADER_BYTES)
    header = [*pattern.sizes[:4], dtype is torch.int8, len(strips), first_sum, len(parts[1])]
    memory = weight.new_zeros(end, dtype=torch.uint8)
    whole = weight.new_tensor(header + starts, dtype=torch.int64), *parts
    views = [
        memory[start : start + part.nbytes].view(part.dtype).copy_(part.flatten())
        for start, part in zip([0, *starts], whole, strict=True)
    ]
    kept_bias = None if bias is None else views[3][: pattern.out_features]
    return Packed(pattern, tile, memory, views[6], views[4], kept_bias)


def _groups(pattern: Pattern) -> list[_Group]:
    """The outputs that share a block of U and one of V, unless those are too few to fill a tile."""
    n, height = pattern.n_dyad, pattern.block_out
    whole = slice(0, _round_up(pattern.block_in, _TERMS))

    def of_u(u: int) -> range:
        return range(u * height, min((u + 1) * height, pattern.out_features))

    def of_v(v: int) -> range:
        return range(v, pattern.out_features, n) if pattern.strided_out else of_u(v)

    def piece(block: int, outputs: range, columns: slice) -> _Piece:
        own = of_u(block) if block < n else of_v(block - n)
        first, step = own.index(outputs[0]), outputs.step // own.step
        return _Piece(block, slice(first, own.index(outputs[-1]) + 1, step), columns)

    def together(u: int, v: int, outputs: range) -> _Group:
        overlap, in_u = _overlap(pattern, u, v)
        kept = slice(0, overlap.start), slice(overlap.stop, whole.stop)
        pieces = [piece(u, outputs, whole), *(piece(n + v, outputs, part) for part in kept)]
        return _Group(outputs, pieces, (piece(u, outputs, in_u), piece(n + v, outputs, overlap)))

    if not pattern.strided_out:
        return [together(u, u, of_u(u)) for u in range(n) if of_u(u)]
    if _round_up(-(-height // n), _LANES) * (2 * n - 1) <= 2 * _round_up(height, _LANES):
        shared = (
            (u, v, of_u(u)[(v - u * height) % n :: n]) for u, v in product(range(n), repeat=2)
        )
        return [together(u, v, outputs) for u, v, outputs in shared if outputs]
    alone = enumerate([*map(of_u, range(n)), *map(of_v, range(n))])
    return [_Group(outputs, [piece(block, outputs, whole)]) for block, outputs in alone if outputs]


def _overlap(pattern: Pattern, u: int, v: int) -> tuple[slice, slice]:
    """Whole words of V's columns that read what U's block reads too, and those columns of U."""
    n, width = pattern.n_dyad, pattern.block_in
    if not pattern.strided_in:
        same = slice(0, _round_up(width, _TERMS) * (u == v))
        return same, same
    first = _round_up(-((v - u * width) // n), _TERMS)
    end = -((v - (u + 1) * width) // n) // _TERMS * _TERMS
    if end <= first:
        return slice(0, 0), slice(0, 0)
    return slice(first, end), slice(first * n + v - u * width, (end - 1) * n + v - u * width + 1, n)


def _read_by(piece: _Piece, pattern: Pattern) -> tuple[int, int, int]:
    """As csrc/problem.h's `Columns`."""
    of_inputs = piece.block if pattern.strided_in else piece.block % pattern.n_dyad
    return of_inputs, piece.columns.start, piece.columns.stop - piece.columns.start


def _terms(tile: TileShape, dtype: torch.dtype) -> int:
    return {torch.int8: tile.int8_terms, torch.bfloat16: tile.bfloat16_terms}.get(dtype, 1)


def _round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
