"""The four widgets, moved as a reader moves them. The browser's part is tests/browser."""

import numpy as np
import pandas as pd
import pytest
import torch
from ipywidgets import IntSlider
from matplotlib.figure import Figure

from dyadlib.lab import grammar, widgets
from dyadlib.lab.checkpoints import seal
from dyadlib.lab.circuit_curves import Rule, pack
from dyadlib.lab.data import DataSource
from dyadlib.lab.loading import save_model
from dyadlib.lab.results import Result
from dyadlib.lab.run import Run
from dyadlib.lab.toy_model import toy_gpt2
from dyadlib.lab.widgets import Explorer, View
from dyadlib.studies import layer
from dyadlib.studies.blimp.settings import Settings as PairSettings
from dyadlib.studies.blimp.widget import pair_widget
from dyadlib.studies.circuits import Report
from dyadlib.studies.circuits.widget import edges_widget
from dyadlib.studies.speed import widget as speed_widget
from dyadlib.studies.speed.settings import Settings
from dyadlib.studies.speed.study import Measured


@pytest.fixture(autouse=True)
def shown(monkeypatch):
    """What reaches the page. Rendering, which is slow, is left to the notebooks."""
    forms = []

    class Handle:
        def display(self, form, raw):
            forms.append(form)

        update = display

    monkeypatch.setattr(widgets, "DisplayHandle", Handle)
    monkeypatch.setattr(widgets, "show", lambda controls: None)
    monkeypatch.setattr(Figure, "savefig", lambda self, file, **options: file.write(b"picture"))
    return forms


def move(explorer, **values):
    for name, value in values.items():
        explorer.controls[name].value = value
    if explorer.button:
        explorer.button.click()
    return explorer.view


def bars(axes):
    return [bar.get_width() for bar in axes.patches]


def test_a_picture_stands_without_the_controls_and_a_failure_replaces_it(shown):
    explorer = Explorer(lambda x: View(f"<b>{1 / x}", Figure()), {"x": IntSlider(2)})
    explorer._ipython_display_()
    assert shown[0] == {"text/plain": "<b>0.5"} and "image/png" in shown[1]
    move(explorer, x=0)
    assert "ZeroDivisionError" in shown[2]["text/plain"] and "image/png" not in shown[3]
    move(explorer, x=4)
    assert shown[4] == {"text/plain": "<b>0.25"} and "image/png" in shown[5]


def test_the_pattern_follows_the_controls():
    explorer = layer.pattern_widget()
    view = move(explorer, variant="ot", n_dyad=2, in_features=4, out_features=4)
    # U holds the diagonal blocks (1). V's block i reads slice i and writes rows i and i + 2 (2).
    expected = [[3, 3, 0, 0], [1, 1, 2, 2], [2, 2, 1, 1], [0, 0, 3, 3]]
    assert view.figure.axes[0].images[0].get_array().tolist() == expected
    assert "16 weights" in view.caption and "fill 75.0%" in view.caption
    assert "OT-16, 256 to 1" in move(explorer, n_dyad=99, in_features=10**6, out_features=0).caption


