"""Pretrained language models: trained once, as a job, and shared by every notebook."""

import copy
import random
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_model, save_model
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig

from dyadlib.lab import training_state
from dyadlib.lab.architectures import PAPER_ARCHITECTURES, build_model, ff_width_name
from dyadlib.lab.arms import Arm
from dyadlib.lab.checkpoints import discard, filling, seal, sealed_notes
from dyadlib.lab.corpus import Corpus, babylm, describe_words, grammar_corpus, ten_million_words
from dyadlib.lab.data import DataUnavailable, real_or_sample
from dyadlib.lab.deadline import OutOfTime
from dyadlib.lab.flops import count_flops
from dyadlib.lab.hub import DOWNLOAD_ADVICE, probe
from dyadlib.lab.keys import Key
from dyadlib.lab.loading import quietly
from dyadlib.lab.own_corpus import own_corpus
from dyadlib.lab.pretraining_presets import PRESETS, Plan, Text, plan
from dyadlib.lab.results import Result, Row, tidy
from dyadlib.lab.rivals import multiply_out
from dyadlib.lab.run import Run
from dyadlib.lab.team import ALONE, Team
from dyadlib.lab.tokens import Tokens, tokenize, unigram_loss
from dyadlib.lab.training import Learner, Recipe, train

STUDY = "pretraining"
_MANY_EPOCHS = 10
# Layers that no config describes are saved under a name that the Auto classes never load.
_OWN_LAYERS = "own_layers.safetensors"
_COUNTS = "token_counts.npy"


@dataclass(frozen=True)
class Pretrained:
    """A trained model. Give it to a job, whose key then covers all that made it."""

    result: Result
    arm: Arm = field(compare=False)
    config: PreTrainedConfig = field(compare=False, repr=False)
    recipe: Recipe = field(compare=False, repr=False)
    corpus: Corpus = field(compare=False, repr=False)
    folder: Path = field(compare=False, repr=False)  # the model and its tokenizer
    retrain: Callable[[], object] = field(compare=False, repr=False)

    @property
    def labels(self) -> dict[str, Any]:
        """Its model, arm, seed, sizes and recipe, which become columns of such a job's rows."""
        return self.result.settings

    @property
    def rows(self) -> pd.DataFrame:
        return tidy([self.result])

    def load(self) -> Any:
        """The model, in eval mode on the CPU. If its weights were deleted, it is trained again."""
        with quietly():
            if not (self._whole_folder() / _OWN_LAYERS).exists():
                return AutoModelForCausalLM.from_pretrained(self.folder)
            model = _untrained(self.config, self.arm, self.labels["seed"], self.tokenizer())
        load_model(model, self.folder / _OWN_LAYERS)
        return model.eval()

    def tokenizer(self) -> Any:
        folder = self._whole_folder()
        return AutoTokenizer.from_pretrained(folder, config=self.config, local_files_only=True)

    def token_counts(self) -> np.ndarray:
        """How often each token id occurs in the training text: the unigram floor."""
        return np.load(self._whole_folder() / _COUNTS)

    def _whole_folder(self) -> Path:
        if sealed_notes(self.folder) is None:
            self.retrain()
        return self.folder


def pretrained_models(run: Run, only: str | None = None, **changes: Any) -> list[Pretrained]:
    """The preset's models, trained unless the run's folder holds them. See `plan` for `changes`."""
    return list(pretrain_all(run, plan(run.preset, only, **changes)))


def pretrain_all(
    run: Run, plans: Sequence[Plan], team: Team = ALONE, study: str = STUDY
) -> Iterator[Pretrained]:
    if not (run.out / "results" / study).exists():  # else a CPU may reuse what a GPU trained
        for one in plans:
            one.recipe.device()
    # All the text first, so that a missing corpus shows before hours of training.
    texts = {text: load_text(run.preset, text) for text in {one.text for one in plans}}
    has_tracks = len({setup.text.track for setup in PRESETS[run.preset]}) > 1
    for one in plans:
        corpus, tokenizer = texts[one.text]
        notes = [one.text.track] if one.text.corpus else [describe_words(corpus.words)] * has_tracks
        if one.model in PAPER_ARCHITECTURES and isinstance(tokenizer, int):
            notes.append("own tokenizer")
        name = f"{one.model} ({', '.join(notes)})" if notes else one.model
        model = name, one.architecture.config(), one.arm, one.seed
        yield pretrain(run, *model, one.recipe, corpus, tokenizer, team, study)


def load_text(preset: str, text: Text) -> tuple[Corpus, Any]:
    """The corpus, or a sample where the preset allows one, and the tokenizer or its size."""
    if text.corpus:
        corpus = own_corpus(text.corpus, text.validation_words)
    else:
        real = ten_million_words if text.may_stand_in else partial(babylm, text.track)
        sample = partial(grammar_corpus, text.sample_sentences)
        sizes = text.validation_words, text.training_words
        corpus = real_or_sample(preset, partial(real, *sizes), sample)
    is_size = isinstance(text.tokenizer, int)
    return corpus, text.tokenizer if is_size else _hub_tokenizer(str(text.tokenizer))


def pretrain(
    run: Run,
    model: str,
    config: PreTrainedConfig,
    arm: Arm,
    seed: int,
    recipe: Recipe,
    corpus: Corpus,
    tokenizer: Any,
    team: Team = ALONE,
    study: str = STUDY,
) -> Pretrained:
    """Train a model of any stock config, unless the run's folder holds it. A killed job resumes.

    `model` is its name, and `tokenizer` is a tokenizer or the size of one to train.
    """
    team.check(recipe.batch)
    sizes = {"depth": config.num_hidden_layers, "width": config.hidden_size}
    sizes["ff_width"] = getattr(config, ff_width_name(config), None)
    text = corpus, tokenizer, recipe.length, recipe.by_sentence
    job, arguments = run.job(study)(_train), (model, config, sizes, arm, seed, recipe, text, team)
    result = job.result(*arguments)
    folder = job.folder(result.key)

    def retrain() -> None:
        job.rerun(*arguments)

    return Pretrained(result, arm, config, recipe, corpus, folder / "model", retrain)


