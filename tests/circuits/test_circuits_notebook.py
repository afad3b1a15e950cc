"""11_circuits: its rows, its widget, its conversions, and a reader's own checkpoints and task."""

import pandas as pd
import pytest
import torch
from notebook_code import run_notebook, unrendered_figures
from tiny_architectures import tiny_model, tiny_tokenizer

from dyadlib.lab import load_results
from dyadlib.lab.circuit_curves import Curves
from dyadlib.lab.circuit_prompts import Prompt, Task, encoder
from dyadlib.lab.loading import save_model
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.run import Run
from dyadlib.models.gated_attention import gate_attention

_figures = pytest.fixture(scope="module", autouse=True)(unrendered_figures)


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return run_notebook("circuits", tmp_path_factory.mktemp("circuits"))


def test_a_run_has_the_records_rows_and_is_reused(names, capsys):
    rows, record = names["results"], load_results(study="circuits")
    assert rows.groupby("model").arm.unique().map(list).to_dict() == {
        "toy language model": ["original", "control", "sparse", "sparse 0.2", "DYAD", "DYAD+tasks"],
        "NanoChat dense": ["original", "control", "sparse", "sparse 0.3"],
        "NanoChat IT-4": ["original", "control", "sparse", "sparse 0.3"],
    }
    assert set(rows.metric) == set(record.metric) and set(rows) == set(record)
    assert rows["sample"].all() and rows.dropna(subset="layers").prompt_set.nunique() == 1
    capsys.readouterr()
    run_notebook("circuits", names["run"].out, until="results = tidy")
    printed = capsys.readouterr().out
    assert printed.count("reused  circuits") == 14 and "ran   " not in printed


def test_the_record_has_the_contracts_rows():
    rows = load_results(study="circuits").query("model == 'gpt2' and task == 'IOI' and seed == 0")
    needed = rows.query("arm == 'original' and metric.str.endswith('needed')").set_index("metric")
    assert needed.index.is_unique
    assert needed.value["edges needed"] <= 1000 < needed.value["pairs needed"]
    sparse = rows.query("arm == 'sparse' and metric == 'pairs needed'").value.item()
    assert sparse < needed.value["pairs needed"]


def test_the_recorded_circuits_are_of_the_models_whose_sparsity_is_recorded():
    def shares(study):
        rows = load_results(study=study).query("metric == 'open pairs'")
        return set(zip(rows.model, rows.seed, rows.value, strict=True))

    assert shares("circuits") == shares("sparse_training")
    results = load_results(study="circuits").drop_duplicates("key")
    assert not results.duplicated(["model", "arm", "task", "seed"]).any()


def test_the_slider_stops_at_counts_that_were_run_and_draws_so_many_edges(names):
    explorer = names["explorer"]
    choice, kept = explorer.controls.values()
    choice.label = "recorded: original gpt2 on IOI"
    assert kept.options[-1] == ("32,491", 32_491)
    for count, drawn, said in ((63, 63, "all are drawn"), (251, 160, "strongest 160 are drawn")):
        kept.value = count
        assert len(explorer.view.figure.axes[0].patches) == drawn
        assert f": {count} of 32,491 edges are kept" in explorer.view.caption
        assert said in explorer.view.caption
    choice.label = "this run: original toy language model on Copy [SAMPLE]"
    assert kept.value == 46 == len(explorer.view.figure.axes[0].patches)


def test_an_edge_to_a_shared_key_goes_to_the_first_of_its_heads_in_use(names):
    edges = pd.DataFrame({"source": ["m0", "a5.1"], "target": ["a5.0-2.k", "logits"]})
    assert list(names["links"](edges).node) == ["a5.1", "logits"]


def test_what_dyad_is_fitted_on_leaves_out_the_scored_prompts_and_half_is_text(names):
    tuning = names["choose_recipe"]("smoke", "")
    subject = names["load_subject"]("smoke", "toy language model", tuning)
    settings = names["settings"] | {"ranking_prompts": 80}
    (task,) = names["draw_tasks"]([], [subject.original], None, settings)
    first = task.scored[0]
    mirror = Prompt(first.corrupted, first.clean, first.wrong, first.right)
    task = Task("mirrored", task.scored, [mirror, *task.ranking])
    text, *prompts = names["calibration"](subject, 12, [task])
    fitted = {tuple(row) for rows in prompts for row in rows.tolist()}
    encode = encoder(subject.original.tokenizer())
    assert encode(mirror).clean in fitted and not {encode(x).clean for x in task.scored} & fitted
    assert len(text) == 6 and sum(rows.numel() for rows in prompts) <= 6 * 16
    toy = names["results"].query("layers.isna()")
    tested = {arm: len(Curves.read(rows).clean) for arm, rows in toy.groupby("arm")}
    assert (tested["DYAD"], tested["DYAD+tasks"]) == (8, 4)


