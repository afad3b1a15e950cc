"""An arm: a name, and the way to make its layers. Every notebook's `arms` is parsed here."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dyadlib.lab.parameters import ParameterError, listed
from dyadlib.lab.rivals import rival_layer
from dyadlib.layer import DyadLinear

MOST_ARMS, _LONGEST_NAME = 50, 60
_DYAD = re.compile(r"(IT|OT|DT)[- ]?([1-9][0-9]{0,2})(\+init|\+rate)?", re.IGNORECASE)


@dataclass(frozen=True)
class Arm:
    name: str
    layer: Callable[..., nn.Module] = nn.Linear  # called with (in_features, out_features)
    hidden_share: float = 1.0  # of the width between a block's two layers
    rate: float = 1.0  # the learning rate of its layers' weights, over the recipe's

    @property
    def labels(self) -> dict[str, Any]:
        return {"arm": self.name, "layer_rate": self.rate}

    @property
    def is_stock(self) -> bool:
        """Whether a saved config can describe its layers: if they are plain dense or DYAD ones.

        A reader's function may return those too, but with a bias, a hook or others among them.
        """
        if isinstance(self.layer, partial) and "bias" not in self.layer.keywords:
            return self.layer.func in (DyadLinear, _scaled_dyad)
        return self.layer in (nn.Linear, DyadLinear)

    @property
    def is_rival(self) -> bool:
        return isinstance(self.layer, partial) and self.layer.func is rival_layer

    def hidden(self, width: int) -> int:
        return max(1, round(width * self.hidden_share))

    def make(self, in_features: int, out_features: int, bias: bool = True) -> nn.Module:
        """One layer. If the model's own has no bias, so has this, where `layer` takes `bias`."""
        takes_bias = "bias" in inspect.signature(self.layer).parameters
        options = {"bias": False} if takes_bias and not bias else {}
        layer = self.layer(in_features, out_features, **options)
        if not isinstance(layer, nn.Module):
            raise ParameterError(
                f"the arm {self.name!r} must make a torch.nn.Module, not a {type(layer).__name__}"
            )
        return layer


DENSE = Arm("dense")
# The rivals have about the weights, and so the FLOPs, of DYAD at n=4.
RIVALS = (
    Arm("narrow", hidden_share=0.5),
    Arm("low-rank", partial(rival_layer, "low rank")),
    Arm("Monarch", partial(rival_layer, "Monarch")),
    Arm("block-diagonal", partial(rival_layer, "block-diagonal")),
)
RIVAL_NAMES = [arm.name for arm in RIVALS]


def parse_arms(arms: Any) -> list[Arm]:
    """Dense, and then the arms of a text, a list or a dict by name.

    An arm is given as "IT-4", as a rival's name, or as a class or function that makes a layer.
    A text can name one of those too: "MyLayer" from the notebook, or "my_module:MyLayer".
    """
    if isinstance(arms, Mapping):
        parsed = [_renamed(parse_arm(spec), name) for name, spec in arms.items()]
    else:
        parsed = [
            arm
            for spec in listed(arms)
            for arm in (parse_arms(spec) if isinstance(spec, Mapping) else [parse_arm(spec)])
        ]
    by_name: dict[str, Arm] = {}
    for arm in (DENSE, *parsed):
        first = by_name.setdefault(arm.name.lower(), arm)
        if repr(first) != repr(arm):
            raise ParameterError(f"arms has two different arms called {arm.name!r}: rename one")
    if len(by_name) > MOST_ARMS:
        raise ParameterError(f"arms has {len(by_name)} arms, and the limit is {MOST_ARMS}")
    return list(by_name.values())


def parse_arm(spec: Any) -> Arm:
    if isinstance(spec, Arm):
        return spec
    if isinstance(spec, nn.Module):
        raise ParameterError(f"arms takes the class {type(spec).__name__}, not a layer made of it")
    if callable(spec):
        return Arm(getattr(getattr(spec, "func", spec), "__name__", "own").strip("<>"), spec)
    text = str(spec).strip()
    if dyad := _DYAD.fullmatch(text):
        return _dyad(dyad[1].lower(), int(dyad[2]), (dyad[3] or "").lower())
    for arm in (DENSE, *RIVALS):
        if re.sub("[ _]", "-", text.lower()) == arm.name.lower():
            return arm
    module, _, name = text.rpartition(":")
    try:
        home = importlib.import_module(module) if module else sys.modules["__main__"]
    except (ImportError, TypeError) as error:
        raise ParameterError(f"arms has {text!r}, which cannot be imported: {error}") from error
    if callable(layer := getattr(home, name, None)):
        return Arm(name, parse_arm(layer).layer)
    raise ParameterError(
        f"arms cannot have {spec!r}: give IT-n, OT-n or DT-n, such as IT-4, one of "
        f"{', '.join(RIVAL_NAMES)}, or a class of your own that is defined by then"
    )


def _renamed(arm: Arm, name: Any) -> Arm:
    if not (isinstance(name, str) and name.strip() and len(name) <= _LONGEST_NAME):
        raise ParameterError(f"arms needs names of 1 to {_LONGEST_NAME} characters, not {name!r}")
    return Arm(name, arm.layer, arm.hidden_share, arm.rate)


def _dyad(variant: str, n_dyad: int, scaling: str) -> Arm:
    """An output of DYAD sums 2/n of the terms that a dense one does.

    "+init" makes up for that at the start, with weights √(n/2) times as large, and "+rate" at
    each step, with n/2 times the learning rate.
    """
    make = _scaled_dyad if scaling == "+init" else DyadLinear
    name, rate = f"{variant.upper()}-{n_dyad}{scaling}", n_dyad / 2 if scaling == "+rate" else 1.0
    return Arm(name, partial(make, n_dyad=n_dyad, variant=variant), rate=rate)


@torch.no_grad()
def _scaled_dyad(inputs: int, outputs: int, bias: bool = True, **pattern: Any) -> DyadLinear:
    layer = DyadLinear(inputs, outputs, bias, **pattern)
    layer.weight.mul_((layer.n_dyad / 2) ** 0.5)
    return layer
