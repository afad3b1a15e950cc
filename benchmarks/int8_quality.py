"""What int8 feed-forward layers cost in loss: `freeze`'s beside two ways to quantise dense.

Usage: python benchmarks/int8_quality.py MODEL [MODEL ...] [--blocks N]

MODEL is a Hub id or a folder of a causal language model, dense or DYAD. A dense one goes through
`freeze` as DYAD with one block, which is the same function and keeps its outliers. The text is
WikiText-2's validation split, and the rises are paired by block, with 95% intervals.
"""

import argparse
import copy

import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

from dyadlib import DyadLinear, densify, freeze
from dyadlib.lab.deployed_dense import torch_int8
from dyadlib.lab.fitting_text import shuffled, wikitext
from dyadlib.lab.int8 import Int8Linear
from dyadlib.lab.versions import block_layers, has_dyad_layers
from dyadlib.models.layers import as_linear, swap

BLOCK = 64


def with_layers(model, make):
    model = copy.deepcopy(model)
    dense = block_layers(densify(model) if has_dyad_layers(model) else model, "mlp").values()
    swap(model, {layer: make(as_linear(layer, torch.float32)) for layer in dense})
    return model


@torch.no_grad()
def losses(model, blocks):
    return torch.stack([model(ids, labels=ids).loss for ids in blocks.split(1)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--blocks", type=int, default=100, help=f"of {BLOCK} tokens")
    args = parser.parse_args()
    for name in args.models:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        blocks = shuffled(wikitext(AutoTokenizer.from_pretrained(name), BLOCK).fit)[: args.blocks]
        before = losses(model, blocks)
        print(f"{name}: {before.mean():.4f} nats a token in float32, on {len(blocks)} blocks")
        if has_dyad_layers(model):
            ours = copy.deepcopy(model)
        else:
            ours = with_layers(model, lambda layer: DyadLinear.from_dense(layer, n_dyad=1))
        for arm, rounded in {
            "freeze, 8-bit inputs by token": freeze(ours, torch.int8),
            "dense int8, 7-bit inputs by token": with_layers(model, Int8Linear),
            "dense int8, 7-bit inputs by call (torch's default)": with_layers(model, torch_int8),
        }.items():
            rise = (losses(rounded, blocks) - before).numpy()
            margin = stats.t.ppf(0.975, len(rise) - 1) * stats.sem(rise)
            print(f"  {arm}: {rise.mean():+.4f} ± {margin:.4f}", flush=True)
