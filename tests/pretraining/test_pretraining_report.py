import math

import numpy as np
import pytest
from matplotlib import pyplot
from scipy import stats

from dyadlib.lab.data import DataSource
from dyadlib.lab.results import Result
from dyadlib.studies import pretraining

DENSE, DYAD = [4.0, 4.3, 4.1], [4.1, 4.42, 4.21]


def results(arm, losses, model="OPT", is_sample=False):
    return [
        Result(
            key="",
            study="pretraining",
            version=1,
            settings={"model": model, "arm": arm},
            seed=seed,
            data=(DataSource("text", {}, "", is_sample),),
            builds_on=(),
            hardware={},
            libraries={},
            numbers={
                "parameters": 1000,
                "tokens_seen": 5000,
                "backends": [],
                "train_curve": [[1, 7.0], [2, loss]],
                "validation_curve": [[1, 5.0], [2, loss]],
                "validation_loss": loss,
                "unigram_loss": 6.0,
            },
        )
        for seed, loss in enumerate(losses)
    ]


def test_gaps_are_paired_by_model_and_seed():
    other = results("dense", [3.0, 2.0, 1.0], model="Pythia")
    runs = [*other, *results("dense", DENSE), *reversed(results("IT-4", DYAD))]
    row = pretraining.perplexity_table(runs).loc["OPT", "IT-4"]
    low, high = stats.ttest_rel(DYAD, DENSE).confidence_interval()
    assert row["perplexity"] == pytest.approx(stats.gmean(np.exp(DYAD)))
    assert row["unigram"] == pytest.approx(math.exp(6))
    ratios = 1 + row[["over_dense", "low", "high"]].to_numpy(float) / 100
    np.testing.assert_allclose(np.log(ratios), [0.11, low, high])
    assert row["gain_kept"] == pytest.approx(100 * (18 - sum(DYAD)) / (18 - sum(DENSE)))


@pytest.mark.parametrize(
    ("losses", "said", "unsaid"),
    [
        (DYAD, "11.6% higher (worse) than dense (95% interval +8.9% to +14.4%)", "cannot tell"),
        ([3.9, 4.2, 4.01], "lower (better)", "cannot tell"),
        ([4.1, 4.2, 4.13], "3 seeds cannot tell", "One seed"),
        ([4.1], "One seed cannot tell", "interval"),
    ],
)
def test_answer_follows_the_numbers(losses, said, unsaid):
    answer = pretraining.answer(results("dense", DENSE[: len(losses)]) + results("IT-4", losses))
    assert said in answer
    assert unsaid not in answer


@pytest.mark.parametrize("arm", ["dense", "IT-4"])
def test_one_arm_alone_is_reported_without_a_comparison(arm):
    alone = results(arm, [4.0], is_sample=True)
    answer = pretraining.answer(alone)
    assert f"{arm}: 54.6 with 1,000 parameters." in answer
    assert "SAMPLE" in answer
    figure = pretraining.loss_curves(alone)
    assert [axes.get_visible() for axes in figure.axes] == [True, True, False]
    pyplot.close(figure)


def test_figure_shows_the_floor_and_the_paired_gap():
    figure = pretraining.loss_curves(results("dense", DENSE) + results("IT-4", DYAD))
    _, validation, gap = ({x.get_label(): x.get_ydata() for x in a.lines} for a in figure.axes)
    pyplot.close(figure)
    np.testing.assert_allclose(validation["unigram"], 6.0)
    np.testing.assert_allclose(validation["IT-4"], [5.0, np.mean(DYAD)])
    np.testing.assert_allclose(gap["IT-4"], [0.0, 0.11])


def test_built_sizes_equal_those_derived_from_the_authors_config():
    known = pretraining.paper_sizes().query("derived_from_authors_config != ''")
    assert list(known.index) == [("OPT-125m", arm) for arm in ("dense", "IT-4", "IT-8")]
    assert known["parameters"].tolist() == known["derived_from_authors_config"].tolist()


def test_published_scores_leave_out_the_external_baseline():
    table = pretraining.published_blimp()
    assert table.loc[("OPT-125m", "10M"), ["dense", "IT-4"]].tolist() == [60.74, 64.1]
    assert set(table.columns) == {"dense", "IT-4", "OT-4", "DT-4", "IT-8"}
