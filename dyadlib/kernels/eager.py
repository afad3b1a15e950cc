"""Gradients in eager mode for native.py and torch_in_place.py, which autograd cannot see into.

A torch operator would do the same at a higher cost for each call.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dyadlib.kernels import operands, plain_torch
from dyadlib.pattern import Pattern


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern, kernel: ModuleType
) -> Tensor:
    if torch.is_grad_enabled() and (
        weight.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Linear.apply(x, weight, bias, pattern, kernel)
    return kernel.linear(x, weight, bias, pattern)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pattern: Pattern,
        kernel: ModuleType,
    ) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.pattern, ctx.kernel = pattern, kernel
        y = kernel.linear(x, weight, bias, pattern)
        # Autograd would forbid in-place edits of a view made here.
        return y.detach() if y._is_view() else y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        pattern, kernel = ctx.pattern, ctx.kernel
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        # `.data = ...` can have replaced a saved tensor since the forward pass checked it.
        if for_x:
            operands.check_parameters(grad, weight, None, pattern)
        if for_weight:
            operands.check_saved_input(x, grad, pattern.in_features)

        of_x = of_weight = of_bias = None
        if kernel is plain_torch or operands.backward_needs_torch(grad):
            of_x = plain_torch.input_grad(grad, weight, pattern) if for_x else None
            of_weight = plain_torch.weight_grad(grad, x, pattern) if for_weight else None
        else:
            grad = grad.contiguous()  # once, for both products
            if for_x:
                of_x = kernel.input_grad(grad, weight, pattern)
            if for_weight:
                of_weight, of_bias = kernel.parameter_grads(grad, x, pattern, for_bias)
        if for_bias and of_bias is None:
            of_bias = plain_torch.bias_grad(grad)
        return of_x, of_weight, of_bias, None, None
