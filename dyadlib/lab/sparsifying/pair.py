"""A sparse model and its dense control, trained once into a run's folder."""

import copy
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from dyadlib.lab.checkpoints import fit_once, sealed_notes
from dyadlib.lab.data import fingerprint
from dyadlib.lab.files import locked, write_atomically
from dyadlib.lab.language_model import language_model_class
from dyadlib.lab.loading import load_model, save_model, usable_device, weights_fingerprint
from dyadlib.lab.precision import has_bfloat16
from dyadlib.lab.results import Result
from dyadlib.lab.run import Run
from dyadlib.lab.sparsifying.calibration import settle
from dyadlib.lab.sparsifying.constrained import train_sparse
from dyadlib.lab.sparsifying.control import CHECKS, check_count, train_control
from dyadlib.lab.sparsifying.recipes import Recipe, choose_recipe
from dyadlib.lab.sparsifying.speed import hastened
from dyadlib.lab.sparsifying.subject import Subject, load_subject
from dyadlib.lab.sparsifying.text import sampled_blocks, written_by
from dyadlib.models.gated_attention import gate_attention

CONTROL_STUDY, SPARSE_STUDY, VERSION = "sparse_control", "sparse_training", 2
_TEXT_SETTINGS = ("length", "text_blocks", "sampled_share", "seed")
_CONTROL_SETTINGS = ("control_steps", "rows", "candidates", "lora_rank", "learning_rate")


@dataclass(frozen=True)
class Pair:
    """The folders hold a model and its tokenizer, for `load_model`."""

    name: str
    sparse: Path
    control: Path
    results: tuple[Result, Result]  # the control's, then the sparse model's
    subject: Subject  # with the original model, its tokenizer and the text

    def __repr__(self) -> str:
        return f"Pair({self.name!r})"  # no path, since notebooks keep their outputs


def sparsified_pair(run: Run, model_name: str, **parameters: Any) -> Pair:
    """Train what the run's folder lacks, by the preset's recipe changed by `parameters`.

    The control is trained first. The sparse model starts from it and is distilled from it, so
    that what the text teaches cannot pay for closed gates.
    """
    recipe = choose_recipe(run.preset, model_name, **parameters)
    subject, device = load_subject(run.preset, model_name, recipe), usable_device(None)
    validation = subject.text.validation
    fit = cache(lambda: torch.cat([subject.text.fit, _sampled(run, subject, device)]))

    def fit_control(file: Path) -> tuple[Any, dict[str, Any]]:
        blocks, model = fit(), copy.deepcopy(subject.original).to(device)
        return model, train_control(model, blocks, validation, recipe, file)

    def fit_sparse(file: Path) -> tuple[Any, dict[str, Any]]:
        blocks, (dense, _) = fit(), load_model(_folder(run, control), language_model_class)
        is_rotary = dense.config.model_type not in ("gpt2", "opt")
        relative = is_rotary if recipe.relative is None else recipe.relative
        model = gate_attention(copy.deepcopy(dense), relative=relative)
        curves = train_sparse(model, dense, blocks, recipe, file)
        most_loss = control.numbers["validation_loss"] + recipe.margin
        settled = settle(model, validation, most_loss, recipe.bisections)
        notes = {"curves": curves, "settled": settled, "relative": relative}
        # With its control's numbers, which a control that is trained again overwrites.
        return model, notes | {"control": control.numbers}

    settings = control_settings(recipe) | {"start": subject.weights}
    control = _trained(run, subject, CONTROL_STUDY, settings, fit_control)
    # A control that was trained again on another machine has the same key, but other weights.
    settings = asdict(recipe) | {"start": control.numbers["weights"]}
    sparse = _trained(run, subject, SPARSE_STUDY, settings, fit_sparse, control)
    folders = _folder(run, sparse), _folder(run, control)
    return Pair(subject.name, *folders, (control, sparse), subject)


def control_settings(recipe: Recipe) -> dict[str, Any]:
    """Those that the control depends on, so that sparse models of other margins share it."""
    settings = {name: getattr(recipe, name) for name in (*_TEXT_SETTINGS, *_CONTROL_SETTINGS)}
    checks = check_count(recipe.control_steps)
    return settings if checks == CHECKS else settings | {"checks": checks}  # stored ones imply 4


def has_weights(run: Run, result: Result) -> bool:
    """Whether the run's folder holds the very model that a training result describes."""
    return sealed_notes(_folder(run, result)) == result.numbers


def _trained(
    run: Run,
    subject: Subject,
    study: str,
    settings: dict[str, Any],
    train: Callable[[Path], tuple[Any, dict[str, Any]]],
    *parents: Result,
) -> Result:
    def with_notes(file: Path) -> tuple[Any, dict[str, Any]]:
        model, notes = train(file)
        precision = "bfloat16" if has_bfloat16(model.device) else "float32"
        return model, notes | {"weights": weights_fingerprint(model), "precision": precision}

    def compute(key: str) -> dict[str, Any]:
        folder = run.checkpoints / study / key
        fit_once(folder, with_notes, lambda model, to: save_model(model, to, subject.tokenizer))
        return sealed_notes(folder) or {}

    return run.results.get_or_run(
        study,
        VERSION,
        {"model": subject.name, **settings},
        subject.recipe.seed,
        [subject.text.source("fit", "validation")],
        compute,
        builds_on=parents,
        reuse_if=partial(has_weights, run),
    )


def _folder(run: Run, result: Result) -> Path:
    return run.checkpoints / result.study / result.key


def _sampled(run: Run, subject: Subject, device: torch.device) -> Tensor:
    """The original model's own text, kept so that a resumed run trains on the same."""
    recipe = subject.recipe
    if not sampled_blocks(recipe):
        return subject.text.fit[:0]
    key = fingerprint(VERSION, subject.weights, [getattr(recipe, name) for name in _TEXT_SETTINGS])
    path = run.checkpoints / "sparse_text" / f"{key}.safetensors"
    with locked(path.with_suffix(".lock"), f"sparse_text/{key}"):
        try:
            return load(path.read_bytes())["blocks"]
        except FileNotFoundError:
            pass
        except (SafetensorError, KeyError):
            print(f"{path} is damaged, so its work is done again.", flush=True)
        with hastened(subject.original.to(device), sampled_blocks(recipe) * recipe.length):
            blocks = written_by(subject.original, subject.tokenizer, recipe)
        subject.original.cpu()
        write_atomically(path, save({"blocks": blocks}))
        return load(path.read_bytes())["blocks"]
