"""Hugging Face config classes for converted models.

On disk every converted model has the type "dyad", which transformers refuses unless dyadlib is
there. `DyadConfig` reads the base type from the record and hands over to a subclass of that type's
config. In memory `config.model_type` stays the base type, so that whatever is looked up by it
(tokenizers, key renames, PEFT's default targets) is found.
"""

from __future__ import annotations

import functools
import json
from pathlib import Path
from typing import Any

from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, AutoConfig

from dyadlib.models import record

MODEL_TYPE = "dyad"
PREFIX = "Dyad"

# Saved checkpoints import this path, so it is part of the stored format.
_STUB = "from dyadlib.models.configs import DyadConfig  # noqa: F401\n"
_STUB_MODULE = "configuration_dyad"
_AUTO_MAP = {"AutoConfig": f"{_STUB_MODULE}.DyadConfig"}


class DyadConfig(PreTrainedConfig):
    """What `AutoConfig` finds for a converted checkpoint. It is never instantiated."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        base_type = record.check(config_dict.get("dyad"))["base_model_type"]
        if base_type == MODEL_TYPE or base_type not in CONFIG_MAPPING:
            raise ValueError(
                f"this DYAD model is built on the model type {base_type!r}, which the installed "
                "transformers does not know"
            )
        stock: Any = CONFIG_MAPPING[base_type]
        return converted_config_class(stock).from_dict(config_dict, **kwargs)


class ConvertedConfig:
    """What a stock config class gains when its model is converted."""

    stock_class: Any
    dyad: dict[str, Any]

    def __post_init__(self, **kwargs: Any) -> None:
        from dyadlib.models.pretrained import register_model_classes

        kwargs.pop("auto_map", None)
        kwargs["model_type"] = self.stock_class.model_type
        super().__post_init__(**kwargs)  # type: ignore[misc]
        # Registering only now spares everyone else the import of this architecture.
        register_model_classes(self.stock_class)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": self.stock_class.model_type}  # type: ignore[misc]

    def to_json_string(self, use_diff: bool = True) -> str:
        stored = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        stored |= {"model_type": MODEL_TYPE, "auto_map": _AUTO_MAP}
        # Tools that choose a class by this name must not find the dense one.
        if names := stored.get("architectures"):
            stored["architectures"] = [PREFIX + name.removeprefix(PREFIX) for name in names]
        return json.dumps(stored, indent=2, sort_keys=True) + "\n"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        record.check(config_dict.get("dyad"))
        if names := config_dict.get("architectures"):
            config_dict = {**config_dict, "architectures": [n.removeprefix(PREFIX) for n in names]}
        return super().from_dict(config_dict, **kwargs)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{_STUB_MODULE}.py").write_text(_STUB, encoding="utf-8")
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]


@functools.cache
def converted_config_class(stock: Any) -> Any:
    """The subclass of a stock config class that describes its converted models."""
    namespace = {"model_type": MODEL_TYPE, "stock_class": stock, "__module__": __name__}
    return type(PREFIX + stock.__name__, (ConvertedConfig, stock), namespace)


def stock_class_named(name: str, parent: type, module: str) -> Any:
    """The class of transformers that the converted class `name` extends, for unpickling."""
    import transformers

    stock = (
        getattr(transformers, name.removeprefix(PREFIX), None) if name.startswith(PREFIX) else None
    )
    if not (isinstance(stock, type) and issubclass(stock, parent)):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return stock


def __getattr__(name: str) -> Any:
    return converted_config_class(stock_class_named(name, PreTrainedConfig, __name__))


AutoConfig.register(MODEL_TYPE, DyadConfig, exist_ok=True)
