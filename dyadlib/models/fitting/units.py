"""What to fit, and in which order, found by watching the model run on one batch.

A unit is a feed-forward block whose activation we know, or else a single layer.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from dyadlib.kernels.activations import ACTIVATIONS, activate
from dyadlib.models.fitting import taps
from dyadlib.models.fitting.batches import Batch

_SAMPLE_ROWS = 32


@dataclass(frozen=True)
class Unit:
    layers: tuple[nn.Module, ...]  # dense: one layer, or up and down, or up, gate and down
    activation: str | None = None
    block: nn.Module | None = None  # the repeated block in which it ends, if it runs once
    earlier_blocks: tuple[nn.Module, ...] = ()  # those that end before it starts


@dataclass
class _Trace:
    events: list[nn.Module] = field(default_factory=list)  # modules, as they return
    inputs: dict[nn.Module, Tensor] = field(default_factory=dict)  # a few rows of each layer's
    outputs: dict[nn.Module, Tensor] = field(default_factory=dict)

    def watcher(self, module: nn.Module, samples: bool) -> taps.Wrapper:
        def wrapper(forward: taps.Wrapper, *args: Any, **kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            self.events.append(module)
            if samples:
                self.inputs[module] = _sample(taps.first_tensor((args, kwargs)))
                self.outputs[module] = _sample(output)
            return output

        return wrapper


def _sample(tensor: Any) -> Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1])
    return rows[:: max(1, len(rows) // _SAMPLE_ROWS)].clone()


def find_units(model: nn.Module, layers: Collection[nn.Module], batch: Batch) -> list[Unit]:
    blocks, trace = [b for b in _repeated_blocks(model) if b not in layers], _Trace()
    watched = [(module, trace.watcher(module, module in layers)) for module in (*layers, *blocks)]
    output = taps.first_tensor(taps.run(model, batch, watched))
    calls = Counter(trace.events)
    order = [module for module in calls if module in layers]

    units = list(_group(order, trace, calls))
    if not _hidden_order_is_free(model, batch, units, output):
        units = [Unit((layer,)) for layer in order]
    blocks = [block for block in blocks if calls[block] == 1]
    if not _can_be_skipped(model, batch, blocks, trace, output):
        blocks = []

    block_of = {module: block for block in blocks for module in block.modules()}
    placed = []
    for unit in units:
        start = min(map(trace.events.index, unit.layers))
        earlier = tuple(block for block in blocks if trace.events.index(block) < start)
        block = block_of.get(unit.layers[-1]) if calls[unit.layers[-1]] == 1 else None
        placed.append(replace(unit, block=block, earlier_blocks=earlier))
    return placed + [Unit((layer,)) for layer in layers if layer not in calls]


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, (nn.ModuleList, nn.Sequential)):
        yield from module.children()
    else:
        for child in module.children():
            yield from _repeated_blocks(child)


def _group(order: list[nn.Module], trace: _Trace, calls: Counter[nn.Module]) -> Iterator[Unit]:
    position = 0
    while position < len(order):
        a, b, c = [*order[position : position + 3], None, None][:3]
        shapes = [(a, b, c), (b, a, c), (a, b)]
        whole = [s for s in shapes if all(layer is not None and calls[layer] == 1 for layer in s)]
        found = (_as_feed_forward(layers, trace) for layers in whole)
        unit = next(filter(None, found), Unit((order[position],)))
        position += len(unit.layers)
        yield unit


def _as_feed_forward(layers: Any, trace: _Trace) -> Unit | None:
    *ups, down = layers
    hidden = trace.inputs[down]
    if any(trace.outputs[up].shape != hidden.shape for up in ups):
        return None
    if not torch.equal(trace.inputs[ups[0]], trace.inputs[ups[-1]]):
        return None
    errors = {
        name: taps.relative_error(activate(name, *(trace.outputs[up] for up in ups)), hidden)
        for name in ACTIVATIONS
    }
    name = min(errors, key=errors.__getitem__)
    return Unit(tuple(layers), name) if errors[name] < taps.tolerance(hidden.dtype) else None


def _is_unchanged(model: nn.Module, batch: Batch, wrappers: Any, output: Tensor | None) -> bool:
    try:
        again = taps.first_tensor(taps.run(model, batch, wrappers))
    except Exception:  # the model ran without these wrappers, so it depends on what they changed
        return False
    if output is None or again is None:
        return False
    return taps.relative_error(again, output) < taps.tolerance(output.dtype)


def _hidden_order_is_free(
    model: nn.Module, batch: Batch, units: list[Unit], output: Tensor | None
) -> bool:
    """Whether only its down projection reads a block's hidden units. Reversing them tells."""
    wrappers: list[tuple[nn.Module, taps.Wrapper]] = []
    for *ups, down in (unit.layers for unit in units if unit.activation):
        wrappers += [(up, lambda forward, x: forward(x).flip(-1)) for up in ups]
        wrappers.append((down, lambda forward, x: forward(x.flip(-1))))
    return _is_unchanged(model, batch, wrappers, output)


def _can_be_skipped(
    model: nn.Module, batch: Batch, blocks: list[nn.Module], trace: _Trace, output: Tensor | None
) -> bool:
    """Whether stored outputs can stand in for blocks: not if the last needs their side effects."""
    stored: dict[nn.Module, Any] = {}
    earlier = sorted(blocks, key=trace.events.index)[:-1]
    wrappers = [(block, taps.remembering(stored, block, reuse=True)) for block in earlier]
    return all(_is_unchanged(model, batch, wrappers, output) for _ in ("store", "reuse"))
