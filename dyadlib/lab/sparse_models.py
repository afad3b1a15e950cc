"""A dense model with its text, and the jobs that make its control and its sparse version."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from transformers import DynamicCache

from dyadlib.lab import data
from dyadlib.lab.checkpoints import discard, seal, sealed_notes
from dyadlib.lab.corpus import (
    PASSAGE_LINES,
    Corpus,
    grammar_corpus,
    sample_passages,
    ten_million_words,
)
from dyadlib.lab.data import DataSource, DataUnavailable, fingerprint, real_or_sample
from dyadlib.lab.fast_layers import hasten
from dyadlib.lab.files import write_atomically
from dyadlib.lab.keys import Key
from dyadlib.lab.language_model import check_plain_head
from dyadlib.lab.loading import CACHE
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.precision import has_bfloat16
from dyadlib.lab.pretraining import Pretrained, pretrain_all
from dyadlib.lab.pretraining_presets import plan
from dyadlib.lab.progress import progress_bar
from dyadlib.lab.results import Row
from dyadlib.lab.run import Run
from dyadlib.lab.sparse_gates import settle
from dyadlib.lab.sparse_presets import OWN_RECIPES, PRESETS, TOY, Recipe, Tuning
from dyadlib.lab.sparse_training import train_control, train_sparse
from dyadlib.lab.text_blocks import token_blocks
from dyadlib.lab.toy_model import toy_gpt2
from dyadlib.lab.versions import Version, checkpoint, read_language_model
from dyadlib.models.gated_attention.pretrained import check_gateable, gate_attention

_HELD_OUT_WORDS = 200_000


@dataclass(frozen=True)
class Subject:
    """A model to make sparse, and its text as (blocks, length) token ids."""

    original: Version
    source: DataSource
    fit: Tensor  # without the blocks that the model will write
    validation: Tensor
    test: Tensor


def toy(positions: int) -> Version:
    version = Version.of(*toy_gpt2(positions), model=TOY, arm="original")
    origin = DataSource("a random model", {}, version.origin, True)
    return replace(version, origin=origin, read=read_language_model)


def load_subject(preset: str, name: str, tuning: Tuning) -> Subject:
    """At `smoke`, and at `quick` for what is out of reach, a toy model or text stands in."""

    def real_model() -> Version:
        if not data.model_reachable(name):
            raise DataUnavailable(f"cannot reach {name} on the Hub")
        return checkpoint(name, _check)

    if name in PRESETS[preset]:
        original = real_or_sample(preset, real_model, lambda: toy(max(512, tuning.length)))
    else:
        original = checkpoint(name, _check)
    real = partial(ten_million_words, _HELD_OUT_WORDS, tuning.text_blocks * tuning.length)
    sample = partial(grammar_corpus, 1000)
    is_toy = original.labels["model"] == TOY
    return _subject(original, sample() if is_toy else real_or_sample(preset, real, sample), tuning)


def own_subjects(run: Run) -> Iterator[tuple[Subject, Recipe]]:
    """The dense and IT-4 models of 04_pretraining, trained here if need be, and their recipes."""
    if run.preset not in OWN_RECIPES:  # at once, and not when the first model is reached
        raise ParameterError(f"preset must be {' or '.join(OWN_RECIPES)} for our own sparse models")
    models = pretrain_all(run, plan(run.preset, arms="IT-4"))
    return (_own_subject(model, OWN_RECIPES[run.preset]) for model in models)


def _own_subject(model: Pretrained, recipe: Recipe) -> tuple[Subject, Recipe]:
    """Its text is its own corpus, now read as running text."""

    @cache
    def tokenizer() -> Any:  # the model has read a BOS before every sentence
        own = model.tokenizer()
        own.add_bos_token = True
        return own

    about = {"model": "{model} {arm}".format(**model.labels), "arm": "original"}
    known = about | {"layers": model.arm.name, "seed": model.labels["seed"]}, model.result
    positions = model.config.max_position_embeddings
    original = Version(*known, positions, tokenizer, model.load, read=read_language_model)
    return _subject(original, model.corpus, recipe), replace(recipe, seed=model.labels["seed"])


def _check(model: Any) -> None:
    check_gateable(model)
    check_plain_head(model)


def _subject(original: Version, corpus: Corpus, tuning: Tuning) -> Subject:
    if tuning.length > original.positions:
        title = original.labels["model"]
        raise ParameterError(f"length must be at most {original.positions:,} for {title}")

    def blocks(lines: list[str]) -> Tensor:
        ids = token_blocks(" ".join(lines), original.tokenizer(), tuning.length)
        return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))]

    wanted = tuning.text_blocks - int(tuning.text_blocks * tuning.sampled_share)
    fit = blocks(sample_passages(corpus.train, wanted * tuning.length))[:wanted]
    # Passages go to the two halves in turns, since BabyLM is sorted by source.
    dealt = [(n // PASSAGE_LINES % 2, line) for n, line in enumerate(corpus.validation)]
    validation, test = (blocks([line for half, line in dealt if half == k]) for k in (0, 1))
    if not (len(fit) and len(validation) and len(test)):
        raise ParameterError(f"length is too great: {corpus.source.name} has too few such blocks")
    used = {"fit": fit, "validation": validation[: tuning.validation_blocks]}
    rows = {split: len(ids) for split, ids in used.items()}
    name, is_sample = corpus.source.name.rpartition(", ")[0], corpus.source.is_sample
    source = DataSource(name, rows, fingerprint(*used.values()), is_sample)
    return Subject(original, source, fit, used["validation"], test)


def control_of(run: Run, subject: Subject, recipe: Recipe) -> Version:
    """The dense model, fine-tuned unless the run's folder holds it. A killed job resumes."""
    given = {"subject": subject, "tuning": recipe.tuning()}
    return subject.original.fitted(run, "sparse_control", "control", _fine_tune, **given)


