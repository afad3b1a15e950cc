"""Training a dense control, and from it a model with few open gates under a limit on its loss."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import kl_div, nll_loss

from dyadlib.lab.progress import progress_bar
from dyadlib.lab.results import Row
from dyadlib.lab.sparse_gates import calibrate, causal_pairs, measure
from dyadlib.lab.sparse_learner import Learner, SampledHead, seeded
from dyadlib.lab.sparse_presets import Recipe, Tuning
from dyadlib.models.gated_attention import gates_of, watching_gates

_MOST_STEPS_BETWEEN_CHECKS = 250


def train_control(
    model: Any, fit: Tensor, validation: Tensor, tuning: Tuning, file: Path | None = None
) -> list[Row]:
    """Leave the model at its best check on validation text, which may be the one before step 1."""
    checks, steps = {0: measure(model, validation).loss}, tuning.control_steps
    learner, head = Learner(model, tuning, file), SampledHead(model, fit, tuning.candidates)
    checks |= {at: row["check"] for at, row in enumerate(learner.history, 1) if "check" in row}
    count = max(4, math.ceil(steps / _MOST_STEPS_BETWEEN_CHECKS))
    between, best = max(4, math.ceil(steps / count)), min(checks, key=checks.__getitem__)
    with progress_bar("dense control", steps, len(learner.history)) as bar:
        for done in range(len(learner.history) + 1, steps + 1):
            if sum(at > best for at in checks) >= count // 2:  # a high rate can hide a later gain
                break
            with seeded(model, tuning.seed, done - 1):
                head.draw(learner.batch(fit))
            loss = nll_loss(head.log_probabilities(model), head.targets)
            learner.descend(loss, steps)
            row = {"loss": round(loss.item(), 4)}
            if done % between == 0 or done == steps:
                row["check"] = checks[done] = measure(model, validation).loss
                if checks[done] < checks[best]:
                    best = done
                    for name, weight in learner.trained.items():
                        learner.best[name].copy_(weight.detach())
            learner.record(row, is_last=done == steps)
            bar.update()
    learner.finish()
    losses = [row["loss"] for row in learner.history]
    return [
        {"metric": "training loss", "step": list(range(1, len(losses) + 1)), "value": losses},
        {"metric": "check", "step": list(checks), "value": list(checks.values())},
        {"metric": "best step", "value": best},
        {"metric": "validation loss", "value": checks[best]},
    ]


def train_sparse(
    model: Any, control: Any, fit: Tensor, recipe: Recipe, file: Path | None = None
) -> Row:
    """Calibrate and train `model`, a gated copy of `control`. The row holds all its curves."""
    learner = Learner(model, recipe, file, recipe.bias_rate)
    head, history = SampledHead(model, fit, recipe.candidates), learner.history
    if not history:
        with seeded(model, recipe.seed, -1):
            chosen = torch.randperm(len(fit))[: max(1, recipe.calibration_tokens // recipe.length)]
        calibrate(model, fit[chosen], recipe.start_weight)
    for gate in gates_of(model):
        gate.train()
        gate.noise, gate.temperature = recipe.noise, recipe.temperature
    with progress_bar("sparse model", recipe.steps, len(history)) as bar:
        for step in range(len(history), recipe.steps):
            with seeded(model, recipe.seed, step):
                # Past the control's batches: on text that it has read, it has a head start.
                head.draw(learner.batch(fit, skipped=recipe.control_steps))
                row = sparse_step(learner, head, control, recipe)
            learner.record(row, is_last=step + 1 == recipe.steps)
            bar.set_postfix_str(f"{row['value']:.1f}% open, {row['excess']:+.3f}", refresh=False)
            bar.update()
    learner.finish()
    curves = {name: [float(f"{row[name]:.4g}") for row in history] for name in history[0]}
    return {"metric": "training open pairs", "step": list(range(1, len(history) + 1)), **curves}


def sparse_step(learner: Learner, head: SampledHead, control: Any, recipe: Recipe) -> Row:
    """Descend on the loss above the control's, plus a multiplier times the share of open gates."""
    last, multiplier = learner.history[-1] if learner.history else None, recipe.multiplier
    if last:  # GECO's update: up while cross-entropy is within its limit, and else down
        room = max(-1.0, min(1 - last["excess"] / last["allowed"], 1.0))
        multiplier = last["multiplier"] * math.exp(recipe.multiplier_rate * room)
        multiplier = max(1e-3, min(multiplier, 1e3))

    with torch.no_grad():
        wanted = head.log_probabilities(control)
    opened: list[Tensor] = []
    with watching_gates(learner.model, lambda _, __, gates: opened.append(gates.mean(1).sum())):
        got = head.log_probabilities(learner.model)
    share = torch.stack(opened).mean() / causal_pairs(head.ids)
    cross_entropy = nll_loss(got, head.targets) - nll_loss(wanted, head.targets)
    # The same gap, as expected under the control's own distribution, and far less noisy.
    divergence = kl_div(got, wanted, reduction="batchmean", log_target=True)
    gap = torch.lerp(cross_entropy, divergence, recipe.distillation)
    learner.descend(gap + multiplier * share, recipe.steps)

    # The limit starts at twice the margin, since a high rate alone raises the loss.
    slack = max(0.0, 1 - len(learner.history) / (0.9 * recipe.steps))
    return {
        "value": 100 * share.item(),
        "cross_entropy": (rise := cross_entropy.item()),
        "divergence": divergence.item(),
        "excess": 0.1 * rise + 0.9 * last["excess"] if last else rise,
        "allowed": recipe.margin * (1 + slack),
        "multiplier": multiplier,
    }
