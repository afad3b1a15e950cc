"""Curves of explained effect: their rows, which docs/formats.md lists, and their factors."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dyadlib.lab.comparison import means
from dyadlib.lab.item_scores import mean_of_items, unpacked

THRESHOLD = 0.9
# Results that agree in these were measured on the same prompts, in the same way.
PANEL = ["model", "task", "integration_steps", "per_decade", "seed", "prompt_set"]
_RESAMPLES = 2000
_LEAST_MARGIN = 0.4  # of the way from chance to perfect accuracy


@dataclass(frozen=True)
class Curves:
    """One model on one task. Draw 0 is the prompts as they are, and the others resample them.

    An effect goes from the corrupted metric to the clean one. For a unit that is not patched from
    the twin, the table starts at a count of 0, and the effect goes from there to its last column.
    """

    clean: np.ndarray
    corrupted: np.ndarray
    patched: dict[tuple[str, str], pd.DataFrame]  # by unit and ranking: (scored prompts, counts)
    chance: float
    is_sample: bool = False

    @classmethod
    def read(cls, rows: pd.DataFrame) -> "Curves":
        """From the rows of one result."""
        by_metric = dict(list(rows.groupby("metric")))
        clean, corrupted = (_items(by_metric[f"{x} metric"])[0] for x in ("clean", "corrupted"))
        patched = {
            (unit, ranking): pd.DataFrame(_items(own).T, columns=own.kept.astype(int))
            for (unit, ranking), own in by_metric["patched metric"].groupby(["unit", "ranking"])
        }
        chance = by_metric["chance"].value.item()
        return cls(clean, corrupted, patched, chance, rows["sample"].any())

    def rows(self) -> Iterator[dict[str, Any]]:
        yield {"metric": "accuracy", **mean_of_items([self.clean > 0])}
        yield {"metric": "chance", "value": self.chance}
        yield {"metric": "clean metric", **mean_of_items([self.clean], scale=1)}
        yield {"metric": "corrupted metric", **mean_of_items([self.corrupted], scale=1)}
        for (unit, ranking), table in self.patched.items():
            if not self.obstacle():
                name = f"{unit} needed" + f", {ranking}" * (ranking != "per prompt")
                yield {"metric": name, "value": float(self.needed(unit, ranking)[0])}
            for kept, metrics in table.items():
                where = {"unit": unit, "ranking": ranking, "kept": kept}
                yield {"metric": "patched metric", **where, **mean_of_items([metrics], scale=1)}

    def obstacle(self, least_accuracy: float | None = None) -> str:
        """Why there is no behaviour to explain, or nothing. A sample passes whatever it can do."""
        if least_accuracy is None:
            least_accuracy = self.chance + _LEAST_MARGIN * (100 - self.chance)
        if (accuracy := 100 * np.mean(self.clean > 0)) < least_accuracy and not self.is_sample:
            return f"cannot do the task ({accuracy:.0f}% right)"
        gap, low, _ = interval(self._means(self.clean - self.corrupted))
        if gap == 0 or (low <= 0 and not self.is_sample):
            return "does no better on clean prompts than on corrupted"
        return ""

    def counts(self, unit: str, ranking: str) -> np.ndarray:
        return np.array([count for count in self.patched[unit, ranking] if count])

    def effect(self, unit: str, ranking: str) -> np.ndarray:
        """(counts, draws) of (patched − corrupted) / (clean − corrupted), each a mean."""
        table = self.patched[unit, ranking]
        patched, low, high = (
            table[self.counts(unit, ranking)].to_numpy().T,
            self.corrupted,
            self.clean,
        )
        if 0 in table:
            low, high = table[0].to_numpy(), patched[-1]
        gained, gap = self._means(patched) - self._means(low), self._means(high - low)
        return np.divide(gained, gap, out=np.zeros_like(gained), where=gap != 0)

    def needed(self, unit: str, ranking: str, threshold: float = THRESHOLD) -> np.ndarray:
        """Draws of where the curve first reaches the threshold, on a logarithmic axis."""
        counts, effect = self.counts(unit, ranking), self.effect(unit, ranking)
        reached = effect >= threshold
        after = np.where(reached.any(0), reached.argmax(0), len(counts) - 1)
        before, draws = np.maximum(after - 1, 0), np.arange(effect.shape[1])
        low, high = effect[before, draws], effect[after, draws]
        share = np.divide(threshold - low, high - low, out=np.ones_like(low), where=high > low)
        return counts[before] * (counts[after] / counts[before]) ** share.clip(0, 1)

    @cached_property
    def _weights(self) -> np.ndarray:
        """The same for every model, which pairs their draws."""
        count = len(next(iter(self.patched.values())))
        picks = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLES)
        return np.vstack([np.ones(count), picks]).T / count

    def _means(self, by_prompt: np.ndarray) -> np.ndarray:
        return by_prompt[..., : len(self._weights)] @ self._weights


def interval(draws: np.ndarray) -> tuple[Any, Any, Any]:
    """The estimate and the ends of its 95% interval, over the last axis."""
    low, high = np.quantile(draws[..., 1:], [0.025, 0.975], axis=-1)
    return draws.T[0], low, high


def factors(
    results: pd.DataFrame,
    against: str = "original",
    threshold: float = THRESHOLD,
    least_accuracy: float | None = None,
) -> pd.DataFrame:
    """How many times fewer units than `against` each arm needs, paired by prompt.

    Where either model has no behaviour to explain, `remark` says so and the numbers are missing.
    """
    found = []
    for names, panel in results[results.study == "circuits"].groupby(PANEL, sort=False):
        arms = [(rows.arm.iloc[0], Curves.read(rows)) for _, rows in panel.groupby("key")]
        pairs = [(x, *y) for name, x in arms if name == against for y in arms if y[0] != against]
        for baseline, arm, own in pairs:
            causes = {against: baseline.obstacle(least_accuracy), arm: own.obstacle(least_accuracy)}
            remark = next((f"{name} {cause}" for name, cause in causes.items() if cause), "")
            for (unit, ranking), table in own.patched.items():
                theirs, ours = (x.needed(unit, ranking, threshold) for x in (baseline, own))
                numbers = [np.nan] * 5 if remark else [theirs[0], ours[0], *interval(theirs / ours)]
                found.append([*names, unit, ranking, arm, len(table), *numbers, remark])
    columns = ["unit", "ranking", "arm", "prompts", "baseline", "needed", "factor", "low", "high"]
    return pd.DataFrame(found, columns=[*PANEL, *columns, "remark"])


def over_seeds(found: pd.DataFrame) -> pd.DataFrame:
    """`factors` of several seeds as one: geometric means, with a 95% t interval over the seeds."""
    pooled, same = [], ["model", "task", "integration_steps", "per_decade", "prompts"]
    for _, own in found.groupby([*same, "unit", "ranking", "arm"], sort=False):
        if own.seed.nunique() < max(2, len(own)):
            pooled += own.assign(seeds=1).to_dict("records")
            continue
        logs = np.log(own[["baseline", "needed", "factor"]])
        row = {**own.iloc[0], **np.exp(logs.mean(skipna=False)), "remark": own.remark.max()}
        row |= {"seeds": len(own), "low": np.nan, "high": np.nan}
        if not row["remark"]:
            mean = means(own.assign(metric="log", value=logs.factor), "log", by=[]).iloc[0]
            row |= {"low": np.exp(mean.low), "high": np.exp(mean.high)}
        pooled.append(row)
    return pd.DataFrame(pooled, columns=[*found, "seeds"])


def by_layers(results: pd.DataFrame) -> pd.DataFrame:
    """Our own models' rows, with their layers as the arm, and their version in `model`."""
    own = results.reindex(columns=list(dict.fromkeys([*results, "layers"]))).dropna(subset="layers")
    names = zip(own.model, own.layers, own.arm, strict=True)
    models = [model.removesuffix(layers) + arm for model, layers, arm in names]
    return own.assign(model=models, arm=own.layers).astype({"model": str, "arm": str})


def _items(rows: pd.DataFrame) -> np.ndarray:
    return np.array([unpacked(items)[0][1] for items in rows["items"]])
