"""The first notebook's figure and tables, on results with known numbers."""

from math import exp, isnan

import made_results as made
import pytest
from matplotlib import pyplot
from scipy import stats

from dyadlib.lab.quick_costs import Cost, QuickCosts
from dyadlib.studies import blimp, glue_plus, running_costs
from dyadlib.studies.speed.report import with_speedups
from dyadlib.studies.verdict import headline, headline_figure, read_evidence
from dyadlib.studies.verdict.evidence import Evidence


def bands(evidence):
    quality = headline.quality_band(evidence, blimp.estimate, glue_plus.estimate)
    return headline.cost_band(evidence, with_speedups), quality


def words(cost, quality):
    figure = headline_figure(cost, quality)
    pyplot.close(figure)
    return [" ".join(each.get_text().split()) for each in figure.findobj(pyplot.Text)]


def test_quality_is_paired_with_each_familys_dense_on_real_data(tmp_path):
    losses = {"dense": [4.0, 4.5, 5.0], "narrow": [4.3], "IT-4": [4.1, 4.7, 5.3]}
    for arm, right in {"dense": 700, "narrow": 600, "IT-4": 650}.items():
        for seed, loss in enumerate(losses[arm]):
            made.score_pairs(made.train(tmp_path, arm, seed, loss), made.first(right), "Zorro")
    for arm, loss in {"dense": 3.0, "IT-4": 2.0}.items():
        made.train(tmp_path, arm, loss=loss, model="Pythia")
        made.train(tmp_path, arm, model="Toy", is_sample=True)
    made.train(tmp_path, "Monarch", steps=7)  # no dense model was trained so
    cost, quality = bands(read_evidence(tmp_path))

    perplexity, _, zorro, glue = quality.panels
    assert [point[:2] for point in perplexity.points] == [
        *(("OPT", arm) for arm in ("dense", "IT-4", "narrow")),
        *(("Pythia", arm) for arm in ("dense", "IT-4")),
    ]
    dense, dyad, narrow, *pythia = (point.value for point in perplexity.points)
    gap = stats.ttest_rel(losses["IT-4"], losses["dense"]).confidence_interval()
    assert dyad == pytest.approx([exp(4.7), exp(4.5 + gap.low), exp(4.5 + gap.high)])
    estimates = [each.estimate for each in (dense, narrow, *pythia)]
    assert estimates == pytest.approx([exp(4.5), exp(4.3), exp(3), exp(2)])
    assert perplexity.floor == ("unigram", exp(6))

    assert [point.value.estimate for point in zorro.points] == pytest.approx([70, 65, 60])
    half = 196 * (0.05 * 0.95 / 1000) ** 0.5  # the two differ on 5% of the pairs
    assert zorro.points[1].value[1:] == pytest.approx([65 - half, 65 + half], abs=0.2)
    assert isnan(zorro.points[2].value.low) and zorro.floor == ("chance", 50) and not glue.points

    shown = words(cost, quality)
    assert {"OPT DYAD-IT-4", "65.0", "60.0*", "not recorded"} <= set(shown)
    key = "*: 1 seed only. Not recorded: the quality of low-rank, Monarch, block-diagonal."
    assert any(text.endswith(key) for text in shown)
    assert "OPT IT-4 65.0 (63." in headline.answer([quality])
    assert "403.4" in headline.findings_table([quality])["value"].tolist()


def test_speeds_are_over_the_quicker_dense_on_a_cpu(tmp_path):
    seconds = {"fastest dense": 8, "F.linear": 6, "IT-4": 3, "low rank": 4}
    rows = [made.timed(arm, taken, phase="training") for arm, taken in seconds.items()]
    made.profile(tmp_path, "rivals", rows)
    made.profile(tmp_path, "rivals", [*rows, made.timed("IT-8", 1)], device="cuda")
    made.profile(tmp_path, "training step", rows, models=["tiny OPT"])
    block, step, _ = bands(read_evidence(tmp_path))[0].panels
    speeds = {point.arm: point.value.estimate for point in block.points}
    assert speeds == {"dense": 1, "IT-4": 2, "low-rank": 1.5} and not step.points


def test_with_nothing_recorded_every_panel_says_so():
    empty = bands(Evidence("nothing", "none"))
    assert words(*empty).count("not recorded") == 7
    assert headline.findings_table(empty).empty and "nothing is recorded" in headline.answer(empty)


def test_running_costs_add_up_only_when_every_notebook_is_measured(monkeypatch):
    def rows(notebooks):
        costs = notebooks and QuickCosts({"cpu": "a CPU", "cores": 2}, {}, notebooks)
        monkeypatch.setattr(running_costs, "quick_costs", lambda: costs)
        return running_costs.table()[0].to_numpy().tolist()

    *names, _ = (name for name, *_ in rows(None))
    assert rows(None)[0] == ["00_start_here", "not measured", "not measured"]
    some = rows({names[0]: Cost(59.6, 3 * 2**29, False)})
    assert some[0][1:] == ["1:00", "1.5"] and some[-1][1] == "not measured"
    every = {name: Cost(60, at * 2**30, at == 3) for at, name in enumerate(names, 1)}
    assert rows(every)[-1] == ["all, in order [SAMPLE]", f"{len(names)}:00", f"{len(names)}.0"]