def sparse_of(run: Run, control: Version, subject: Subject, recipe: Recipe) -> Version:
    """It learns from the control, so that what the text teaches cannot pay for closed gates."""
    return control.fitted(run, "sparse_training", "sparse", _gate, subject=subject, recipe=recipe)


def _fine_tune(start: Version, file: Path, subject: Subject, tuning: Tuning) -> Any:
    text, model = _text(subject, tuning, file.parents[1]), hasten(start.load())
    rows = train_control(model, text, subject.validation, tuning, file)
    return model, [row | {"arm": "control"} for row in (*rows, _precision(model))]


def _gate(start: Version, file: Path, subject: Subject, recipe: Recipe) -> Any:
    text, control = _text(subject, recipe, file.parents[1]), hasten(start.load())
    is_rotary = control.config.model_type not in ("gpt2", "opt")
    relative = is_rotary if recipe.relative is None else recipe.relative
    model = hasten(gate_attention(start.load(), relative=relative))
    curves = train_sparse(model, control, text, recipe, file)
    (loss,) = (row["value"] for row in start.origin.rows if row["metric"] == "validation loss")
    settled = settle(model, subject.validation, loss + recipe.margin, recipe.bisections)
    rows = [{"metric": x, "value": y} for x, y in (settled | {"relative": relative}).items()]
    return model, [*start.origin.rows, curves, *rows, _precision(model)]


def _precision(model: Any) -> Row:
    return {"metric": "precision", "text": "bfloat16" if has_bfloat16(model.device) else "float32"}


def _text(subject: Subject, tuning: Tuning, checkpoints: Path) -> Tensor:
    """With the original's own writing, which is kept so that every run trains on the same."""
    if not (count := int(tuning.text_blocks * tuning.sampled_share)):
        return subject.fit
    order = subject.original, count, tuning.length, tuning.seed
    file = checkpoints / "sparse_text" / str(Key(written_by, order)) / "blocks.safetensors"
    if sealed_notes(file.parent) is None:
        discard(file.parent)
        write_atomically(file, save({"blocks": written_by(*order)}))
        seal(file.parent, {})
    return torch.cat([subject.fit, load_file(file)["blocks"]])


@torch.no_grad()
def written_by(version: Version, count: int, length: int, seed: int) -> Tensor:
    """Blocks drawn from a model's own distribution, which stand in for its training corpus."""
    model, tokenizer = hasten(version.load()), version.tokenizer()
    generator = torch.Generator(model.device).manual_seed(seed)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    blocks = torch.full((count, length), start, device=model.device)
    with progress_bar("sampled text", -(-count // 64) * (length - 1)) as bar:
        for ids in blocks.split(64):
            cache = DynamicCache(config=model.config)
            for at in range(1, length):
                logits = model(ids[:, at - 1 : at], use_cache=True, **{CACHE: cache}).logits
                totals = logits[:, -1].softmax(-1).cumsum(-1)
                # torch.multinomial would draw a number for every token of the vocabulary.
                draws = torch.rand(len(ids), 1, generator=generator, device=model.device)
                ids[:, at] = torch.searchsorted(totals, draws * totals[:, -1:])[:, 0]
                if at == 1:  # the real text holds no code, which a model would be free to forget
                    ids[3::4, 1] = tokenizer("def", add_special_tokens=False).input_ids[0]
                bar.update()
    return blocks.cpu()
