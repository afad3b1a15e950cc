"""`dyadlib bench`: the layer and the fused block beside dense, at OPT-125m's sizes. Torch only."""

import statistics
import sys
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from typing import Any

import torch

from dyadlib.kernels import extension, record_backends
from dyadlib.lab import layer_times, machine, serving
from dyadlib.lab.fastest_dense import chosen_ways
from dyadlib.lab.speedups import FASTEST, STOCK
from dyadlib.lab.timing import interleave, keep_freed_memory
from dyadlib.pattern import Pattern

SIZES: dict[str, Any] = {"width": 768, "hidden": 3072, "tokens": (512, 4096), "seconds": 1.5}
_OURS = ("IT-4", "IT-8")
_FORMS = [" ".join(each) for each in product(_OURS, ("sequential", "cat", "torch"))]
# With one block U and V merge wholly, so IT-1 is our own kernel doing the dense FLOPs.
_EVERY = (FASTEST, STOCK, "IT-1", *_OURS, "OT-4", "DT-4", "OT-8", "DT-8", *_FORMS)
CASES = {  # by title, which says what to run: the arms, and the targets of IT-4 and IT-8
    "one layer, forward, fp32": (_EVERY, (1.9, 3.0)),
    "one layer, forward and backward": (_EVERY, (1.9, 3.0)),
    "fused block, inference": ((FASTEST, STOCK, *_OURS), (2.1, 3.5)),
    # Where torch only emulates bfloat16, F.linear takes minutes. Elsewhere FASTEST tries it.
    "one layer, bf16, forward and backward": ((FASTEST, *_OURS), (1.6, 2.4)),
    "fused block, 1 token": ((FASTEST, STOCK, *_OURS), (1.6, 2.2)),
}
_BLOCKS_IN_TURN = 12  # for one token, so that, as in generation, the weights do not sit in cache


def measure() -> dict[str, Any]:
    """Time every case. The result is plain data, as `dyadlib bench --json` prints it."""
    result: dict[str, Any] = {"format": 1, "allocator_keeps_freed_memory": keep_freed_memory()}
    result |= {"hardware": machine.hardware(), "libraries": machine.versions(), "sizes": SIZES}
    up, result["cases"] = (SIZES["width"], SIZES["hidden"]), []
    for title, (arms, targets) in CASES.items():
        print(f"Timing: {title}", file=sys.stderr)
        counts = [1] if "1 token" in title else SIZES["tokens"]
        widths, used = [up] if "block" in title else [up, up[::-1]], set[str]()
        shapes = [_time(title, arms, n, pair, used) for n, pair in product(counts, widths)]
        case: Any = {"title": title, "backends": sorted(used), "shapes": shapes}
        case["targets"] = dict(zip(_OURS, targets, strict=True))
        result["cases"].append(case | {"speedups": {arm: speedup(shapes, arm) for arm in arms}})
    print("Timing: against deployed dense", file=sys.stderr)
    races = (serving.race(case, 2 * SIZES["seconds"]) for case in serving.CASES if extension.module)
    result["deployed"] = [row for rows in races for row in rows]
    limits = {f"IT-{n}": up[0] * up[1] / Pattern(*up, n).nonzeros for n in (4, 8)}
    return result | {"dense_ways": chosen_ways(), "limits": limits}


def _time(title: str, arms: Sequence[str], tokens: int, widths: Any, used: set[str]) -> Any:
    dtype = torch.bfloat16 if "bf16" in title else torch.float32
    x, grad = (torch.randn(tokens, width, dtype=dtype) for width in widths)
    make, calls = layer_times.block if "block" in title else layer_times.layer, {}
    for arm in arms:
        count = _BLOCKS_IN_TURN if tokens == 1 else 1
        modules = [make(arm, *widths, dtype=dtype) for _ in range(count)]
        training = layer_times.training(modules[0], x, grad)
        calls[arm] = training if "backward" in title else layer_times.inference(modules, x)
    with record_backends() as backends:
        calls["IT-4"]()
    used |= backends
    seconds = {arm: asdict(taken) for arm, taken in interleave(calls, SIZES["seconds"]).items()}
    return {"tokens": tokens, "widths": widths, "seconds": seconds}


def speedup(shapes: Sequence[Any], arm: str, over: Sequence[str] = (FASTEST, STOCK)) -> float:
    """The geometric mean over shapes of the ratio of medians, to the quickest arm of `over`."""
    medians = [{name: t["median"] for name, t in shape["seconds"].items()} for shape in shapes]
    return statistics.geometric_mean(min(m[x] for x in over if x in m) / m[arm] for m in medians)


def render(result: dict[str, Any]) -> str:
    """Markdown tables, which also read well in a terminal."""
    headline = [["over the fastest dense", *_OURS, "over F.linear", "over IT-1"]]
    for case in result["cases"]:
        row = [case["title"]]
        for arm, target in case["targets"].items():
            row.append(_judged(case["speedups"][arm], target))
        for other in (STOCK, "IT-1"):
            ratios = (f"{speedup(case['shapes'], arm, [other]):.2f}x" for arm in _OURS)
            row.append(", ".join(ratios) if other in case["speedups"] else "")
        headline.append(row)
    limits = (f"{limit:.2f}x" for limit in result["limits"].values())
    layers, here = result["cases"][:2], result["hardware"]
    forms = [[arm, *(f"{case['speedups'][arm]:.2f}x" for case in layers)] for arm in _EVERY]
    backends = sorted({backend for case in result["cases"] for backend in case["backends"]})
    opening = (
        f"Measured on {here['cpu']}, {here['threads']} threads, torch {torch.__version__}, with "
        f"DYAD on {', '.join(backends)}.\nGeometric means over the widths {SIZES['width']} and "
        f"{SIZES['hidden']}, at {SIZES['tokens']} tokens. --json has every time and its quartiles."
    )
    headline.append(["the arithmetic's limit", *limits, "", ""])
    forms.insert(0, [headline[0][0], *(case["title"] for case in layers)])
    deployed = [["a block of width 1,024, frozen unless it trains", "the quickest dense", "IT-4"]]
    deployed += [
        [row["case"], row["quickest_dense"], _judged(row["speedup"], row["target"])]
        for row in result["deployed"]
        if row["arm"] == serving.OURS
    ]
    return "\n\n".join([opening, _table(*headline), _table(*forms), _table(*deployed)])


def _judged(ratio: float, target: float) -> str:
    return f"{ratio:.2f}x ({'meets' if ratio >= target else 'misses'} {target})"


def _table(header: list[str], *rows: list[str]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