def test_two_checkpoints_on_the_readers_task_whose_text_goes_nowhere(tmp_path, capsys):
    first = tiny_model("gpt2", initializer_range=0.2)
    second = gate_attention(tiny_model("olmo", initializer_range=0.2), bias=0.0)
    for name, model in (("first", first), ("second", second)):
        save_model(model, tmp_path / name, tiny_tokenizer())
    lines = [f"w2 w{n} w3,w2 w60 w3,w{n},w61\n" for n in range(10, 14)]
    (tmp_path / "task.csv").write_text("clean,corrupted,answer,wrong\n" + "".join(lines))
    files = {"model": "first", "compared": "second", "task_file": "task.csv"}
    out, given = tmp_path / "out", {name: tmp_path / file for name, file in files.items()}
    names = run_notebook("circuits", out, until="circuits_components", **given)

    by_arm = dict(list(load_results(out).groupby("arm")))
    assert list(by_arm) == ["original", "second (compared)"]
    prompt = names["own_task"](given["task_file"], [], (4, 4, 0)).scored[0]
    token = int(prompt.right[0].removeprefix(" w"))
    for rows, model in zip(by_arm.values(), (first, second), strict=True):
        logits = model(torch.tensor([[2, token, 3]])).logits[0, -1].detach()
        expected = pytest.approx(float(logits[token] - logits[61]), rel=1e-3)
        assert Curves.read(rows).clean[0] == expected
        assert Curves.read(rows).patched["edges", "global"][110][0] == expected
    exports = [pd.read_csv(path) for path in out.glob("tables/circuits_edge_scores_first_*.csv")]
    assert [len(each) for each in exports] == [110, 110]
    assert exports[0].score.abs().is_monotonic_decreasing
    left = [path.read_text("utf-8") for path in out.rglob("*.*") if path.is_file()]
    for text in (*left, capsys.readouterr().out):
        assert "w2 w" not in text and str(tmp_path) not in text

    with pytest.raises(ParameterError, match="tasks: none is left for first: the tokenizer"):
        run_notebook("circuits", out, model=given["model"])


def test_the_presets_share_out_the_tasks_as_the_paper_does(names, monkeypatch):
    subject = names["load_subject"](
        "smoke", "toy language model", names["choose_recipe"]("smoke", "")
    )
    monkeypatch.setitem(names, "load_subject", lambda *_: subject)
    monkeypatch.setitem(names, "draw_tasks", lambda share, *_: [Task(x, [], []) for x in share])

    def shares(**changes):
        settings = names["settings"] | {"tasks": names["PAPERS"]} | changes
        found = names["plan"](Run("paper", None), None, None, None, settings)
        return [[task.name for task in tasks] for _, tasks in found]

    assert shares() == [["Greater-Than", "IOI"], ["Docstring", "IOI Long"]]
    assert shares(versions=["DYAD"], tasks=["IOI", "IOI Long"]) == [["IOI"]]
    with pytest.raises(ParameterError, match="versions: at paper, DYAD runs on none"):
        shares(versions=["DYAD"], tasks=["Docstring"])
    with pytest.raises(ParameterError, match="preset must be smoke or quick or cpu"):
        shares(tasks=["Anaphor"])


@pytest.mark.parametrize(
    "wrong",
    [
        {"tasks": "IOU"},
        {"prompts": 1},
        {"threshold": 90},
        {"least_accuracy": "most"},
        {"integration_steps": -1},
        {"compared": "gpt2"},
        {"versions": "sparse", "model": "gpt2"},
        {"tasks": "IOI", "task_file": "a.csv"},
        {"task_file": "no such file.csv"},
        {"model": "no such folder"},
    ],
)
def test_a_bad_parameter_is_named_before_any_work(tmp_path, wrong):
    with pytest.raises(ParameterError, match=next(iter(wrong))):
        run_notebook("circuits", tmp_path, **wrong)
    assert not list(tmp_path.rglob("*.json"))
