"""The `gates` entry of a gated model's config.json: a stored format, described in the docs."""

from typing import Any

MODEL_TYPE = ATTENTION = "dyad_gated"
PREFIX = "Gated"
FORMAT_VERSION = 1
BASE_TYPES = ("gpt2", "gpt_neox", "opt", "llama", "olmo", "nanochat")


def checked_record(record: Any) -> dict[str, Any]:
    """The `gates` entry of a config, if this version of dyadlib can read it."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if type(version) is int and version > FORMAT_VERSION:
        raise ValueError(
            f"this model was saved in gate format {version}, and the installed dyadlib reads "
            f"formats up to {FORMAT_VERSION}: upgrade dyadlib"
        )
    if (
        version != FORMAT_VERSION
        or record.get("base_model_type") not in BASE_TYPES
        or type(record.get("relative")) is not bool
    ):
        raise ValueError(f"the 'gates' entry of the model's config is damaged: {record!r:.200}")
    return record
