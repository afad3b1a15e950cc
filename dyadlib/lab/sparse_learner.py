"""What the training of a sparse model and of its control share: batches, steps and resuming."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from dyadlib.lab import deadline
from dyadlib.lab.precision import has_bfloat16
from dyadlib.lab.sparse_presets import Tuning
from dyadlib.models.distilling.checkpoint import Progress
from dyadlib.models.gated_attention import gates_of
from dyadlib.models.gated_attention.pretrained import attention_modules

SAVE_SECONDS = 300.0
_LEAST_SIZE = 0.01  # so that a tensor of zeros still learns
_VECTOR_SHARE = 0.1  # of the biases' rate, for a gate's vectors, whose many entries add up
_BIAS_FLOOR = 0.25  # of their peak rate, so that they follow the multiplier to the end


class Learner:
    """Trains all of a model's weights, or those that its `Tuning` leaves free, without dropout.

    `history` holds a dict for each step, and comes back with the weights when a run resumes.
    Only a model without gates keeps its best weights.
    """

    def __init__(self, model: Any, tuning: Tuning, file: Path | None, bias_rate: float = 0) -> None:
        self.model, self.tuning, gates = model.eval(), tuning, gates_of(model)
        self._adapted = _choose_parameters(model, tuning)
        self.trained = {name: x for name, x in model.named_parameters() if x.requires_grad}
        groups: dict[Tensor, dict[str, Any]] = {}
        for weight in self.trained.values():
            size = max(weight.detach().square().mean().sqrt().item(), _LEAST_SIZE)
            groups[weight] = {"params": [weight], "peak": tuning.learning_rate * size, "floor": 0}
        for gate in gates:
            groups[gate.bias].update(peak=bias_rate, floor=_BIAS_FLOOR)
            groups[gate.tilt]["peak"] = groups[gate.fill]["peak"] = bias_rate * _VECTOR_SHARE
        self.optimiser = torch.optim.Adam(list(groups.values()), betas=(0.9, 0.99), fused=True)
        self.best = {name: x.detach().clone() for name, x in self.trained.items() if not gates}
        stored = self.trained | {f"best {name}": x for name, x in self.best.items()}
        self._progress = Progress(file, stored, self.optimiser)
        self._progress.resume(iter(()))  # the file's folder is named by the job's key
        self.history: list[Any] = self._progress.losses
        self._saved_at = time.monotonic()

    def batch(self, blocks: Tensor, skipped: int = 0) -> Tensor:
        """The next step's, after `skipped` batches. Each pass over the text has its own order."""
        rows, seed = self.tuning.rows, self.tuning.seed
        epoch, index = divmod(skipped + len(self.history), max(1, len(blocks) // rows))
        generator = torch.Generator().manual_seed(seed + 7919 * epoch)
        return blocks[torch.randperm(len(blocks), generator=generator)[index * rows :][:rows]]

    def descend(self, loss: Tensor, steps: int) -> None:
        """One step. The rates warm up, and then fall in a straight line."""
        step = len(self.history)
        loss.backward()
        if not nn.utils.clip_grad_norm_(self.trained.values(), 1.0).isfinite():
            raise FloatingPointError(f"the gradient holds NaN or inf at step {step + 1}, not taken")
        pace = min((step + 1) / max(3, steps / 25), 1 - step / steps)
        for group in self.optimiser.param_groups:
            group["lr"] = group["peak"] * max(pace, group["floor"])
        self.optimiser.step()
        self.optimiser.zero_grad()

    def record(self, row: dict[str, float], is_last: bool) -> None:
        self.history.append(row)
        is_late = deadline.seconds_left() <= 0
        if is_last or is_late or time.monotonic() - self._saved_at > SAVE_SECONDS:
            self._progress.save()
            self._saved_at = time.monotonic()
            deadline.check()

    def finish(self) -> None:
        """Go back to the best weights, if they were kept, and merge LoRA."""
        for name, weight in self.best.items():
            self.trained[name].data.copy_(weight)
        if self._adapted is not None:
            self._adapted.merge_and_unload()
        self.model.eval()


class SampledHead:
    """A batch's log-probabilities from a sample of the vocabulary, since a head is so costly.

    It scores the batch's own tokens and a priority sample of the others, each weighted by the
    inverse of its chance, which estimates the softmax's denominator without bias.
    """

    def __init__(self, model: Any, blocks: Tensor, candidates: int) -> None:
        counts = torch.bincount(
            blocks.flatten(), minlength=len(model.get_output_embeddings().weight)
        )
        self.frequency, self.candidates = counts.to(model.device) + 1.0, candidates

    def draw(self, ids: Tensor) -> None:
        self.ids = ids = ids.to(self.frequency.device)
        size = max(self.candidates, 2 * ids.numel())
        frequency = self.frequency.index_fill(0, ids.flatten(), torch.inf)
        priorities, tokens = (frequency / (1 - torch.rand_like(frequency))).sort(descending=True)
        self.tokens, bar = tokens[:size].sort().values, priorities[size : size + 1].sum()
        self.log_weights = (bar / frequency[self.tokens]).clamp(min=1).log()
        self.targets = torch.searchsorted(self.tokens, ids[:, 1:].flatten())

    def log_probabilities(self, model: Any) -> Tensor:
        """(predictions, sampled tokens). Models share the sample, so equal ones diverge by zero."""
        rows = model.get_output_embeddings().weight.index_select(0, self.tokens)
        # The softmax ignores a shared row. GPT-2's puts logits near -100, too coarse in bfloat16.
        rows = rows - rows.detach().mean(0)
        with torch.autocast(model.device.type, torch.bfloat16, has_bfloat16(model.device)):
            states = model.base_model(input_ids=self.ids, use_cache=False)[0][:, :-1]
            logits = nn.functional.linear(states.flatten(0, 1).float(), rows)
        return (logits.float() + self.log_weights).log_softmax(-1)


@contextmanager
def seeded(model: Any, seed: int, step: int) -> Iterator[None]:
    """A step's random numbers depend on its number alone, so a resumed run draws the same."""
    with torch.random.fork_rng(devices=[model.device] if model.device.type == "cuda" else []):
        torch.manual_seed(seed * 1_000_003 + step + 1)
        yield


def _choose_parameters(model: Any, tuning: Tuning) -> Any:
    """Freeze what does not train. Returns PEFT's wrapper, if LoRA is used."""
    inside = {layer for attention in attention_modules(model) for layer in attention.children()}
    layers = {name: x for name, x in model.named_modules() if x in inside}
    projections = {name: x for name, x in layers.items() if isinstance(x, nn.Linear | Conv1D)}
    adapted, rank = None, tuning.lora_rank
    model.requires_grad_(tuning.all_weights and not rank)
    if rank:
        import peft

        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(projections))
        config.fan_in_fan_out = model.config.model_type == "gpt2"
        with seeded(model, tuning.seed, -1):
            adapted = peft.get_peft_model(model, config).eval()
    vectors = [weight for weight in model.parameters() if weight.dim() == 1]
    for part in (*vectors, *gates_of(model), *(() if rank else projections.values())):
        part.requires_grad_(True)
    return adapted
