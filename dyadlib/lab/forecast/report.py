"""From each notebook's work to the lines that are printed before a run."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import torch

from dyadlib.lab.forecast import devices
from dyadlib.lab.forecast.work import Notebook, Step
from dyadlib.lab.precision import product_type

# The share of the bare product's rate that a whole model reaches. The GPU's is a guess.
_CPU_SHARE, _GPU_SHARE = 0.75, 0.5
_BASE_BYTES = 2**30  # Python, the libraries and the data; on a GPU, its context and caches


@dataclass(frozen=True)
class Estimate:
    text: str
    seconds: float | None = None  # None: not known


class Forecaster:
    """Estimates notebooks in the order in which they will run."""

    def __init__(self, processes: int = 1) -> None:
        self.processes = processes
        self._devices: dict[tuple[str, torch.dtype], devices.Device | None] = {}
        self._shared: set[Hashable] = set()

    def estimate(self, notebook: Notebook, forecast: Callable[[Notebook], None]) -> Estimate:
        try:
            forecast(notebook)
            return self._estimate(notebook)
        except Exception as error:  # a bad parameter is the notebook's to refuse
            return Estimate(f"no estimate ({error or type(error).__name__})")

    def report(self, estimates: dict[str, Estimate]) -> str:
        width = max(map(len, estimates))
        lines = ["Estimated time and peak memory (rough, not measured):"]
        lines += [f"  {name:{width}}  {each.text}" for name, each in estimates.items()]
        unknown = sum(each.seconds is None for each in estimates.values())
        if len(estimates) - unknown > 1:
            total = duration(total_seconds(estimates.values()))
            rest = f", and {unknown} with no estimate of time" if unknown else ""
            lines.append(f"  {'in all':{width}}  {total}{rest}")
        rates = [
            f"{device.flops / 1e9:,.0f} GFLOP/s on {device.name} in {device.precision}"
            for device in self._devices.values()
            if device
        ]
        if rates:
            shared = f", for each of {self.processes} processes" * (self.processes > 1)
            lines += [
                "Basis: the FLOPs of the models on the full data sets, over a matrix product",
                f"timed just now at {', and '.join(rates)}{shared}.",
                "Stored results are subtracted, half-done jobs are not, and loading comes on top.",
            ]
        return "\n".join(lines)

    def _estimate(self, notebook: Notebook) -> Estimate:
        without = ", ".join(f"{name} (size unknown)" for name in sorted(notebook.left_out))
        if not notebook.steps:
            return Estimate(f"no estimate{f' for {without}' * bool(without)}")
        own = [step for step in notebook.steps if step.shared_as not in self._shared]
        self._shared |= {step.shared_as for step in own} - {None}
        left = [step for step in own if not step.done]

        notes = []
        if left and len(left) < len(own):
            notes.append(f"{len(own) - len(left)} of {len(own)} jobs are stored")
        if without:
            notes.append(f"without {without}")
        whole = self._cost(left) if left else Estimate("nothing left to compute", 0)
        return Estimate("; ".join([whole.text, *notes]), whole.seconds)

    def _cost(self, steps: list[Step]) -> Estimate:
        peak = _BASE_BYTES + max(step.work.memory for step in steps)
        seconds, warnings = 0.0, {}
        for step in sorted(steps, key=lambda step: step.work.memory):
            kind = step.device or devices.best_device()
            key = kind, product_type(torch.device(kind), step.mixed)
            if key not in self._devices:
                self._devices[key] = devices.probe(kind, step.mixed)
            if (device := self._devices[key]) is None:
                return Estimate(f"{size(peak)}; no time, since torch finds no CUDA GPU to run it")
            rate = device.flops * (_CPU_SHARE if kind == "cpu" else _GPU_SHARE) * self.processes
            seconds += step.work.flops / rate + step.work.overhead
            if _BASE_BYTES + step.work.memory > device.free_bytes:
                free = size(device.free_bytes)
                warnings[kind] = f"WARNING: memory may run out, as {device.name} has {free} free"
        return Estimate(
            "; ".join([f"{duration(seconds)}, {size(peak)}", *warnings.values()]), seconds
        )


def total_seconds(estimates: Iterable[Estimate]) -> float:
    return sum(each.seconds or 0 for each in estimates)


def duration(seconds: float) -> str:
    """To two figures, which is more than an estimate deserves."""
    for unit, length, least in (("days", 86_400, 2), ("h", 3600, 1.5), ("min", 60, 1)):
        if seconds >= least * length:
            return f"about {float(f'{seconds / length:.2g}'):,g} {unit}"
    return "under a minute"


def size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB"
