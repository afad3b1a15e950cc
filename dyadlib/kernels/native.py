"""Calls into the C++ kernels, outside autograd.

They take bare addresses, so a caller must have checked shapes, dtypes and devices (operands.py).
"""

import torch
from torch import Tensor

from dyadlib.kernels import extension, plain_torch
from dyadlib.pattern import Pattern, Sizes

DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1}
DTYPES = (*DTYPE_CODES, torch.float16)  # float16 is widened to float32 first


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    return _product(x, weight, bias, pattern.sizes, False)


def input_grad(grad: Tensor, weight: Tensor, pattern: Pattern) -> Tensor:
    return _product(grad, weight, None, pattern.transposed_sizes, True)


def _product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sizes: Sizes,
    transposed: bool,
) -> Tensor:
    dtype = x.dtype
    if dtype is torch.float16:
        bias = None if bias is None else bias.float()
        return _product(x.float(), weight.float(), bias, sizes, transposed).half()
    y = x.new_empty(*x.shape[:-1], sizes[1])  # a tuple would take a microsecond more to parse
    if not (x.numel() and sizes[1]):
        return y.zero_() if bias is None else y.copy_(bias)
    x, weight = readable(x), readable(weight)
    bias = None if bias is None else readable(bias)
    extension.module.product(
        *call(x),
        weight.data_ptr(),
        address(bias),
        *sizes,
        transposed,
        x.data_ptr(),
        y.data_ptr(),
    )
    return y


def parameter_grads(
    grad: Tensor, x: Tensor, pattern: Pattern, with_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the weight and, if asked, of the bias."""
    of_weight = x.new_empty(*pattern.weight_shape, dtype=torch.float32)
    of_bias = of_weight.new_empty(pattern.out_features) if with_bias else None
    write_parameter_grads(grad, x, pattern, of_weight, of_bias, accumulate=False)
    if x.dtype is torch.float32:
        return of_weight, of_bias
    return of_weight.to(x.dtype), None if of_bias is None else of_bias.to(x.dtype)


def write_parameter_grads(
    grad: Tensor,
    x: Tensor,
    pattern: Pattern,
    of_weight: Tensor,
    of_bias: Tensor | None,
    accumulate: bool,
) -> None:
    """Write the gradients into contiguous float32 tensors, or add to what those hold."""
    if not (x.numel() and grad.numel()):
        if not accumulate:
            of_weight.zero_()
        if of_bias is not None:
            of_bias.copy_(plain_torch.bias_grad(grad) + (of_bias if accumulate else 0))
        return
    if x.dtype is torch.float16:
        grad, x = grad.float(), x.float()
    grad, x = readable(grad), readable(x)
    extension.module.weight_grad(
        *call(x),
        0,
        0,
        *pattern.sizes,
        False,
        x.data_ptr(),
        grad.data_ptr(),
        of_weight.data_ptr(),
        address(of_bias),
        accumulate,
    )


def call(x: Tensor) -> tuple[int, int, int, int]:
    """The arguments that every kernel starts with."""
    return extension.chosen, DTYPE_CODES[x.dtype], torch.get_num_threads(), x.numel() // x.shape[-1]


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def readable(tensor: Tensor) -> Tensor:
    """A tensor whose memory holds these values in order. Keep it alive during the call."""
    if not tensor.untyped_storage().nbytes() or not tensor.data_ptr():
        if not tensor._is_zerotensor():
            raise RuntimeError("a tensor's memory has been freed, as FSDP does between its uses")
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    return (tensor.resolve_neg() if tensor.is_neg() else tensor).contiguous()
