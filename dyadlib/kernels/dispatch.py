"""Checks a call's operands and hands it to a backend."""

import warnings

import torch
from torch import Tensor

from dyadlib.kernels import (
    cat,
    eager,
    extension,
    native,
    native_operator,
    operands,
    plain_torch,
    record,
    sequential,
    torch_in_place,
)
from dyadlib.pattern import Pattern

BACKENDS = ("auto", "native", "torch", "sequential", "cat")
_IN_TORCH = {"torch": plain_torch.linear, "sequential": sequential.linear, "cat": cat.linear}

# With AMX, torch multiplies bfloat16 on matrix units that our vector kernel does not use.
_TORCH_HAS_AMX = getattr(torch.cpu, "_is_amx_tile_supported", bool)()
_MOST_TOKENS_AGAINST_AMX = 8

_told_of_slow_path = False


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    return backend


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern, backend: str
) -> Tensor:
    if isinstance(x, torch.fx.Proxy):  # one node, which chooses its backend when it runs
        arguments = (x, weight, bias, *pattern.arguments, backend)
        return x.tracer.create_proxy("call_function", traced_linear, arguments, {})
    operands.check_input(x, pattern.in_features)
    if torch._C._is_any_autocast_enabled():
        x, weight, bias = operands.autocast(x), operands.autocast(weight), operands.autocast(bias)
    operands.check_parameters(x, weight, bias, pattern)

    backend = choose(backend, x, weight, bias)
    if torch.compiler.is_compiling():
        run = native_operator.linear if backend == "native" else _IN_TORCH[backend]
        return run(x, weight, bias, pattern)
    if record.open_records:
        record.note(extension.label() if backend == "native" else backend)
    if backend == "native":
        if operands.is_watched():
            return native_operator.linear(x, weight, bias, pattern)
        return eager.linear(x, weight, bias, pattern, native)
    if backend == "torch" and _can_write_in_place(x, weight, bias):
        return eager.linear(x, weight, bias, pattern, torch_in_place)
    return _IN_TORCH[backend](x, weight, bias, pattern)


def _can_write_in_place(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        x.device.type in torch_in_place.DEVICES
        and x.is_floating_point()
        and operands.eager_obstacle(x, weight, bias) is None
        and not operands.is_watched()
    )


def traced_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    in_features: int,
    out_features: int,
    n_dyad: int,
    variant: str,
    backend: str,
) -> Tensor:
    return linear(x, weight, bias, Pattern(in_features, out_features, n_dyad, variant), backend)


def choose(backend: str, x: Tensor, *parameters: Tensor | None) -> str:
    """The backend that will run on these checked operands: never "auto"."""
    if backend != "auto" and backend != "native":
        return check_backend(backend)
    obstacle = operands.native_obstacle(x, *parameters)
    if backend == "native":
        if obstacle is not None and not x.is_meta:
            raise RuntimeError(f"backend 'native' cannot run: {obstacle}. Use backend='auto'.")
        return "torch" if x.is_meta else "native"
    if obstacle is not None:
        if obstacle == extension.missing and not torch.compiler.is_compiling():
            _tell_of_slow_path()
        return "torch"
    if not torch.compiler.is_compiling() and operands.is_watched():
        return "torch"
    if _TORCH_HAS_AMX and x.dtype is torch.bfloat16:
        return "torch" if x.numel() > _MOST_TOKENS_AGAINST_AMX * x.shape[-1] else "native"
    return "native"


def _tell_of_slow_path() -> None:
    global _told_of_slow_path
    if not _told_of_slow_path:
        _told_of_slow_path = True
        warnings.warn(
            f"{extension.missing}, so DYAD layers run on the slower torch path. "
            "Install it again with GCC or Clang at hand (with `pip install -e .` to import it "
            "from inside its clone), or choose backend='torch'.",
            stacklevel=4,
        )
