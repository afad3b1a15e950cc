"""Which entries of the dense matrix a DYAD layer holds.

Each side of the matrix is padded to n blocks of equal width w. Block i owns either the contiguous
slice `i * w + k` or the strided slice `k * n + i`. U reads and writes contiguous slices. V reads
strided ones in IT, writes them in OT, and does both in DT.
"""

import operator
from dataclasses import dataclass, field

import torch
from torch import Tensor

VARIANTS = ("it", "ot", "dt")
Sizes = tuple[int, int, int, bool, bool]  # inputs, outputs, n, strided in, strided out


def _whole_number(name: str, value: int, least: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return operator.index(value)


@dataclass
class Pattern:
    in_features: int
    out_features: int
    n_dyad: int = 4
    variant: str = "it"
    # Stored, not computed on use, because every call of a layer reads them.
    block_in: int = field(init=False, repr=False)
    block_out: int = field(init=False, repr=False)
    weight_shape: tuple[int, int, int] = field(init=False, repr=False)
    strided_in: bool = field(init=False, repr=False)
    strided_out: bool = field(init=False, repr=False)
    sizes: Sizes = field(init=False, repr=False)
    transposed_sizes: Sizes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self.in_features = _whole_number("in_features", self.in_features, 0)
        self.out_features = _whole_number("out_features", self.out_features, 0)
        self.n_dyad = _whole_number("n_dyad", self.n_dyad, 1)
        if self.variant not in VARIANTS:
            raise ValueError(f"variant must be one of {VARIANTS}, got {self.variant!r}")
        self.block_in = -(-self.in_features // self.n_dyad)
        self.block_out = -(-self.out_features // self.n_dyad)
        self.weight_shape = (2 * self.n_dyad, self.block_out, self.block_in)
        self.strided_in = self.variant != "ot"
        self.strided_out = self.variant != "it"
        widths, strides = (self.in_features, self.out_features), (self.strided_in, self.strided_out)
        self.sizes = (*widths, self.n_dyad, *strides)
        self.transposed_sizes = (*widths[::-1], self.n_dyad, *strides[::-1])

    def __reduce__(self) -> tuple[type, tuple[int, int, int, str]]:
        return Pattern, self.arguments  # so that pickles do not depend on the derived fields

    @property
    def arguments(self) -> tuple[int, int, int, str]:
        return self.in_features, self.out_features, self.n_dyad, self.variant

    def transposed(self) -> "Pattern":
        """The pattern of the transposed matrix, whose weight is `weight.mT`."""
        variant = {"it": "ot", "ot": "it", "dt": "dt"}[self.variant]
        return Pattern(self.out_features, self.in_features, self.n_dyad, variant)

    @property
    def parameters(self) -> int:
        """The number of stored weights, which is also the paper's multiply-adds per token."""
        return 2 * self.n_dyad * self.block_out * self.block_in

    @property
    def nonzeros(self) -> int:
        """The number of entries that U or V holds: the multiply-adds once the two are merged."""
        n = self.n_dyad

        def sizes(features: int, width: int, strided: bool) -> Tensor:
            index = torch.arange(features, device="cpu")
            in_u = index // max(width, 1)
            in_v = index % n if strided else in_u
            return torch.bincount(in_u * n + in_v, minlength=n * n).view(n, n)  # (U block, V block)

        rows = sizes(self.out_features, self.block_out, self.strided_out)
        columns = sizes(self.in_features, self.block_in, self.strided_in)
        held_by_u, held_by_v = rows.sum(1) @ columns.sum(1), rows.sum(0) @ columns.sum(0)
        return int(held_by_u + held_by_v - (rows * columns).sum())

    def mask(self) -> Tensor:
        """How many weights hold each entry of the (out, in) matrix: 0, 1, or 2 in the overlap."""
        return self.expand(torch.ones(self.weight_shape, dtype=torch.int8))

    def padding(self) -> Tensor:
        """Which weights lie outside the matrix, where `n_dyad` does not divide its sides."""
        rows, columns = self._positions(torch.device("cpu"))
        return (rows >= self.out_features) | (columns >= self.in_features)

    def expand(self, weight: Tensor) -> Tensor:
        """The (out, in) matrix that computes what `weight` does."""
        n = self.n_dyad
        rows, columns = self._positions(weight.device)
        dense = weight.new_zeros(n * self.block_out, n * self.block_in)
        dense[rows[:n], columns[:n]] = weight[:n]
        dense[rows[n:], columns[n:]] += weight[n:]
        return dense[: self.out_features, : self.in_features].contiguous()

    def extract(self, dense: Tensor) -> Tensor:
        """The weight that keeps `dense`'s entries in the pattern. U and V halve shared ones."""
        n = self.n_dyad
        rows, columns = self._positions(dense.device)
        padding = n * self.block_in - self.in_features, n * self.block_out - self.out_features
        weight = torch.nn.functional.pad(dense, (0, padding[0], 0, padding[1]))[rows, columns]
        shared = rows // max(self.block_out, 1) == columns // max(self.block_in, 1)  # held by U
        if self.strided_in and self.strided_out:
            shared &= rows % n == columns % n
        elif self.strided_in:
            shared &= rows // max(self.block_out, 1) == columns % n
        else:
            shared &= rows % n == columns // max(self.block_in, 1)
        return torch.where(shared, weight / 2, weight)

    def _positions(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each weight's row, as (2n, block_out, 1), and its column, as (2n, 1, block_in)."""
        n = self.n_dyad

        def slices(width: int, strided: bool) -> Tensor:
            index = torch.arange(n * width, device=device)
            contiguous = index.view(n, width)
            return torch.cat([contiguous, index.view(width, n).T if strided else contiguous])

        rows = slices(self.block_out, self.strided_out)
        columns = slices(self.block_in, self.strided_in)
        return rows[:, :, None], columns[:, None, :]
