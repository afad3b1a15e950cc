"""The transformers configurations of the DYAD paper's models and of small models like them.

All are built from their sizes, so none needs the network.
"""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from transformers import GPTNeoXConfig, OPTConfig, PreTrainedConfig


@dataclass(frozen=True)
class Architecture:
    """The sizes of a decoder."""

    family: Literal["opt", "pythia"]
    layers: int
    width: int
    heads: int
    vocabulary: int
    positions: int = 2048
    dropout: float = 0.0
    expansion: int = 4  # the feed-forward block's width over the model's
    # OPT-350m alone has embeddings narrower than the model, and normalises after each block.
    embedding_width: int | None = None
    norm_first: bool = True
    init_std: float | None = None  # of the dense weights at the start; None is transformers' 0.02

    def settings(self) -> dict[str, Any]:
        """As results store it. Without an `init_std`, it matches those that have no such field."""
        fields = asdict(self)
        if self.init_std is None:
            del fields["init_std"]
        return fields

    def config(self) -> PreTrainedConfig:
        shared: dict[str, Any] = {
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "max_position_embeddings": self.positions,
        }
        if self.init_std is not None:
            shared["init_std" if self.family == "opt" else "initializer_range"] = self.init_std
        if self.family == "opt":
            return OPTConfig(
                ffn_dim=self.expansion * self.width,
                word_embed_proj_dim=self.embedding_width or self.width,
                do_layer_norm_before=self.norm_first,
                dropout=self.dropout,
                **shared,
            )
        return GPTNeoXConfig(
            intermediate_size=self.expansion * self.width,
            hidden_dropout=self.dropout,
            bos_token_id=0,
            eos_token_id=0,
            **shared,
        )


PAPER_ARCHITECTURES = {
    "opt-125m": Architecture("opt", 12, 768, 12, 50272, dropout=0.1),
    "opt-350m": Architecture(
        "opt", 24, 1024, 16, 50272, dropout=0.1, embedding_width=512, norm_first=False
    ),
    "pythia-160m": Architecture("pythia", 12, 768, 12, 50304),
}
