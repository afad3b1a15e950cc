"""Training a causal language model: one plain loop, for one process or for several."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import AdamW, Optimizer

from dyadlib.kernels import record_backends
from dyadlib.lab import deadline, training_state
from dyadlib.lab.precision import product_type
from dyadlib.lab.progress import progress_bar
from dyadlib.lab.team import ALONE, Team
from dyadlib.lab.tokens import Tokens
from dyadlib.layer import DyadLinear
from dyadlib.models.roles import find_roles
from dyadlib.muon import Muon

_SHUT = -1e4  # added to a score; half precision can hold it
_DYAD_SHARE = 0.7  # of Muon's rate: about 1/√2, since U's update and V's add up


class MissingGpu(RuntimeError, ValueError):
    """A ValueError too, so that commands report it in one line."""


@dataclass(frozen=True)
class Recipe:
    """How to train. Gradients are clipped to norm 1."""

    optimiser: str  # "Muon" for the blocks' matrices with AdamW for the rest, or "AdamW" for all
    learning_rate: float
    length: int  # tokens a block
    batch: int  # blocks a step, over all processes
    evaluate_every: int  # steps. A checkpoint follows each evaluation
    steps: int | None = None
    epochs: int | None = None  # where steps is None
    warmup_steps: int = 20  # and at most a tenth of all
    decay_share: float = 0.6  # the last share of the steps, over which the rate falls to 0
    embedding_share: float = 1.0  # beside Muon, AdamW's rate over Muon's
    weight_decay: float = 0.0
    beta2: float = 0.95
    by_sentence: bool = True  # a block holds whole sentences, and each is read alone
    mixed_precision: bool = True
    use_gpu: bool = False

    @property
    def labels(self) -> dict[str, Any]:
        return vars(self)

    def total_steps(self, blocks: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * blocks / self.batch)

    def share_of_rate(self, step: int, steps: int) -> float:
        """At a step counted from 0: a rise, a plateau, and a straight fall."""
        rise = (step + 1) / max(1, min(self.warmup_steps, steps // 10))
        return min(1.0, rise, (steps - step) / max(1.0, self.decay_share * steps))

    def device(self) -> torch.device:
        if self.use_gpu and not torch.cuda.is_available():
            raise MissingGpu("this preset needs a CUDA GPU, and torch finds none: use quick or cpu")
        return torch.device("cuda", torch.cuda.current_device()) if self.use_gpu else _CPU


_CPU = torch.device("cpu")


class Learner:
    """A model with its optimisers. `layer_rate` scales the rate of its feed-forward weights."""

    def __init__(self, model: Any, recipe: Recipe, layer_rate: float = 1, team: Team = ALONE):
        self.device, self.model, self.by_sentence = recipe.device(), model, recipe.by_sentence
        self.dtype = product_type(self.device, recipe.mixed_precision)
        if self.device == _CPU:  # where plain products beat the fused kernel on short blocks
            model.set_attn_implementation("eager")
        self.shared = team.parallel(model, self.device)
        self.optimisers = make_optimisers(model, recipe, layer_rate)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)

    def loss(self, blocks: np.ndarray, model: Any = None) -> Tensor:
        """Nats for each token but a block's first, as (blocks, length - 1)."""
        ids = torch.as_tensor(blocks, dtype=torch.long, device=self.device)
        inputs = {"input_ids": ids[:, :-1]}
        if self.by_sentence:
            inputs |= each_alone(inputs["input_ids"], self.model.config.bos_token_id or 0)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            logits = (model or self.shared)(**inputs, use_cache=False).logits
        losses = cross_entropy(logits.flatten(0, 1).float(), ids[:, 1:].flatten(), reduction="none")
        return losses.view(len(ids), -1)

    def step(self, blocks: np.ndarray, share_of_rate: float) -> Tensor:
        loss = self.loss(blocks).mean()
        self.scaler.scale(loss).backward()
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = group["peak"] * share_of_rate
            self.scaler.step(optimiser)
            optimiser.zero_grad()
        self.scaler.update()
        return loss.detach()


def each_alone(ids: Tensor, start: int) -> dict[str, Tensor]:
    """The positions and the mask under which what follows each `start` sees nothing before it."""
    places = torch.arange(ids.shape[1], device=ids.device)
    opened = (places * (ids == start)).cummax(1).values
    unseen = (places < opened[..., None]) | (places > places[:, None])  # (blocks, queries, keys)
    return {"position_ids": places - opened, "attention_mask": unseen[:, None] * _SHUT}


