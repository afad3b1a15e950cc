"""A preset's pretrained language models: trained once, and shared by every study."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from dyadlib.lab import tokens
from dyadlib.lab.arms import build_model, dyad_rate
from dyadlib.lab.checkpoints import discard, filling, seal, sealed_notes
from dyadlib.lab.corpus import babylm, count_words, describe_words, grammar_corpus
from dyadlib.lab.data import DataSource, DataUnavailable, fingerprint, real_or_sample
from dyadlib.lab.hub import DOWNLOAD_ADVICE, probe
from dyadlib.lab.own_corpus import own_corpus
from dyadlib.lab.results import Result
from dyadlib.lab.rivals import multiply_out
from dyadlib.lab.run import Run
from dyadlib.lab.team import ALONE, Team
from dyadlib.lab.trainer import check_device, check_launch, train, without_transformers_bars
from dyadlib.lab.training_plans import Job, Text, plan

STUDY, _VERSION = "pretraining", 1
_MANY_EPOCHS = 10


@dataclass(frozen=True)
class Pretrained:
    """A trained language model, as one study hands it to the next."""

    label: str  # names the model but not its seed, as in "OPT IT-4"
    architecture: str  # the label without the arm; it names the corpus too if there are several
    arm: str  # "dense", "IT-4", ...
    seed: int
    folder: Path  # the model and its tokenizer, for the Auto classes
    result: Result
    # How often each token id occurs in the training text: the unigram floor.
    token_counts: tuple[int, ...] = field(repr=False)


@dataclass(frozen=True)
class Tokenized:
    """A corpus as blocks of token ids, of shape (blocks, length)."""

    source: DataSource
    words: int
    tokenizer: PreTrainedTokenizerBase
    train: np.ndarray
    validation: np.ndarray
    counts: np.ndarray  # of each id in `train`
    validation_words: int


def pretrained_models(
    run: Run, only: str | None = None, need_weights: bool = True, team: Team = ALONE, **changes: Any
) -> list[Pretrained]:
    """Return the preset's models, and train those that the run's folder does not hold yet.

    `only` keeps the models whose name holds its words, as in "OPT-350m 10M". Without
    `need_weights`, a stored result is enough, and the model's folder may be gone. `changes` are
    the keywords of `plan`. Of a `team`, the leader calls this while the others `follow`.
    """
    jobs = plan(run.preset, only, **changes)
    check_launch(jobs[0].recipe, team)
    if not (run.results.folder / STUDY).is_dir():  # stored results need no GPU
        check_device(jobs[0].recipe, f"the {run.preset} preset")
    # All the text first, so that a missing corpus shows before hours of training.
    wanted = dict.fromkeys((job.text, job.recipe.length) for job in jobs)
    texts = {key: tokenize(run.preset, *key) for key in wanted}
    several_corpora = len({job.text.track for job in plan(run.preset)}) > 1
    models = []
    for job in jobs:
        text = texts[job.text, job.recipe.length]
        name = job.model
        if job.text.corpus:
            name += f" ({job.text.track})"
        elif several_corpora:
            name += f" ({describe_words(text.words)})"
        models.append(pretrain(run, replace(job, model=name), text, need_weights, team))
    return models


@contextmanager
def assisted_by(team: Team) -> Iterator[None]:
    """Let the leader train with the processes that `follow`, and release them at the end."""
    yield
    team.share(None)  # not after an error, which may have left them in the middle of a step


def follow(team: Team) -> None:
    """Help with each model that the leader has to train, until it releases the team."""
    while order := team.share():
        job, text, folder, title = order
        train_job(job, text, folder, title, team)


def tokenize(preset: str, text: Text, length: int) -> Tokenized:
    """Load a corpus, or its stand-in where the preset allows one, and cut it into blocks."""
    if text.corpus:
        corpus = own_corpus(text.corpus, text.validation_words)
    else:
        corpus = real_or_sample(
            preset,
            lambda: babylm(text.track, text.validation_words),
            lambda: grammar_corpus(text.sample_sentences),
        )
    if isinstance(text.tokenizer, int):
        tokenizer = tokens.train_tokenizer(corpus.train, text.tokenizer)
    else:
        tokenizer = _hub_tokenizer(text.tokenizer)
    blocks = tokens.pack(corpus.train, tokenizer, length)
    validation = tokens.pack(corpus.validation, tokenizer, length)
    counts = np.bincount(blocks.ravel(), minlength=len(tokenizer))
    words = count_words(corpus.validation)
    return Tokenized(corpus.source, corpus.words, tokenizer, blocks, validation, counts, words)


def pretrain(
    run: Run, job: Job, text: Tokenized, need_weights: bool = True, team: Team = ALONE
) -> Pretrained:
    """Train one model, unless the run's folder holds it. A killed job goes on where it was."""
    label = f"{job.model} {job.arm}"
    home = run.checkpoints / STUDY
    result = run.results.get_or_run(
        STUDY,
        _VERSION,
        job_settings(job, text),
        job.seed,
        [text.source],
        lambda key: _train_and_save(job, text, home / key, f"{label}, seed {job.seed}", team),
        reuse_if=lambda old: not need_weights or sealed_notes(home / old.key / "model") is not None,
    )
    if sealed_notes(home / result.key / "model") is not None:
        # Only now: a kill before the result was stored must still find its checkpoints.
        shutil.rmtree(home / result.key / "steps", ignore_errors=True)
    folder, counts = home / result.key / "model", tuple(text.counts.tolist())
    return Pretrained(label, job.model, job.arm, job.seed, folder, result, counts)


