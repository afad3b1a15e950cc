"""`DyadMLP`, a transformer's feed-forward block as one fused operation."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from dyadlib.frozen import FrozenDyadLinear
from dyadlib.kernels import packed_product
from dyadlib.kernels.activations import ACTIVATIONS, activate
from dyadlib.kernels.feed_forward import feed_forward
from dyadlib.layer import DyadLinear


class DyadMLP(nn.Module):
    """`down(activation(up(x)))`, or if gated, `down(activation(gate(x)) * up(x))`.

    On the native backend the hidden activations exist for only a few tokens at a time at inference.
    On the triton backend the products apply the activation themselves. If a layer carries hooks or
    an adapter, the block calls its layers one by one, so that those take effect.

    Args:
        activation: "relu", "gelu", "gelu_tanh" or "silu". Llama's block is gated "silu".
        recompute: keep only the input for the backward pass, and compute the hidden layer again.

    The other arguments go to the `DyadLinear` layers `up`, `gate` and `down`.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str = "gelu",
        gated: bool = False,
        recompute: bool = False,
        n_dyad: int = 4,
        variant: str = "it",
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {tuple(ACTIVATIONS)}, got {activation!r}")
        self.activation, self.recompute = activation, recompute
        layer = partial(DyadLinear, n_dyad=n_dyad, variant=variant, backend=backend)
        self.up = layer(features, hidden_features, bias, device, dtype)
        self.gate = layer(features, hidden_features, bias, device, dtype) if gated else None
        self.down = layer(hidden_features, features, bias, device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        up, gate, down = self.up, self.gate, self.down
        layers = [up, down] if gate is None else [up, gate, down]
        if can_fuse(layers):
            return run_fused(input, layers, self.activation, self.recompute)
        return down(activate(self.activation, *(layer(input) for layer in layers[:-1])))

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, recompute={self.recompute}"


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module runs more than its class's `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__  # as accelerate's offloading sets it
    )


def can_fuse(layers: Sequence[nn.Module]) -> bool:
    """Whether reading these layers' weights computes what calling them would."""
    kind = FrozenDyadLinear if type(layers[0]) is FrozenDyadLinear else DyadLinear
    for layer in layers:
        if type(layer) is not kind or is_hooked(layer) or layer.backend != layers[0].backend:
            return False
    if kind is FrozenDyadLinear and not packed_product.fit(layers):
        return False
    return not torch_module._has_any_global_hook()


def run_fused(x: Tensor, layers: Sequence[nn.Module], activation: str, recompute: bool) -> Tensor:
    """`layers` are up and down, or up, gate and down, and `can_fuse` holds."""
    if type(layers[0]) is FrozenDyadLinear:
        return packed_product.run(x, layers, activation)
    dyads = cast(Sequence[DyadLinear], layers)
    projections = [(layer.weight, layer.bias, layer.pattern) for layer in dyads]
    return feed_forward(x, projections, activation, dyads[0].backend, recompute)
