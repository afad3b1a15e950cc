"""Loading a Hugging Face checkpoint whole, or saying why it cannot be."""

import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import logging

from dyadlib.lab import hub
from dyadlib.models.auto import register

# The name of a model's argument and output. Older releases ignore `cache=` without a word.
CACHE = "cache" if hasattr(CausalLMOutputWithPast, "cache") else "past_key_values"
_TRUST = "pass --trust-remote-code to run it (trust_remote_code, in a notebook that has it)"


def load_model(
    name: str | Path,
    auto_class: Callable[[str, Any], Any],
    *,
    device: str | None = None,
    dtype: str = "float32",
    trust_remote_code: bool = False,
) -> tuple[Any, Any]:
    """A trained model from a folder or the Hub, on a GPU if there is one, and its tokenizer.

    `auto_class(name, config)` chooses the class that loads it, or raises if none should.
    """
    if type(trust_remote_code) is not bool:  # "no" would count as true
        raise ValueError(f"trust_remote_code must be True or False, not {trust_remote_code!r}")
    target = usable_device(device)
    name, options = _locate(str(name))
    options["trust_remote_code"] = trust_remote_code  # always given, or transformers would prompt
    register()
    with quietly():
        with _naming_failures(name, "config"):
            config = transformers.AutoConfig.from_pretrained(name, **options)
        if not trust_remote_code:
            _refuse_hub_kernels(name, config)
        auto = auto_class(name, config)
        with _naming_failures(name, "weights", "are damaged or do not fit its config"):
            model, report = auto.from_pretrained(
                name, dtype=dtype, output_loading_info=True, weights_only=True, **options
            )
        with _naming_failures(name, "tokenizer"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"{name} is not a whole trained model: its head or other weights would be "
            f"random, since it lacks {', '.join(missing[:3])}{', ...' if missing[3:] else ''}"
        )
    # With no files to read, transformers makes a tokenizer that holds only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)) + 1:
        raise ValueError(f"{name} has no tokenizer: save one there with tokenizer.save_pretrained")
    return model.to(target), tokenizer


def save_model(model: Any, folder: Path, tokenizer: Any) -> None:
    """Write a folder that `load_model` reads."""
    with quietly():
        model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def usable_device(name: str | None) -> torch.device:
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
        raise FileNotFoundError(
            f"there is no folder {name}, and as a Hub model: {refusal}. {hub.DOWNLOAD_ADVICE}"
        )
    return name, {"local_files_only": True} if refusal else {}


def _refuse_hub_kernels(name: str, config: Any) -> None:
    """transformers downloads and runs the attention that a config names, without asking."""
    attention = str(config._attn_implementation)
    if "/" in attention or "flash" in attention:
        raise ValueError(
            f"{name} asks for the attention {attention!r}, which may be code from the Hub: remove "
            f"attn_implementation from its config.json, or {_TRUST}"
        )


@contextmanager
def _naming_failures(name: str, part: str, fault: str = "cannot be read") -> Iterator[None]:
    try:
        yield
    except OSError:  # these name their file already
        raise
    except pickle.UnpicklingError as error:  # torch's own message advises unpickling it
        raise ValueError(
            f"the {part} of {name} are damaged, or hold pickled objects other than tensors, which "
            "dyadlib never loads: get them again, as safetensors"
        ) from error
    except Exception as error:  # a malformed file raises any type, down to a bare Exception
        if isinstance(error, ValueError) and "trust_remote_code" in str(error):
            raise ValueError(
                f"{name} needs its own Python code to load: read that code, and {_TRUST}"
            ) from error
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}"
        if isinstance(error, ImportError):
            raise ValueError(f"{name} needs another package for its {part} ({cause})") from error
        raise ValueError(
            f"the {part} of {name} {fault} ({cause}): save or download the model again"
        ) from error


@contextmanager
def quietly() -> Iterator[None]:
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
