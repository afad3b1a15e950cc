"""Language models on stock transformers classes, built from their sizes with no network."""

import copy
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import (
    AutoModelForCausalLM,
    GPTNeoXConfig,
    NanoChatConfig,
    OPTConfig,
    PreTrainedConfig,
)

from dyadlib.lab.arms import Arm
from dyadlib.models.hosts import swap_layers
from dyadlib.models.layers import features, swap
from dyadlib.models.targets import select

FAMILIES = ("NanoChat", "OPT", "Pythia")


@dataclass(frozen=True)
class Architecture:
    """The sizes of a decoder.

    NanoChat has rotary positions, normalised queries and keys, squared ReLU, and neither biases
    nor weights in its norms. We tie its embeddings.
    """

    family: str
    depth: int
    width: int
    ff_width: int
    heads: int
    vocabulary: int
    positions: int = 2048
    dropout: float = 0.0
    # OPT-350m alone has embeddings narrower than the model, and normalises after each block.
    embedding_width: int | None = None
    norm_first: bool = True

    def config(self) -> PreTrainedConfig:
        shared: dict[str, Any] = {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "num_hidden_layers": self.depth,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.positions,
        }
        if self.family == "OPT":
            return OPTConfig(
                ffn_dim=self.ff_width,
                word_embed_proj_dim=self.embedding_width or self.width,
                do_layer_norm_before=self.norm_first,
                dropout=self.dropout,
                **shared,
            )
        shared["intermediate_size"] = self.ff_width
        if self.family == "Pythia":
            return GPTNeoXConfig(
                hidden_dropout=self.dropout, bos_token_id=0, eos_token_id=0, **shared
            )
        return NanoChatConfig(tie_word_embeddings=True, final_logit_softcapping=None, **shared)


PAPER_ARCHITECTURES = {
    "OPT-125m": Architecture("OPT", 12, 768, 3072, 12, 50272, dropout=0.1),
    "OPT-350m": Architecture(
        "OPT", 24, 1024, 4096, 16, 50272, dropout=0.1, embedding_width=512, norm_first=False
    ),
    "Pythia-160m": Architecture("Pythia", 12, 768, 3072, 12, 50304),
}


def ff_width_name(config: PreTrainedConfig) -> str:
    return "ffn_dim" if hasattr(config, "ffn_dim") else "intermediate_size"


def build_model(config: PreTrainedConfig, arm: Arm) -> Any:
    """An untrained model with the arm's layers in its feed-forward blocks.

    Under one seed, arms of equal width start alike outside those blocks. Inside them, dense
    layers keep the model's initialisation, and other layers their own.
    """
    config = copy.deepcopy(config)
    if arm.hidden_share != 1:
        setattr(config, ff_width_name(config), arm.hidden(getattr(config, ff_width_name(config))))
    model = AutoModelForCausalLM.from_config(config)
    if config.model_type == "nanochat":
        for block in model.model.layers:
            nn.init.zeros_(block.self_attn.o_proj.weight)
    if arm.layer is not nn.Linear:
        dense = select(model, "mlp").values()
        new: Any = {old: arm.make(*features(old), old.bias is not None) for old in dense}
        for layer in new.values():
            layer.is_arm = True  # so that the arm's rate finds a layer of any make
        # A saved config can describe DYAD layers, and no others.
        (swap_layers if arm.is_stock else swap)(model, new)
    return model
