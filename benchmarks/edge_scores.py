"""The time and memory that scoring all of GPT-2's edges takes, on IOI prompts.

Usage: python benchmarks/edge_scores.py [--prompts N] [--steps N]

The target is 100 prompts in under a minute on two cores, in under 4 GB. The stock model's forward
and backward pass on the same prompts is timed in turns with it, and that ratio travels better.
"""

import argparse
import resource
import sys
from random import Random

import torch

from dyadlib.lab import machine
from dyadlib.lab.circuit_graph import Anatomy
from dyadlib.lab.circuit_patching import edge_scores
from dyadlib.lab.circuit_prompts import Prompt, encoder, generate
from dyadlib.lab.sparse_presets import GPT2
from dyadlib.lab.timing import interleave, keep_freed_memory
from dyadlib.lab.versions import checkpoint

NAMES = "Adam Alice Anna Ben David Emma Jack Jane John Kate Laura Mark Mary Paul Sarah Tom"


def ioi(rng: Random) -> Prompt:
    subject, indirect, *others = rng.sample(NAMES.split(), 5)  # new names: the costliest twin
    sentence = "Then, {} and {} went to the store. {} gave a drink to".format
    clean = sentence(*rng.sample([subject, indirect], 2), subject)
    return Prompt(clean, sentence(*others), (f" {indirect}",), (f" {subject}",))


def stock_pass(model, prompts: list[Prompt]) -> None:
    """With no gradients for the weights, and logits at the last position only."""
    for ids in torch.tensor([prompt.clean for prompt in prompts]).split(10):
        embedded = model.get_input_embeddings()(ids).requires_grad_()
        model(inputs_embeds=embedded, use_cache=False, logits_to_keep=1).logits.sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--steps", type=int, default=0, help="of integrated gradients")
    args = parser.parse_args()
    if not 1 <= args.prompts <= 400 or args.steps < 0:
        parser.error("give from 1 to 400 prompts, and no negative steps")

    keep_freed_memory()
    gpt2 = checkpoint(GPT2, Anatomy)
    encode = encoder(gpt2.tokenizer())
    prompts = list(map(encode, generate("IOI", ioi, [encode], (args.prompts, 0, 0)).scored))
    stock, anatomy = gpt2.load().cpu().requires_grad_(False), Anatomy(gpt2.load().cpu())
    rivals = {
        "stock": lambda: stock_pass(stock, prompts),
        "scores": lambda: edge_scores(anatomy, prompts, args.steps),
    }
    seconds = {name: each.median for name, each in interleave(rivals, 0, least_rounds=2).items()}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{anatomy.graph.edges:,} edges, {len(prompts)} prompts: {seconds['scores']:.1f} s")
    print(f"{seconds['scores'] / seconds['stock']:.2f} times the stock model's pass")
    print(
        f"peak memory, with both models: {peak / (1e9 if sys.platform == 'darwin' else 1e6):.1f} GB"
    )
    print(machine.hardware())


if __name__ == "__main__":
    main()
