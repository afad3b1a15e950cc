"""The dense control: the original, fine-tuned on the same text and stopped early."""

from pathlib import Path
from typing import Any

from torch import Tensor

from dyadlib.lab.progress import progress_bar
from dyadlib.lab.sparsifying.head import SampledHead, final_states
from dyadlib.lab.sparsifying.learner import Learner, seeded
from dyadlib.lab.sparsifying.measuring import measure
from dyadlib.lab.sparsifying.recipes import Recipe
from dyadlib.lab.sparsifying.speed import hastened
from dyadlib.lab.sparsifying.text import batch_at

CHECKS, _LEAST_PATIENCE = 4, 2
_LEAST_STEPS_BETWEEN, _MOST_STEPS_BETWEEN = 4, 250


def check_count(steps: int) -> int:
    """A long control is checked more often, so that it cannot overfit before its first check."""
    return max(CHECKS, -(-steps // _MOST_STEPS_BETWEEN))


def train_control(
    model: Any, fit: Tensor, validation: Tensor, recipe: Recipe, file: Path | None = None
) -> dict[str, Any]:
    """Leave the model at its best check on validation text, which may be the one before step 1."""
    checks = {0: measure(model, validation).loss}
    learner = Learner(model, recipe, file, keeps_best=True)
    head, steps = SampledHead(model, fit, recipe.candidates), recipe.control_steps
    checks |= {at: row["check"] for at, row in enumerate(learner.history, 1) if "check" in row}
    between = max(_LEAST_STEPS_BETWEEN, -(-steps // check_count(steps)))
    patience = max(_LEAST_PATIENCE, check_count(steps) // 2)  # a high rate can hide a later gain

    def best() -> int:
        return min(checks, key=checks.__getitem__)

    with progress_bar("dense control", steps, len(learner.history)) as bar:
        for step in range(len(learner.history), steps):
            if sum(at > best() for at in checks) >= patience:
                break
            ids = fit[batch_at(step, len(fit), recipe)]
            with seeded(model, recipe.seed, step), hastened(model, steps * ids.numel()):
                head.draw(ids)
                loss = head.cross_entropy(head.log_probabilities(final_states(model, ids)))
                learner.descend(loss, steps)
            row, done = {"loss": round(loss.item(), 4)}, step + 1
            if done % between == 0 or done == steps:
                row["check"] = checks[done] = measure(model, validation).loss
                if best() == done:
                    learner.keep_as_best()
            learner.record(row, is_last=done == steps)
            bar.update()
    learner.finish()
    return {
        "train_loss": [row["loss"] for row in learner.history],
        "checked_steps": list(checks),
        "checked_losses": list(checks.values()),
        "best_step": best(),
        "validation_loss": checks[best()],
    }
