"""`fuse`: run a converted model's feed-forward blocks as `DyadMLP` does."""

from __future__ import annotations

import sys
from typing import TypeVar

from torch import nn

from dyadlib.layer import DyadLinear
from dyadlib.mlp import is_hooked
from dyadlib.models.targets import listing

Model = TypeVar("Model", bound=nn.Module)
_KNOWN = "GPT-2's, GPT-NeoX's and Llama's"


def fuse(model: Model, *, recompute: bool = False) -> Model:
    """Fuse the converted feed-forward blocks of a GPT-2, GPT-NeoX or Llama, in place.

    Parameters, their names and checkpoints are unchanged, so call it again after loading. Blocks
    that are wholly dense are left alone. After an error the model is as it was. Returns the model.

    Args:
        recompute: Keep only each block's input for the backward pass.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if "transformers" not in sys.modules:
        raise ValueError(f"fuse knows only {_KNOWN} blocks: in your own model, use DyadMLP")
    from dyadlib.models.fused_blocks import fused_class_of

    blocks = {
        name: (block, fused)
        for name, block in model.named_modules()
        if (fused := fused_class_of(block))
        and any(isinstance(part, DyadLinear) for part in block.modules())
    }
    if not blocks:
        raise ValueError(f"nothing to fuse: it takes {_KNOWN} blocks, after convert(model)")
    refused: dict[str, list[str]] = {}
    for name, (block, fused) in blocks.items():
        if reason := "it has hooks" if is_hooked(block) else fused.obstacle(block):
            refused.setdefault(reason, []).append(name or "the block")
    if refused:
        causes = "; ".join(f"{listing(names)} ({reason})" for reason, names in refused.items())
        raise ValueError(f"cannot fuse {causes}")

    for block, fused in blocks.values():
        block.__class__ = fused
        vars(block)["recompute"] = recompute
    return model


def unfuse(model: nn.Module) -> None:
    """Give fused blocks their stock classes back."""
    blocks = sys.modules.get("dyadlib.models.fused_blocks")
    for block in model.modules():
        if blocks is not None and isinstance(block, blocks.FusedBlock):
            block.__class__ = type(block).__bases__[-1]
            del block.recompute