@contextmanager
def assisted_by(team: Team) -> Iterator[None]:
    """Let the leader train with the processes that `follow`, and release them at the end."""
    yield
    team.share(None)  # not after an error, which may have left them in the middle of a step


def follow(team: Team) -> None:
    """Help with each model that the leader has to train, until it releases the team."""
    while order := team.share():
        with suppress(OutOfTime):  # which the leader reports
            _train_together(team, *order)


def _train(
    model: str,
    config: PreTrainedConfig,
    sizes: dict[str, Any],
    arm: Arm,
    seed: int,
    recipe: Recipe,
    text: tuple[Any, ...],
    team: Team,
    folder: Path,
) -> list[Row]:
    if notes := sealed_notes(folder / "model"):  # only its result was lost
        return notes["rows"]
    discard(folder / "model")
    recipe.device()  # so that a missing GPU shows before the text is tokenized
    tokens, title = _tokenized(text), f"{model} {arm.name}, seed {seed}"
    if len(tokens.tokenizer) > config.vocab_size:
        raise ValueError(f"the tokenizer has more tokens than {model}'s {config.vocab_size:,}")
    steps = recipe.total_steps(len(tokens.train))
    remedy = "Try a lower learning_rate, or more steps"
    if recipe.steps and (epochs := steps * recipe.batch / len(tokens.train)) > _MANY_EPOCHS:
        most = max(1, int(_MANY_EPOCHS * steps / epochs))
        remedy = f"Give it more text, or set steps to {most:,} or fewer"
        print(f"{title} reads its corpus {epochs:,.0f} times, and may learn it by heart. {remedy}.")

    order = team.share((config, arm, seed, recipe, tokens, folder / "steps", title))
    log = _train_together(team, *order)
    loss, floor = log["validation"][-1][1], unigram_loss(tokens.counts, tokens.validation)
    if loss >= floor:
        raise FloatingPointError(
            f"{title} diverged, overfitted or stopped too soon: its validation loss is {loss:.3f}, "
            f"where token frequencies alone give {floor:.3f}. {remedy}"
        )

    trained = _untrained(config, arm, seed, tokens.tokenizer)
    training_state.load_newest_weights(trained, folder / "steps")
    flops = count_flops(trained, recipe.length - 1, batch=recipe.batch, backward=True)
    a_step = recipe.batch * recipe.length
    values = {
        "validation loss": loss,
        "unigram loss": floor,
        "parameters": trained.num_parameters(),
        "tokens read": steps * a_step,
        "corpus tokens": tokens.train.size,
        "training FLOPs": steps * flops.nominal,
    }
    how = {"backends": ", ".join(log["backends"]), "launch": str(team)}
    rows = [{"metric": metric, "value": value, **how} for metric, value in values.items()]
    for split in ("training", "validation"):
        at, losses = map(list, zip(*log[split], strict=True))
        read = [step * a_step for step in at]
        rows.append({"metric": f"{split} curve", "step": at, "tokens": read, "value": losses})
    save_pretrained(trained, arm, tokens, folder / "model", rows)
    shutil.rmtree(folder / "steps")
    return rows


def _train_together(
    team: Team,
    config: PreTrainedConfig,
    arm: Arm,
    seed: int,
    recipe: Recipe,
    tokens: Tokens,
    folder: Path,
    title: str,
) -> dict[str, Any]:
    learner = Learner(_untrained(config, arm, seed, tokens.tokenizer), recipe, arm.rate, team)
    return train(learner, tokens, recipe, seed, folder, title, team)


def _untrained(config: PreTrainedConfig, arm: Arm, seed: int, tokenizer: Any) -> Any:
    config = copy.deepcopy(config)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(config, name, getattr(tokenizer, name))
    with _seeded(seed):
        return build_model(config, arm)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """NumPy and Python too: a mask that a layer draws and does not save must be drawn again."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed)
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


def save_pretrained(model: Any, arm: Arm, tokens: Tokens, folder: Path, rows: list[Row]) -> None:
    with filling(folder), quietly():
        tokens.tokenizer.save_pretrained(folder)
        np.save(folder / _COUNTS, tokens.counts)
        if not arm.is_stock:
            save_model(model, str(folder / _OWN_LAYERS))
        # A rival is also saved as the dense model of the same function, which any code loads.
        if arm.is_stock or arm.is_rival:
            multiply_out(model)
            model.save_pretrained(folder)
        seal(folder, {"rows": rows})


_last_tokens: dict[str, Tokens] = {}


def _tokenized(text: tuple[Any, ...]) -> Tokens:
    """The arms of a study share one text, which takes half a minute to tokenize."""
    if (key := str(Key(text, tokenize))) not in _last_tokens:
        _last_tokens.clear()
        _last_tokens[key] = tokenize(*text)
    return _last_tokens[key]


def _hub_tokenizer(name: str) -> Any:
    refusal = probe(name, "model")
    try:
        return AutoTokenizer.from_pretrained(
            name, local_files_only=refusal is not None, trust_remote_code=False
        )
    except OSError as error:
        raise DataUnavailable(
            f"cannot load the tokenizer of {name}: {refusal or error}. {DOWNLOAD_ADVICE}"
        ) from error
