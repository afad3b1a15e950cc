"""The fused block at n=4 against the dense that people deploy, for `dyadlib bench` and 03."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from dyadlib import freeze
from dyadlib.lab import layer_times
from dyadlib.lab.deployed_dense import peers
from dyadlib.lab.precision import has_bfloat16
from dyadlib.lab.speedups import COMPILED, FASTEST, STOCK, Row
from dyadlib.lab.timing import interleave

OURS = "IT-4"
_REST_SECONDS = 0.02  # OpenMP's threads spin for some milliseconds after their work


@dataclass(frozen=True)
class Case:
    title: str
    target: float
    tokens: int
    dtype: torch.dtype = torch.float32
    width: int = 1024
    blocks: int = 1  # several in a row leave the cache, as a model's do
    trains: bool = False


CASES = (
    Case("1 token, 12 blocks in a row", 1.8, 1, blocks=12),
    Case("24 tokens", 1.8, 24),
    Case("1,024 tokens", 2.1, 1024),
    Case("1 token, 12 blocks, int8", 1.6, 1, torch.int8, blocks=12),
    Case("1,024 tokens, int8", 1.6, 1024, torch.int8),
    Case("1,024 tokens, bf16", 1.9, 1024, torch.bfloat16),
    Case("training in bf16", 1.9, 1024, torch.bfloat16, trains=True),
    Case("training in bf16, width 160", 1.5, 4096, torch.bfloat16, width=160, trains=True),
)


def race(case: Case, seconds: float) -> list[Row]:
    """Each arm's seconds a call, and its speed-up over the quickest dense."""
    calls = _training_calls(case) if case.trains else _serving_calls(case)
    timings = interleave(calls, seconds, rest=_REST_SECONDS * bool(seconds))
    best = min((arm for arm in timings if arm != OURS), key=lambda arm: timings[arm].median)
    about = {"case": case.title, "target": case.target, "tokens": case.tokens, "width": case.width}
    return [
        {"arm": arm, "metric": "seconds", "value": taken.median, **about, "quickest_dense": best}
        | {name: x for name, x in asdict(taken).items() if name != "median"}
        | {"speedup": timings[best].median / taken.median}
        for arm, taken in timings.items()
    ]


def _serving_calls(case: Case) -> dict[str, Callable[[], object]]:
    def blocks(arm: str) -> list[nn.Module]:
        return [layer_times.block(arm, case.width, 4 * case.width) for _ in range(case.blocks)]

    is_int8 = case.dtype is torch.int8
    x = torch.randn(case.tokens, case.width, dtype=torch.float32 if is_int8 else case.dtype)
    served: dict[str, Any] = peers(blocks(STOCK), case.tokens, case.dtype)
    served[OURS] = freeze(nn.Sequential(*blocks(OURS)).to(x.dtype), torch.int8 if is_int8 else None)
    return {arm: torch.no_grad()(partial(way, x)) for arm, way in served.items()}


def _training_calls(case: Case) -> dict[str, Callable[[], object]]:
    x, grad = torch.randn(2, case.tokens, case.width, dtype=case.dtype)
    # Where torch only emulates bfloat16, these two take minutes, and FASTEST widens instead.
    arms = [OURS, FASTEST, *[STOCK, COMPILED] * has_bfloat16(x.device)]
    make = partial(layer_times.block, width=case.width, hidden=4 * case.width, dtype=case.dtype)
    return {arm: layer_times.training(make(arm), x, grad) for arm in arms}
