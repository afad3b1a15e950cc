"""Teach PEFT's LoRA about DYAD layers.

PEFT registers custom layers per config object, which a saved adapter does not keep, and its
"all-linear" passes over them in silence. So two of its functions are wrapped, on import. Neither
wrapper changes anything for a model without DYAD layers.
"""

from __future__ import annotations

import warnings
from typing import Any

from peft.tuners import tuners_utils
from peft.tuners.lora import Linear
from peft.tuners.lora import model as lora_model
from torch import nn

from dyadlib.layer import DyadLinear

_stock_dispatch = lora_model.dispatch_default
_stock_all_linear = tuners_utils._maybe_include_all_linear_layers


class DyadLoraLinear(Linear):
    """PEFT's LoRA layer, less the options that read or write the base weight as a matrix."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Unsupported layer type")
            super().__init__(*args, **kwargs)

    def update_layer(
        self, adapter_name: str, r: int, lora_alpha: int, config: Any, **kwargs: Any
    ) -> None:
        if _is_dyad(self) and (
            config.init_lora_weights not in (True, False, "gaussian")
            or self.resolve_lora_variant(config=config) is not None
        ):
            raise ValueError(
                "DYAD layers take plain LoRA, with init_lora_weights True, False or 'gaussian'. "
                "For variants such as DoRA or PiSSA, call dyadlib.densify(model) first"
            )
        super().update_layer(adapter_name, r, lora_alpha, config=config, **kwargs)

    def merge(self, *args: Any, **kwargs: Any) -> None:
        if _is_dyad(self):
            raise ValueError(
                "a LoRA update does not fit the DYAD pattern, so it cannot be merged. Keep the "
                "adapter separate, or call dyadlib.densify(model) and then merge"
            )
        self.fan_in_fan_out = not isinstance(self.get_base_layer(), nn.Linear)  # GPT-2's Conv1D
        super().merge(*args, **kwargs)


def _is_dyad(module: nn.Module) -> bool:
    wrapped = isinstance(module, tuners_utils.BaseTunerLayer)
    return isinstance(module.get_base_layer() if wrapped else module, DyadLinear)  # type: ignore[operator]


def _dispatch(target: nn.Module, adapter_name: str, **kwargs: Any) -> Any:
    if not _is_dyad(target):
        return _stock_dispatch(target, adapter_name, **kwargs)
    if kwargs.pop("parameter_name", None) is not None:
        raise ValueError("name DYAD layers in target_modules, not in target_parameters")
    return DyadLoraLinear(target, adapter_name, **kwargs)


def _all_linear(peft_config: Any, model: nn.Module) -> Any:
    asked = getattr(peft_config, "target_modules", None)
    peft_config = _stock_all_linear(peft_config, model)
    if isinstance(asked, str) and asked.lower() == "all-linear":
        head = getattr(model, "get_output_embeddings", lambda: None)()
        peft_config.target_modules |= {
            name.removesuffix(".base_layer")
            for name, module in model.named_modules()
            if isinstance(module, DyadLinear) and module is not head
        }
    return peft_config


lora_model.dispatch_default = _dispatch  # type: ignore[assignment]
tuners_utils._maybe_include_all_linear_layers = _all_linear
