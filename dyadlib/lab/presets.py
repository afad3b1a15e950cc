"""The five sizes at which a study runs. Each study keeps its own settings for each."""

import os

PRESETS = ("smoke", "quick", "cpu", "gpu", "paper")


def resolve_preset(preset: str | None = None) -> str:
    """Return the given preset, else the one in DYADLIB_PRESET, else "quick"."""
    origin = ""
    if preset is None:
        preset, origin = os.environ.get("DYADLIB_PRESET") or "quick", " in DYADLIB_PRESET"
    if preset not in PRESETS:
        raise ValueError(f"unknown preset {preset!r}{origin}: choose from {', '.join(PRESETS)}")
    return preset
