"""Which models each preset sparsifies, and how. docs/sparse-attention.md has the pilots."""

from dataclasses import dataclass, replace
from typing import Any

from dyadlib.lab.presets import resolve_preset

GPT2, DISTILGPT2 = "openai-community/gpt2", "distilbert/distilgpt2"
SMOLLM2, OLMO = "HuggingFaceTB/SmolLM2-135M", "allenai/OLMo-7B-hf"
TOY = "<toy language model>"


@dataclass(frozen=True)
class Recipe:
    steps: int
    control_steps: int  # at most
    rows: int = 4  # blocks of text in a step
    length: int = 128  # tokens in a block
    text_blocks: int = 4800  # to train on; the steps pass over them as often as they need
    sampled_share: float = 0.125  # of those blocks, written by the original model
    validation_blocks: int = 96
    candidates: int = 6144  # tokens of the vocabulary that a training step scores
    lora_rank: int = 0  # 0 trains the attention's weights themselves
    learning_rate: float = 6e-4  # Adam's peak, as a share of each tensor's root mean square
    seed: int = 0
    # The rest concerns the sparse model alone.
    margin: float = 0.045  # nats by which its loss may exceed the control's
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


_SMOKE = Recipe(6, 4, 2, 16, 16, 0.25, 4, 128, calibration_tokens=128, bisections=1)
_QUICK = Recipe(
    12, 4, 2, 128, 24, 0.0, 6, 4096, calibration_tokens=1024, start_weight=0.02, bisections=1
)
_PRESETS = {
    "smoke": ((TOY,), _SMOKE),
    "quick": ((DISTILGPT2,), _QUICK),
    "cpu": ((GPT2, SMOLLM2), Recipe(2400, 256)),
    "gpu": ((GPT2, SMOLLM2), Recipe(10_000, 10_000, 16, 128, 20_000, 0.5, 128, 16_384)),
    "paper": (
        (GPT2, OLMO),
        Recipe(40_000, 40_000, 16, 128, 160_000, 0.95, 128, 2**20, distillation=0.5),
    ),
}
# SmolLM2's steps are slower than GPT-2's, and Adam's state for OLMo would not fit on one GPU.
_BY_MODEL: dict[tuple[str, str], dict[str, Any]] = {
    ("cpu", SMOLLM2): {"steps": 1000, "text_blocks": 2000, "control_steps": 192},
    ("paper", OLMO): {"lora_rank": 64, "relative": False},
}
# Past these, a mistyped number would exhaust the memory or never finish.
_RANGES = {
    "steps": (1, 10**6),
    "control_steps": (0, 10**6),
    "length": (8, 2048),
    "lora_rank": (0, 1024),
    "seed": (0, 10**6),
    "learning_rate": (1e-6, 1.0),
    "margin": (0.001, 10.0),
    "distillation": (0.0, 1.0),
    "start_weight": (1e-6, 1.0),
    "noise": (0.0, 10.0),
    "temperature": (0.01, 10.0),
}


def preset_models(preset: str) -> tuple[str, ...]:
    return _PRESETS[resolve_preset(preset)][0]


def choose_recipe(preset: str, model: str, **parameters: Any) -> Recipe:
    """The preset's recipe for a model, changed by each parameter that is not None."""
    given = {name: value for name, value in parameters.items() if value is not None}
    for name in _RANGES.keys() & given.keys():
        (least, most), value = _RANGES[name], given[name]
        if type(value) not in (int, type(least)) or not least <= value <= most:
            kind = "whole number" if type(least) is int else "number"
            raise ValueError(f"{name} must be a {kind} from {least:,} to {most:,}, not {value!r}")
        given[name] = type(least)(value)
    if type(given.get("relative", True)) is not bool:
        raise ValueError(f"relative must be true or false, not {given['relative']!r}")
    return replace(
        _PRESETS[resolve_preset(preset)][1], **_BY_MODEL.get((preset, model), {}) | given
    )
