"""A causal or masked language model that scores sentences."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers

from dyadlib.lab import scoring
from dyadlib.lab.loading import load_model

_TASK_HEAD = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice)")


@dataclass(frozen=True)
class LanguageModel:
    model: Any
    tokenizer: Any
    is_masked: bool

    @property
    def method(self) -> str:
        return "pseudo-log-likelihood" if self.is_masked else "log-probability"

    def score(
        self, sentences: Sequence[str], batch_size: int | None = None, progress: bool = False
    ) -> np.ndarray:
        score = scoring.pseudo_log_likelihoods if self.is_masked else scoring.log_probabilities
        return score(
            self.model, self.tokenizer, sentences, batch_size=batch_size, progress=progress
        )


def load_language_model(
    name: str | Path,
    *,
    device: str | None = None,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> LanguageModel:
    """Load a causal or masked model from a folder or the Hub, on a GPU if there is one."""
    model, tokenizer = load_model(
        name, language_model_class, device=device, dtype=dtype, trust_remote_code=trust_remote_code
    )
    return LanguageModel(model, tokenizer, is_masked(model.config))


def is_masked(config: Any) -> bool:
    if "AutoModelForMaskedLM" in getattr(config, "auto_map", {}):
        has_masked_form = True
    else:
        has_masked_form = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    decodes = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return has_masked_form and not decodes


def check_plain_head(model: Any) -> None:
    """For instruments that apply the output embeddings themselves."""
    if getattr(model.config, "final_logit_softcapping", None):
        raise ValueError("it caps its logits (final_logit_softcapping), which is not supported")


def language_model_class(name: str, config: Any) -> Any:
    if config.is_encoder_decoder:
        raise ValueError(
            f"{name} is an encoder-decoder, which gives no probability to a sentence on its own"
        )
    # Tied embeddings would supply a head, but not the one that such a model was trained with.
    for architecture in config.architectures or ():
        if _TASK_HEAD.search(architecture):
            raise ValueError(f"{name} is a {architecture}: it has no trained language-model head")
    if is_masked(config):
        return transformers.AutoModelForMaskedLM
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not is_remote and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} is a {config.model_type} model, which is not a language model")
    return transformers.AutoModelForCausalLM
