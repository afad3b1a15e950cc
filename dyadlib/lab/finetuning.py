"""Fine-tuning any Hugging Face text model, dense or converted, under a new linear head.

The head is ours because the stock ones differ by architecture, and NanoChat has none.
"""

import copy
import io
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from dyadlib.lab import deadline
from dyadlib.lab.checkpoints import can_resume
from dyadlib.lab.files import write_atomically
from dyadlib.lab.language_model import is_masked
from dyadlib.lab.loading import load_model
from dyadlib.lab.precision import product_type

_WARMUP_SHARE = 0.06
_CHECKPOINT_SECONDS = 30  # a shorter epoch is not worth saving
_SORTED_BATCHES = 16  # are put in order of length together, so that each needs little padding


@dataclass(frozen=True)
class Tuning:
    """How to fine-tune: Adam, a linear warm-up and decay, and gradients clipped to norm 1."""

    learning_rate: float
    batch: int
    epochs: int  # at most
    patience: int | None = None  # epochs without a better held-out score, before it stops
    mixed_precision: bool = False  # in the device's `product_type`


class Input(NamedTuple):
    ids: list[int]
    segments: list[int]  # token type ids, for the models that embed them


class Labelled(NamedTuple):
    inputs: Sequence[Input]
    labels: np.ndarray  # class numbers, or floats to regress on


class Classifier(nn.Module):
    """A copy of a model's body. The head reads a decoder's last token, or an encoder's mean."""

    def __init__(self, model: Any, outputs: int) -> None:
        super().__init__()
        config = model.config
        body = model.get_encoder() if config.is_encoder_decoder else model.base_model
        self.body = copy.deepcopy(body).float().requires_grad_(True).eval()
        if hasattr(self.body.config, "use_cache"):
            self.body.config.use_cache = False
        self.averages = config.is_encoder_decoder or is_masked(config)
        self.device = model.device
        with torch.no_grad():  # not hidden_size: OPT-350m, for one, projects its last states
            width = self.features([Input([0] * 8, [0] * 8)]).shape[1]
        self.head = nn.Linear(width, outputs, device=self.device)
        nn.init.normal_(self.head.weight, std=0.02)

    def features(self, inputs: Sequence[Input]) -> Tensor:
        batch = as_batch(inputs, self.body)
        states, mask = self.body(**batch)[0].float(), batch["attention_mask"]
        if self.averages:  # (rows, tokens, width) -> (rows, width)
            return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return states[torch.arange(len(states), device=self.device), mask.sum(1) - 1]

    def forward(self, inputs: Sequence[Input]) -> Tensor:
        features = self.features(inputs)
        with torch.autocast(self.device.type, enabled=False):  # bfloat16 would tie STS-B's scores
            return self.head(features)


class Tuned(NamedTuple):
    classifier: Classifier  # as it was after `epoch`
    epoch: int  # counted from 1
    curve: list[dict[str, float]]  # for each epoch: train loss, held out loss, held out score


def as_batch(inputs: Sequence[Input], model: Any) -> dict[str, Tensor]:
    """The model's keyword arguments. Padding goes on the right and is masked, so any id serves."""
    rows = {"input_ids": [row.ids for row in inputs]}
    rows["attention_mask"] = [[1] * len(row.ids) for row in inputs]
    if (getattr(model.config, "type_vocab_size", None) or 0) > 1:
        rows["token_type_ids"] = [row.segments for row in inputs]
    return {
        name: pad_sequence(list(map(torch.tensor, part)), batch_first=True).to(model.device)
        for name, part in rows.items()
    }


def load_body(name: str | Path, trust_remote_code: bool = False) -> tuple[Any, Any]:
    """A model from a folder or the Hub without whatever head it has, and its tokenizer."""
    return load_model(name, lambda *_: _AutoBody, trust_remote_code=trust_remote_code)


