"""Runs packed layers, one alone or a block of them: directly, or as an operator if compiled."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from dyadlib.kernels import extension, native, operands, record
from dyadlib.kernels.activations import ACTIVATIONS

_TRAINING_REFUSED = (
    "a frozen DYAD layer has no gradients: keep it in eval mode, and to train it, load its state "
    "dict into a model that is not frozen"
)


def run(x: Tensor, layers: Sequence[Any], activation: str = "relu") -> Tensor:
    """`layers` are frozen: one, or up and down, or up, gate and down, for which `fit` holds."""
    first = layers[0]
    operands.check_input(x, first.pattern.in_features)
    if first.training and torch.is_grad_enabled():
        _refuse()
    dtype, may_cast = first.dtype, torch._C._is_any_autocast_enabled() and x.dtype in native.DTYPES
    if may_cast and torch.is_autocast_enabled("cpu"):
        x, dtype = x.to(dtype), torch.get_autocast_dtype("cpu")
    if x.dtype is not first.dtype:
        raise RuntimeError(f"the input has dtype {x.dtype} but the frozen layer has {first.dtype}")
    if obstacle := operands.native_obstacle(x):
        raise RuntimeError(f"the kernel of a frozen layer cannot run: {obstacle}")
    memories = [layer.packed.memory for layer in layers]
    last, code = layers[-1].pattern.out_features, ACTIVATIONS[activation].code
    is_seen = torch.compiler.is_compiling() or operands.is_watched()
    if is_seen or (x.requires_grad and torch.is_grad_enabled()):
        weights = sum([layer.pattern.parameters for layer in layers])
        y = _operator(x, memories, first.instruction_set, code, last, weights)
    else:
        y = _product(x, memories, first.instruction_set, code, last)
    return y if y.dtype is dtype else y.to(dtype)


def fit(layers: Sequence[Any]) -> bool:
    """Whether these frozen layers can run as one block. The gate shares up's inputs."""
    up, down = layers[0], layers[-1]
    for layer in layers[1:]:
        if layer.kind != up.kind:
            return False
    is_joined = up.pattern.out_features == down.pattern.in_features
    return is_joined and layers[-2].pattern.sizes == up.pattern.sizes


def _product(
    x: Tensor, memories: list[Tensor], instruction_set: int, activation: int, outputs: int
) -> Tensor:
    if x.dtype is torch.float16:
        return _product(x.float(), memories, instruction_set, activation, outputs).half()
    y = x.new_empty(*x.shape[:-1], outputs)
    if x.numel():
        if record.open_records:
            record.note(f"native:{extension.INSTRUCTION_SETS[instruction_set]}")
        x, (up, *others) = native.readable(x), map(Tensor.data_ptr, memories)
        call, (gate, down) = native.call(x)[1:], [0, 0, *others][-2:]
        addresses = x.data_ptr(), y.data_ptr()
        extension.module.frozen(instruction_set, *call, up, gate, down, activation, *addresses)
    return y


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError(_TRAINING_REFUSED)


# The refusal is an operator too, since torch.compile traces a backward pass that may never run.
_library = torch.library.Library("dyadlib", "FRAGMENT")
_library.define(
    "frozen(Tensor x, Tensor[] memories, int instruction_set, int activation, int outputs, "
    "int weights) -> Tensor"
)
_library.impl("frozen", lambda *arguments: _product(*arguments[:-1]), "CPU")
_library.impl("frozen", lambda x, *rest: x.new_empty((*x.shape[:-1], rest[-2])), "Meta")
_library.define("frozen_grad(Tensor grad, int inputs) -> Tensor")
_library.impl("frozen_grad", _refuse, "CPU")
_library.impl("frozen_grad", lambda x, inputs: x.new_empty((*x.shape[:-1], inputs)), "Meta")


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.inputs, ctx.layers = int(inputs[0].shape[-1]), len(inputs[1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return torch.ops.dyadlib.frozen_grad(grad, ctx.inputs), [None] * ctx.layers, *[None] * 4


torch.library.register_autograd("dyadlib::frozen", _backward, setup_context=_save, lib=_library)
_operator = torch.ops.dyadlib.frozen
