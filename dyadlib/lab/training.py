"""Training a causal language model on the transformers Trainer."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dyadlib.lab.results import Result


@dataclass(frozen=True)
class Pretrained:
    """A trained language model, as one study hands it to the next."""

    label: str  # names the model but not its seed, as in "OPT IT-4"
    architecture: str  # the label without the arm; "OPT-125m (10M)" names its corpus too
    arm: str  # "dense", "IT-4", ...
    seed: int
    folder: Path  # the model and its tokenizer, for the Auto classes
    result: Result
    # How often each token id occurs in the training text: the unigram floor.
    token_counts: tuple[int, ...] = field(repr=False)
