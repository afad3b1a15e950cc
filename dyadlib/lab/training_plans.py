"""Which language models each preset trains, on what text, and how."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dyadlib.lab.architectures import PAPER_ARCHITECTURES, Architecture
from dyadlib.lab.arms import DENSE, NARROW, STRUCTURED
from dyadlib.lab.own_corpus import checked_corpus, corpus_name
from dyadlib.lab.presets import resolve_preset
from dyadlib.lab.trainer import Recipe

_PAIR = (DENSE, "IT-4")
_VARIANTS = ("OT-4", "DT-4", "IT-8")
_CONTROLS = (NARROW, *STRUCTURED)
_SCALED = ("IT-4+init", "IT-4+rate")
# Past these, a mistyped number would exhaust the memory or never finish.
_LIMITS = {"seeds": 100, "steps": 2_000_000}


@dataclass(frozen=True)
class Text:
    """A BabyLM track or the reader's corpus, and how it becomes tokens."""

    track: str  # or the name of `corpus`
    validation_words: int
    tokenizer: int | str  # the size of a vocabulary to train, or a Hub id
    sample_sentences: int = 20_000  # of the stand-in grammar, where the preset may use it
    corpus: Path | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Job:
    """One model to train."""

    model: str
    architecture: Architecture
    arm: str
    seed: int
    text: Text
    recipe: Recipe

    @property
    def name(self) -> str:
        return f"{self.model} {self.text.track} {self.arm}"


def plan(
    preset: str,
    only: str | None = None,
    *,
    seeds: int | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    corpus: str | Path | None = None,
) -> list[Job]:
    """Return the preset's jobs, or those whose name holds every word of `only`.

    Each keyword that is not None replaces the preset's value. `seeds` is a count.
    """
    _check(seeds, steps, learning_rate)
    jobs = _select(resolve_preset(preset), only)
    if seeds is not None:
        jobs = [replace(job, seed=seed) for seed in range(seeds) for job in jobs if job.seed == 0]
    if corpus is not None:
        jobs = _on_corpus(jobs, checked_corpus(corpus))
    return [replace(job, recipe=_changed(job.recipe, steps, learning_rate)) for job in jobs]


def _on_corpus(jobs: Sequence[Job], path: Path) -> list[Job]:
    """Jobs that differed only in their track become one."""
    moved = (
        replace(job, text=replace(job.text, track=corpus_name(path), corpus=path)) for job in jobs
    )
    return list({(job.name, job.seed): job for job in moved}.values())


def _check(seeds: Any, steps: Any, learning_rate: Any) -> None:
    for name, count in {"seeds": seeds, "steps": steps}.items():
        if count is not None and not (type(count) is int and 1 <= count <= _LIMITS[name]):
            raise ValueError(
                f"{name} must be a whole number from 1 to {_LIMITS[name]:,}, not {count!r}"
            )
    is_number = isinstance(learning_rate, int | float) and not isinstance(learning_rate, bool)
    if learning_rate is not None and not (is_number and 0 < learning_rate < math.inf):
        raise ValueError(f"learning_rate must be a positive number, not {learning_rate!r}")