def test_a_shape_is_timed_only_on_a_click_and_within_limits(monkeypatch):
    timed, measure = [], speed_widget.layers.inference_and_training
    monkeypatch.setattr(speed_widget, "_SECONDS", 0)
    monkeypatch.setattr(speed_widget, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(
        speed_widget.layers,
        "inference_and_training",
        lambda *given: timed.append(given) or measure(*given),
    )
    point = {"varied": "tokens", "width": 768, "tokens": 64}
    rows = [
        point | {"arm": arm, "phase": phase} | dict.fromkeys(("low", "median", "high"), seconds)
        for arm, seconds in {"fastest dense": 0.008, "F.linear": 0.006, "IT-4": 0.002}.items()
        for phase in ("inference", "training")
    ]
    explorer = speed_widget.shape_widget(Settings(), Measured(pd.DataFrame(rows), "a CPU"))
    axes = explorer.view.figure.axes[0]
    assert bars(axes) == [8, 6, 2] and axes.texts[-1].get_text() == "3.00×"
    explorer.controls["inputs"].value = 24
    assert not timed

    view = move(explorer, outputs=10, tokens=3, variant="dt", n_dyad=2)
    ((modules, x, *_),) = timed
    assert modules["DT-2"].pattern.arguments == (24, 10, 2, "dt") and x.shape == (3, 24)
    assert "24 to 10 features on 3 tokens" in view.caption and min(bars(view.figure.axes[1])) > 0
    for shape in [(4096, 4096, 10**9), (16_384, 16_384, 1)]:
        view = move(explorer, **dict(zip(("inputs", "outputs", "tokens"), shape, strict=True)))
        assert "at most" in view.caption and view.figure is None
    assert len(timed) == 1 and not explorer.button.disabled


def test_a_pair_gets_the_models_own_log_probabilities_and_stays_text(tmp_path, shown):
    model, tokenizer = toy_gpt2(positions=128)
    folder = tmp_path / "checkpoints" / "pretraining" / "kept" / "model"
    save_model(model, folder, tokenizer)
    seal(folder, {})
    data = DataSource("pairs", {}, "a"), DataSource("text", {}, "b", is_sample=True)
    results = [
        Result("", "blimp", 1, {"model": arm, "arm": arm}, 0, data, (key,), {}, {}, {})
        for arm, key in [("dense", "kept"), ("IT-4", "deleted"), ("unigram", "kept")]
    ]
    explorer = pair_widget(Run("smoke", tmp_path), PairSettings(2, str(folder), 2), results)

    def log_probability(sentence):
        words = tokenizer(f" {sentence}", add_special_tokens=False).input_ids
        tokens = torch.tensor([[tokenizer.eos_token_id, *words]])
        return -len(words) * model.eval()(tokens, labels=tokens).loss.item()

    good, bad = grammar.sentences(2, seed=0)
    axes = move(explorer, good=good, bad=f" {bad}\n", with_landmark=True).figure.axes[0]
    assert bars(axes) == pytest.approx([log_probability(good) - log_probability(bad)] * 2, abs=1e-3)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["dense [SAMPLE]", "model"]

    markup = "<img src=x> $x_$ 猫"
    view = move(explorer, good=markup, bad=markup, with_landmark=False)
    assert shown[-2] == {"text/plain": f"0 of 1 models prefer {markup!r} to {markup!r}"}
    for sentence in (" ", "a" * 301):
        view = move(explorer, good=sentence)
        assert "1 to 300 characters" in view.caption and view.figure is None
    empty = pair_widget(Run("smoke", tmp_path / "other"), PairSettings(2, None, 2), results)
    assert "no model's weights" in empty.view.caption


def test_edges_go_weakest_first_and_the_nodes_stay_put(tmp_path):
    def report(*versions):
        numbers = {
            "chance": 50,
            "metrics": pack([[3] * 4, [-1] * 4]),
            "edges": {"counts": ["1 2 3 50"], "global": pack(np.tile([0, 1, 2, 3], (4, 1)))},
            "strongest_edges": ["m0 logits 3", "embedding m0 -2", "embedding a0.1.v 1"],
        }
        settings = {"model": "toy", "task": "IOI", "integration_steps": 0, "per_decade": 1}
        data = (DataSource("IOI", {"scored": 4}, "a"),)
        results = [
            Result(each, "circuits", 1, settings | {"version": each}, 0, data, (), {}, {}, numbers)
            for each in versions
        ]
        return Report(Run("smoke", tmp_path), results, Rule())

    def nodes(view):
        return {text.get_text(): text.get_position() for text in view.figure.axes[0].texts}

    explorer = edges_widget(report("original"), report("sparse"))
    three, one = explorer.view, move(explorer, kept=1)
    assert "original toy on IOI: 3 of 50 edges explain 0.75" in three.caption
    assert "1 of 50 edges explain 0.25" in one.caption
    assert [len(view.figure.axes[0].patches) for view in (three, one)] == [3, 1]
    assert nodes(one) == {name: nodes(three)[name] for name in ("m0", "logits")}
    caption = move(explorer, circuit=1, kept=50).caption
    assert caption.startswith("sparse") and "The strongest 3 are drawn" in caption
    assert "none has a circuit" in edges_widget(report(), report()).view.caption
