"""GPT-2's WikiText-2 perplexity after `convert`, with and without calibration.

Usage: python benchmarks/calibrated_gpt2.py [--split validation|test] [--blocks N]

The calibration text comes from the first three quarters of the validation split. With
`--split validation` the last quarter is scored, which is the split for choosing settings.
"""

import argparse
import json
import math
import time
import warnings

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from dyadlib import convert
from dyadlib.lab import machine
from dyadlib.lab.data import load_dataset
from dyadlib.lab.timing import keep_freed_memory

MODEL, BLOCK, CALIBRATION_BLOCKS = "openai-community/gpt2", 128, 128


def blocks_of(lines: list[str]) -> torch.Tensor:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    ids = torch.tensor(tokenizer("\n\n".join(lines), verbose=False)["input_ids"])
    return ids[: len(ids) // BLOCK * BLOCK].view(-1, BLOCK)


def sample(blocks: torch.Tensor, count: int) -> torch.Tensor:
    return blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))[:count]]


@torch.no_grad()
def perplexity(model: torch.nn.Module, blocks: torch.Tensor) -> float:
    total = sum(model(input_ids=b, labels=b).loss.item() * len(b) for b in blocks.split(4))
    return math.exp(total / len(blocks))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=["validation", "test"], default="validation")
    parser.add_argument("--blocks", type=int, default=64, help="how many random blocks to score")
    args = parser.parse_args()
    keep_freed_memory()
    data = load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1")
    validation = blocks_of(list(data["validation"]["text"]))
    cut = len(validation) * 3 // 4
    scored = (
        validation[cut:] if args.split == "validation" else blocks_of(list(data["test"]["text"]))
    )
    scored = sample(scored, args.blocks)
    calibration = [{"input_ids": b} for b in sample(validation[:cut], CALIBRATION_BLOCKS).split(8)]

    print(json.dumps({**machine.hardware(), "split": args.split, "blocks": len(scored)}))
    for arm in ("dense", "kept", "calibrated"):
        model, start = AutoModelForCausalLM.from_pretrained(MODEL), time.perf_counter()
        if arm != "dense":
            with warnings.catch_warnings(action="ignore" if arm == "kept" else "default"):
                convert(model, calibration=calibration if arm == "calibrated" else None)
        seconds = round(time.perf_counter() - start)
        result = {"arm": arm, "seconds": seconds, "perplexity": perplexity(model, scored)}
        print(json.dumps(result), flush=True)
