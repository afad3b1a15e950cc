"""Decide which of a model's layers `targets` and `exclude` name."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import nn

from dyadlib.layer import DyadLinear
from dyadlib.models.roles import find_roles

ROLES = {"mlp": {"mlp"}, "attention": {"attention"}, "all": {"mlp", "attention"}}


def select(
    model: nn.Module, targets: str | Sequence[str], exclude: Sequence[str] = ()
) -> dict[str, nn.Module]:
    """The layers to convert, by module name. A target or pattern that matches none is an error."""
    if not _are_patterns(exclude):
        raise ValueError(f"exclude must be a list of glob patterns, not {exclude!r}")
    modules = dict(model.named_modules(remove_duplicate=False))
    roles = find_roles(modules)
    dense = [name for name in roles if not isinstance(modules[name], DyadLinear)]

    def matching(argument: str, target: str, by_role: bool = False) -> list[str]:
        names = [
            n for n in roles if (roles[n] in ROLES[target] if by_role else fnmatchcase(n, target))
        ]
        if not names:
            raise ValueError(
                f"{argument} {target!r} matches no linear layer of {type(model).__name__}. "
                f"Its dense layers, which a list of glob patterns can name: {listing(dense)}"
            )
        return names

    if isinstance(targets, str) and targets in ROLES:
        matches = {targets: matching("target", targets, by_role=True)}
    elif targets and _are_patterns(targets):
        matches = {pattern: matching("target", pattern) for pattern in targets}
    else:
        raise ValueError(
            "targets must be 'mlp', 'attention', 'all' or a non-empty list of glob patterns "
            f"such as ['*.fc1'], not {targets!r}"
        )
    for target, names in matches.items():
        if set(names).isdisjoint(dense):
            raise ValueError(
                f"every layer that target {target!r} matches is already converted; "
                "call densify(model) first to convert it differently"
            )

    # By module and not by name, since a shared layer has several.
    kept = {modules[name] for pattern in exclude for name in matching("exclude", pattern)}
    wanted = {name for names in matches.values() for name in names}
    chosen = {name: modules[name] for name in dense if name in wanted and modules[name] not in kept}
    if not chosen:
        raise ValueError(f"exclude={exclude!r} leaves nothing to convert")
    return chosen


def listing(items: Sequence[str], limit: int = 12) -> str:
    """`items` for a message, cut short where there are many."""
    rest = f" and {len(items) - limit} more" if len(items) > limit else ""
    return (", ".join(items[:limit]) or "none") + rest


def _are_patterns(value: object) -> bool:
    return isinstance(value, (list, tuple)) and all(isinstance(item, str) for item in value)
