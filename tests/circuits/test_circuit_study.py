"""Reading curves as factors, the verdict's rows, and a study of the reader's own checkpoints."""

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from tiny_architectures import tiny_model, tiny_tokenizer

from dyadlib.lab.circuit_curves import Panel, Rule, first_crossing, pack, panels, unpack
from dyadlib.lab.data import DataSource
from dyadlib.lab.loading import save_model
from dyadlib.lab.results import Result
from dyadlib.lab.run import Run
from dyadlib.models.gated_attention import gate_attention
from dyadlib.studies import circuits
from dyadlib.studies.circuits.circuit_figure import Edge, circuit_figure, circuit_size
from dyadlib.studies.circuits.figures import effect_figure
from dyadlib.studies.circuits.jobs import recorded
from dyadlib.studies.verdict import circuits as verdict
from dyadlib.studies.verdict.evidence import Evidence

COUNTS = np.array([1, 10, 100, 1000, 10_000])


def made(version, halfway, clean=(4.0,) * 20, prompts="a", is_sample=False, **changes):
    """Prompt by prompt, the effect rises by 0.5 a decade, and is 0.5 at `halfway` edges."""
    clean, halfway = np.array(clean), np.broadcast_to(halfway, 20)[:, None]
    effect = (0.5 + 0.5 * np.log10(COUNTS / halfway)).clip(0, 1)
    curve = pack(-1 + (clean[:, None] + 1) * effect)
    sweep = {"counts": pack([COUNTS]), "per prompt": curve, "global": curve}
    numbers = {"chance": 50, "metrics": pack([clean, [-1] * 20]), "edges": sweep, "heads": sweep}
    settings = {"model": "gpt2", "task": "IOI", "version": version, "integration_steps": 0}
    settings |= {"per_decade": 1, "weights": version} | changes
    numbers["control_weights"] = "control"
    data = (DataSource("IOI", {"scored": 20}, prompts, is_sample),)
    return Result(version, "circuits", 1, settings, 0, data, (), {}, {}, numbers)


def test_a_crossing_is_the_first_and_lies_on_the_drawn_line():
    effect = np.array([[0, 0.8, 1.0, 0.2, 1], [0.95, 0, 0, 0, 1], [0, 0, 0, 0, 0.5]]).T
    assert first_crossing(COUNTS, effect, 0.9) == pytest.approx([10**1.5, 1, 10_000])


def test_a_factor_is_the_ratio_of_the_counts_and_its_interval_is_paired():
    halfway = np.repeat([100, 1000], 10)
    (panel,) = panels([made("sparse", halfway / 10), made("original", halfway)], Rule(0.6))
    (comparison,) = panel.comparisons()
    assert comparison.factor("edges", "global") == pytest.approx((10, 10, 10), rel=1e-3)
    assert np.ptp(comparison.baseline.needed("edges", "global")) > 100

    (panel,) = panels([made("original", 100)], Rule())
    assert panel.versions[0].needed("edges", "global")[0] == pytest.approx(10**2.8)
    assert circuit_size(panel.versions[0]) == 1000
    assert len(panels([made("original", 100), made("sparse", 10, prompts="b")], Rule())) == 2


def test_only_its_own_control_and_the_same_counts_are_a_models_baseline():
    def baselines(*others):
        found = panels([made("sparse", 10), *others], Rule())
        return [each.baseline.result for panel in found for each in panel.comparisons()]

    own = made("control", 100)
    assert baselines(own, made("control", 1000, weights="retrained")) == [own]
    assert baselines(made("original", 100, per_decade=2)) == []


def test_the_verdict_repeats_edges_for_each_way_to_score_them_but_not_heads():
    results = [made(v, 100, integration_steps=n) for v in ("original", "sparse") for n in (0, 5)]
    table = verdict.sparse_table(Evidence("", "", {"circuits": results}))
    assert table[table.task == "IOI"].unit.value_counts().to_dict() == {"edges": 4, "heads": 2}