def train(
    learner: Learner,
    tokens: Tokens,
    recipe: Recipe,
    seed: int,
    folder: Path,
    title: str,
    team: Team,
) -> dict[str, Any]:
    """Train from the newest checkpoint in `folder`, and return the curves as [step, loss].

    The batches depend on the seed alone. Every process of the team calls this.
    """
    steps = recipe.total_steps(len(tokens.train))
    order = shuffled_epochs(len(tokens.train), steps * recipe.batch, seed).reshape(steps, -1)
    log = training_state.resume(learner, folder, title, team)
    log = log or {"step": 0, "training": [], "validation": [], "recent": [], "backends": []}
    recent = [torch.tensor(loss, device=learner.device) for loss in log["recent"]]

    with progress_bar(title, steps, log["step"], team.leads) as bar, record_backends() as used:
        used.update(log["backends"])
        for step in range(log["step"] + 1, steps + 1):
            # Seeded by its place, a step draws the same dropout whether or not the run resumed.
            torch.manual_seed(np.random.SeedSequence([seed, team.rank, step]).generate_state(1)[0])
            learner.model.train()
            blocks = tokens.train[team.share_of(order[step - 1])]
            recent.append(learner.step(blocks, recipe.share_of_rate(step - 1, steps)))
            bar.update()

            evaluates = step % recipe.evaluate_every == 0 or step == steps
            if evaluates or len(recent) == math.ceil(recipe.evaluate_every / 10):
                loss = team.total(torch.stack(recent).mean().item()) / team.size
                _refuse_divergence(loss, math.inf, title, step)  # it may spike, and recover
                log["training"].append([step, loss])
                bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
                recent.clear()
            if evaluates:
                loss = validation_loss(learner, tokens.validation, recipe.batch, team)
                _refuse_divergence(loss, math.log(learner.model.config.vocab_size) + 1, title, step)
                log["validation"].append([step, loss])
            pauses = step < steps and deadline.is_set() and team.total(deadline.seconds_left() <= 0)
            if evaluates or pauses:
                unlogged = [team.total(loss.item()) / team.size for loss in recent]
                log.update(step=step, recent=unlogged, backends=sorted(used))
                training_state.save(learner, folder, log, team)
            if pauses:
                raise deadline.OutOfTime(f"{title} has reached step {step:,} of {steps:,}")
    return log


def make_optimisers(model: Any, recipe: Recipe, layer_rate: float = 1) -> list[Optimizer]:
    """Muon takes the matrices inside the blocks, and AdamW the embeddings, biases and norms."""
    ends = {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}
    ends |= {part.weight for part in model.modules() if isinstance(part, nn.Embedding)}
    dyads = {part.weight for part in model.modules() if isinstance(part, DyadLinear)}
    modules = dict(model.named_modules())
    in_layers = {
        modules[name].weight for name, role in find_roles(modules).items() if role == "mlp"
    }
    for layer in (part for part in modules.values() if getattr(part, "is_arm", False)):
        in_layers |= {weight for weight in layer.parameters() if weight.ndim > 1}
    has_muon = recipe.optimiser == "Muon"

    groups: dict[type[Optimizer], dict[tuple[float, float], list[Tensor]]] = {}
    for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
        by_muon = has_muon and weight.ndim in (2, 3) and weight not in ends
        if by_muon:
            share = _DYAD_SHARE if weight in dyads else 1.0
        else:
            share = recipe.embedding_share if has_muon else 1.0
        boost = layer_rate if weight in in_layers else 1.0
        decay = recipe.weight_decay / boost if weight.ndim > 1 else 0.0  # times the rate, later
        settings = recipe.learning_rate * share * boost, decay
        groups.setdefault(Muon if by_muon else AdamW, {}).setdefault(settings, []).append(weight)

    options: dict[Any, Any] = {Muon: {}, AdamW: {"betas": (0.9, recipe.beta2), "fused": True}}
    return [
        kind(
            [
                {"params": x, "peak": rate, "weight_decay": decay}
                for (rate, decay), x in own.items()
            ],
            **options[kind],
        )
        for kind, own in groups.items()
    ]


@torch.no_grad()
def validation_loss(learner: Learner, blocks: np.ndarray, batch: int, team: Team = ALONE) -> float:
    """In nats a token."""
    learner.model.eval()
    total = 0.0
    for start in range(0, len(blocks), batch):
        own = team.share_of(blocks[start : start + batch])
        # Under FSDP a process must take part even if the last batch has no block left for it.
        losses = learner.loss(own if len(own) else blocks[:1], learner.model)
        total += losses[: len(own)].mean(dim=1).sum().item()
    return team.total(total) / len(blocks)


def shuffled_epochs(blocks: int, count: int, seed: int) -> np.ndarray:
    """Return `count` block numbers: every block once, then every block again in a new order."""
    rng = np.random.default_rng(seed)
    epochs = [rng.permutation(blocks) for _ in range(math.ceil(count / blocks))]
    return np.concatenate(epochs)[:count]


def _refuse_divergence(loss: float, limit: float, title: str, step: int) -> None:
    """Before the next checkpoint, so that none holds a diverged model."""
    if not loss < limit:
        raise FloatingPointError(
            f"{title} diverged: its loss is {loss:.3g} at step {step}. Try a lower learning_rate"
        )
