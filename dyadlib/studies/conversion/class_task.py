"""What a text classifier is fitted on and scored by. Labels are used only to score."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import torch

from dyadlib.lab import grammar
from dyadlib.lab.data import DataSource, fingerprint, load_dataset
from dyadlib.lab.own_files import Row, read_labelled
from dyadlib.lab.scoring import context_length
from dyadlib.models.fitting.batches import Batch, windows
from dyadlib.models.fitting.fit import WINDOW_TOKENS
from dyadlib.studies.conversion.settings import DISTILBERT, Budget, Settings

_STEP_ROWS = 16
_SORTED_ROWS = 8 * _STEP_ROWS  # are put in order of length, so that a batch needs little padding
_LEAST_TEXTS = 20


@dataclass(frozen=True, repr=False)
class ClassTask:
    kind = "classifier"

    tokenizer: Any
    budget: Budget
    most_tokens: int
    fit: Sequence[Row]
    held_out: Sequence[Row]
    fit_source: DataSource
    scored_sources: tuple[DataSource, ...]

    def calibration(self) -> list[Batch]:
        """At most one of `convert`'s windows, which count the padding too."""
        batches = self._batches(self.budget.calibration_tokens, seeds=iter([0]))
        return next(windows(batches, WINDOW_TOKENS))

    def distillation(self) -> tuple[Iterator[Batch], int]:
        """Batches that hold about the budget's tokens, padding aside, and how many there are."""
        steps = sum(1 for _ in self._batches(self.budget.distill_tokens, count(1)))
        return self._batches(self.budget.distill_tokens, count(1)), steps

    @torch.no_grad()
    def score(self, model: Any) -> dict[str, Any]:
        rows = _shuffled(self.held_out, 0)[: self.budget.scored]
        rows.sort(key=_length)
        right = []
        for part in _parts(rows, _STEP_ROWS):
            logits = model(**self._encode(part).to(model.device)).logits
            if not logits.isfinite().all():
                raise FloatingPointError("the model's logits hold NaN or inf")
            chosen = logits.argmax(1).tolist()
            right += [int(row.label == label) for row, label in zip(part, chosen, strict=True)]
        labels = [row.label for row in rows]
        return {"items": right, "majority": max(map(labels.count, set(labels))) / len(labels)}

    def timed_batch(self, rows: int, length: int) -> Batch:
        text = " ".join(row.text for row in islice(cycle(self.fit), length))
        ids = self.tokenizer(text, truncation=True, max_length=length, split_special_tokens=True)
        return {"input_ids": torch.tensor([ids["input_ids"][-length:]]).repeat(rows, 1)}

    def _batches(self, tokens: int, seeds: Iterator[int]) -> Iterator[Batch]:
        for seed in seeds:
            for group in _parts(_shuffled(self.fit, seed), _SORTED_ROWS):
                for part in _shuffled(
                    _parts(sorted(group, key=_length), _STEP_ROWS), seed + tokens
                ):
                    batch = dict(self._encode(part))
                    yield batch
                    tokens -= int(batch["attention_mask"].sum())
                    if tokens <= 0:
                        return

    def _encode(self, rows: Sequence[Row]) -> Any:
        return self.tokenizer(
            [row.text for row in rows],
            None if rows[0].pair is None else [row.pair for row in rows],
            truncation=True,
            max_length=self.most_tokens,
            padding=True,
            split_special_tokens=True,
            return_attention_mask=True,
            return_tensors="pt",
        )


def class_task(
    settings: Settings, name: str, model: Any, tokenizer: Any, is_toy: bool
) -> ClassTask:
    if tokenizer.pad_token is None or model.config.pad_token_id is None:
        raise ValueError(
            f"{name} cannot take batches: its tokenizer or config has no padding token"
        )
    if settings.data is not None:
        title = Path(settings.data).name
        fit, held_out = _split(title, read_labelled(settings.data, model.config.id2label))
    elif is_toy:
        title = "toy grammar"
        fit, held_out = _split(title, toy_rows())
    elif Path(name).name == Path(DISTILBERT).name:
        title, (fit, held_out) = "SST-2", _sst2()
    else:
        raise ValueError(f"{name} is a classifier: set data to a file of its texts and labels")
    return ClassTask(
        tokenizer,
        settings.classifier,
        min(max(settings.block, settings.length), context_length(model, tokenizer)),
        fit,
        held_out,
        DataSource(title, {"fit": len(fit)}, fingerprint([row[:2] for row in fit]), is_toy),
        (DataSource(title, {"held_out": len(held_out)}, fingerprint(held_out), is_toy),),
    )


def toy_rows() -> list[Row]:
    """Is the sentence grammatical?"""
    pairs = grammar.minimal_pairs(20, seed=0)
    sides = ("sentence_bad", "sentence_good")
    return [Row(pair[side], None, label) for pair in pairs for label, side in enumerate(sides)]


def _sst2() -> list[list[Row]]:
    """The test split has no labels, so the validation split is scored."""
    splits = load_dataset("nyu-mll/glue", "sst2")
    return [
        [Row(row["sentence"], None, row["label"]) for row in splits[split].to_list()]
        for split in ("train", "validation")
    ]


def _split(name: str, rows: list[Row]) -> tuple[list[Row], list[Row]]:
    """A random third is held out. Copies of one text stay on one side."""
    texts = sorted({row.text for row in rows})
    if len(texts) < _LEAST_TEXTS:
        raise ValueError(f"{name} has {len(texts)} different texts, and needs {_LEAST_TEXTS}")
    held = set(_shuffled(texts, 0)[: len(texts) // 3])
    return [r for r in rows if r.text not in held], [r for r in rows if r.text in held]


def _length(row: Row) -> int:
    return len(row.text) + len(row.pair or "")


def _shuffled(items: Sequence[Any], seed: int) -> list[Any]:
    return random.Random(seed).sample(items, len(items))


def _parts(items: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
