"""The native kernel with gradients, for eager mode. An operator would cost 15 µs more a call."""

from typing import Any

import torch
from torch import Tensor

from dyadlib.kernels import native, operands, plain_torch
from dyadlib.pattern import Pattern


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    if torch.is_grad_enabled() and (
        weight.requires_grad or x.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Linear.apply(x, weight, bias, pattern)
    return native.linear(x, weight, bias, pattern)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern
    ) -> Tensor:
        for_x, for_weight, _, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if for_weight else None, weight if for_x else None)
        ctx.pattern = pattern
        return native.linear(x, weight, bias, pattern)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        pattern = ctx.pattern
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        # `.data = ...` can have replaced a saved tensor since the forward pass checked it.
        if for_x:
            operands.check_parameters(grad, weight, None, pattern)
        if for_weight:
            operands.check_saved_input(x, grad, pattern.in_features)

        of_x = of_weight = of_bias = None
        if operands.backward_needs_torch(grad):
            of_x = plain_torch.input_grad(grad, weight, pattern) if for_x else None
            of_weight = plain_torch.weight_grad(grad, x, pattern) if for_weight else None
        else:
            grad = grad.contiguous()  # once, for both products
            if for_x:
                of_x = native.input_grad(grad, weight, pattern)
            if for_weight:
                of_weight, of_bias = native.parameter_grads(grad, x, pattern, for_bias)
        if for_bias and of_bias is None:
            of_bias = plain_torch.bias_grad(grad)
        return of_x, of_weight, of_bias, None
