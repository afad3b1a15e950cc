"""Running a model with some edges or heads taken from a corrupted twin, and estimating the same."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dyadlib.lab.circuit_graph import Anatomy
from dyadlib.lab.circuit_prompts import Prompt
from dyadlib.models.gated_attention import watching_gates

_BATCH_FLOATS, BATCH_TOKENS = 2**26, 1024  # of a batch's outputs or gradients; of plain runs


class Layer(NamedTuple):
    stream: Tensor  # before the layer
    heads: Tensor
    mlp_input: Tensor
    mlp_output: Tensor
    after: Tensor


class Twins:
    """Plain runs of prompts of one length, from their first change: no patch acts before it."""

    @torch.no_grad()
    def __init__(self, anatomy: Anatomy, prompts: Sequence[Prompt]) -> None:
        rows, start = len(prompts), min(prompt.changed[0] for prompt in prompts)
        ids = [prompt.clean for prompt in prompts] + [prompt.corrupted for prompt in prompts]
        stream, places = anatomy.embed(torch.tensor(ids, device=anatomy.device))
        self.clean, self.corrupted, self.earlier = list[Layer](), list[Layer](), list[Any]()
        self.gates: list[Tensor] = []  # of the clean runs: (rows, heads, queries, keys)
        for block in anatomy.blocks:
            with watching_gates(
                block.gate, lambda _, __, x: self.gates.append(x[:rows, :, start:])
            ):
                heads, keys_and_values = block.attend(block.project(stream), places)
            layer = Layer(stream, heads, *block.finish(stream, heads))
            self.clean.append(Layer(*(x[:rows, start:] for x in layer)))
            self.corrupted.append(Layer(*(x[rows:, start:] for x in layer)))
            self.earlier.append([x[:rows, :, :start] for x in keys_and_values])
            stream = layer.after
        self.places, self.length = [x[..., start:, :] for x in places], len(ids[0]) - start

    def holding(self, anatomy: Anatomy, is_held: bool) -> AbstractContextManager[None]:
        """If `is_held`, every gate stays as in the clean run, whatever its head reads."""
        if not is_held:
            return nullcontext()
        return watching_gates(anatomy.gates, lambda layer, _, __: self.gates[layer])


@torch.no_grad()
def answers(anatomy: Anatomy, prompts: Sequence[Prompt]) -> Tensor:
    """By the model's own pass: the clean metric, the corrupted one, and if the top token is right.

    It refuses a model that does more than its parts do, as a subclass or a hook might make it.
    """
    found: list[list[float]] = []
    for prompt in prompts:
        ids = torch.tensor([prompt.clean, prompt.corrupted], device=anatomy.device)
        logits = anatomy.model(input_ids=ids, use_cache=False, logits_to_keep=1).logits[:, -1]
        if not logits.isfinite().all():
            raise ValueError("the model's logits are not finite: its weights are damaged")
        if not found:
            ours = anatomy.logits(Twins(anatomy, [prompt]).clean[-1].after[0, -1])
            if (ours - logits[0]).abs().max() > 0.05 * logits[0].std():  # rounding may flip a gate
                raise ValueError(f"this model differs from the stock {anatomy.family} architecture")
        found.append([*prompt.metric(logits).tolist(), int(logits[0].argmax()) in prompt.right])
    return torch.tensor(found).T


def metric_keeping(
    unit: str, anatomy: Anatomy, prompt: Prompt, kept: Tensor, is_held: bool = False
) -> Tensor:
    """The metric of a real run for each row of `kept`: a boolean for each of the edges or heads."""
    twins, width = Twins(anatomy, [prompt]), len(anatomy.graph.sources) * anatomy.width
    patch: Callable[..., Tensor] = {"edges": keeping_edges, "heads": keeping_heads}[unit]
    tokens = _BATCH_FLOATS // width if unit == "edges" else BATCH_TOKENS
    batches = kept.to(anatomy.device).tensor_split(-(-len(kept) // max(1, tokens // twins.length)))
    with twins.holding(anatomy, is_held):
        return torch.cat([prompt.metric(patch(anatomy, twins, rows)) for rows in batches]).cpu()


@torch.no_grad()
def keeping_edges(anatomy: Anatomy, twins: Twins, kept: Tensor) -> Tensor:
    """Every input is the corrupted run's, plus how far its kept sources are from theirs."""
    graph, embedding = anatomy.graph, twins.clean[0].stream - twins.corrupted[0].stream
    masks, shape = graph.matrix(kept), embedding.shape[1:]  # (rows, targets, sources)
    changes = embedding.new_empty(len(kept), len(graph.sources), *shape)
    changes[:, 0] = embedding

    def arriving(mask: Tensor, sources: slice) -> Tensor:  # (targets, rows, positions, width)
        sums = mask[:, :, sources].to(changes.dtype) @ changes[:, sources].flatten(2)
        return sums.unflatten(2, shape).transpose(0, 1)

    by_layer = masks.split(graph.inputs + 1, 1)
    for index, (block, base) in enumerate(zip(anatomy.blocks, twins.corrupted, strict=True)):
        mask, mlp = by_layer[index], (index + 1) * (graph.heads + 1)
        own_heads, arrived = slice(mlp - graph.heads, mlp), arriving(mask, slice(mlp - graph.heads))
        streams = torch.add(arrived[:-1], base.stream, out=arrived.new_empty(arrived[:-1].shape))
        heads, _ = block.attend(block.project_each(streams), twins.places, twins.earlier[index])
        changes[:, own_heads] = block.write_each(heads - base.heads)

        read = base.mlp_input + arrived[-1] + arriving(mask[:, -1:], own_heads)[0]
        # An MLP that keeps no input gives its corrupted output, and one that is not read is moot.
        live = mask[:, -1].any(1) & masks[:, :, mlp].any(1)
        changes[:, mlp] = 0
        if live.any():
            changes[live, mlp] = block.mlp(read[live]) - base.mlp_output
    arrived = masks[:, -1:].to(changes.dtype) @ changes[:, :, -1]
    return anatomy.logits(twins.corrupted[-1].after[:, -1] + arrived[:, 0])


