"""The notebook, and the job behind it."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch
from notebook_code import run_notebook
from tiny_architectures import tiny_model
from torch import nn

from dyadlib import convert
from dyadlib.lab import grammar, load_results
from dyadlib.lab.files import bundled
from dyadlib.lab.glue_runs import PROTOCOLS, score_task
from dyadlib.lab.loading import save_model
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.published import published
from dyadlib.lab.results import read_result, tidy
from dyadlib.lab.tokens import train_tokenizer
from dyadlib.lab.training import MissingGpu


class Thin(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 8), nn.Linear(8, outputs))


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    out = tmp_path_factory.mktemp("glue")
    return run_notebook("glue_plus", out, arms={"mine": Thin}, tasks="BoolQ multirc, MRPC")


def test_a_readers_layer_is_in_every_table(smoke):
    for name in ("tasks", "means", "mean_intervals", "runs", "against_dense", "costs"):
        assert "mine" in (smoke["run"].out / "tables" / f"glue_plus_{name}.csv").read_text()


def test_the_authors_means_follow_from_their_scores(smoke):
    theirs = (
        published("dyad_quality")
        .query("benchmark == 'GLUE+' and task == 'mean'")
        .dropna(subset="corpus")
    )
    ours = smoke["paper_scores"]().query("task == '11-score mean'").set_index(["model", "arm"])
    found = ours.value[
        list(zip(theirs.architecture + " " + theirs.corpus, theirs.arm, strict=True))
    ]
    assert found.tolist() == pytest.approx(theirs.value.tolist(), abs=0.006)


def test_the_record_has_the_rows_of_a_new_run(smoke):
    new = load_results(smoke["run"].out, "glue_plus").query("task == 'MRPC'")
    old = (tidy([read_result(x)]) for x in bundled("data").glob("results/energy/*.json"))
    old = next(rows for rows in old if rows.task[0] == "MRPC")
    assert set(old.metric) == set(new.metric)
    assert set(old) - set(new) <= {"tuning_patience"}


def test_the_scored_split_has_no_say_in_training(smoke, tmp_path):
    data, model = smoke["data"][0], smoke["models"][0]
    flipped = [row._replace(label=1 - row.label) for row in data.splits["validation"]]
    one, other = (
        pd.DataFrame(score_task(each, model, smoke["protocol"], tmp_path / "job"))
        for each in (data, replace(data, splits=data.splits | {"validation": flipped}))
    )
    pd.testing.assert_frame_equal(one.dropna(subset="epoch"), other.dropna(subset="epoch"))
    accuracies = [rows.set_index("metric").value["second score"] for rows in (one, other)]
    assert sum(accuracies) == pytest.approx(100)


def test_stored_scores_outlive_the_weights(smoke, tmp_path, capsys):
    shutil.copytree(smoke["run"].out / "results", tmp_path / "results")
    run_notebook("glue_plus", tmp_path, "fine_tune =", arms={"mine": Thin}, tasks="MRPC")
    printed = capsys.readouterr().out
    assert (printed.count("reused  "), printed.count("ran  ")) == (6, 0)


def test_a_named_converted_model_learns_a_task_and_its_path_is_not_stored(tmp_path):
    tokenizer = train_tokenizer(grammar.sentences(200, seed=0), 400)
    model = convert(tiny_model("opt", vocab_size=len(tokenizer), dropout=0.0), init="fresh")
    save_model(model, tmp_path / "private" / "mine", tokenizer)
    given = {"tasks": "sst2", "train_rows": "all", "tuning_rate": 0.005, "tuning_epochs": 3}
    names = run_notebook("glue_plus", tmp_path, model=tmp_path / "private" / "mine", **given)
    scores = names["results"].query("metric == 'score'").set_index(["model", "arm"]).value
    assert scores["mine", "IT-4"] > 95
    assert not any("private" in file.read_text() for file in tmp_path.glob("results/*/*.json"))


def test_the_large_presets_refuse_a_cpu(smoke, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(MissingGpu):
        score_task(smoke["data"][0], smoke["models"][0], PROTOCOLS["gpu"], tmp_path)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tasks", "wnli"),
        ("tasks", ""),
        ("train_rows", 1),
        ("scored_rows", "some"),
        ("tuning_epochs", 0),
        ("tuning_rate", -1),
        ("model", 5),
        ("model", "no/such/folder"),
        ("model", "someone/model"),
        ("preset", "quik"),
        ("out", __file__),
        ("arms", "IT"),
    ],
)
def test_a_bad_parameter_is_named_before_any_work(tmp_path, name, value):
    with pytest.raises(ParameterError, match=name):
        run_notebook("glue_plus", **{"out": tmp_path, name: value})
    assert not list(tmp_path.glob("results/*/*.json"))
