"""What our own operators cost. Importing this tells torch's FLOP counter, which else counts 0.

`import dyadlib` leaves it out, because the counter imports Triton wherever that is installed.
"""

from typing import Any

import torch
from torch import Size
from torch.utils.flop_counter import register_flop_formula

from dyadlib.kernels import native_operator, packed_product  # noqa: F401 (they define the operators)
from dyadlib.kernels.gpu import route
from dyadlib.pattern import Pattern

_ours = torch.ops.dyadlib
OPERATORS = (_ours.linear, _ours.input_grad, _ours.parameter_grads)

# kMostTokensInPlace and kLeastTokensToSkipOverlap, in csrc.
MOST_TOKENS_IN_PLACE = 64
LEAST_TOKENS_TO_SKIP_OVERLAP = 32
_FEW_TOKENS = 6  # past which bfloat16 is always packed: 3 to 12, by the width of the vectors


@register_flop_formula([*OPERATORS, *route.OPERATORS])
def nominal_flops(rows: Size, *arguments: Any, **_: Any) -> int:
    """The paper's count, which is also what the backends written in torch multiply."""
    return 2 * rows[:-1].numel() * Pattern(*arguments[-4:]).parameters


@register_flop_formula(_ours.frozen)
def frozen_flops(rows: Size, *arguments: Any, **_: Any) -> int:
    return 2 * rows[:-1].numel() * arguments[-1]


def executed_flops(operator: Any, tokens: int, dtype: torch.dtype, pattern: Pattern) -> int:
    """What the native kernel multiplies, but for its rounding to whole vectors."""
    if operator is _ours.parameter_grads:
        merges = tokens >= LEAST_TOKENS_TO_SKIP_OVERLAP
    else:
        merges = tokens > (_FEW_TOKENS if dtype is torch.bfloat16 else MOST_TOKENS_IN_PLACE)
    n = pattern.n_dyad
    padded = Pattern(n * pattern.block_in, n * pattern.block_out, n, pattern.variant)
    return 2 * tokens * (padded.nonzeros if merges else padded.parameters)
