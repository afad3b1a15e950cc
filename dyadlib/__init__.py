"""DYAD (arXiv:2312.06881): a linear layer made of two block-diagonal matrices, one permuted."""

from dyadlib.frozen import freeze
from dyadlib.layer import DyadLinear
from dyadlib.mlp import DyadMLP
from dyadlib.models.conversion import convert, densify
from dyadlib.models.distilling.loop import distill
from dyadlib.models.fusion import fuse
from dyadlib.models.summary import summarize
from dyadlib.muon import Muon

__all__ = [
    "DyadLinear",
    "DyadMLP",
    "Muon",
    "convert",
    "densify",
    "distill",
    "freeze",
    "fuse",
    "summarize",
]
