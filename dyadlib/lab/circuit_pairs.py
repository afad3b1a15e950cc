"""Running a model with some query-key pairs closed, and estimating what each pair does.

Pairs are the causal ones, by layer, head, query and key. A closed pair's weight goes to no other
pair, but to its gate's `fill`, which is zero in a dense model.
"""

import torch
from torch import Tensor

from dyadlib.lab.circuit_graph import Anatomy
from dyadlib.lab.circuit_patching import BATCH_TOKENS, way_points
from dyadlib.lab.circuit_prompts import Prompt
from dyadlib.models.gated_attention import watching_gates


@torch.no_grad()
def open_pairs(anatomy: Anatomy, prompt: Prompt) -> Tensor:
    """Which the model itself opens on the clean prompt: (layers, heads, pairs)."""
    found: list[Tensor] = []
    causal = _causal(anatomy, prompt)
    with watching_gates(anatomy.gates, lambda _, __, gates: found.append(gates[:, :, causal])):
        _metric(anatomy, prompt, 1)
    return torch.cat(found).bool().cpu()


@torch.no_grad()
def keeping_pairs(anatomy: Anatomy, prompt: Prompt, kept: Tensor) -> Tensor:
    """The metric of a real run for each row of `kept`. A kept pair still needs its gate open."""
    batches = kept.to(anatomy.device).split(max(1, BATCH_TOKENS // len(prompt)))
    return torch.cat([_scaled(anatomy, prompt, rows.float()) for rows in batches]).cpu()


@torch.enable_grad()
def pair_scores(anatomy: Anatomy, prompt: Prompt, integration_steps: int = 0) -> Tensor:
    """The metric's slope in a factor on each open pair's weight: at 1, or its mean from 0 to 1."""
    is_open = open_pairs(anatomy, prompt).flatten()
    shares = torch.tensor(way_points(integration_steps), device=anatomy.device)
    total = torch.zeros(len(is_open))
    for batch in shares.split(max(1, BATCH_TOKENS // len(prompt))):
        factors = batch[:, None].repeat(1, len(is_open)).requires_grad_()
        total += (
            torch.autograd.grad(_scaled(anatomy, prompt, factors).sum(), factors)[0].sum(0).cpu()
        )
    # An open pair comes before the closed ones, even if it was shut at every way point.
    return (total / len(shares)).where(total != 0, torch.finfo(total.dtype).tiny) * is_open


def _scaled(anatomy: Anatomy, prompt: Prompt, factors: Tensor) -> Tensor:
    causal, graph = _causal(anatomy, prompt), anatomy.graph
    by_head = factors.view(len(factors), graph.layers, graph.heads, -1)

    def scale(layer: int, _: Tensor, gates: Tensor) -> Tensor:
        return gates * torch.zeros_like(gates).masked_scatter(causal, by_head[:, layer].to(gates))

    with watching_gates(anatomy.gates, scale):
        return _metric(anatomy, prompt, len(factors))


def _metric(anatomy: Anatomy, prompt: Prompt, rows: int) -> Tensor:
    stream, places = anatomy.embed(torch.tensor([prompt.clean] * rows, device=anatomy.device))
    for block in anatomy.blocks:
        *_, stream = block.finish(stream, block.attend(block.project(stream), places)[0])
    return prompt.metric(anatomy.logits(stream[:, -1]))


def _causal(anatomy: Anatomy, prompt: Prompt) -> Tensor:
    return torch.ones(len(prompt), len(prompt), dtype=torch.bool, device=anatomy.device).tril()
