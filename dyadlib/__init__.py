"""DYAD (arXiv:2312.06881): a linear layer made of two block-diagonal matrices, one permuted."""

from typing import Any

from dyadlib.layer import DyadLinear
from dyadlib.mlp import DyadMLP

__all__ = ["DyadLinear", "DyadMLP", "convert", "densify"]


def __getattr__(name: str) -> Any:
    if name in ("convert", "densify"):
        from dyadlib.models import conversion

        return getattr(conversion, name)
    raise AttributeError(f"module 'dyadlib' has no attribute {name!r}")
