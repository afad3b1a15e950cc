"""Loading a Hugging Face checkpoint to score sentences, or saying why it cannot."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.utils import logging

from dyadlib.lab import hub, scoring
from dyadlib.models.auto import register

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
    target = _usable_device(device)
    name, options = _locate(str(name))
    options["trust_remote_code"] = trust_remote_code  # always given, or transformers would prompt
    register()
    with _quietly():
        with _naming_failures(name, "config"):
            config = transformers.AutoConfig.from_pretrained(name, **options)
            is_masked = _is_masked(config)
        auto = _auto_class(name, config, is_masked)
        with _naming_failures(name, "weights", "are damaged or do not fit its config"):
            model, report = auto.from_pretrained(
                name, dtype=dtype, output_loading_info=True, **options
            )
        with _naming_failures(name, "tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name} is not a whole trained language model: its head or other weights would be "
            f"random, since it lacks {', '.join(missing[:3])}{', ...' if missing[3:] else ''}"
        )
    # With no files to read, transformers makes a tokenizer that holds only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError(f"{name} has no tokenizer: save one there with tokenizer.save_pretrained")
    return LanguageModel(model.to(target), tokenizer, is_masked)


def _usable_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use the device {name!r}: {_first_line(error)}") from error
    return device


def _locate(name: str) -> tuple[str, dict[str, Any]]:
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{path} has no config.json: name a save_pretrained folder")
        return str(path), {}
    if path.exists() or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise FileNotFoundError(f"{name} is neither a model's folder nor a Hub id")
    refusal = hub.probe(name, "model")
    if refusal and not hub.model_is_cached(name):
        raise FileNotFoundError(f"there is no folder {name}, and as a Hub model: {refusal}")
    return name, {"local_files_only": True} if refusal else {}


def _is_masked(config: Any) -> bool:
    if "AutoModelForMaskedLM" in getattr(config, "auto_map", {}):
        has_masked_form = True
    else:
        has_masked_form = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    decodes = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return has_masked_form and not decodes


def _auto_class(name: str, config: Any, is_masked: bool) -> Any:
    if config.is_encoder_decoder:
        raise ValueError(
            f"{name} is an encoder-decoder, which gives no probability to a sentence on its own"
        )
    # Tied embeddings would supply a head, but not the one that such a model was trained with.
    for architecture in config.architectures or ():
        if _TASK_HEAD.search(architecture):
            raise ValueError(f"{name} is a {architecture}: it has no trained language-model head")
    if is_masked:
        return transformers.AutoModelForMaskedLM
    is_remote = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if not is_remote and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} is a {config.model_type} model, which is not a language model")
    return transformers.AutoModelForCausalLM


@contextmanager
def _naming_failures(name: str, part: str, fault: str = "cannot be read") -> Iterator[None]:
    try:
        yield
    except OSError:  # these name their file already
        raise
    except Exception as error:  # a malformed file raises any type, down to a bare Exception
        if isinstance(error, ValueError) and "trust_remote_code" in str(error):
            raise ValueError(
                f"{name} needs its own Python code to load: read that code, "
                "and pass --trust-remote-code to run it"
            ) from error
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        if isinstance(error, ImportError):
            raise ValueError(f"{name} needs another package for its {part} ({cause})") from error
        raise ValueError(f"the {part} of {name} {fault} ({cause})") from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the loading report, whose findings that matter become errors here."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():  # a terminal keeps the bars of a long download
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars and not logging.is_progress_bar_enabled():
            logging.enable_progress_bar()


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
