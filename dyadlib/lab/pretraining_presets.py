"""Which language models each preset trains, on what text, and how."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dyadlib.lab.architectures import FAMILIES, PAPER_ARCHITECTURES, Architecture
from dyadlib.lab.arms import Arm, parse_arms
from dyadlib.lab.own_corpus import checked_corpus, corpus_name
from dyadlib.lab.parameters import ParameterError, number, one_of, seed_list, whole
from dyadlib.lab.presets import resolve_preset
from dyadlib.lab.training import Recipe

_HEAD_WIDTH = 32
_MOST_STEPS = 2_000_000  # past these limits, a mistyped number would never finish
_MOST_SIZES = {"depth": 128, "width": 8192, "ff_width": 65_536}


@dataclass(frozen=True)
class Text:
    """A corpus, and how it becomes tokens."""

    track: str  # of BabyLM, or the name of `corpus`
    validation_words: int
    tokenizer: int | str  # the size of a vocabulary to train, or a Hub id
    may_stand_in: bool = True  # whether open-english-10M may take the place of the 10M track
    sample_sentences: int = 20_000  # of the toy grammar, where the preset may use that
    training_words: int | None = None  # of the track; None: all
    corpus: Path | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Setup:
    """A row of the table of presets: one kind of model, and the arms that it gets."""

    model: str
    architecture: Architecture
    text: Text
    recipe: Recipe
    arms: str = "IT-4"
    seeds: int = 1
    layer_rates: dict[str, float] = field(default_factory=dict)  # by arm, as 04's search chose them
    by_default: bool = True  # else only when `only` names it


@dataclass(frozen=True)
class Plan:
    """One model to train."""

    model: str
    architecture: Architecture
    arm: Arm
    seed: int
    text: Text
    recipe: Recipe

    @property
    def name(self) -> str:
        return f"{self.model} {self.text.track} {self.arm.name}"


def _small(
    depth: int,
    width: int,
    vocabulary: int,
    text: Text,
    recipe: Recipe,
    share: float = 1,
    **first: Any,
) -> list[Setup]:
    """Every family at one size, with no dropout: these runs are too short to overfit.

    `first` goes to the first family, and the others train for `share` of its steps.
    """
    sizes = depth, width, 4 * width, width // _HEAD_WIDTH, vocabulary, 256
    default, *others = (Setup(x, Architecture(x, *sizes), text, recipe) for x in FAMILIES)
    shorter = replace(recipe, steps=round(share * (recipe.steps or 0)))
    rest = {"recipe": shorter, "seeds": first.get("seeds", 1), "by_default": False}
    return [replace(default, **first), *(replace(x, **rest) for x in others)]


_RATES = {"Muon": 0.01, "AdamW": 0.005}  # for an optimiser that is not the preset's own
_SMALL = Recipe("Muon", _RATES["Muon"], length=64, batch=32, evaluate_every=200, steps=1200)
_SMOKE = Recipe("Muon", 0.02, 32, 8, 20, steps=60, embedding_share=0.5, mixed_precision=False)

# The defaults of the authors' repository. How often to evaluate is our choice.
_PAPER = Recipe(
    "AdamW",
    learning_rate=1e-4,
    length=128,
    batch=32,
    evaluate_every=5000,
    epochs=20,
    warmup_steps=5000,
    decay_share=0,
    weight_decay=0.1,
    beta2=0.999,
    by_sentence=False,
    mixed_precision=False,
    use_gpu=True,
)
_PAPER_TEXT = Text("10M", 1_000_000, "facebook/opt-125m", may_stand_in=False)

PRESETS = {
    "smoke": _small(1, 32, 512, Text("10M", 0, 512, sample_sentences=1000), _SMOKE),
    "quick": _small(4, 128, 4096, Text("10M", 20_000, 4096), _SMALL),
    "cpu": _small(
        4,
        128,
        4096,
        Text("10M", 100_000, 4096),
        replace(_SMALL, batch=64, evaluate_every=370, steps=3700),
        share=1 / 3,
        arms="IT-4, OT-4, DT-4, IT-8, narrow, Monarch",
        seeds=3,
        layer_rates={"dense": 1.6, "IT-4": 1.3, "OT-4": 1.2, "DT-4": 1.3, "IT-8": 1.5}
        | {"narrow": 2.0, "Monarch": 1.6},
    ),
    "gpu": [
        Setup(
            "OPT-125m",
            PAPER_ARCHITECTURES["OPT-125m"],
            # A node with no network cannot fetch OPT's tokenizer.
            Text("10M", 200_000, PAPER_ARCHITECTURES["OPT-125m"].vocabulary),
            # The paper's warm-up would be a third of this run.
            replace(_PAPER, epochs=4, warmup_steps=1000, evaluate_every=2500, mixed_precision=True),
        )
    ],
    "paper": [
        Setup(
            model,
            architecture,
            replace(_PAPER_TEXT, track=track),
            _PAPER,
            "IT-4, OT-4, DT-4, IT-8" if (model, track) == ("OPT-125m", "10M") else "IT-4",
        )
        for track in ("10M", "100M")
        for model, architecture in PAPER_ARCHITECTURES.items()
    ],
}


def plan(
    preset: str,
    only: str | None = None,
    *,
    arms: Any = None,
    seeds: Any = None,
    corpus: str | Path | None = None,
    depth: int | None = None,
    width: int | None = None,
    ff_width: int | None = None,
    optimiser: str | None = None,
    learning_rate: float | None = None,
    tokens: int | None = None,
    steps: int | None = None,
) -> list[Plan]:
    """The preset's models, or those whose name holds every word of `only`.

    Each keyword that is not None replaces the preset's value.
    """
    words = set(str(only or "").lower().split())
    plans, every_name = [], []
    for setup in PRESETS[resolve_preset(preset)]:
        architecture = _resized(setup.architecture, depth=depth, width=width, ff_width=ff_width)
        recipe = _changed(setup.recipe, optimiser, learning_rate, tokens, steps)
        text = setup.text
        if corpus is not None:
            text = replace(text, corpus=(path := checked_corpus(corpus)), track=corpus_name(path))
        for seed in seed_list(setup.seeds if seeds is None else seeds):
            for arm in parse_arms(setup.arms if arms is None else arms):
                searched = setup.layer_rates.get(arm.name.partition("+")[0], 1)
                tuned = replace(arm, rate=arm.rate * searched)
                one = Plan(setup.model, architecture, tuned, seed, text, recipe)
                every_name.append(one.name)
                is_offered = setup.by_default or setup.model.lower() in words
                if is_offered and words <= set(one.name.lower().split()):
                    plans.append(one)
    if not plans:
        names = ", ".join(dict.fromkeys(every_name))
        raise ParameterError(f"only={only!r} matches no model of {preset}, which has {names}")
    # On the reader's corpus, plans that differed only in their track are one.
    return list({(one.name, one.seed): one for one in plans}.values())


def _resized(architecture: Architecture, **given: Any) -> Architecture:
    sizes: dict[str, Any] = {
        name: whole(name, size, _MOST_SIZES[name])
        for name, size in given.items()
        if size is not None
    }
    if "width" in sizes:
        head_width = architecture.width // architecture.heads
        if sizes["width"] % 16:
            raise ParameterError(f"width must be a multiple of 16, not {sizes['width']}")
        sizes["heads"] = sizes["width"] // (16 if sizes["width"] % head_width else head_width)
        sizes.setdefault("ff_width", 4 * sizes["width"])
    return replace(architecture, **sizes)


def _changed(recipe: Recipe, optimiser: Any, rate: Any, tokens: Any, steps: Any) -> Recipe:
    if (
        optimiser is not None
        and (name := one_of("optimiser", optimiser, _RATES)) != recipe.optimiser
    ):
        recipe = replace(recipe, optimiser=name, learning_rate=_RATES[name])
    if rate is not None:
        recipe = replace(recipe, learning_rate=number("learning_rate", rate))
    if tokens is not None:
        if steps is not None:
            raise ParameterError("tokens and steps both set the length of training: give one")
        a_step = recipe.batch * recipe.length
        steps = -(-whole("tokens", tokens, _MOST_STEPS * a_step) // a_step)
    if steps is not None:
        recipe = replace(recipe, steps=whole("steps", steps, _MOST_STEPS), epochs=None)
    return recipe