def _changed(recipe: Recipe, steps: int | None, learning_rate: float | None) -> Recipe:
    if steps is not None and steps != recipe.steps:
        warmup = min(recipe.warmup_steps, steps // 10)
        recipe = replace(recipe, steps=steps, epochs=None, warmup_steps=warmup)
    return replace(recipe, learning_rate=float(learning_rate or recipe.learning_rate))


def _select(preset: str, only: str | None) -> list[Job]:
    jobs = _PLANS[preset]
    words = set(str(only or "").lower().split())
    chosen = [job for job in jobs if words <= set(job.name.lower().split())]
    if not chosen:
        names = ", ".join(dict.fromkeys(job.name for job in jobs))
        raise ValueError(
            f"only={only!r} matches no model of the {preset} preset, which has {names}"
        )
    return chosen


def _jobs(
    models: Mapping[str, Architecture],
    arms: Sequence[str],
    text: Text,
    recipe: Recipe,
    seeds: Sequence[int] = (0,),
) -> list[Job]:
    return [
        Job(name, architecture, arm, seed, text, recipe)
        for seed in seeds
        for name, architecture in models.items()
        for arm in arms
    ]


def _small(layers: int, width: int, vocabulary: int) -> dict[str, Architecture]:
    """Both families at one size, with no dropout: these runs are too short to overfit."""
    opt = Architecture("opt", layers, width, width // 32, vocabulary, positions=256)
    return {"OPT": opt, "Pythia": replace(opt, family="pythia")}


def _smoke() -> list[Job]:
    text = Text("10M", validation_words=0, tokenizer=512, sample_sentences=1000)
    recipe = Recipe(
        length=32,
        batch=8,
        learning_rate=1e-2,
        warmup_steps=4,
        schedule="linear",
        log_every=5,
        evaluate_every=20,
        steps=60,
        beta2=0.95,
    )
    return _jobs(_small(1, 32, 512), _PAIR, text, recipe)


def _quick() -> list[Job]:
    recipe = Recipe(
        length=64,
        batch=16,
        learning_rate=3e-3,
        warmup_steps=50,
        schedule="linear",
        log_every=20,
        evaluate_every=100,
        steps=500,
        beta2=0.95,
    )
    return _jobs(_small(2, 128, 2048), _PAIR, Text("10M", 20_000, tokenizer=2048), recipe)


# What the recorded search chose, as a test checks.
_SEARCHED_RATES: dict[tuple[str, str], float] = {
    ("OPT", DENSE): 4e-3,
    ("OPT", "IT-4"): 2e-3,
    ("OPT", "OT-4"): 2e-3,
    ("OPT", "DT-4"): 2e-3,
    ("OPT", "IT-8"): 8e-3,
    ("OPT", NARROW): 2e-3,
    ("OPT", "low-rank"): 2e-3,
    ("OPT", "Monarch"): 4e-3,
    ("OPT", "block-diagonal"): 2e-3,
    ("OPT", "IT-4+init"): 2e-3,
    ("OPT", "IT-4+rate"): 4e-3,
    ("Pythia", DENSE): 4e-3,
    ("Pythia", "IT-4"): 4e-3,
}


def _cpu() -> list[Job]:
    models, text = _small(2, 128, 4096), Text("10M", 100_000, tokenizer=4096)
    recipe = Recipe(
        length=128,
        batch=8,
        learning_rate=2e-3,
        warmup_steps=200,
        schedule="linear",
        log_every=85,
        evaluate_every=1020,
        steps=5100,
        beta2=0.95,
    )
    seeds = (0, 1, 2)
    jobs = [
        *_jobs(models, _PAIR, text, recipe, seeds),
        *_jobs({"OPT": models["OPT"]}, (*_VARIANTS, *_CONTROLS, *_SCALED), text, recipe, seeds),
    ]
    return [
        replace(job, recipe=_changed(recipe, None, _SEARCHED_RATES[job.model, job.arm]))
        for job in jobs
    ]


_PAPER_MODELS = {
    name: PAPER_ARCHITECTURES[name.lower()] for name in ("OPT-125m", "OPT-350m", "Pythia-160m")
}
_OPT_125M = {"OPT-125m": _PAPER_MODELS["OPT-125m"]}
_PAPER_TEXT = Text("10M", 1_000_000, tokenizer="facebook/opt-125m")
# The defaults of the authors' repository. How often to log and evaluate is our choice.
_PAPER_RECIPE = Recipe(
    length=128,
    batch=32,
    learning_rate=1e-4,
    warmup_steps=5000,
    schedule="constant_with_warmup",
    log_every=500,
    evaluate_every=5000,
    epochs=20,
    weight_decay=0.1,
    use_gpu=True,
)


def _gpu() -> list[Job]:
    recipe = replace(
        _PAPER_RECIPE,
        epochs=4,
        warmup_steps=1000,  # the paper's 5,000 would be a third of this run
        log_every=100,
        evaluate_every=1000,
        mixed_precision=True,
    )
    return _jobs(_OPT_125M, _PAIR, replace(_PAPER_TEXT, validation_words=200_000), recipe)


def _paper() -> list[Job]:
    return [
        *_jobs(_PAPER_MODELS, _PAIR, _PAPER_TEXT, _PAPER_RECIPE),
        *_jobs(_OPT_125M, _VARIANTS, _PAPER_TEXT, _PAPER_RECIPE),
        *_jobs(_PAPER_MODELS, _PAIR, replace(_PAPER_TEXT, track="100M"), _PAPER_RECIPE),
    ]


_PLANS = {"smoke": _smoke(), "quick": _quick(), "cpu": _cpu(), "gpu": _gpu(), "paper": _paper()}
