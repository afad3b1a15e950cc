"""Which models each preset makes sparse, and how. Two notebooks share these models."""

from dataclasses import asdict, dataclass, fields, replace
from functools import partial
from typing import Any

from dyadlib.lab.parameters import flag, number, whole

TOY = "toy language model"
GPT2, SMOLLM2, OLMO = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "allenai/OLMo-7B-hf"


@dataclass(frozen=True)
class Tuning:
    """All that the dense control depends on, so that sparse models of other margins share it."""

    control_steps: int = 400  # at most
    rows: int = 8  # blocks of text in a step
    length: int = 64  # tokens in a block
    text_blocks: int = 22_400  # to train on; the steps pass over them as often as they need
    sampled_share: float = 0.0  # of those blocks, written by the original model
    validation_blocks: int = 192
    candidates: int = 6144  # tokens of the vocabulary that a training step scores
    all_weights: bool = True  # else only the attention's projections, norms and biases train
    lora_rank: int = 0  # above 0: LoRA on those projections, with the norms and biases
    learning_rate: float = 6e-4  # Adam's peak, as a share of each tensor's root mean square
    seed: int = 0

    @property
    def labels(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Recipe(Tuning):
    steps: int = 1000
    margin: float = 0.045  # nats by which the loss may exceed the control's
    distillation: float = 1.0  # the weight of the KL divergence; cross-entropy has the rest
    relative: bool | None = None  # None: only with rotary positions, which defeat a gate's tilt
    start_weight: float = 0.05  # gates start closed on attention weights under about this
    calibration_tokens: int = 4096
    noise: float = 0.125
    temperature: float = 0.25
    bias_rate: float = 0.02
    multiplier: float = 1.0  # the penalty's first weight
    multiplier_rate: float = 0.02
    bisections: int = 3

    def tuning(self) -> Tuning:
        return Tuning(**{each.name: getattr(self, each.name) for each in fields(Tuning)})


_SMOKE = Recipe(4, 2, 16, 16, 0.25, 4, 128, steps=6, calibration_tokens=128, bisections=1)
_QUICK = Recipe(4, 4, 64, 64, 0.0, 12, 4096, steps=12, calibration_tokens=1024, bisections=1)
_GPU = Recipe(10_000, 32, 64, 200_000, 0.5, 256, 16_384, steps=10_000)
_PAPER = Recipe(40_000, 32, 64, 320_000, 0.5, 256, 2**20, steps=40_000, distillation=0.5)
# Adam's state for all weights would take `quick` past 3 GB, and OLMo past one GPU. SmolLM2's own
# writing holds the code that the corpus lacks, and that its Docstring task needs.
PRESETS = {
    "smoke": {TOY: _SMOKE},
    "quick": {"distilbert/distilgpt2": replace(_QUICK, start_weight=0.02, all_weights=False)},
    "cpu": {GPT2: Recipe(), SMOLLM2: Recipe(200, 8, 64, 9600, 0.125)},
    "gpu": {GPT2: _GPU, SMOLLM2: _GPU},
    "paper": {GPT2: _PAPER, OLMO: replace(_PAPER, lora_rank=64, relative=False)},
}
# More sparse versions of a preset's model, at a higher loss, to reach the paper's sparsity.
WIDER_MARGINS = {"smoke": {TOY: (0.2,)}, "cpu": {GPT2: (0.15,), SMOLLM2: (0.1,)}}
# For the models of 04_pretraining. Each is made sparse at each margin, where its preset has any.
_OWN = Recipe(400, 8, 64, 8000, learning_rate=0.005, steps=600)
OWN_RECIPES = {"smoke": _SMOKE, "quick": _OWN, "cpu": _OWN}
OWN_MARGINS = {"smoke": (0.045, 0.3), "cpu": (0.045, 0.15, 0.3)}
_CHECKS: dict[str, Any] = {
    "steps": partial(whole, most=10**6),
    "control_steps": partial(whole, most=10**6, least=0),
    "length": partial(whole, most=2048, least=8),
    "lora_rank": partial(whole, most=1024, least=0),
    "seed": partial(whole, most=10**6, least=0),
    "learning_rate": partial(number, most=1),
    "margin": partial(number, most=10),
    "distillation": partial(number, most=1, may_be_zero=True),
    "relative": flag,
}


def choose_recipe(preset: str, model: str, **parameters: Any) -> Recipe:
    """The preset's recipe for this model, or else for its first, under the parameters given."""
    given = {name: _CHECKS[name](name, x) for name, x in parameters.items() if x is not None}
    return replace(PRESETS[preset].get(model) or next(iter(PRESETS[preset].values())), **given)