@torch.no_grad()
def keeping_heads(anatomy: Anatomy, twins: Twins, kept: Tensor) -> Tensor:
    """The other heads give their corrupted outputs. The embedding and the MLPs are not patched."""
    kept = kept.view(len(kept), anatomy.graph.layers, -1)
    # Up to its first patch a row is the clean run, so only there does it join the batch.
    joins, order = kept.all(2).cumprod(1).sum(1).clamp(max=kept.shape[1] - 1).sort(stable=True)
    kept, stream = kept[order], twins.clean[0].stream[:0]
    for index, block in list(enumerate(anatomy.blocks))[int(joins[0]) :]:
        clean, joining = twins.clean[index], int((joins == index).sum())
        heads = clean.heads.expand(joining, -1, -1, -1)
        if len(stream):
            running, _ = block.attend(block.project(stream), twins.places, twins.earlier[index])
            heads = torch.cat([running, heads])
        stream = torch.cat([stream, clean.stream.expand(joining, -1, -1)])
        heads = heads.where(kept[: len(stream), index, None, :, None], twins.corrupted[index].heads)
        if block is anatomy.blocks[-1]:  # nothing reads its other positions
            stream, heads = stream[:, -1:], heads[:, -1:]
        *_, stream = block.finish(stream, heads)
    return anatomy.logits(stream[order.argsort(), -1])


def way_points(integration_steps: int) -> list[float]:
    """Where gradients are taken, as shares of the way to the clean run."""
    return [(step + 0.5) / integration_steps for step in range(integration_steps)] or [1.0]


def edge_scores(
    anatomy: Anatomy, prompts: Sequence[Prompt], integration_steps: int = 0, is_held: bool = False
) -> Tensor:
    """Estimate how far the prompts' mean metric falls if one edge is patched, for every edge.

    That is the source's clean output less its corrupted one, times the gradient at the target: in
    the clean run, or the mean over `integration_steps` points between the two embeddings.
    """
    graph, shares, total = anatomy.graph, way_points(integration_steps), torch.zeros(())
    for length, group in groupby(sorted(prompts, key=len), len):
        size = max(1, _BATCH_FLOATS // (len(graph.targets) * length * anatomy.width))
        while batch := list(islice(group, size)):
            twins = Twins(anatomy, batch)
            parts = [(twins.clean[0].stream - twins.corrupted[0].stream)[:, None]]
            for block, x, y in zip(anatomy.blocks, twins.clean, twins.corrupted, strict=True):
                mlp = (x.mlp_output - y.mlp_output)[:, None]
                parts += [block.write_each(x.heads - y.heads), mlp]
            changes = torch.cat(parts, 1).transpose(0, 1).flatten(1)  # (sources, all else)
            for share in shares:
                with twins.holding(anatomy, is_held):
                    gradients = _gradients(anatomy, twins, batch, share)
                scores, target = [], 0
                for gradient in gradients:  # (targets, all else)
                    scores.append((gradient @ changes[: graph.reach[target]].T).flatten())
                    target += len(gradient)
                total = total + torch.cat(scores).cpu()
    return total / (len(prompts) * len(shares))


@torch.enable_grad()
def _gradients(anatomy: Anatomy, twins: Twins, prompts: list[Prompt], share: float) -> list[Tensor]:
    """At each layer's attention inputs and MLP in turn, and last at the logits' input."""
    stream = twins.corrupted[0].stream.lerp(twins.clean[0].stream, share).requires_grad_()
    inputs = []
    for block, earlier in zip(anatomy.blocks, twins.earlier, strict=True):
        # Views, whose gradients are each reader's own and not the sum over the stream's readers.
        streams = stream.expand(anatomy.graph.inputs, -1, -1, -1)
        heads, _ = block.attend(block.project_each(streams), twins.places, earlier)
        read, _, stream = block.finish(stream, heads)
        inputs += [streams, read]
    logits = anatomy.logits(stream[:, -1])
    metrics = [prompt.metric(row) for prompt, row in zip(prompts, logits, strict=True)]
    return [x.reshape(-1, stream.numel()) for x in torch.autograd.grad(metrics, [*inputs, stream])]
