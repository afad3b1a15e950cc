"""Stored circuit results, read as curves of explained effect, and the factors between models."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dyadlib.lab.intervals import RESAMPLES, Interval, interval
from dyadlib.lab.published import published
from dyadlib.lab.results import Result

STUDY, VERSION = "circuits", 1
DYAD, DYAD_ON_TASKS = CONVERTED = "DYAD", "DYAD+tasks"  # calibrated on text, or on prompts too
ORIGINAL, CONTROL, SPARSE = "original", "control", "sparse"
VERSIONS = (ORIGINAL, CONTROL, SPARSE, *CONVERTED)
SPARSER = "sparser"  # only in the record: a sparse model of a wider margin
TASKS = ("Greater-Than", "IOI", "Docstring", "IOI Long")
EDGES, HEADS = UNITS = "edges", "heads"
PER_PROMPT, GLOBAL = RANKINGS = "per prompt", "global"
LEAST_PROMPTS = 10  # with fewer, a bootstrap is too sure of itself to support a conclusion
_LEAST_MARGIN = 0.4  # of the way from chance to perfect accuracy


def pack(rows: Any) -> list[str]:
    """A matrix as a line of text a row, which keeps a result small and readable."""
    rows = np.asarray(rows, dtype=float)
    if not np.isfinite(rows).all():
        raise FloatingPointError("a patched run gave no finite metric, so no result was stored")
    return [" ".join(f"{value:.5g}" for value in row) for row in rows]


def unpack(lines: Iterable[str]) -> np.ndarray:
    return np.array([line.split() for line in lines], dtype=float)


@dataclass(frozen=True)
class Rule:
    """How curves are read. Neither setting changes what is measured."""

    threshold: float = 0.9
    least_accuracy: float | None = None  # in percent; None: by the task's chance

    def __post_init__(self) -> None:
        if type(self.threshold) is not float or not 0.01 <= self.threshold <= 0.99:
            raise ValueError(f"threshold must be from 0.01 to 0.99, not {self.threshold!r}")
        least = self.least_accuracy
        if least is not None and (type(least) not in (int, float) or not 0 <= least <= 100):
            raise ValueError(f"least_accuracy must be a percentage, not {least!r}")


@dataclass(frozen=True)
class Curves:
    """One version of a model on one task. Draws resample the prompts, alike for every version."""

    result: Result
    rule: Rule

    @property
    def version(self) -> str:
        return self.result.settings["version"]

    @property
    def is_sample(self) -> bool:
        return any(source.is_sample for source in self.result.data)

    @property
    def prompts(self) -> int:
        """How many were scored."""
        return self.result.data[0].rows["scored"]

    @cached_property
    def metrics(self) -> np.ndarray:
        """(2, prompts): clean, then corrupted. The scored prompts come first."""
        return unpack(self.result.numbers["metrics"])

    @property
    def accuracy(self) -> float:
        return 100 * float((self.metrics[0] > 0).mean())

    @cached_property
    def obstacle(self) -> str:
        """Why there is no behaviour to explain, or nothing. A toy is drawn whatever it can do."""
        chance, least = self.result.numbers["chance"], self.rule.least_accuracy
        least = chance + _LEAST_MARGIN * (100 - chance) if least is None else least
        is_toy = self.result.data[0].is_sample
        if self.accuracy < least and not is_toy:
            return f"cannot do the task ({self.accuracy:.0f}% right)"
        gap = interval(self._gap)
        if gap.estimate == 0 or (gap.low <= 0 and not is_toy):
            return "does no better on clean prompts than on corrupted"
        return ""

    def is_control_of(self, other: "Curves") -> bool:
        """A folder whose weights were lost and trained again holds the results of two controls."""
        return (self.version, other.version) == (CONTROL, SPARSE) and (
            self.result.settings["weights"] == other.result.numbers.get("control_weights")
        )

    def counts(self, unit: str) -> np.ndarray:
        return unpack(self.result.numbers[unit]["counts"])[0]

    def effect(self, unit: str, ranking: str) -> np.ndarray:
        """(counts, draws) of (mean patched − mean corrupted) / (mean clean − mean corrupted)."""
        patched = unpack(self.result.numbers[unit][ranking]).T
        gained = (patched - self.metrics[1, : patched.shape[1]]) @ self._weights
        return np.divide(gained, self._gap, out=np.zeros_like(gained), where=self._gap != 0)

    def needed(self, unit: str, ranking: str) -> np.ndarray:
        """Draws of the count at which the curve first reaches the threshold."""
        return first_crossing(self.counts(unit), self.effect(unit, ranking), self.rule.threshold)

    @cached_property
    def _weights(self) -> np.ndarray:
        count = self.prompts
        picks = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
        return np.vstack([np.ones(count), picks]).T / count

    @cached_property
    def _gap(self) -> np.ndarray:
        return (self.metrics[0] - self.metrics[1])[: len(self._weights)] @ self._weights


def first_crossing(counts: np.ndarray, effect: np.ndarray, threshold: float) -> np.ndarray:
    """For each column of `effect`, on the straight lines that join its points on a log axis."""
    reached = effect >= threshold
    after = np.where(reached.any(0), reached.argmax(0), len(counts) - 1)
    before, draws = np.maximum(after - 1, 0), np.arange(effect.shape[1])
    low, high = effect[before, draws], effect[after, draws]
    share = np.divide(threshold - low, high - low, out=np.ones_like(low), where=high > low)
    return counts[before] * (counts[after] / counts[before]) ** share.clip(0, 1)


@dataclass(frozen=True)
class Comparison:
    curves: Curves
    baseline: Curves

    @property
    def obstacle(self) -> str:
        both = self.baseline, self.curves
        return next((f"{each.version} {each.obstacle}" for each in both if each.obstacle), "")

    def factor(self, unit: str, ranking: str) -> Interval:
        """How many times fewer than the baseline it needs, with an interval paired by prompt."""
        return interval(self.baseline.needed(unit, ranking) / self.curves.needed(unit, ranking))


@dataclass(frozen=True)
class Panel:
    """The versions of one model that were measured on the same prompts, in the same way."""

    model: str
    task: str
    integration_steps: int = 0
    versions: tuple[Curves, ...] = ()

    def comparisons(self) -> Iterator[Comparison]:
        """Each version against the original, and the sparse one against its control too."""
        for baseline in self.versions:
            for curves in self.versions:
                if curves.version != baseline.version == ORIGINAL or baseline.is_control_of(curves):
                    yield Comparison(curves, baseline)


def panels(results: Iterable[Result], rule: Rule) -> list[Panel]:
    """In the order of the paper's figure."""

    def place(name: str, names: tuple[str, ...]) -> tuple[int, str]:
        return names.index(name) if name in names else len(names), name

    found: dict[tuple[Any, ...], Panel] = {}
    for result in sorted(results, key=lambda each: place(each.settings["version"], VERSIONS)):
        model, task, steps = (result.settings[x] for x in ("model", "task", "integration_steps"))
        points = result.settings["per_decade"]  # a crossing depends on the counts that were run
        key = steps, place(task, TASKS), model, result.data[0].fingerprint, points
        panel = found.get(key) or Panel(model, task, steps)
        found[key] = replace(panel, versions=(*panel.versions, Curves(result, rule)))
    return [found[key] for key in sorted(found)]


def published_factor(task: str, unit: str, ranking: str) -> tuple[float, str] | None:
    """The paper's factor of sparse against original, and the model that it is for."""
    table = published("circuit_factors")
    rows = table[(table["task"] == task) & (table["unit"] == unit) & (table["ranking"] == ranking)]
    return (float(rows["factor"].iloc[0]), rows["model"].iloc[0]) if len(rows) else None


def factor_text(factor: Interval) -> str:
    digits = 1 if factor.estimate >= 3 else 2
    return "{:.{n}f}× [{:.{n}f}, {:.{n}f}]".format(*factor, n=digits)
