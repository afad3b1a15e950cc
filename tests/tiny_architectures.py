"""Tiny random models of any transformers architecture, and inputs for them."""

import inspect

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from dyadlib import DyadLinear

WIDTH, HIDDEN, VOCABULARY, IMAGE = 32, 48, 64, 16

_SIZES = {
    WIDTH: "hidden_size d_model n_embd dim emb_dim word_embed_proj_dim embedding_size "
    "projection_dim pooler_hidden_size attention_hidden_size max_source_positions",
    HIDDEN: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "d_inner dff ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers num_experts_per_tok",
    4: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts rotary_dim",
    8: "head_dim d_kv d_head patch_size num_mel_bins",
    VOCABULARY: "vocab_size max_position_embeddings n_positions",
    IMAGE: "image_size",
    1: "pad_token_id bos_token_id decoder_start_token_id eos_token_id",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_STAGES = {
    "convnext": {"hidden_sizes": [8, 16], "num_stages": 2},
    "swin": {"embed_dim": 8, "num_heads": [2, 2], "window_size": 2},
}


def _shrink(config_class, overrides):
    fields = config_class.__dataclass_fields__
    sizes = {name: size for name, size in SIZES.items() if name in fields}
    if "depths" in fields:
        sizes |= {"depths": [1, 1], "patch_size": 2} | _STAGES[config_class.model_type]
    if "conv_dim" in fields:
        sizes |= {"conv_dim": [8, 8], "conv_kernel": [4, 4], "conv_stride": [2, 2]}
    for name in ("text_config", "vision_config"):
        if name in config_class.sub_configs:
            inner = getattr(config_class(), name)
            sizes[name] = _shrink(type(inner), {}) | {"model_type": inner.model_type}
    return sizes | overrides


def tiny_config(model_type, **overrides):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_shrink(config_class, overrides))


def tiny_model(model_type, auto="AutoModelForCausalLM", **overrides):
    return getattr(transformers, auto).from_config(tiny_config(model_type, **overrides)).eval()


def inputs_for(model):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(2, VOCABULARY, (2, 6), generator=generator)
    accepted = inspect.signature(model.forward).parameters
    inputs = {name: tokens for name in ("input_ids", "decoder_input_ids") if name in accepted}
    shapes = {
        "pixel_values": (2, 3, IMAGE, IMAGE),
        "input_values": (2, 400),
        "input_features": (2, SIZES["num_mel_bins"], 2 * SIZES["max_source_positions"]),
    }
    for name, shape in shapes.items():
        if name == model.main_input_name or (name in accepted and hasattr(model, "logit_scale")):
            inputs[name] = torch.randn(shape, generator=generator, dtype=model.dtype)
    return inputs


def output_of(model):
    """The model's first output, with any dropout drawn from a fixed seed."""
    transformers.set_seed(1)  # speech models draw their masks from numpy
    return model(**inputs_for(model))[0]


def tiny_tokenizer():
    """A tokenizer of the words "w2" to "w63"."""
    words = {f"w{index}": index for index in range(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="w0", bos_token="w1", eos_token="w1", pad_token="w1"
    )


def dyad_names(model):
    return [name for name, module in model.named_modules() if isinstance(module, DyadLinear)]
