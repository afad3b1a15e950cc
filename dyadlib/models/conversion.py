"""`convert` and `densify`: swap a model's dense layers for DYAD layers, and back."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeVar

from torch import nn

from dyadlib.layer import DyadLinear
from dyadlib.models import layers
from dyadlib.models.fusion import unfuse
from dyadlib.models.hosts import find_hosts
from dyadlib.models.obstacles import find_obstacles, find_ties
from dyadlib.models.targets import listing, select

Model = TypeVar("Model", bound=nn.Module)


def convert(
    model: Model,
    n_dyad: int = 4,
    variant: str = "it",
    targets: str | Sequence[str] = "mlp",
    calibration: Iterable[Mapping[str, Any]] | None = None,
    *,
    exclude: Sequence[str] = (),
    init: Literal["keep", "fresh"] = "keep",
    backend: str = "auto",
) -> Model:
    """Replace dense layers of `model` with DYAD layers, in place, and return the model.

    Device, dtype, frozen parameters, hooks and train mode carry over. After an error the model is
    as it was. Make the optimiser afterwards, since the parameters are new.

    Args:
        model: A torch module, a Hugging Face model or a part of one.
        n_dyad: The number of blocks. A converted layer holds 2 / n_dyad of the dense weights.
        variant: "it", "ot" or "dt".
        targets: "mlp", "attention" or "all", which never take embeddings or heads, or a list of
            glob patterns of module names. A layer that cannot be converted is named: in a warning
            for the first three, which leave it dense, and in an error for a pattern.
        calibration: Batches on which to fit the new layers to the dense ones, each a dict that
            the model's `forward` accepts. About 16,000 tokens are a good start.
        exclude: Glob patterns of layers to keep dense, such as ["transformer.h.0.*"].
        init: "keep" keeps the bias and the dense entries inside the pattern, which ruins a trained
            model. "fresh" draws the paper's initialisation, for training from scratch.
        backend: The backend of every new layer. It is not saved with the model.
    """
    _check_container(model, layers.dense_types(), "DyadLinear.from_dense(layer)")
    if calibration is not None and init == "fresh":
        raise ValueError("calibration fits the dense weights, which init='fresh' would discard")
    if init not in ("keep", "fresh"):
        raise ValueError(f"init must be 'keep' or 'fresh', not {init!r}")
    if any(getattr(module, "peft_config", None) for module in model.modules()):
        raise ValueError("the model has PEFT adapters: merge them, or convert before adding them")

    chosen = select(model, targets, exclude)
    obstacles = find_obstacles(model, chosen)
    named = _by_reason(obstacles)
    if obstacles and (not isinstance(targets, str) or len(obstacles) == len(chosen)):
        raise ValueError(f"cannot convert {named}")

    replacements: dict[nn.Module, DyadLinear] = {}
    for name, dense in chosen.items():
        if name not in obstacles and dense not in replacements:
            replacements[dense] = layers.to_dyad(
                dense, n_dyad, variant, fresh=init == "fresh", backend=backend
            )

    # Warnings come before the swap, because a filter may turn them into errors.
    if obstacles:
        warnings.warn(f"these layers stay dense: {named}", stacklevel=2)
    changed = replacements.keys()
    hosts = [host for host in find_hosts(model, changed) if not changed.isdisjoint(host.modules())]
    for message in _cautions(hosts, drops_weights=init == "keep" and calibration is None):
        warnings.warn(message, stacklevel=2)
    if calibration is not None:
        from dyadlib.models.fitting.fit import fit

        missed = fit(model, replacements, calibration)
        if names := [name for name, dense in chosen.items() if dense in missed]:
            message = f"no batch reached these layers, so they are not fitted: {listing(names)}"
            warnings.warn(message, stacklevel=2)
    _apply(model, replacements, hosts)
    return model


def densify(model: Model) -> Model:
    """Replace every DYAD layer with the dense layer of the same function, in place.

    A Hugging Face model gets its stock classes back, so what it saves loads without dyadlib.
    Returns the model.
    """
    _check_container(model, (DyadLinear,), "layer.to_dense()")
    ties = find_ties(model)
    replacements: dict[nn.Module, nn.Module] = {}
    for name, module in model.named_modules():
        if isinstance(module, DyadLinear):
            if module in ties:
                raise ValueError(f"cannot densify {name} ({ties[module]})")
            replacements[module] = layers.to_dense(module)
    _apply(model, replacements, find_hosts(model, replacements.keys()))
    unfuse(model)
    return model


def _check_container(model: object, bare: tuple[type, ...], alternative: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, bare):
        raise ValueError(
            f"a bare {type(model).__name__} cannot be replaced in place; use {alternative}"
        )


def _by_reason(obstacles: dict[str, str]) -> str:
    """Grouped, so that cutting a long list short never hides a cause."""
    names = defaultdict(list)
    for name, reason in obstacles.items():
        names[reason].append(name)
    return "; ".join(f"{listing(group)} ({reason})" for reason, group in names.items())


def _cautions(hosts: list[Any], drops_weights: bool) -> Iterator[str]:
    for host in hosts:
        from dyadlib.models.pretrained import came_from_checkpoint, is_storable

        if drops_weights and came_from_checkpoint(host):
            yield (
                f"the weights came from the checkpoint {host.name_or_path!r}, and init='keep' "
                "drops all those outside the DYAD pattern: expect a ruined model until you train "
                "it again. Pass calibration= to fit them, or init='fresh' to train from scratch."
            )
        if not is_storable(host):
            yield (
                f"{type(host).__name__} is not a class of transformers itself, so from_pretrained "
                "cannot rebuild it once converted. To reload it, build the model, convert it in "
                "the same way and call load_state_dict."
            )


def _apply(model: nn.Module, replacements: Mapping[nn.Module, nn.Module], hosts: list[Any]) -> None:
    layers.swap(model, replacements)
    if not hosts:
        return
    from dyadlib.models.pretrained import match_classes_to_layers

    try:
        for host in hosts:
            match_classes_to_layers(host)
    except BaseException:
        layers.swap(model, {new: old for old, new in replacements.items()})
        for host in hosts:
            match_classes_to_layers(host)
        raise
