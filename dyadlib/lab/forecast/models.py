"""The work of language models, from their sizes alone: building dozens would take a while."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dyadlib.lab import training
from dyadlib.lab.architectures import Architecture
from dyadlib.lab.arms import DENSE
from dyadlib.lab.forecast.work import Notebook, Work
from dyadlib.lab.own_corpus import CHARACTERS_A_WORD, NAME_START
from dyadlib.lab.results import Result
from dyadlib.lab.training_plans import Job, Text, plan

TOKENS_A_WORD = 1.4
PAIR_TOKENS = 18  # read for a minimal pair, whose sentences share their start
LAYER_SECONDS = 5e-4  # Python's time to call one layer's operators
_TRACK_WORDS = {"10M": 10**7, "100M": 10**8}
_KEPT_WIDTHS = 18  # what a layer keeps of a token for the backward pass, in model widths

# The presets' models from the Hub, as decoders of about their cost.
_DISTILBERT = Architecture("opt", 6, 768, 12, 30522, 512)
_HUB_MODELS = {
    "openai-community/gpt2": Architecture("opt", 12, 768, 12, 50257, 1024),
    "distilbert/distilgpt2": Architecture("opt", 6, 768, 12, 50257, 1024),
    "distilbert/distilbert-base-uncased": _DISTILBERT,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": _DISTILBERT,
    "google-bert/bert-base-uncased": replace(_DISTILBERT, layers=12),
    "HuggingFaceTB/SmolLM2-135M": Architecture("opt", 30, 576, 9, 49152, 8192),
}


def hub_model(notebook: Notebook, name: object) -> Architecture | None:
    """A preset's model. Any other is noted as left out, since its size would take a download."""
    if name and name not in _HUB_MODELS:
        notebook.left_out.add(str(name))
    return _HUB_MODELS.get(str(name))


def share(arm: str) -> float:
    """An arm's feed-forward weights over the dense ones. Every control has about half."""
    dyad = re.match(r"[IOD]T-(\d+)", arm)
    return 2 / int(dyad[1]) if dyad else 1 if arm == DENSE else 0.5


def parameters(model: Architecture, arm: str = DENSE) -> float:
    tables = 1 if model.family == "opt" else 2  # Pythia's head is not tied
    return _body_weights(model, arm) + tables * _head_weights(model)


def forward(
    model: Architecture, arm: str, rows: float, length: float, *, head: bool = True
) -> Work:
    """One call without gradients, in float32."""
    tokens, logits = rows * length, model.vocabulary * head
    attention = 2 * length * model.width * model.layers
    flops = 2 * tokens * (_body_weights(model, arm) + attention + head * _head_weights(model))
    floats = parameters(model, arm) + tokens * (_KEPT_WIDTHS * model.width + 2 * logits)
    return Work(flops, 4 * floats, model.layers * LAYER_SECONDS)


def training_step(
    model: Architecture, arm: str, rows: float, length: float, *, head: bool = True
) -> Work:
    """One step of Adam, which holds four floats a parameter."""
    kept = _KEPT_WIDTHS * model.width * model.layers + 3 * model.vocabulary * head
    floats = 4 * parameters(model, arm) + rows * length * kept
    return replace(forward(model, arm, rows, length, head=head) * 3, memory=4 * floats)


def calibration(model: Architecture, tokens: int, length: int) -> Work:
    """`convert`'s fit: the model is run up to each block, which then trains for some epochs."""
    passes = forward(model, DENSE, 1, length, head=False) * (10 + model.layers) * (tokens / length)
    examples = tokens * _KEPT_WIDTHS * model.width
    return replace(passes, memory=4 * (3 * parameters(model) + examples)) if tokens else Work()


def distillation(model: Architecture, tokens: int, length: int, *, head: bool = True) -> Work:
    teacher = forward(model, DENSE, 1, length, head=head)
    student = training_step(model, "IT-4", 1, length, head=head)
    return replace(teacher + student, memory=teacher.memory + student.memory) * (tokens / length)


def chosen_jobs(notebook: Notebook, **defaults: Any) -> list[Job]:
    """The models that the notebook's parameters choose."""
    given = notebook.given("only", "seeds", "steps", "learning_rate", "corpus")
    changes = {name: value for name, value in given.items() if value is not None}
    return plan(notebook.preset, **defaults | changes)


def pretraining(notebook: Notebook, jobs: Sequence[Job]) -> list[tuple[Job, Result | None]]:
    """Add the training of these models. Returns each with its result, if that is stored."""
    trained = [(job, _stored(notebook, job)) for job in jobs]
    for job, result in trained:
        recipe, shape = job.recipe, (job.architecture, job.arm, job.recipe.batch, job.recipe.length)
        steps = recipe.total_steps(int(_text_tokens(job.text) / recipe.length))
        batches = TOKENS_A_WORD * job.text.validation_words / (recipe.batch * recipe.length)
        validations = -(-steps // recipe.evaluate_every)
        notebook.add(
            training_step(*shape) * steps + forward(*shape) * (batches * validations),
            done=result,
            device="cuda" if recipe.use_gpu else "cpu",
            mixed=recipe.mixed_precision,
            shared_as=job,
        )
    return trained


def _stored(notebook: Notebook, job: Job) -> Result | None:
    settings = {"arm": job.arm, "architecture": job.architecture.settings(), "recipe": job.recipe}
    for result in notebook.find(training.STUDY, settings, seed=job.seed):
        tokens = result.numbers["train_tokens"]  # a result does not name its track
        track = min(_TRACK_WORDS, key=lambda each: abs(_track_tokens(each) - tokens))
        if f"({NAME_START}" in result.settings.get("model", ""):
            track = result.settings["model"].partition(" (")[2][:-1]
        if job.text.track == track:
            return result
    return None


def _text_tokens(text: Text) -> float:
    if text.corpus is None:
        return _track_tokens(text.track)
    files = filter(Path.is_file, [text.corpus, *text.corpus.rglob("*")])
    return TOKENS_A_WORD * sum(file.stat().st_size for file in files) / CHARACTERS_A_WORD


def _track_tokens(track: str) -> float:
    return TOKENS_A_WORD * _TRACK_WORDS[track]


def _body_weights(model: Architecture, arm: str) -> float:
    return model.layers * model.width**2 * (4 + 2 * model.expansion * share(arm))


def _head_weights(model: Architecture) -> int:
    return model.vocabulary * (model.embedding_width or model.width)
