import numpy as np
import pandas as pd
import pytest
from notebook_code import run_notebook
from open_llm_fixtures import saved_model
from torch import nn

from dyadlib.lab import load_results
from dyadlib.lab.comparison import compare, means
from dyadlib.lab.open_llm_scores import MEAN, TASK_NAMES, accuracy_rows, with_open_llm_mean
from dyadlib.lab.open_llm_tasks import load_benchmarks, spread_sample
from dyadlib.lab.open_llm_toys import toy_rows
from dyadlib.lab.parameters import ParameterError

STAGES = ["dense", "IT-4, calibrated", "IT-4, distilled"]


class Bottleneck(nn.Sequential):
    def __init__(self, inputs, outputs):
        super().__init__(nn.Linear(inputs, 8), nn.Linear(8, outputs))


@pytest.fixture(scope="module")
def parameters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("open_llm")
    landmark = {"landmark": saved_model(folder / "theirs"), "calibration_tokens": 800}
    own = {"out": folder / "out", "arms": {"mine": Bottleneck}, "items": 2}
    return own | landmark | {"distill_tokens": 3200}


@pytest.fixture(scope="module")
def notebook(parameters):
    return run_notebook("open_llm", **parameters)


def made_up(arm, right, parts=(1000,)):
    """A model's rows, with the first so many items right in each task."""
    rows = [*accuracy_rows(np.arange(sum(parts)) < right, parts), {"metric": "chance", "value": 25}]
    who = {"model": "OPT", "arm": arm, "seed": 0}
    return pd.DataFrame([who | row | {"task": task} for task in TASK_NAMES for row in rows])


def test_the_sample_is_spread_over_subjects_and_over_rows():
    sizes = {f"subject {index}": 100 + 20 * index for index in range(57)}
    sample = spread_sample(sizes, 200)
    assert sorted(map(len, sample.values())) == [3] * 28 + [4] * 29
    assert sample == spread_sample(dict(reversed(sizes.items())), 200)
    assert list(map(len, spread_sample({"a": 1, "b": 9}, 6).values())) == [1, 5]
    assert spread_sample({"a": 3}, None) == spread_sample({"a": 3}, 9) == {"a": [0, 1, 2]}
    (rows,) = spread_sample({"sorted by source": 10_000}, 200).values()
    assert rows == sorted(set(rows)) and 4500 < np.mean(rows) < 5500


def test_chance_comes_from_the_items():
    arc, hellaswag, truthfulqa, mmlu = load_benchmarks("smoke", 5)
    assert arc.chance() == pytest.approx(np.mean([100 / len(item.endings) for item in arc.items]))
    counts = np.array([len(row["choices"]["label"]) for row in toy_rows("ARC-Challenge", "test")])
    assert 25 != arc.chance(on_all=True) == pytest.approx(np.mean(100 / counts))
    # lm-eval's own mc2, for a model that finds all the answers equally, and very, unlikely.
    blind = [item.score([-1000.0] * len(item.endings)) for item in truthfulqa.items]
    assert truthfulqa.chance() == pytest.approx(100 * np.mean(blind))
    assert mmlu.chance() == hellaswag.chance() == 25


def test_subjects_count_equally_and_lm_evals_total_stands_beside():
    values = made_up("dense", 2, parts=(2, 8)).groupby("metric").value.mean()
    assert values[["accuracy", "accuracy by item"]].tolist() == pytest.approx([50, 20])


def test_intervals_are_binomial_even_with_few_items_of_each_subject():
    results = with_open_llm_mean(with_open_llm_mean(made_up("dense", 400, parts=[2] * 500)))
    high, half = means(results, "accuracy").set_index("task").high, 196 * np.sqrt(0.24 / 1000)
    assert high[["MMLU", MEAN]].tolist() == pytest.approx([40 + half, 40 + half / 2], abs=0.01)


def test_the_margin_kept_has_the_shares_that_a_paired_test_cannot_reject(notebook):
    results = pd.concat([made_up("dense", 450), made_up("IT-4", 430)])
    row = notebook["against_dense"](results).iloc[0]
    half = 196 * np.sqrt(0.02 * 0.98 / 1000)  # only the 20 items on which they differ count
    assert [row.low, row.high] == pytest.approx([-2 - half, -2 + half], abs=0.06)
    assert row["margin kept (%)"] == 90
    over_chance = results.assign(value=results.value - 25)
    for end, side in (("kept low", "low"), ("kept high", "high")):
        at_the_end = compare(over_chance, "accuracy", share=row[end] / 100).iloc[0]
        assert at_the_end[side] == pytest.approx(0, abs=0.02)


def test_no_margin_is_claimed_when_dense_is_at_chance(notebook):
    results = pd.concat([made_up("dense", 255), made_up("IT-4", 250)])
    assert notebook["against_dense"](results)["margin kept (%)"].isna().all()


def test_an_arm_without_dense_is_shown_beside_the_papers(notebook):
    results = with_open_llm_mean(made_up("OT-4", 400))
    table = notebook["score_table"](notebook["estimates"](results))
    assert table.TruthfulQA["published", "OPT-125m 10M", "OT-4"] == "48.8"
    assert notebook["against_dense"](results).empty


def test_a_readers_layer_and_the_landmarks_stages_reach_the_tables(notebook, parameters):
    tables = parameters["out"] / "tables"
    for name in ("scores", "intervals", "against_dense", "costs"):
        assert "mine" in set(pd.read_csv(tables / f"open_llm_{name}.csv").arm)
    results = notebook["results"].query("model == 'pretrained theirs'")
    assert results.arm.unique().tolist() == STAGES
    assert results.query("task == 'TruthfulQA' and metric == 'accuracy'").value.nunique() > 1
    arc = notebook["context_table"](notebook["results"]).iloc[0]
    assert arc[["context", "cut (%)", "past training (%)"]].tolist() == [256, 100, 100]
    assert arc["tokens"] - arc["tokens lost"] == 256 and 0 < arc["shots kept"] < 25


def test_a_second_run_reuses_all_and_a_converted_landmark_stays(notebook, parameters, capsys):
    run_notebook("open_llm", until="def score(", **parameters)
    assert "ran  " not in capsys.readouterr().out
    converted = parameters | {"landmark": notebook["landmarks"][1].folder}
    (version,) = run_notebook("open_llm", until="def load_landmark", **converted)["landmarks"]
    assert version.labels["arm"] == "DYAD"


def test_the_record_is_read_as_the_rows_that_a_run_gives(notebook):
    record = load_results(study="open_llm")
    assert set(notebook["results"].metric) <= set(record.metric)
    assert {"shots", "scored", "items", "backends"} <= set(record) & set(notebook["results"])


@pytest.mark.parametrize(
    "bad",
    [
        {"items": 1},
        {"items": True},
        {"context": "all"},
        {"width": 7},
        {"landmark": True},
        {"distill_tokens": 5, "calibration_tokens": 0},
    ],
)
def test_a_bad_parameter_is_named_before_any_work(bad, tmp_path):
    with pytest.raises(ParameterError, match=f"^{next(iter(bad))} "):
        run_notebook("open_llm", tmp_path, **bad)
    assert not list(tmp_path.glob("results/*/*.json"))
