"""The `dyad` entry of a converted model's config.json: a stored format, described in the docs."""

from __future__ import annotations

from typing import Any

from torch import nn

from dyadlib.layer import DyadLinear

FORMAT_VERSION = 1


def describe(model: Any) -> dict[str, Any]:
    """The record of the DYAD layers that a Hugging Face model holds now.

    Names in `layers` start at the base model, so that they hold under any head.
    """
    in_base = set(model.base_model.modules())
    return {
        "format_version": FORMAT_VERSION,
        "base_model_type": model.config.model_type,
        "layers": _settings(model.base_model, skip=set()),
        "head_layers": _settings(model, skip=in_base),
    }


def check(record: Any) -> dict[str, Any]:
    """Return `record` if this version of dyadlib can read it, and raise ValueError otherwise."""
    _require(isinstance(record, dict), "it is missing")
    version = record.get("format_version")
    _require(type(version) is int and version >= 1, f"format_version is {version!r}")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"this model was saved in DYAD format {version}, and the installed dyadlib reads "
            f"formats up to {FORMAT_VERSION}: upgrade dyadlib"
        )
    _require(isinstance(record.get("base_model_type"), str), "base_model_type is missing")
    for section in ("layers", "head_layers"):
        _require(isinstance(record.get(section), dict), f"{section} is missing")
        for name, settings in record[section].items():
            _require(
                isinstance(settings, dict) and settings.keys() == {"n_dyad", "variant"},
                f"{name} must have exactly n_dyad and variant, not {settings!r}",
            )
    return record


def _settings(root: nn.Module, skip: set[nn.Module]) -> dict[str, dict[str, Any]]:
    # An adapter wraps a layer as its `base_layer`, and is saved apart from the model.
    return {
        name.removesuffix(".base_layer"): {"n_dyad": module.n_dyad, "variant": module.variant}
        for name, module in root.named_modules(remove_duplicate=False)
        if isinstance(module, DyadLinear) and module not in skip
    }


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(f"the 'dyad' entry of the model's config is damaged: {problem}")
