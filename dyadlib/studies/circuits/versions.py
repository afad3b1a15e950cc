"""The versions of a preset's model: original, post-trained, and converted to DYAD."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dyadlib import convert
from dyadlib.lab.checkpoints import fit_once
from dyadlib.lab.circuit_curves import CONTROL, DYAD, DYAD_ON_TASKS, ORIGINAL, SPARSE, STUDY
from dyadlib.lab.data import DataSource, fingerprint
from dyadlib.lab.language_model import language_model_class
from dyadlib.lab.loading import load_model, save_model, usable_device
from dyadlib.lab.results import Result
from dyadlib.lab.run import Run
from dyadlib.lab.sparsifying import Pair
from dyadlib.lab.sparsifying.subject import Subject
from dyadlib.studies.circuits.prompts import encoder
from dyadlib.studies.circuits.tasks import Task

_BATCH_TOKENS = 1024
_MOST_PROMPTS_SHARE = 0.5  # of the calibration's tokens


@dataclass(frozen=True)
class Version:
    name: str
    identity: str  # of its weights, or of all that they follow from
    load: Callable[[], tuple[Any, Any]]  # a copy of the model that may be changed, and a tokenizer
    builds_on: Sequence[Result] = ()
    data: Sequence[DataSource] = ()
    notes: dict[str, Any] = field(default_factory=dict)
    saw_ranking: bool = False  # it was fitted on the ranking prompts, so they cannot test it


def original(subject: Subject) -> Version:
    return Version(ORIGINAL, subject.weights, partial(_copy, subject))


def trained(pair: Pair, version: str) -> Version:
    index = (CONTROL, SPARSE).index(version)
    folder, result = (pair.control, pair.sparse)[index], pair.results[index]
    notes = {}
    if version == SPARSE:
        notes["open_share"] = result.numbers["settled"]["share"]
        notes["control_weights"] = result.settings["start"]
    samples = [source for source in result.data if source.is_sample]
    load = partial(load_model, folder, language_model_class)
    return Version(version, result.numbers["weights"], load, [result], samples, notes)


def converted(run: Run, subject: Subject, count: int, tasks: Sequence[Task] = ()) -> Version:
    """Its MLPs as DYAD-IT with n=4, calibrated and not distilled. It is fitted only if loaded.

    The tasks' ranking prompts and their twins take the place of some of the `count` blocks of text.
    """
    blocks, text = subject.text.fit[:count], subject.text
    prompts = _ranking_rows(subject.tokenizer, tasks, int(_MOST_PROMPTS_SHARE * blocks.numel()))
    tokens = sum(each.numel() for each in prompts)
    blocks = blocks[: max(1, (blocks.numel() - tokens) // blocks.shape[1])]
    rows = {"fit": len(blocks)} | ({"prompts": sum(map(len, prompts))} if tasks else {})
    source = DataSource(text.name, rows, fingerprint(blocks, *prompts), text.is_sample)
    identity = fingerprint(subject.weights, source.fingerprint)
    folder = run.checkpoints / STUDY / f"dyad-{identity}"

    def fit(resume_from: Path) -> tuple[Any, dict[str, Any]]:
        model, _ = _copy(subject)
        batches = [
            {"input_ids": ids}
            for part in (blocks, *prompts)
            for ids in part.to(model.device).split(max(1, _BATCH_TOKENS // part.shape[1]))
        ]
        return convert(model, calibration=batches), {}

    def load() -> tuple[Any, Any]:
        fit_once(folder, fit, lambda model, to: save_model(model, to, subject.tokenizer))
        return load_model(folder, language_model_class)

    name = DYAD_ON_TASKS if tasks else DYAD
    return Version(name, identity, load, data=[source], saw_ranking=bool(tasks))


def _ranking_rows(tokenizer: Any, tasks: Sequence[Task], most_tokens: int) -> list[Tensor]:
    """A tensor for each length. Tasks share the tokens equally, but each gets one prompt."""
    encode = encoder(tokenizer)
    rows: list[tuple[int, ...]] = []
    for task in tasks:
        left = most_tokens // len(tasks)
        for index, prompt in enumerate(map(encode, task.ranking)):
            if (left := left - 2 * len(prompt.clean)) < 0 and index:
                break
            rows += [prompt.clean, prompt.corrupted]
    # In a reader's file, one row's twin may be another's clean prompt.
    scored = {encode(prompt).clean for task in tasks for prompt in task.scored}
    rows = [row for row in rows if row not in scored]
    return [torch.tensor(list(alike)) for _, alike in groupby(sorted(rows, key=len), len)]


def _copy(subject: Subject) -> tuple[Any, Any]:
    return copy.deepcopy(subject.original).to(usable_device(None)), subject.tokenizer
