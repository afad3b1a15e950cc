"""What a reader can do from the parameters cell, or from papermill."""

import pandas as pd
import pytest
import torch
from matplotlib.text import Text
from notebook_code import run_notebook
from torch import nn

from dyadlib.cli import main
from dyadlib.lab import load_results
from dyadlib.lab.run import Run

RANK = 6


class Bottleneck(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, RANK, False), nn.Linear(RANK, outputs, False))


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    return tmp_path_factory.mktemp("researcher")


@pytest.fixture
def exhibits(monkeypatch):
    """The text of each table and figure of this run's own numbers."""
    texts = {}

    def note(run, name, shown, title, samples=None):
        if samples is None and isinstance(shown, pd.DataFrame):
            texts[f"table {name}"] = shown.to_string()
        elif samples is None:
            shown.draw_without_rendering()
            texts[f"figure {name}"] = " ".join(text.get_text() for text in shown.findobj(Text))

    monkeypatch.setattr(Run, "table", note)
    monkeypatch.setattr(Run, "figure", note)
    monkeypatch.setattr(torch, "save", None)  # no pickle
    return texts


@pytest.mark.parametrize("name", ["mnist", "pretraining", "blimp", "glue_plus", "open_llm"])
def test_a_layer_of_ones_own_is_in_every_table_and_figure_with_its_costs(name, out, exhibits):
    run_notebook(name, out, arms={"mine": Bottleneck})
    of_arms = {title: text for title, text in exhibits.items() if "dense" in text}
    assert {title.split()[0] for title in of_arms} == {"table", "figure"}
    assert [title for title, text in of_arms.items() if "mine" not in text] == []
    assert any("parameters" in x and "FLOPs" in x and "step ms" in x for x in of_arms.values())


def test_its_parameters_and_flops_are_counted_and_the_sweep_has_both_arms(out):
    run_notebook("pretraining", out, "pretraining_sweep", arms={"mine": Bottleneck})
    results = load_results(out, "pretraining").query("model == 'NanoChat'")
    wide = results.pivot_table("value", "arm", "metric")
    saved = wide.loc["dense"] - wide.loc["mine"]
    assert saved["parameters"] == 2 * (32 * 128 - RANK * (32 + 128))
    assert saved["training FLOPs"] == 6 * saved["parameters"] * 60 * 8 * 31

    swept = load_results(out, "width_sweep")
    flops = swept.pivot_table("value", ["arm", "width"], "metric")["training FLOPs"]
    assert flops["mine", 32] < flops["dense", 32] < flops["dense", 64]
    assert flops["mine", 32] < flops["mine", 64] < flops["dense", 64]


def test_papermill_sets_the_shape_the_recipe_the_seeds_and_the_layer(tmp_path, monkeypatch):
    (tmp_path / "my_layers.py").write_text("from torch.nn import Linear as Plain")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    settings = {"depth": 2, "width": 48, "ff_width": 80, "optimiser": "AdamW"}
    settings["learning_rate"] = 0.01
    given = settings | {"tokens": 12_800, "seeds": [7], "arms": "my_layers:Plain"}
    words = [word for name, value in given.items() for word in ("-p", name, str(value))]
    options = ["--preset", "smoke", "--out", str(tmp_path / "out")]
    assert main(["reproduce", "pretraining", *options, *words]) == 0

    results = load_results(tmp_path / "out", "pretraining")
    read = results.query("model == 'NanoChat' and metric == 'tokens read'")
    assert set(read.arm) == {"dense", "Plain"}
    expected = settings | {"seed": 7, "value": 12_800}
    assert read[list(expected)].to_dict("records") == [expected] * 2
