import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dyadlib.lab.comparison import compare, forest, means, with_margin
from dyadlib.lab.item_scores import mean_of_items
from dyadlib.lab.style import looks

DENSE, DYAD = [98.0, 98.4, 98.1], [97.5, 97.9, 97.5]


def rows(**scores):
    return pd.DataFrame(
        {"model": "m", "task": "t", "metric": "accuracy", "arm": arm, "seed": seed}
        | (score if isinstance(score, dict) else {"value": score})
        for arm, own in scores.items()
        for seed, score in enumerate(own)
    )


def test_gaps_are_scipys_paired_interval_on_the_seeds_that_both_have():
    results = rows(dense=[*DENSE, 50.0], mine=DYAD).sample(frac=1, random_state=0)
    ((_, gap),) = compare(results, "accuracy").iterrows()
    assert (gap.arm, gap.seeds, gap.baseline) == ("mine", 3, pytest.approx(np.mean(DENSE)))
    expected = stats.ttest_rel(DYAD, DENSE).confidence_interval()
    assert (gap.low, gap.high) == pytest.approx(tuple(expected))
    own = means(results, "accuracy").iloc[1]
    expected = stats.ttest_1samp(DYAD, 0).confidence_interval()
    assert (own.low, own.high) == pytest.approx(tuple(expected))


def test_one_seed_gives_no_interval_and_dense_alone_no_gap():
    gap = compare(rows(dense=[98.0], mine=[90.0]), "accuracy").iloc[0]
    assert gap.gap == -8 and np.isnan([gap.low, gap.high]).all()
    assert (alone := compare(rows(dense=DENSE), "accuracy")).empty
    assert forest(alone).axes


def test_the_doubt_from_items_is_that_of_a_paired_bootstrap():
    rng = np.random.default_rng(0)
    dense = [rng.random(size) < 0.7 for size in (400, 100)]
    mine = [right ^ (rng.random(len(right)) < 0.1) for right in dense]
    gap = compare(rows(dense=[mean_of_items(dense)], mine=[mean_of_items(mine)]), "accuracy")
    differences = [a.astype(float) - b for a, b in zip(mine, dense, strict=True)]
    drawn = sum(50 * rng.choice(x, (4000, len(x))).mean(axis=1) for x in differences)
    assert gap.gap.item() == pytest.approx(sum(50 * x.mean() for x in differences))
    assert (gap.high - gap.gap).item() == pytest.approx(1.96 * drawn.std(), rel=0.05)


def test_runs_of_other_settings_are_never_averaged_together():
    results = pd.concat(rows(dense=DENSE, mine=DYAD).assign(width=x) for x in (32, 64))
    with pytest.raises(ValueError, match="differ in width"):
        compare(results, "accuracy")
    assert compare(results, "accuracy", by=["width"]).width.tolist() == [32, 64]
    with pytest.raises(ValueError, match="no metric 'loss': choose from accuracy"):
        compare(results, "loss")


def test_no_two_arms_look_alike():
    arms = ["dense", "IT-4", "DYAD", "DT-8", "OT-2", *(f"mine {n}" for n in range(45))]
    assert len({tuple(look.values()) for look in looks(arms).values()}) == 50
    assert looks(arms)["IT-4"] == looks(["IT-4"])["IT-4"]


@pytest.mark.parametrize(
    ("metric", "more", "ends"),
    [
        ("accuracy", {}, (0, 100)),
        ("score", {"measure": "F1"}, (0, 100)),
        ("second score", {"measure": "MCC"}, (-100, 100)),
        ("loss", {}, stats.t.interval(0.95, 1, 55, 20)),
    ],
)
def test_an_interval_ends_where_its_scale_does(metric, more, ends):
    rows = pd.DataFrame({"arm": "a", "seed": [0, 1], "metric": metric, "value": [35, 75], **more})
    table = means(rows, metric, by=[])
    assert (table.low.item(), table.high.item()) == pytest.approx(ends)
    assert with_margin(table).item() == {"loss": "55.0 ±254.1"}.get(
        metric, f"55.0 ({ends[0]:.1f}–100.0)"
    )
