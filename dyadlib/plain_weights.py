"""Whether a layer's `weight` and `bias` are all there is to its function."""

from torch import nn

from dyadlib.pattern import VARIANTS

_VARIANT_MARKS = {f"variant_{variant}" for variant in VARIANTS}


def why_not_plain(layer: nn.Module, kind: type[nn.Module], shape: tuple[int, ...]) -> str | None:
    """Why a copy of the layer's tensors would compute something else, or None if it would not.

    Args:
        kind: The class whose `forward` the layer should have.
        shape: The shape that its weight should have.
    """
    if hasattr(layer, "_hf_hook"):
        return "accelerate has placed or offloaded it; load the model without a device_map"
    if hasattr(layer, "thawed"):
        return "it is frozen; load its state dict into a model that is not"
    if "forward" in vars(layer) or type(layer).forward is not kind.forward:
        return f"this {type(layer).__name__} has a forward of its own"
    parameters = dict(layer.named_parameters())
    others = {*parameters, *dict(layer.named_buffers())} - {"weight", "bias", *_VARIANT_MARKS}
    if others or "weight" not in parameters:
        return "it is pruned, parametrised or sharded, or has tensors besides weight and bias"
    weight = parameters["weight"]
    if nn.parameter.is_lazy(weight):
        return "it is lazy and has no size yet; run the model once first"
    if type(weight) is not nn.Parameter:
        return f"its weight is a {type(weight).__name__}, so it is sharded or quantised"
    if weight.shape != shape:
        return f"its weight has the shape {tuple(weight.shape)}, so it is sharded or packed"
    if not (weight.is_floating_point() or weight.is_complex()):
        return f"its weight is {weight.dtype}, not floating point"
    return None
