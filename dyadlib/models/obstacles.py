"""Find the layers that a swap would break, so that they are named before any change."""

from __future__ import annotations

from collections import defaultdict

from torch import nn

from dyadlib.models.layers import dense_types
from dyadlib.models.weight_reads import find_weight_readers

# Subclasses whose own `forward` is the same function as nn.Linear's.
_PLAIN_SUBCLASSES = {"transformers.models.falcon.modeling_falcon.FalconLinear"}


def find_obstacles(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, str]:
    """For each of the named `layers` that cannot be swapped, the reason."""
    tied = find_ties(model)
    read = {
        layer: f"{type(reader).__name__} reads its weight as a matrix"
        for layer, reader in find_weight_readers(model).items()
    }
    reasons = {
        name: _own_obstacle(layer) or tied.get(layer) or read.get(layer)
        for name, layer in layers.items()
    }
    return {name: reason for name, reason in reasons.items() if reason}


def find_ties(model: nn.Module) -> dict[nn.Module, str]:
    """The modules that hold a parameter of another module, each with the other's name."""
    holders = defaultdict(list)
    for prefix, module in model.named_modules():
        for name, parameter in module.named_parameters(prefix, recurse=False):
            holders[id(parameter)].append((name, module))
    return {
        module: f"it is tied to {other_name}"
        for group in holders.values()
        for _, module in group
        for other_name, other in group
        if other is not module
    }


def _own_obstacle(layer: nn.Module) -> str | None:
    cls = type(layer)
    if not isinstance(layer, dense_types()):
        return f"{cls.__name__} holds its projections fused, as bare parameters"
    plain = any(cls.forward is dense.forward for dense in dense_types())
    plain |= f"{cls.__module__}.{cls.__name__}" in _PLAIN_SUBCLASSES
    if "forward" in vars(layer) or not plain:
        return f"this {cls.__name__} has a forward of its own"
    parameters = dict(layer.named_parameters())
    weight = parameters.get("weight")
    if weight is None or parameters.keys() - {"weight", "bias"} or list(layer.buffers()):
        return "it is pruned or parametrised, or has tensors besides weight and bias"
    if nn.parameter.is_lazy(weight):
        return "it is lazy and has no size yet; run the model once first"
    if type(weight) is not nn.Parameter:
        return f"its weight is a {type(weight).__name__}; convert before sharding or quantising"
    if not weight.is_floating_point():
        return f"its weight is {weight.dtype}, not floating point"
    return None
