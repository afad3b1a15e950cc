"""Decide which of a model's dense layers `targets` names."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from dyadlib.layer import DyadLinear
from dyadlib.models.layers import dense_types, features

ROLES = {"mlp": {"mlp"}, "attention": {"attention"}, "all": {"mlp", "attention"}}

_ATTENTION = re.compile("attention|attn", re.IGNORECASE)
_FEED_FORWARD = re.compile("mlp|ffn|feed_?forward", re.IGNORECASE)
_END_OF_MODEL = re.compile(r"(^|[._])(head|(un)?emb(ed\w*)?|pooler)($|[._\d])")
_OUTPUT_LAYER = re.compile(r"(^|\.)(classifier|logits|score|router)$")


def select(model: nn.Module, targets: str | Sequence[str]) -> dict[str, nn.Module]:
    """The dense layers that `targets` names, by module name. Matching none is an error."""
    modules = dict(model.named_modules(remove_duplicate=False))
    linears = {
        name: module
        for name, module in modules.items()
        if isinstance(module, (*dense_types(), DyadLinear))
    }
    if isinstance(targets, str) and targets in ROLES:
        roles = _roles(modules, linears)
        matches = {targets: [name for name in linears if roles[name] in ROLES[targets]]}
    else:
        matches = {
            pattern: [name for name in linears if fnmatchcase(name, pattern)]
            for pattern in _patterns(targets)
        }

    dense = {name: layer for name, layer in linears.items() if not isinstance(layer, DyadLinear)}
    for target, names in matches.items():
        if not names:
            raise ValueError(
                f"target {target!r} matches no linear layer of {type(model).__name__}. "
                f"Its dense layers, which a list of glob patterns can name: {listing(list(dense))}"
            )
        if dense.keys().isdisjoint(names):
            raise ValueError(
                f"every layer that target {target!r} matches is already converted; "
                "call densify(model) first to convert it differently"
            )
    chosen = {name for names in matches.values() for name in names}
    return {name: layer for name, layer in dense.items() if name in chosen}


def listing(items: Sequence[str], limit: int = 12) -> str:
    """`items` for a message, cut short where there are many."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return (", ".join(items[:limit]) or "none") + rest


def is_pretrained_model(module: nn.Module) -> bool:
    """Whether `module` is a Hugging Face model, found without importing transformers."""
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def _patterns(targets: object) -> Sequence[str]:
    if isinstance(targets, (list, tuple)) and targets and all(isinstance(t, str) for t in targets):
        return targets
    raise ValueError(
        "targets must be 'mlp', 'attention', 'all' or a non-empty list of glob patterns "
        f"such as ['*.fc1'], not {targets!r}"
    )


def _roles(modules: dict[str, nn.Module], linears: dict[str, nn.Module]) -> dict[str, str]:
    """Each linear layer's role: "attention", "mlp", or "end" for embeddings and heads."""
    last = next(reversed(linears.values()), None)
    roles = {}
    for name, layer in linears.items():
        parts = name.split(".")
        above = [modules[".".join(parts[:depth])] for depth in range(len(parts))]
        if any(map(is_pretrained_model, above)):
            inner = _in_repeated_block(above)
        else:
            inner = layer is not last or _closes_a_block(layer, above) or _in_attention(name, above)
        if not inner or _END_OF_MODEL.search(name) or _OUTPUT_LAYER.search(name):
            roles[name] = "end"
        else:
            roles[name] = "attention" if _in_attention(name, above) else "mlp"
    return roles


def _in_repeated_block(above: list[nn.Module]) -> bool:
    """In a Hugging Face model, heads, poolers and embedding projections lie outside the stack."""
    start = max(depth for depth, module in enumerate(above) if is_pretrained_model(module))
    return any(isinstance(module, nn.ModuleList) for module in above[start:-1])


def _in_attention(name: str, above: list[nn.Module]) -> bool:
    """The nearest name that says either decides, since an AttentionBlock may hold an MLP."""
    for part, module in zip(reversed(name.split(".")), reversed(above), strict=True):
        for label in (part, type(module).__name__):
            if _FEED_FORWARD.search(label):
                return False
            if _ATTENTION.search(label):
                return not _holds_attention(module) or label == part or _is_attention(module)
    return False


def _is_attention(module: nn.Module) -> bool:
    return type(module).__name__.lower().endswith(("attention", "attn"))


def _holds_attention(module: nn.Module) -> bool:
    return any(map(_is_attention, module.children()))


def _closes_a_block(layer: nn.Module, above: list[nn.Module]) -> bool:
    """Whether a model's last linear layer is a down projection rather than a head."""
    parent = above[-1]
    first = next(m for m in parent.children() if isinstance(m, (*dense_types(), DyadLinear)))
    restores_width = first is not layer and features(first)[0] == features(layer)[1]
    is_block = (
        len(above) > 1 or _holds_attention(parent) or _FEED_FORWARD.search(type(parent).__name__)
    )
    return restores_width and bool(is_block)
