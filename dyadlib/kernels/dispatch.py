"""Checks a call's operands and hands it to a backend."""

import torch
from torch import Tensor

from dyadlib.kernels import cat, plain_torch, record, sequential
from dyadlib.pattern import Pattern

BACKENDS = ("auto", "native", "torch", "sequential", "cat")
_IN_TORCH = {"torch": plain_torch.linear, "sequential": sequential.linear, "cat": cat.linear}


def check_backend(backend: str) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, got {backend!r}")
    return backend


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, pattern: Pattern, backend: str) -> Tensor:
    backend = "torch" if backend == "auto" else backend
    record.note(backend)
    return _IN_TORCH[backend](x, weight, bias, pattern)
