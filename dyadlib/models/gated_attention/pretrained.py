"""Gating a Hugging Face model, and the classes that rebuild its gates from the config.

On disk a gated config has the type "dyad_gated" and a guard, so that neither transformers alone nor
a stock class loads the weights without their gates. In memory `model_type` stays the base type.

This module is imported while transformers is, so it takes that library's modules only when called.
"""

import copy
import functools
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers

from dyadlib.models.gated_attention.gate import OPEN, Gate, gated_attention, gates_of
from dyadlib.models.gated_attention.record import (
    ATTENTION,
    BASE_TYPES,
    FORMAT_VERSION,
    MODEL_TYPE,
    PREFIX,
    checked_record,
)

# Every model checks `experts_implementation` as it is built, and quotes a value that it lacks.
_GUARD = "this model has gates: import dyadlib, and load it through AutoModelForCausalLM"
_STUB = "from dyadlib.models.gated_attention.configs import GatedConfig  # noqa: F401\n"
_STUB_MODULE = "configuration_dyad_gated"


def gate_attention(model: Any, bias: float = OPEN, *, relative: bool = False) -> Any:
    """Give every attention head a gate, in place, and return the model.

    Args:
        model: A causal language model: GPT-2, GPT-NeoX, OPT, Llama, OLMo or NanoChat.
        bias: Every head's starting bias. The default opens all gates, which changes nothing.
        relative: Gate on the log of the attention weight, and not on the scaled q·k.
    """
    from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

    check_gateable(model)
    if isinstance(bias, bool) or not isinstance(bias, int | float) or math.isnan(bias):
        raise ValueError(f"bias must be a number, not {bias!r}")
    # A copy, since other models may have been built from the same config object.
    shared, config = model.config, copy.copy(model.config)
    config.model_type = shared.model_type
    config.gates = {
        "format_version": FORMAT_VERSION,
        "base_model_type": shared.model_type,
        "relative": bool(relative),
    }
    stock: Any = type(model)
    register_model_classes(stock.config_class)
    config.__class__ = gated_config_class(stock.config_class)
    model.__class__ = _gated_model_class(stock)
    # Only __init__ registers a class, and one that is missing returns no hidden states.
    _CAN_RECORD_REGISTRY[model] = model._can_record_outputs
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = config
    _add_gates(model)
    for gate in gates_of(model):
        torch.nn.init.constant_(gate.bias, max(-OPEN, min(bias, OPEN)))
    return model


def attention_modules(model: Any) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__.endswith("Attention")]


def check_gateable(model: Any) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"gates need a transformers model, not a {type(model).__name__}")
    if gates_of(model):
        raise ValueError("the model is gated already")
    if any(hasattr(module, "_hf_hook") for module in model.modules()):
        raise ValueError(
            "a model that accelerate has placed or offloaded cannot be gated: load it without a "
            "device_map"
        )
    if any(hasattr(x, "device_mesh") or hasattr(x, "ds_id") for x in model.parameters()):
        raise ValueError("a sharded model cannot be gated: gate it first, and shard it afterwards")
    if model.config.model_type not in BASE_TYPES:
        raise ValueError(
            f"a {model.config.model_type} model cannot be gated: the supported types are "
            f"{', '.join(BASE_TYPES)}"
        )
    stock: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(model.config), None)
    if type(model) is not stock or getattr(model.config, "add_cross_attention", False):
        raise ValueError(
            f"this {type(model).__name__} cannot be gated: load a decoder without "
            "cross-attention, through AutoModelForCausalLM"
        )


def _add_gates(model: Any) -> None:
    relative = checked_record(getattr(model.config, "gates", None))["relative"]
    for attention in attention_modules(model):
        width = getattr(attention, "head_dim", None) or attention.head_size
        gate = Gate(model.config.num_attention_heads, width, relative)
        attention.gate = gate.to(next(attention.parameters()).device).train(attention.training)


class _WithGates:
    """What a stock config class gains when its model is gated."""

    ungated_class: Any

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("auto_map", None)
        kwargs["model_type"] = self.ungated_class.model_type
        super().__post_init__(**kwargs)  # type: ignore[misc]
        register_model_classes(self.ungated_class)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        config_dict = {key: value for key, value in config_dict.items() if value != _GUARD}
        if names := config_dict.get("architectures"):
            config_dict["architectures"] = [name.removeprefix(PREFIX) for name in names]
        return super().from_dict(config_dict, **kwargs)  # type: ignore[misc]

    @property
    def _attn_implementation(self) -> str:
        return ATTENTION

    @_attn_implementation.setter
    def _attn_implementation(self, _: Any) -> None:
        """Tools ask for "eager" or "sdpa" by habit, and either would skip the gates."""
        self._attn_implementation_internal = ATTENTION

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": self.ungated_class.model_type}  # type: ignore[misc]

    def to_json_string(self, use_diff: bool = True) -> str:
        stored = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        stored |= {"model_type": MODEL_TYPE, "experts_implementation": _GUARD}
        stored["auto_map"] = {"AutoConfig": f"{_STUB_MODULE}.GatedConfig"}
        # Tools that choose a class by this name must not find the dense one.
        if names := stored.get("architectures"):
            stored["architectures"] = [PREFIX + name.removeprefix(PREFIX) for name in names]
        return json.dumps(stored, indent=2, sort_keys=True) + "\n"

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]
        Path(save_directory, f"{_STUB_MODULE}.py").write_text(_STUB, encoding="utf-8")


@functools.cache
def gated_config_class(stock: Any) -> Any:
    namespace = {"model_type": MODEL_TYPE, "ungated_class": stock, "__module__": __name__}
    return type(PREFIX + stock.__name__, (_WithGates, stock), namespace)


class _GatedModel:
    """What a stock model class gains when it is gated."""

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)  # type: ignore[call-arg]
        _add_gates(self)

    @torch.no_grad()
    def initialize_weights(self: Any) -> None:
        """Open the gates that no checkpoint has filled, which would hold stray memory."""
        for gate in gates_of(self):
            for weight, start in ((gate.bias, OPEN), (gate.tilt, 0), (gate.fill, 0)):
                if not getattr(weight, "_is_hf_initialized", False):
                    weight.fill_(start)
        super().initialize_weights()  # type: ignore[misc]

    @classmethod
    def is_custom_code(cls) -> bool:
        return False


@functools.cache
def _gated_model_class(stock: Any) -> Any:
    """Its `__name__` is the stock one, by which transformers picks key renames and pipelines."""
    namespace = {
        "config_class": gated_config_class(stock.config_class),
        "__module__": __name__,
        "__qualname__": PREFIX + stock.__name__,
    }
    return type(stock.__name__, (_GatedModel, stock), namespace)


@functools.cache
def register_model_classes(stock_config: Any) -> None:
    from transformers.masking_utils import eager_mask

    transformers.AttentionInterface.register(ATTENTION, gated_attention)
    transformers.AttentionMaskInterface.register(ATTENTION, eager_mask)
    mapping: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    gated = _gated_model_class(mapping[stock_config])
    mapping.register(gated.config_class, gated, exist_ok=True)
