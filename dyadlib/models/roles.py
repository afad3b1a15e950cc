"""Tell feed-forward from attention projections, by where they sit, their widths and their names."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torch import nn

from dyadlib.layer import DyadLinear
from dyadlib.models.layers import dense_types, features, is_pretrained_model

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_FEED_FORWARD = re.compile("mlp|ffn|feed_?forward", re.IGNORECASE)
_QUERY = re.compile(r"(w_?|to_)?(q|query|qkv)(_\w+)?", re.IGNORECASE)
_END_OF_MODEL = re.compile(
    r"(^|[._])((un)?emb(ed\w*)?|pooler)($|[._\d])"
    r"|(^|[._])head\d*($|\.)"
    r"|(^|\.)(classifier|logits|score|router)$"
)


def find_roles(modules: dict[str, nn.Module]) -> dict[str, str]:
    """The role of each projection among a model's named `modules`: "mlp", "attention" or "other".

    Modules that hold their projections as bare parameters are listed too, so as to be reported.
    """
    last = next(reversed(_linears(modules.values())), None)
    roles = {}
    for name, module in modules.items():
        if _linears([module]):
            parts = name.split(".")
            above = [modules[".".join(parts[:depth])] for depth in range(len(parts))]
            roles[name] = _role(name, module, above, is_last=module is last)
        elif name and isinstance(module, nn.MultiheadAttention):
            roles[name] = "other" if _END_OF_MODEL.search(name) else "attention"
        elif _holds_fused_experts(name, module):
            roles[name] = "mlp"
    return roles


def _role(name: str, layer: nn.Module, above: list[nn.Module], is_last: bool) -> str:
    if _END_OF_MODEL.search(name):
        return "other"
    if not any(map(is_pretrained_model, above)):
        if _in_attention(name, layer, above):
            return "attention"
        return "other" if is_last and not _restores_width(layer, above[-1]) else "mlp"
    block = _repeated_block(above)
    if block is None:  # heads, poolers and embedding projections lie outside the stack
        return "other"
    # A state-space layer's mixer stands where attention would.
    if _in_attention(name, layer, above) or type(above[-1]).__name__.endswith("Mixer"):
        return "attention"
    # Routers, gates and down-samplers have no partner that undoes their change of width.
    return "mlp" if _has_partner(layer, block) else "other"


def _repeated_block(above: list[nn.Module]) -> nn.Module | None:
    """The innermost item of a list of blocks, within the innermost Hugging Face model."""
    for depth in reversed(range(1, len(above))):
        if is_pretrained_model(above[depth]):
            break
        if isinstance(above[depth - 1], nn.ModuleList):
            return above[depth]
    return None


def _in_attention(name: str, layer: nn.Module, above: list[nn.Module]) -> bool:
    # The nearest name that says either decides, since an AttentionBlock may hold an MLP.
    for part, module in zip(reversed(name.split(".")), reversed(above), strict=True):
        if _FEED_FORWARD.search(part):
            return False
        if _ATTENTION.search(part) or _is_attention(module):
            return True
        if _FEED_FORWARD.search(type(module).__name__):
            return False
        if _ATTENTION.search(type(module).__name__):
            return not any(map(_is_attention, module.children())) and not _widens(layer, module)
    parent = above[-1]
    queries = [m for n, m in parent.named_children() if _QUERY.fullmatch(n)]
    return bool(_linears(queries)) and not _widens(layer, parent)


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith(("attention", "attn"))


def _widens(layer: nn.Module, block: nn.Module) -> bool:
    """Whether `layer` is one half of a pair that changes the width and changes it back."""
    return len(set(features(layer))) == 2 and _has_partner(layer, block)


def _has_partner(layer: nn.Module, block: nn.Module) -> bool:
    def pair(up: nn.Module, down: nn.Module) -> bool:
        (width, hidden), (read, written) = features(up), features(down)
        return width == written and hidden in (read, 2 * read)  # twice: a fused gate

    others = [other for other in _own_linears(block) if other is not layer]
    return any(pair(layer, other) or pair(other, layer) for other in others)


def _own_linears(block: nn.Module) -> list[nn.Module]:
    """The linear layers of `block`, less those of the blocks that it lists."""
    parts = () if isinstance(block, nn.ModuleList) else block.children()
    return _linears(block.children()) + [layer for part in parts for layer in _own_linears(part)]


def _restores_width(layer: nn.Module, parent: nn.Module) -> bool:
    """Whether a model's last linear layer is a down projection rather than a head."""
    first = _linears(parent.children())[0]
    return first is not layer and features(first)[0] == features(layer)[1]


def _holds_fused_experts(name: str, module: nn.Module) -> bool:
    label = name.rpartition(".")[2] + type(module).__name__
    own = module.parameters(recurse=False)
    return "experts" in label.lower() and any(parameter.ndim > 1 for parameter in own)


def _linears(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [module for module in modules if isinstance(module, (*dense_types(), DyadLinear))]
