"""The Hugging Face feed-forward blocks that `fuse` knows, each with its fused subclass."""

from typing import Any

from torch import Tensor, nn
from transformers import activations
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXMLP
from transformers.models.llama.modeling_llama import LlamaMLP

from dyadlib.frozen import FrozenDyadLinear
from dyadlib.layer import DyadLinear
from dyadlib.mlp import can_fuse, is_hooked, run_fused
from dyadlib.plain_weights import why_not_plain

_ACTIVATIONS: dict[type, str] = {
    nn.ReLU: "relu",
    nn.SiLU: "silu",
    activations.SiLUActivation: "silu",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
}


class FusedBlock:
    """Runs the stock `forward` whenever hooks or adapters, added since, would be passed over."""

    layer_names: tuple[str, ...]  # up and down, or up, gate and down
    activation_name = "act"
    recompute: bool

    @classmethod
    def obstacle(cls, block: Any) -> str | None:
        activation = getattr(block, cls.activation_name)
        for name in (*cls.layer_names, cls.activation_name):
            part = getattr(block, name)
            if is_hooked(part):
                return f"{name} has hooks"
            if part is activation or type(part) is FrozenDyadLinear:
                continue
            if type(part) is not DyadLinear:
                kind = f"{type(part).__module__}.{type(part).__name__}"
                return f"{name} is dense or has an adapter: it is a {kind}"
            if reason := why_not_plain(part, DyadLinear, part.pattern.weight_shape):
                return f"{name}: {reason}"
        if type(activation) not in _ACTIVATIONS:
            return f"there is no fused {type(activation).__name__}"
        return None

    def forward(self: Any, hidden_states: Any) -> Tensor:
        layers = [getattr(self, name) for name in self.layer_names]
        activation = getattr(self, self.activation_name)
        if type(activation) not in _ACTIVATIONS or is_hooked(activation) or not can_fuse(layers):
            return super().forward(hidden_states)  # type: ignore[misc]
        output = run_fused(hidden_states, layers, _ACTIVATIONS[type(activation)], self.recompute)
        return self.dropout(output) if isinstance(self, GPT2MLP) else output


class FusedGPT2MLP(FusedBlock, GPT2MLP):
    layer_names = ("c_fc", "c_proj")


class FusedGPTNeoXMLP(FusedBlock, GPTNeoXMLP):
    layer_names = ("dense_h_to_4h", "dense_4h_to_h")


class FusedLlamaMLP(FusedBlock, LlamaMLP):
    layer_names = ("up_proj", "gate_proj", "down_proj")
    activation_name = "act_fn"


def fused_class_of(block: nn.Module) -> Any:
    """None for any other class, subclasses included: they may compute something else."""
    for fused in (FusedGPT2MLP, FusedGPTNeoXMLP, FusedLlamaMLP):
        if type(block) in (fused, fused.__bases__[-1]):
            return fused
    return None
