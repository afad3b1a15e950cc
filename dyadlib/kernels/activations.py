"""The feed-forward block's activations in torch, and their numbers in the C++ kernel."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Activation(NamedTuple):
    code: int
    forward: Callable[[Tensor], Tensor]
    backward: Callable[[Tensor, Tensor], Tensor]  # of the output's gradient and the input


_aten = torch.ops.aten
ACTIVATIONS = {
    "relu": Activation(0, functional.relu, partial(_aten.threshold_backward, threshold=0)),
    "gelu": Activation(1, functional.gelu, _aten.gelu_backward),
    "gelu_tanh": Activation(
        2,
        partial(functional.gelu, approximate="tanh"),
        partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "silu": Activation(3, functional.silu, _aten.silu_backward),
}


def activate(name: str, up: Tensor, gate: Tensor | None = None) -> Tensor:
    forward = ACTIVATIONS[name].forward
    return forward(up) if gate is None else forward(gate) * up


def activation_grads(
    name: str, grad: Tensor, up: Tensor, gate: Tensor | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The activation's output, and the gradients of its inputs. Overwrites `grad`."""
    _, forward, backward = ACTIVATIONS[name]
    if gate is None:
        return forward(up), [backward(grad, up)]
    activated, of_gate = forward(gate), backward(grad * up, gate)
    of_up = grad.mul_(activated)
    return activated.mul_(up), [of_up, of_gate]
