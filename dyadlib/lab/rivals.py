"""Other ways to make a feed-forward block cheaper, each with about the weights of DYAD at n=4."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dyadlib.models.layers import swap

RIVALS = ("narrow", "low rank", "Monarch", "block-diagonal")
_ALIGNMENT = 16  # inner widths are multiples of it, as matrix libraries prefer


class BlockDiagonal(nn.Module):
    def __init__(self, inputs: int, outputs: int, blocks: int, bias: bool, **factory: Any) -> None:
        super().__init__()
        self.weight = _blocks(inputs, outputs, blocks, **factory)
        self.bias = nn.Parameter(torch.zeros(outputs, **factory)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return _write(_read(x, self.weight), self.weight, self.bias, x)


class Monarch(nn.Module):
    """Two block-diagonal layers in a row. Each second block reads a part of every first one."""

    def __init__(
        self, inputs: int, inner: int, outputs: int, blocks: int, bias: bool, **factory: Any
    ) -> None:
        super().__init__()
        self.first = _blocks(inputs, inner, blocks, **factory)
        self.second = _blocks(inner, outputs, blocks, **factory)
        self.bias = nn.Parameter(torch.zeros(outputs, **factory)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        inner = _read(x, self.first).bmm(self.first.mT)  # (first block, tokens, inner / blocks)
        # Whole runs of features move, which is far quicker than moving them one by one.
        mixed = inner.unflatten(2, (len(inner), -1)).permute(2, 1, 0, 3).flatten(2)
        return _write(mixed, self.second, self.bias, x)


def _blocks(inputs: int, outputs: int, blocks: int, **factory: Any) -> nn.Parameter:
    bound = (inputs // blocks) ** -0.5
    weight = torch.empty(blocks, outputs // blocks, inputs // blocks, **factory)
    return nn.Parameter(weight.uniform_(-bound, bound))


def _read(x: Tensor, weight: Tensor) -> Tensor:
    return x.reshape(-1, len(weight), weight.shape[2]).transpose(0, 1)


def _write(slices: Tensor, weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if bias is None:
        outputs = slices.bmm(weight.mT)
    else:
        outputs = bias.view(len(weight), 1, -1).baddbmm(slices, weight.mT)
    return outputs.transpose(0, 1).reshape(*x.shape[:-1], len(weight) * weight.shape[1])


class LowRank(nn.Sequential):
    def __init__(self, inputs: int, rank: int, outputs: int, bias: bool, **factory: Any) -> None:
        super().__init__(
            nn.Linear(inputs, rank, bias=False, **factory),
            nn.Linear(rank, outputs, bias, **factory),
        )


RIVAL_LAYERS = (LowRank, Monarch, BlockDiagonal)


def rival_layer(
    name: str, inputs: int, outputs: int, bias: bool = True, **factory: Any
) -> nn.Module:
    """A linear layer with half the weights, and so half the FLOPs, of the dense one."""

    def inner(blocks: int) -> int:
        exact = blocks * inputs * outputs / (2 * (inputs + outputs))
        return max(1, round(exact / _ALIGNMENT)) * _ALIGNMENT

    if inputs % _ALIGNMENT or outputs % _ALIGNMENT:
        raise ValueError(f"the rivals need widths that {_ALIGNMENT} divides: {inputs}, {outputs}")
    if name == "low rank":
        return LowRank(inputs, inner(1), outputs, bias, **factory)
    if name == "Monarch":
        return Monarch(inputs, inner(4), outputs, 4, bias, **factory)
    if name == "block-diagonal":
        return BlockDiagonal(inputs, outputs, 2, bias, **factory)
    raise ValueError(f"unknown rival {name!r}: choose from {', '.join(RIVALS[1:])}")


def rival_block(name: str, width: int, hidden: int, **factory: Any) -> nn.Sequential:
    """A ReLU block with half the weights, and so half the FLOPs, of the dense one."""
    layer: Any = nn.Linear if name == "narrow" else partial(rival_layer, name)
    units = hidden // 2 if name == "narrow" else hidden
    up, down = layer(width, units, **factory), layer(units, width, **factory)
    return nn.Sequential(up, nn.ReLU(inplace=True), down)


@torch.no_grad()
def multiply_out(model: nn.Module) -> None:
    """Replace each rival layer with the `nn.Linear` of the same function, which any code loads."""
    twins: dict[nn.Module, nn.Module] = {}
    for layer in model.modules():
        if isinstance(layer, RIVAL_LAYERS):
            first = next(layer.parameters())
            inputs = first.shape[-1] * (len(first) if first.dim() == 3 else 1)
            bias = layer(first.new_zeros(1, inputs))[0]
            matrix = layer(torch.eye(inputs).to(first)) - bias
            twins[layer] = twin = nn.Linear(inputs, len(bias), bias=False, device="meta")
            twin.weight = nn.Parameter(matrix.T.contiguous())
            if any(name.endswith("bias") for name, _ in layer.named_parameters()):
                twin.bias = nn.Parameter(bias)
    swap(model, twins)
