"""A unit's examples: what it reads in the model converted so far, and what it should write."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dyadlib.models.fitting import taps
from dyadlib.models.fitting.batches import Batch, real_tokens
from dyadlib.models.fitting.units import Unit

Point = tuple[nn.Module, str]  # a module's "input" or "output"


class Examples(NamedTuple):
    inputs: Tensor
    targets: Tensor
    weights: Tensor  # of each row's squared error; their mean is 1


class Window:
    """Some batches, with the outputs of finished blocks, so that none runs many times."""

    def __init__(self, model: nn.Module, batches: list[Batch]) -> None:
        self.model, self.batches = model, batches
        self.dense_outputs: list[dict[nn.Module, Any]] = [{} for _ in batches]
        self.converted_outputs: list[dict[nn.Module, Any]] = [{} for _ in batches]

    def examples(self, unit: Unit, fitted: Mapping[nn.Module, nn.Module]) -> Examples | None:
        """Targets also undo the error that the `fitted` layers have left in the residual stream."""
        stream = self._stream(unit)
        points = [(unit.layers[0], "input"), (unit.layers[-1], "output"), stream]
        swaps = [(dense, taps.instead(layer)) for dense, layer in fitted.items()]
        inputs, targets, sizes = [], [], []
        for index, batch in enumerate(self.batches):
            (wanted,) = self._watch(unit, index, [stream])
            seen = self._watch(unit, index, points, swaps, converted=True)
            # Experts, for example, may not get the same tokens in the two models.
            if [each.shape for each in wanted] != [each.shape for each in seen[2]]:
                wanted = seen[2]
            for x, y, got, true in zip(*seen, wanted, strict=True):
                x, y = x.reshape(-1, x.shape[-1]).float(), y.reshape(-1, y.shape[-1]).float()
                got, true = got.reshape(y.shape).float(), true.reshape(y.shape).float()
                keep = real_tokens(batch, len(x))
                rows = slice(None) if keep is None else keep.to(x.device)
                inputs.append(x[rows])
                targets.append((y + true - got)[rows])
                sizes.append(true[rows].square().sum(1))
        if not sum(map(len, inputs)):
            return None
        # A norm follows, so what counts is a token's error relative to its size.
        size = torch.cat(sizes)
        weights = 1 / (size + size.median() + 1e-30)
        return Examples(torch.cat(inputs), torch.cat(targets), weights / weights.mean())

    def _watch(
        self,
        unit: Unit,
        index: int,
        points: list[Point],
        changes: taps.Wrappers = (),
        converted: bool = False,
    ) -> list[list[Tensor]]:
        """What passes each point, in each call, on the way to the end of the unit's block."""
        stored = (self.converted_outputs if converted else self.dense_outputs)[index]
        seen: list[list[Tensor]] = [[] for _ in points]
        wrappers = list(changes)
        wrappers += [
            (m, taps.keeping(side, kept)) for (m, side), kept in zip(points, seen, strict=True)
        ]
        wrappers += [(b, taps.remembering(stored, b, reuse=True)) for b in unit.earlier_blocks]
        if unit.block is not None:
            if not converted and not changes:
                wrappers.append((unit.block, taps.remembering(stored, unit.block, reuse=False)))
            wrappers.append((unit.block, taps.then_stop))
        taps.run(self.model, self.batches[index], wrappers)
        return seen

    def _stream(self, unit: Unit) -> Point:
        """The furthest point in its block to which the unit's output is simply added."""
        last = unit.layers[-1]
        if unit.block is None:
            return last, "output"
        points: list[Point] = [(last, "output")]
        points += [(m, "input") for m in unit.block.modules() if "norm" in type(m).__name__.lower()]
        points.append((unit.block, "output"))

        def nudged(forward: taps.Wrapper, *args: Any, **kwargs: Any) -> Tensor:
            output = forward(*args, **kwargs)
            wave = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
            return output + (wave * (1 + output.abs().mean())).to(output.dtype)

        before, after = (self._watch(unit, 0, points, each) for each in ([], [(last, nudged)]))
        moves = {
            point: new[0].float() - old[0].float()
            for point, old, new in zip(points, before, after, strict=True)
            if len(old) == len(new) == 1
        }
        if points[0] not in moves:
            return points[0]
        limit = taps.tolerance(before[0][0].dtype)
        return [p for p in moves if taps.relative_error(moves[p], moves[points[0]]) < limit][-1]
