"""Tokens a second of whole models, for a prompt and for decoding: dense and DYAD, float and int8.

Usage: python benchmarks/served_models.py

The weights are random, which changes no time. Every dense layer of every arm, the head included,
is packed once: by oneDNN in float32, and by torch's dynamic quantiser in int8.
"""

import copy
import warnings
from functools import partial

import torch
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, OPTConfig

from dyadlib import convert, freeze, fuse
from dyadlib.lab import machine
from dyadlib.lab.deployed_dense import by_onednn
from dyadlib.lab.loading import CACHE
from dyadlib.lab.timing import interleave, keep_freed_memory

PROMPT, DECODED, ROUNDS = 256, 16, 7
CONFIGS = {
    "OPT-125m": OPTConfig(),
    "SmolLM2-135M, gated": LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
    ),
}


def served(dense, is_dyad: bool, is_int8: bool):
    model = copy.deepcopy(dense)
    if is_dyad:
        freeze(convert(model), torch.int8 if is_int8 else None)
        if model.config.model_type == "llama":
            fuse(model)
    if is_int8:
        with warnings.catch_warnings(action="ignore"):  # it is deprecated
            return torch.ao.quantization.quantize_dynamic(model, {nn.Linear}, inplace=True)
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = by_onednn(layer, relu=False, tokens=PROMPT)
    return model


def decode(model, cache, token):
    for _ in range(DECODED):
        model(token, **{CACHE: cache})
    cache.crop(-DECODED)


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_grad_enabled(False)
    print(machine.hardware())
    ids = torch.randint(2, 1000, (1, PROMPT))
    for name, config in CONFIGS.items():
        dense = AutoModelForCausalLM.from_config(config).eval()
        arms = {"dense as loaded": dense} | {
            ("DYAD" if is_dyad else "dense") + " int8" * is_int8: served(dense, is_dyad, is_int8)
            for is_dyad in (False, True)
            for is_int8 in (False, True)
        }
        reading = {arm: partial(model, ids, logits_to_keep=1) for arm, model in arms.items()}
        writing = {
            arm: partial(decode, model, getattr(reading[arm](), CACHE), ids[:, :1])
            for arm, model in arms.items()
        }
        prompts, steps = interleave(reading, 0, ROUNDS), interleave(writing, 0, ROUNDS)
        for arm in arms:
            rates = PROMPT / prompts[arm].median, DECODED / steps[arm].median
            print(f"{name}, {arm}: prompt {rates[0]:,.0f}, decoding {rates[1]:.1f} tokens a second")
