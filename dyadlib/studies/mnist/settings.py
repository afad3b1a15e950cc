"""What the MNIST study trains at each preset."""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from dyadlib.lab.presets import resolve_preset

# Past these, a mistyped number would exhaust the memory or never finish.
_LIMITS = {"width": 8192, "epochs": 1000, "seeds": 100}


@dataclass(frozen=True)
class Recipe:
    """How one classifier is trained. Every arm gets the same recipe."""

    width: int  # of both hidden layers
    epochs: int
    batch_size: int = 256
    learning_rate: float = 1e-2  # the peak of a one-cycle schedule
    weight_decay: float = 0.05


@dataclass(frozen=True)
class Settings:
    recipe: Recipe
    seeds: int
    arms: tuple[str, ...] = ("dense", "IT-4", "OT-4", "DT-4", "IT-8")


_FULL = Settings(Recipe(width=512, epochs=20, learning_rate=3e-3), seeds=5)
_PRESETS = {
    "smoke": Settings(Recipe(width=64, epochs=2), seeds=2),
    "quick": Settings(Recipe(width=256, epochs=4), seeds=3),
    "cpu": _FULL,
    "gpu": _FULL,
    "paper": _FULL,
}


def choose_settings(
    preset: str,
    arms: Any = None,
    seeds: Any = None,
    width: Any = None,
    epochs: Any = None,
    learning_rate: Any = None,
) -> Settings:
    """Return the preset's settings, changed by each of a notebook's parameters that is not None."""
    for name, count in {"seeds": seeds, "width": width, "epochs": epochs}.items():
        if count is not None and (type(count) is not int or not 1 <= count <= _LIMITS[name]):
            raise ValueError(
                f"{name} must be a whole number from 1 to {_LIMITS[name]}, not {count!r}"
            )
    if learning_rate is not None and (
        type(learning_rate) not in (int, float) or not 0 < learning_rate < math.inf
    ):
        raise ValueError(f"learning_rate must be a positive number, not {learning_rate!r}")

    default = _PRESETS[resolve_preset(preset)]
    given = {"width": width, "epochs": epochs, "learning_rate": learning_rate}
    recipe = replace(default.recipe, **{name: value for name, value in given.items() if value})
    chosen = default.arms if arms is None else _arm_names(arms)
    for arm in chosen:
        if (options := dyad_options(arm)) and options["n_dyad"] > recipe.width:
            raise ValueError(f"{arm} has more blocks than the width, {recipe.width}")
    return Settings(recipe, seeds or default.seeds, chosen)


def dyad_options(arm: str) -> dict[str, Any] | None:
    """Return `DyadLinear`'s options for an arm such as "IT-4", or None for "dense"."""
    if arm == "dense":
        return None
    if not (found := re.fullmatch(r"(IT|OT|DT)-([1-9][0-9]*)", arm)):
        raise ValueError(
            f"unknown arm {arm!r}: use dense, or IT, OT or DT with a number of blocks, as in IT-4"
        )
    return {"variant": found[1].lower(), "n_dyad": int(found[2])}


def _arm_names(arms: Any) -> tuple[str, ...]:
    """Read a list, or text with commas. Dense comes first, since the others are compared to it."""
    listed = arms if isinstance(arms, list | tuple) else re.findall(r"[^\s,;\[\]]+", str(arms))
    names = (str(arm).strip().upper() for arm in listed)
    return ("dense", *dict.fromkeys(name for name in names if name != "DENSE"))
