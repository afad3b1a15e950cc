"""The share of dense's compute, on losses whose answer is known."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dyadlib.lab import scaling
from dyadlib.lab.pretraining_presets import plan


def budgets(worth):
    """An IT-4 step costs 0.8 of dense's FLOPs and 0.9 of its time, and is worth so many of its."""
    rows = pd.DataFrame(
        {"model": "m", "arm": arm, "seed": seed, "steps": steps, "metric": "validation loss"}
        | {"value": 9 + seed - 0.3 * np.log(steps * (own if arm == "IT-4" else 1))}
        for seed, own in enumerate(worth)
        for arm in ("dense", "IT-4")
        for steps in (100, 300, 900)
    )
    costs = pd.DataFrame(
        {"model": "m", "arm": arm, "metric": f"step {unit}", "value": value}
        for arm, values in {"dense": (1e12, 60), "IT-4": (0.8e12, 54)}.items()
        for unit, value in zip(["FLOPs", "seconds"], values, strict=True)
    )
    return scaling.with_compute(rows, costs)


@pytest.mark.parametrize(("unit", "cost"), [("TFLOPs", 0.8), ("minutes", 0.9)])
def test_the_share_is_cost_over_worth_and_is_never_extrapolated(unit, cost):
    worth = np.array([0.5, 0.6, 0.7])
    shares = scaling.share_of_compute(budgets(worth), unit)
    assert shares.steps.tolist() == [300, 900]
    logs = np.log(100 * cost / worth)
    ends = np.exp([logs.mean(), *stats.ttest_1samp(logs, 0).confidence_interval()])
    np.testing.assert_allclose(shares[["value", "low", "high"]], [ends, ends])


def test_a_budget_counts_only_if_every_seed_lies_in_denses_range():
    assert scaling.share_of_compute(budgets([0.9, 1.1]), "TFLOPs").steps.tolist() == [300]


def test_cpu_has_three_budgets_of_three_arms():
    shorter = scaling.shorter_plans("cpu", plan("cpu"))
    assert {one.recipe.steps for one in shorter} == {411, 1233} and len(shorter) == 2 * 3 * 3
    assert {x.recipe.steps for x in scaling.shorter_plans("cpu", plan("cpu", steps=150))} == {50}
