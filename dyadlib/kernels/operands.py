"""What every backend needs of its operands, and what the native one needs besides."""

from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from dyadlib.kernels import extension, native
from dyadlib.pattern import Pattern

_PLAIN_TYPES = (Tensor, nn.Parameter)
_Operand = TypeVar("_Operand", Tensor, Tensor | None)


def autocast(tensor: _Operand) -> _Operand:
    """Cast as autocast does for `F.linear`."""
    if tensor is None:
        return None
    device = tensor.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensor
    if tensor.is_floating_point() and tensor.dtype is not torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def check_input(x: Tensor, in_features: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"the input must be a tensor, got {type(x).__name__}")
    if x.is_nested or x.layout is not torch.strided:
        kind = "nested" if x.is_nested else x.layout
        raise TypeError(f"the input must be an ordinary dense tensor, got a {kind} one")
    if x.dim() == 0 or x.shape[-1] != in_features:
        raise RuntimeError(
            f"the input's last dimension must be in_features={in_features}, "
            f"got shape {tuple(x.shape)}"
        )


def check_parameters(x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern) -> None:
    _check_parameter("weight", weight, pattern.weight_shape, x)
    if bias is not None:
        _check_parameter("bias", bias, (pattern.out_features,), x)


def check_saved_input(x: Tensor, grad: Tensor, in_features: int) -> None:
    _check_parameter("the saved input", x, (*grad.shape[:-1], in_features), grad)


def _check_parameter(name: str, parameter: Tensor, shape: tuple[int, ...], x: Tensor) -> None:
    if parameter.shape != shape:
        raise RuntimeError(f"{name} must have shape {shape}, got {tuple(parameter.shape)}")
    if parameter.dtype is not x.dtype:
        raise RuntimeError(f"the input has dtype {x.dtype} but {name} has {parameter.dtype}")
    if not (x.is_cpu and parameter.is_cpu) and parameter.device != x.device:
        raise RuntimeError(f"the input is on device {x.device} but {name} is on {parameter.device}")


def native_obstacle(x: Tensor, *parameters: Tensor | None) -> str | None:
    """Why the native kernel cannot take these checked operands, if it cannot."""
    if not x.is_cpu:
        return f"it runs on the CPU, and the input is on {x.device}"
    if x.dtype not in native.DTYPES:
        return f"it has no kernel for {x.dtype}"
    if extension.module is None:
        return extension.missing
    return eager_obstacle(x, *parameters)


def eager_obstacle(*tensors: Tensor | None) -> str | None:
    """Why a kernel that autograd cannot see into must not run now, if it must not."""
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "torch.func and forward-mode gradients cannot see into it"
    # Under torch.compile in 2.9 and 2.10, `is_exporting()` is always true, so read its flag.
    if torch.compiler._is_exporting_flag or torch.jit.is_tracing():
        return "an exported or traced graph cannot hold it"
    for tensor in tensors:
        if tensor is not None and type(tensor) not in _PLAIN_TYPES:
            return f"it cannot read a {type(tensor).__name__}"
    return None


def is_watched() -> bool:
    """Whether a dispatch mode, such as a FLOP counter or a tracer, expects to see each operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def backward_needs_torch(grad: Tensor) -> bool:
    """Whether this backward pass is itself differentiated, batched or watched."""
    return (
        torch.is_grad_enabled()
        or eager_obstacle(grad) is not None
        or is_watched()
        or torch._C._functorch.is_legacy_batchedtensor(grad)
        or grad.layout is not torch.strided
    )