def test_a_model_that_cannot_do_the_task_gets_words_and_no_curve():
    results = [made("original", 100), made("sparse", 10, clean=[4] * 12 + [-0.5] * 8)]
    (panel,) = panels(results, Rule())
    figure = effect_figure([panel, Panel("SmolLM2", "Docstring")], "edges", "per prompt", 0.9)
    drawn, absent = figure.axes
    assert [text.get_text() for text in drawn.get_legend().get_texts()] == ["original: 631"]
    assert "sparse cannot do the task (60% right)" in drawn.get_xlabel()
    assert absent.texts[0].get_text() == "not recorded\npublished for sparse: 8.6× (OLMo-7B)"
    pyplot.close(figure)
    assert not panels(results, Rule(least_accuracy=55))[0].versions[1].obstacle
    (panel,) = panels([made("sparse", 10, clean=[-1] * 20)], Rule(least_accuracy=0))
    assert "no better on clean prompts" in panel.versions[0].obstacle


@pytest.mark.parametrize("threshold", [0.1, 0.9])
def test_the_threshold_does_not_strike_out_a_recorded_legend(threshold):
    plain = [each for each in recorded() if not each.settings["integration_steps"]]
    figure = effect_figure(panels(plain, Rule(threshold)), "edges", "per prompt", threshold)
    figure.draw_without_rendering()
    pyplot.close(figure)
    assert len(figure.axes) == 4
    for axes in figure.axes:
        box = axes.get_legend().get_window_extent().transformed(axes.transData.inverted())
        assert not box.y0 < threshold < box.y1


def test_the_recorded_answer_names_what_is_absent_and_needs_enough_prompts(tmp_path, monkeypatch):
    results = [made("original", 1000), made("sparse", 100)]
    monkeypatch.setattr("dyadlib.studies.circuits.report.recorded", lambda: results)
    report = circuits.Report.of_recorded(Run("smoke", tmp_path), Rule())
    assert [panel.task for panel in report.panels] == [
        "Greater-Than",
        "IOI",
        "Docstring",
        "IOI Long",
    ]
    assert report.answer().count("not recorded") == 3
    assert "sparse needs fewer edges than original (global: factor 10.0×" in report.answer()
    monkeypatch.setattr("dyadlib.studies.circuits.report.LEAST_PROMPTS", 21)
    assert "too few prompts" in report.answer() and "fewer" not in report.answer()


def test_of_two_circuits_at_one_count_the_earlier_crossing_is_drawn(tmp_path, monkeypatch):
    results = [made("original", 100), made("sparse", 50, integration_steps=5)]
    for result in results:
        result.numbers["strongest_edges"] = ["a0.1 logits 1"]
    titles = []
    monkeypatch.setattr(Run, "figure", lambda run, name, figure, title, data: titles.append(title))
    report = circuits.Report(Run("smoke", tmp_path), results, Rule())
    report.show_smallest_circuit()
    pyplot.close("all")
    assert [circuit_size(panel.versions[0]) for panel in report.panels] == [1000, 1000]
    assert "sparse gpt2 on IOI, integrated gradients" in titles[0]


def test_heads_that_write_to_the_logits_are_listed_apart(tmp_path):
    result = made("original", 100)
    edges = ["a0.0 a1.1.q 4", "m0 logits 3", "a1.1 logits 2", "m0 m1 1"]
    result.numbers.update(strongest_edges=edges, head_scores=pack([[3, 0.5], [-2, 1]]))
    circuits.Report(Run("smoke", tmp_path), [result], Rule()).show_components()
    (row,) = pd.read_csv(tmp_path / "tables" / "circuits_components.csv").to_numpy()
    assert list(row[-3:]) == ["a0.0 −a1.0 a1.1 a0.1", "a1.1", "m0"]


def test_an_edge_to_a_shared_key_is_drawn_to_the_heads_in_use():
    figure = circuit_figure([Edge("embedding", "a0.3-5.k", 1), Edge("a0.4", "logits", -2)])
    assert {text.get_text() for text in figure.axes[0].texts} == {"embedding", "a0.4", "logits"}
    pyplot.close(figure)