def job_settings(job: Job, text: Tokenized) -> dict[str, Any]:
    """All that decides a model's weights, but for its seed."""
    return {
        "model": job.model,
        "arm": job.arm,
        "architecture": job.architecture.settings(),
        "recipe": job.recipe,
        "tokens": fingerprint(text.train, text.validation),
    }


def train_job(
    job: Job, text: Tokenized, folder: Path, title: str, team: Team = ALONE
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Build and train the job's model, with its checkpoints under `folder`. Store no result."""
    names = ("bos_token_id", "eos_token_id", "pad_token_id")
    special_ids = {name: getattr(text.tokenizer, name) for name in names}
    torch.manual_seed(job.seed)
    model = build_model(job.architecture, job.arm, **special_ids)
    blocks, steps = (text.train, text.validation), folder / "steps"
    numbers = train(model, *blocks, job.recipe, job.seed, steps, title, team, dyad_rate(job.arm))
    return model, numbers


def _train_and_save(
    job: Job, text: Tokenized, folder: Path, title: str, team: Team
) -> dict[str, Any]:
    if numbers := sealed_notes(folder / "model"):  # only its result was lost
        return numbers
    discard(folder / "model")
    team.share((job, text, folder, title))
    with _minding_a_small_corpus(job, text, title):
        model, numbers = train_job(job, text, folder, title, team)
        _, loss = numbers["validation_curve"][-1]
        floor = tokens.unigram_loss(text.counts, text.validation)
        if loss >= floor:
            raise FloatingPointError(
                f"{title} diverged or stopped too soon: its validation loss is {loss:.3f}, where "
                f"token frequencies alone give {floor:.3f}. "
                "Try a lower learning_rate, or more steps"
            )
    numbers |= {
        "parameters": model.num_parameters(),
        "train_tokens": text.train.size,
        "validation_loss": loss,
        "unigram_loss": floor,
    }
    multiply_out(model)
    with filling(folder / "model"), without_transformers_bars():
        model.save_pretrained(folder / "model")
        text.tokenizer.save_pretrained(folder / "model")
        seal(folder / "model", numbers)
    return numbers


@contextmanager
def _minding_a_small_corpus(job: Job, text: Tokenized, title: str) -> Iterator[None]:
    """A model that learns its text by heart has the validation loss of one that diverges."""
    steps_an_epoch = len(text.train) / job.recipe.batch
    epochs = job.recipe.total_steps(len(text.train)) / steps_an_epoch
    if job.text.corpus is None or epochs <= _MANY_EPOCHS:
        yield
        return
    most_steps = max(1, int(_MANY_EPOCHS * steps_an_epoch))
    remedy = f"give it more text, or set steps to {most_steps:,} or fewer"
    print(f"{title} reads its corpus {epochs:,.0f} times, and may learn it by heart: {remedy}.")
    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError(
            f"{error}. Or it has overfitted, in {epochs:,.0f} passes over the corpus: {remedy}"
        ) from error


def _hub_tokenizer(name: str) -> PreTrainedTokenizerBase:
    refusal = probe(name, "model")
    try:
        return AutoTokenizer.from_pretrained(
            name, local_files_only=refusal is not None, trust_remote_code=False
        )
    except OSError as error:
        raise DataUnavailable(
            f"cannot load the tokenizer of {name}: {refusal or error}. {DOWNLOAD_ADVICE}"
        ) from error
