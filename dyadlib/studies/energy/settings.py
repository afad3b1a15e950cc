"""Which pretrained encoder each preset converts, and how it is fine-tuned."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dyadlib.lab.arms import DENSE
from dyadlib.lab.data import checked_model
from dyadlib.lab.finetuning import Tuning
from dyadlib.lab.glue.evaluation import Protocol
from dyadlib.lab.presets import resolve_preset

TOKENS = 128  # the length at which arXiv:2109.05472 counts
DISTILBERT, BERT_BASE = "distilbert/distilbert-base-uncased", "google-bert/bert-base-uncased"
SHALLOW = "shallow"  # dense, with the first half of its layers: about the FLOPs of n=8
DYAD_ARM = re.compile(r"(IT|OT|DT)-([2-9]|[1-5][0-9]|6[0-4])\b")
_ARMS = (DENSE, "IT-4", "IT-8")
_TITLES = {DISTILBERT: "DistilBERT", BERT_BASE: "BERT-Base"}


@dataclass(frozen=True)
class Settings:
    model: str | None  # a Hub id or a folder
    protocol: Protocol
    calibration_tokens: int = 15_000  # with their padding, about one of `convert`'s windows
    arms: tuple[str, ...] = _ARMS
    needs_gpu: bool = False
    trust_remote_code: bool = False

    @property
    def title(self) -> str:
        """The model's name, with no path, which would reach the tables."""
        return _TITLES.get(str(self.model)) or Path(str(self.model)).resolve().name


# The rates are within the range usual for BERT, and untuned.
PRESETS = {
    "smoke": Settings(None, Protocol(32, 8, 24, 48, Tuning(5e-5, batch=16, epochs=1)), 512),
    "quick": Settings(None, Protocol(256, 32, 200, 96, Tuning(5e-5, batch=16, epochs=1)), 4096),
    "cpu": Settings(
        DISTILBERT,
        Protocol(2400, 100, 1000, 96, Tuning(5e-5, batch=16, epochs=1, mixed_precision=True)),
        arms=(*_ARMS, SHALLOW),  # with no rival as cheap, DYAD could never be off the front
    ),
    "gpu": Settings(
        DISTILBERT,
        Protocol(10_000, 1000, None, 128, Tuning(5e-5, batch=32, epochs=3, mixed_precision=True)),
        needs_gpu=True,
    ),
    "paper": Settings(
        BERT_BASE, Protocol(None, 5000, None, 128, Tuning(3e-5, batch=32, epochs=3)), needs_gpu=True
    ),
}


def choose_settings(
    preset: str,
    model: str | Path | None = None,
    encoder_arms: str | Sequence[str] | None = None,
    trust_remote_code: bool = False,
) -> Settings:
    """A `model` takes the place of the preset's encoder, and stays as it is unless given arms."""
    settings = PRESETS[resolve_preset(preset)]
    if type(trust_remote_code) is not bool:
        raise ValueError("trust_remote_code must be True or False")
    if model is not None:
        settings = replace(settings, model=checked_model(model), arms=(DENSE,))
    if encoder_arms is not None:
        if settings.model is None:
            raise ValueError(f"the {preset} preset has no encoder: give encoder_arms a model")
        settings = replace(settings, arms=tuple(dict.fromkeys([DENSE, *_arms(encoder_arms)])))
    return replace(settings, trust_remote_code=trust_remote_code)


def checked_arm(word: Any) -> str:
    text = str(word)
    if text.lower() in (DENSE, SHALLOW):
        return text.lower()
    if not DYAD_ARM.fullmatch(text.upper()):
        raise ValueError(
            f"an arm is {DENSE}, {SHALLOW}, or IT, OT or DT with 2 to 64 blocks, as in IT-4: "
            f"not {word!r}"
        )
    return text.upper()


def _arms(arms: Any) -> list[str]:
    words = arms if isinstance(arms, list | tuple) else str(arms).replace(",", " ").split()
    return [checked_arm(word) for word in words]
