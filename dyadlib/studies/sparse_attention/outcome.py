"""All the results about one sparse model, from a live run or from the recorded study."""

from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from dyadlib.lab import intervals
from dyadlib.lab.data import DataSource
from dyadlib.lab.results import Result, recorded
from dyadlib.lab.run import Run
from dyadlib.lab.sparsifying.pair import SPARSE_STUDY, sparsified_pair
from dyadlib.studies.sparse_attention import scores
from dyadlib.studies.sparse_attention.settings import Settings


@dataclass(frozen=True, repr=False)
class Outcome:
    training: Result
    scores: Result

    @property
    def label(self) -> str:
        recipe = self.training.settings
        label = f"{recipe['model']}, margin {recipe['margin']:g}"
        if recipe["control_steps"] < recipe["steps"]:
            return label
        kind = "matched" if recipe["control_steps"] == recipe["steps"] else "longer"
        return f"{label}, {kind} control"

    @property
    def control_step(self) -> int:
        """The step at which the control was kept."""
        return self.training.numbers["control"]["best_step"]

    @property
    def control_was_cut_short(self) -> bool:
        """Whether it was still improving when its steps ran out."""
        return 0 < self.control_step == self.training.settings["control_steps"]

    @property
    def sources(self) -> tuple[DataSource, ...]:
        return self.scores.data

    @property
    def reference(self) -> str:
        """Whichever of "original" and "control" has the lower held-out loss."""
        numbers = self.scores.numbers
        return min(("original", "control"), key=lambda name: fmean(numbers[name]["losses"]))

    @property
    def reference_losses(self) -> list[float]:
        return self.scores.numbers[self.reference]["losses"]

    def with_best_reference(self, others: Iterable["Outcome"]) -> "Outcome":
        """Of this and the others of its model and blocks, the one with the best dense model."""

        def scored_on(outcome: Outcome) -> tuple[Any, ...]:
            return outcome.scores.settings["model"], outcome.sources, len(outcome.reference_losses)

        # The original is the same in all of them, but for another machine's rounding.
        tuned = (each for each in others if each.reference == "control" and each.control_step)
        alike = [self, *(each for each in tuned if scored_on(each) == scored_on(self))]
        return min(alike, key=lambda outcome: fmean(outcome.reference_losses))

    @property
    def control_gain(self) -> float:
        """What fine-tuning alone took off the original's held-out loss."""
        numbers = self.scores.numbers
        return fmean(numbers["original"]["losses"]) - fmean(numbers["control"]["losses"])

    def excess(self, scored: dict[str, Any]) -> intervals.Interval:
        """A model's loss above the reference's, paired over the blocks that it was scored on."""
        gaps = np.subtract(scored["losses"], self.reference_losses[: len(scored["losses"])])
        return intervals.interval(intervals.over_items(gaps[None], np.random.default_rng(0))[0])


def study(run: Run, settings: Settings, model: str) -> Outcome:
    """Train and score whatever the run's folder lacks."""
    pair = sparsified_pair(run, model, **settings.recipe_changes)
    print(pair.subject)
    print(f"The sparse model is in {pair.sparse.relative_to(run.out)}")
    return Outcome(pair.results[1], scores.score_pair(run, pair, settings.scoring))


def recorded_outcomes() -> list[Outcome]:
    """Scores of weights that were since trained again, under the same key, are left out."""
    trained = {(each.key, each.numbers["weights"]): each for each in recorded(SPARSE_STUDY)}
    found = [
        Outcome(training, each)
        for each in recorded(scores.STUDY)
        if (training := trained.get((each.builds_on[1], each.settings["weights"][1])))
    ]
    return sorted(found, key=lambda outcome: outcome.label.lower())