def test_the_verdict_sets_our_factor_beside_the_published_one():
    def row(*results):
        table = verdict.sparse_table(Evidence("", "", {"circuits": list(results)}))
        assert len(table) == 16
        return table.set_index(["unit", "ranking", "task"]).loc["edges", "per prompt", "IOI"]

    original, sparse = made("original", 1000), made("sparse", 100)
    assert list(row()) == ["42.8× (GPT-2)", "", "not recorded", "not recorded", "cannot tell"]
    found = row(original, sparse, made("control", 1000))
    assert (found["against original"], found["needs fewer"]) == ("10.0× [10.0, 10.0]", "holds")
    assert row(original, sparse, made("control", 10))["needs fewer"] == "does not hold"
    assert row(original, sparse)["needs fewer"] == "cannot tell"
    assert row(original, made("sparse", 100, is_sample=True))["against original"] == "not recorded"
    sparse.numbers["open_share"] = 0.033
    assert row(original, sparse)["our model"] == "gpt2 (20 prompts, 3.3% open)"
    del sparse.numbers["edges"]
    assert "cannot be used" in row(original, sparse)["against original"]
    dyad = verdict.dyad_table(Evidence("", "", {"circuits": [original, made("DYAD", 100)]}))
    verdicts = dyad[dyad.task == "IOI"].groupby("version")["needs fewer"].agg(set).to_dict()
    assert verdicts == {"DYAD": {"holds"}, "DYAD+tasks": {"cannot tell"}}


def test_two_checkpoints_on_the_readers_task(tmp_path, monkeypatch):
    first = tiny_model("gpt2", initializer_range=0.2)
    second = gate_attention(tiny_model("olmo", initializer_range=0.2), bias=0.0)
    for name, model in (("first", first), ("second", second)):
        save_model(model, tmp_path / name, tiny_tokenizer())
    rows = [f"w2 w{n} w3,w2 w60 w3,w{n},w61\n" for n in range(10, 14)]
    (tmp_path / "task.csv").write_text("clean,corrupted,answer,wrong\n" + "".join(rows))
    files = {"model": "first", "compared": "second", "task_file": "task.csv"}
    settings = circuits.choose_settings("smoke", **{k: tmp_path / v for k, v in files.items()})
    run, (family,) = Run("smoke", tmp_path / "out"), circuits.load_families(settings)
    results = circuits.study(run, settings, family)

    assert [each.settings["version"] for each in results] == ["original", "second (compared)"]
    token = int(family.tasks[0].scored[0].right[0].removeprefix(" w"))
    for result, model in zip(results, (first, second), strict=True):
        logits = model(torch.tensor([[2, token, 3]])).logits[0, -1].detach()
        expected = pytest.approx(float(logits[token] - logits[61]), rel=1e-3)
        assert unpack(result.numbers["metrics"])[0, 0] == expected
        assert unpack(result.numbers["edges"]["global"])[0, -1] == expected
        exported = pd.read_csv(circuits.scores_file(run, result.settings, result.key))
        assert len(exported) == 110 and exported.score.abs().is_monotonic_decreasing
    monkeypatch.delattr("dyadlib.studies.circuits.jobs.measure")
    assert circuits.study(run, settings, family) == results

    with pytest.raises(ValueError, match="no task is left for first: the tokenizer does not suit"):
        circuits.load_families(circuits.choose_settings("smoke", model=tmp_path / "first"))


def test_the_presets_share_out_the_tasks_as_the_paper_does():
    assert circuits.choose_settings("paper").plan() == {
        "openai-community/gpt2": ("Greater-Than", "IOI"),
        "allenai/OLMo-7B-hf": ("Docstring", "IOI Long"),
    }
    assert len(circuits.choose_settings("cpu", versions="dyad").plan()) == 1
    assert list(circuits.choose_settings("cpu", tasks="ioi_long").plan().values()) == [
        ("IOI Long",)
    ]


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"tasks": "IOU"}, "choose from Greater-Than"),
        ({"prompts": 1}, "from 2 to 2,000"),
        ({"compared": "gpt2"}, "set model too"),
        ({"model": "gpt2", "versions": "sparse"}, "only one of them"),
        ({"versions": "DYAD", "tasks": "Docstring"}, "DYAD runs only on"),
    ],
)
def test_bad_settings_are_refused(parameters, cause):
    with pytest.raises(ValueError, match=cause):
        circuits.choose_settings("cpu", **parameters)


def test_a_threshold_in_percent_is_refused():
    with pytest.raises(ValueError, match=r"from 0\.01 to 0\.99"):
        Rule(90)
