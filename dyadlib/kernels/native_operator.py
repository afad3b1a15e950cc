"""The native kernel as torch operators, which is how `torch.compile` can hold it in a graph."""

import functools
from typing import Any

import torch
from torch import Tensor

from dyadlib.kernels import extension, native, operands, plain_torch, record
from dyadlib.pattern import Pattern

_PATTERN = "int in_features, int out_features, int n_dyad, str variant"
_library = torch.library.Library("dyadlib", "FRAGMENT")
_library.define(f"linear(Tensor x, Tensor weight, Tensor? bias, {_PATTERN}) -> Tensor")
_library.define(f"input_grad(Tensor grad, Tensor weight, {_PATTERN}) -> Tensor")
_library.define(f"parameter_grads(Tensor grad, Tensor x, {_PATTERN}) -> (Tensor, Tensor)")

_pattern = functools.lru_cache(maxsize=256)(Pattern)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern) -> Tensor:
    return torch.ops.dyadlib.linear(x, weight, bias, *pattern.arguments)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    pattern = _pattern(*arguments)
    operands.check_input(x, pattern.in_features)
    operands.check_parameters(x, weight, bias, pattern)
    record.note(extension.label())
    return native.linear(x, weight, bias, pattern)


def _input_grad(grad: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    pattern = _pattern(*arguments)
    operands.check_input(grad, pattern.out_features)
    operands.check_parameters(grad, weight, None, pattern)
    return native.input_grad(grad, weight, pattern)


def _parameter_grads(grad: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor | None]:
    pattern = _pattern(*arguments)
    operands.check_input(grad, pattern.out_features)
    operands.check_saved_input(x, grad, pattern.in_features)
    return native.parameter_grads(grad, x, pattern, with_bias=True)


def _empty_output(x: Tensor, weight: Tensor, bias: Tensor | None, *arguments: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], _pattern(*arguments).out_features))


def _empty_input_grad(grad: Tensor, weight: Tensor, *arguments: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], _pattern(*arguments).in_features))


def _empty_parameter_grads(grad: Tensor, x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(_pattern(*arguments).weight_shape), x.new_empty(grad.shape[-1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, _, *ctx.arguments = inputs
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight = ctx.saved_tensors
    for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
    of_x = of_weight = of_bias = None
    if torch.is_grad_enabled():  # these gradients will be differentiated in their turn
        pattern = _pattern(*ctx.arguments)
        of_x = plain_torch.input_grad(grad, weight, pattern) if for_x else None
        of_weight = plain_torch.weight_grad(grad, x, pattern) if for_weight else None
    else:
        if for_x:
            of_x = torch.ops.dyadlib.input_grad(grad, weight, *ctx.arguments)
        if for_weight:
            of_weight, of_bias = torch.ops.dyadlib.parameter_grads(grad, x, *ctx.arguments)
    if for_bias and of_bias is None:
        of_bias = plain_torch.bias_grad(grad)
    return of_x, of_weight, of_bias if for_bias else None, None, None, None, None


_library.impl("linear", _linear, "CPU")
_library.impl("input_grad", _input_grad, "CPU")
_library.impl("parameter_grads", _parameter_grads, "CPU")
_library.impl("linear", _empty_output, "Meta")
_library.impl("input_grad", _empty_input_grad, "Meta")
_library.impl("parameter_grads", _empty_parameter_grads, "Meta")
torch.library.register_autograd("dyadlib::linear", _backward, setup_context=_save, lib=_library)
