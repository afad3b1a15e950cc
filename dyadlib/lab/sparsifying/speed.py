"""Running a model's products at the speed that the device offers."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from dyadlib.lab.fastest_dense import FastestProducts
from dyadlib.lab.precision import has_bfloat16

_TUNED_FROM_TOKENS = 20_000  # choosing the fastest products takes some seconds


def half_precision(device: torch.device) -> Any:
    """A context for one forward pass, since autocast keeps its copies of weights until it ends."""
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16(device))


@contextmanager
def hastened(model: Any, tokens: int) -> Iterator[None]:
    """Give the model the same function by faster operators, for a job of so many tokens."""
    forwards: dict[nn.Module, Any] = {}
    for module in model.modules():
        if type(module) is NewGELUActivation:  # GPT-2's, written as eight operators
            forwards[module] = partial(nn.functional.gelu, approximate="tanh")
        elif type(module) in (nn.Linear, Conv1D) and tokens >= _TUNED_FROM_TOKENS:
            forwards[module] = partial(_fastest_forward, module)
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


def _fastest_forward(layer: Any, x: Tensor) -> Tensor:
    if not x.is_cpu or torch.is_autocast_enabled("cpu"):  # which calls oneDNN already
        return type(layer).forward(layer, x)
    weight = layer.weight.T if isinstance(layer, Conv1D) else layer.weight
    return FastestProducts.apply(x.flatten(0, -2), weight, layer.bias).unflatten(0, x.shape[:-1])
