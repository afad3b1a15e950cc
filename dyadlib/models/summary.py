"""What a conversion did: which layers are DYAD, and what that saves."""

from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from dyadlib.frozen import FrozenDyadLinear
from dyadlib.layer import DyadLinear
from dyadlib.pattern import Pattern


@dataclass(frozen=True, repr=False)
class Summary:
    layers: dict[str, Pattern]  # by module name; a shared layer is listed once
    parameters: int  # of the whole model
    dense_parameters: int  # of the whole model after `densify`

    def __repr__(self) -> str:
        rows = [("layer", "in", "out", "pattern", "weights", "if dense")]
        rows += [
            (
                name,
                str(p.in_features),
                str(p.out_features),
                f"{p.variant.upper()}-{p.n_dyad}",
                f"{p.parameters:,}",
                f"{p.in_features * p.out_features:,}",
            )
            for name, p in self.layers.items()
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        ]
        share = self.parameters / self.dense_parameters if self.dense_parameters else 1
        total = (
            f"DYAD layers: {len(self.layers)}. Parameters: {self.parameters:,}, "
            f"{share:.1%} of the dense model's {self.dense_parameters:,}."
        )
        return "\n".join([*lines, total] if self.layers else [total])


def summarize(model: nn.Module) -> Summary:
    """The DYAD layers of `model`, and its size beside the dense one. It prints as a table."""
    layers = {n: m.pattern for n, m in model.named_modules() if isinstance(m, DyadLinear)}
    parameters = sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))
    for frozen in (m for m in model.modules() if isinstance(m, FrozenDyadLinear)):
        parameters += frozen.pattern.parameters + frozen.out_features * (frozen.bias is not None)
    saved = sum(p.in_features * p.out_features - p.parameters for p in layers.values())
    return Summary(layers, parameters, parameters + saved)