class _AutoBody:
    @staticmethod
    def from_pretrained(name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
        """A masked model is often saved without the pooler, whose output is not used here."""
        model, report = transformers.AutoModel.from_pretrained(name, **options)
        unused = {key for key in report["missing_keys"] if key.startswith("pooler.")}
        for key in unused:
            nn.init.zeros_(model.get_parameter(key))  # so that every load has one fingerprint
        return model, report | {"missing_keys": set(report["missing_keys"]) - unused}


def finetune(
    model: Any,
    outputs: int,
    train: Labelled,
    held_out: Labelled,
    judge: Callable[[np.ndarray, np.ndarray], float],
    tuning: Tuning,
    seed: int,
    checkpoint: Path | None = None,
) -> Tuned:
    """Train a copy of `model`, and keep the epoch that `judge(labels, predictions)` rates highest.

    `outputs` counts the classes, and 1 means regression. Only `held_out` is judged, and the
    lower loss on it settles a tie. The batches depend on the seed and the inputs alone.
    A stopped run goes on from the last long epoch, which the file `checkpoint` holds.
    """
    torch.manual_seed(seed)
    classifier = Classifier(model, outputs)
    classifier.head.bias.data.copy_(_best_guess(train.labels, outputs))
    steps = tuning.epochs * math.ceil(len(train.inputs) / tuning.batch)
    adam = torch.optim.Adam(classifier.parameters(), tuning.learning_rate, fused=True)
    rates = transformers.get_linear_schedule_with_warmup(adam, int(_WARMUP_SHARE * steps), steps)
    can_underflow = product_type(classifier.device, tuning.mixed_precision) is torch.float16
    scaler = torch.amp.GradScaler(classifier.device.type, enabled=can_underflow)
    parts: list[Any] = [classifier, adam, rates, scaler]
    curve: list[dict[str, float]] = []
    kept, best = 0, {}
    if checkpoint and can_resume(checkpoint):
        curve, kept, best, states = torch.load(checkpoint, "cpu", weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    while len(curve) < min(tuning.epochs, kept + (tuning.patience or tuning.epochs)):
        rng, total, started = np.random.default_rng([seed, len(curve)]), 0.0, time.monotonic()
        torch.manual_seed(rng.integers(2**32))
        for rows in _shuffled_batches(train.inputs, tuning.batch, rng):
            logits = _forward(classifier.train(), [train.inputs[row] for row in rows], tuning)
            loss = _loss(logits, train.labels[rows])
            scaler.scale(loss).backward()
            scaler.unscale_(adam)
            nn.utils.clip_grad_norm_(classifier.parameters(), 1.0)
            scaler.step(adam)
            scaler.update()
            rates.step()
            adam.zero_grad()
            total += loss.item() * len(rows) / len(train.inputs)
        logits = _logits(classifier, held_out.inputs, tuning)
        score, error = judge(held_out.labels, _decide(logits)), _loss(logits, held_out.labels)
        curve.append({"train loss": total, "held out loss": error.item(), "held out score": score})
        if max(curve, key=lambda x: (x["held out score"], -x["held out loss"])) is curve[-1]:
            best = {name: x.to("cpu", copy=True) for name, x in classifier.state_dict().items()}
            kept = len(curve)
        is_long = time.monotonic() - started > _CHECKPOINT_SECONDS
        if checkpoint and is_long and len(curve) < tuning.epochs:
            torch.save([curve, kept, best, [x.state_dict() for x in parts]], file := io.BytesIO())
            write_atomically(checkpoint, file.getvalue())
            deadline.check()
    classifier.load_state_dict(best)
    return Tuned(classifier, kept, curve)


def predict(classifier: Classifier, inputs: Sequence[Input], tuning: Tuning) -> np.ndarray:
    """The class or the number for each input."""
    return _decide(_logits(classifier, inputs, tuning))


def _shuffled_batches(
    inputs: Sequence[Input], size: int, rng: np.random.Generator
) -> list[list[int]]:
    pools = _parts(rng.permutation(len(inputs)).tolist(), _SORTED_BATCHES * size)
    batches = [rows for pool in pools for rows in _parts(_by_length(inputs, pool), size)]
    return [batches[index] for index in rng.permutation(len(batches))]


@torch.no_grad()
def _logits(classifier: Classifier, inputs: Sequence[Input], tuning: Tuning) -> Tensor:
    classifier.eval()
    logits = torch.empty(len(inputs), classifier.head.out_features)
    for rows in _parts(_by_length(inputs, range(len(inputs))), tuning.batch):
        logits[rows] = _forward(classifier, [inputs[row] for row in rows], tuning).cpu()
    return logits


def _forward(classifier: Classifier, inputs: Sequence[Input], tuning: Tuning) -> Tensor:
    dtype = product_type(classifier.device, tuning.mixed_precision)
    with torch.autocast(classifier.device.type, dtype, enabled=dtype is not torch.float32):
        logits = classifier(inputs)
    if not logits.isfinite().all():
        raise FloatingPointError(
            "fine-tuning diverged: the model's outputs hold NaN or inf. "
            f"Try a tuning_rate below {tuning.learning_rate:g}"
        )
    return logits


def _best_guess(labels: np.ndarray, outputs: int) -> Tensor:
    """The head starts from the labels' frequencies, which a short run would be slow to learn."""
    if outputs == 1:
        return torch.tensor([labels.mean()])
    counts = np.bincount(labels, minlength=outputs) + 1
    return torch.tensor(np.log(counts / counts.sum()))


def _loss(logits: Tensor, labels: np.ndarray) -> Tensor:
    targets = torch.as_tensor(labels, device=logits.device)
    if logits.shape[1] == 1:
        return functional.mse_loss(logits[:, 0], targets.float())
    return functional.cross_entropy(logits, targets.long())


def _decide(logits: Tensor) -> np.ndarray:
    return (logits[:, 0] if logits.shape[1] == 1 else logits.argmax(1)).numpy()


def _by_length(inputs: Sequence[Input], rows: Sequence[int]) -> list[int]:
    return sorted(rows, key=lambda row: len(inputs[row].ids))


def _parts(rows: list[int], size: int) -> list[list[int]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]
