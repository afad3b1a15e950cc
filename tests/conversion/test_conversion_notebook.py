import copy
import math
import shutil

import pandas as pd
import pytest
import torch
import transformers
from notebook_code import run_notebook
from tokenizers.processors import TemplateProcessing

from dyadlib import DyadLinear, densify
from dyadlib.lab import grammar, int8, load_results, versions
from dyadlib.lab.item_scores import mean_of_items
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.toy_model import toy_gpt2

NAME = "convert_pretrained"
FEW_ROUNDS = ('given["rounds"]', "2")


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    return run_notebook(NAME, tmp_path_factory.mktemp("run"), edit=FEW_ROUNDS, scored=12)


@pytest.fixture(scope="module")
def language(notebook):
    stages, text = notebook["made"][1]
    return {stage.labels["arm"]: stage for stage in stages}, text


def saved(folder, is_classifier=False):
    model, tokenizer = toy_gpt2(128, is_classifier)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.eval(), tokenizer


def test_perplexity_is_that_of_the_stock_model_that_densify_gives(notebook, language):
    stages, text = language
    folder = stages["DYAD, distilled"].folder
    stock = densify(transformers.AutoModelForCausalLM.from_pretrained(folder))
    blocks = notebook["shuffled"](text.held_out)[:12]
    table = notebook["quality"](notebook["results"].query("task == 'language model'"))
    wanted = math.exp(stock(blocks, labels=blocks).loss.item())
    assert table.perplexity["DYAD, distilled"] == pytest.approx(wanted, rel=1e-4)
    rise = 100 * (table.perplexity / table.perplexity["dense"] - 1)
    assert table["worse (%)"][1:].tolist() == pytest.approx(rise[1:].tolist())


def test_a_second_run_reuses_all(notebook, capsys):
    run_notebook(NAME, notebook["run"].out, "def time_calls", scored=12)
    assert "ran  " not in capsys.readouterr().out


def test_lost_weights_are_fitted_again_alike(language):
    stage = language[0]["pruned, calibrated"]
    before = stage.load().state_dict()
    shutil.rmtree(stage.folder)
    torch.testing.assert_close(stage.load().state_dict(), before)


def test_a_class_that_no_config_rebuilds_is_kept_too(notebook, language, tmp_path, monkeypatch):
    monkeypatch.setattr(versions, "is_storable", lambda model: False)
    stages, text = language
    fit = {"method": notebook["convert"], "data": text, "calibration_tokens": 4096}
    fit |= {"n_dyad": 4, "variant": "it"}
    run = notebook["Run"]("smoke", tmp_path)
    again = stages["dense"].fitted(run, "conversion", "DYAD", notebook["calibrate"], **fit)
    assert not (again.folder / "config.json").exists()
    ids = text.held_out[:2]
    wanted = stages["DYAD, calibrated"].load()(ids).logits
    torch.testing.assert_close(again.load()(ids).logits, wanted)


def test_pruning_leaves_the_flops_of_dyad(language):
    dyad, pruned = (language[0][f"{kind}, calibrated"].load() for kind in ("DYAD", "pruned"))
    masks = [m.pattern.mask() for m in dyad.modules() if isinstance(m, DyadLinear)]
    kept = [x.numel() for name, x in pruned.named_parameters() if ".mlp." in name and x.dim() == 2]
    assert sum(kept) == sum(mask.count_nonzero() for mask in masks)


def test_the_timed_models_compute_what_the_scored_ones_do(notebook, language):
    stages, text = language
    for stage in stages.values():
        ids = text.held_out[:2]
        got, wanted = notebook["at_its_fastest"](stage)(ids), stage.load()(ids)
        torch.testing.assert_close(got.logits, wanted.logits, atol=1e-4, rtol=1e-4)


def test_a_readers_classifier_is_scored_on_their_rows_and_int8s_absence_is_told(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(int8, "int8_runs_on", lambda device: False)  # as on a GPU
    model, tokenizer = saved(tmp_path / "mine", is_classifier=True)
    with pytest.raises(ParameterError, match="set data"):
        run_notebook(NAME, tmp_path / "out", model=tmp_path / "mine")
    texts = grammar.sentences(150, seed=1)
    rows = pd.DataFrame({"text": texts, "label": [len(text) % 2 for text in texts]})
    rows.to_csv(tmp_path / "rows.csv", index=False)
    own = {"model": tmp_path / "mine", "data": tmp_path / "rows.csv", "scored": "all"}
    names = run_notebook(NAME, tmp_path / "out", edit=FEW_ROUNDS, distill_tokens=0, **own)
    ((_, examples),) = names["subjects"]
    assert not {row.text for row in examples.fit} & {row.text for row in examples.held_out}
    assert len(examples.fit) + len(examples.held_out) == len(rows)
    right = [
        model(tokenizer(row.text, return_tensors="pt").input_ids[:, :16]).logits.argmax()
        == row.label
        for row in examples.held_out
    ]
    accuracy = names["quality"](names["results"])["accuracy (%)"]["dense"]
    assert accuracy == pytest.approx(100 * sum(right).item() / len(right))
    for table in ("classifier_quality", "classifier_costs"):
        last = pd.read_csv(tmp_path / f"out/tables/conversion_{table}.csv").iloc[-1]
        assert last.iloc[0] == "int8" and "needs a CPU" in last.note
    assert "int8 was not compared" in names["verdicts"].why[0]


def test_a_readers_text_gets_its_bos_and_stays_out_of_all_outputs(tmp_path, capsys):
    _, tokenizer = saved(tmp_path / "mine")
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="</s> $A", special_tokens=[("</s>", tokenizer.bos_token_id)]
    )
    tokenizer.save_pretrained(tmp_path / "mine")
    (tmp_path / "mine/generation_config.json").write_text('{"temperature": 0.5}')
    (tmp_path / "notes.txt").write_text(" zanzibar ".join(grammar.sentences(100, seed=1)))
    own = {"model": tmp_path / "mine", "data": tmp_path / "notes.txt", "scored": 10}
    names = run_notebook(NAME, tmp_path / "out", edit=FEW_ROUNDS, distill_tokens=64, **own)
    ((_, text),) = names["subjects"]
    batches = text.distillation(3 * text.fit.numel())
    is_bos = torch.cat([batch["input_ids"] for batch in batches]) == tokenizer.bos_token_id
    assert is_bos[:, 0].all() and not is_bos[:, 1:].any()
    assert "text" not in load_results(tmp_path / "out")
    files = [*tmp_path.glob("out/results/*/*.json"), *tmp_path.glob("out/tables/*.*")]
    written = "".join([*capsys.readouterr(), *(file.read_text() for file in files)])
    assert "zanzibar" not in written and str(tmp_path) not in written


@pytest.mark.parametrize(
    ("dyad", "rival", "wanted"),
    [  # each is (speed-up, wrong of 1,000); dense gets all right
        ((2, 2), (2.5, 200), "pays"),
        ((2, 2), (1.2, 0), "pays"),
        ((2, 2), (2.5, 2), "does not pay"),
        ((1.01, 0), (0.5, 0), "does not pay"),
        ((2, 100), (0.5, 0), "does not pay"),
        ((2, 20), (0.5, 0), "cannot tell"),
        ((2, 2), (2.5, 20), "cannot tell"),
    ],
)
def test_the_verdict_follows_the_numbers(notebook, dyad, rival, wanted):
    arms = {"dense": (1, 0), "DYAD": dyad, "int8": rival}
    table = notebook["quality"](classified({arm: wrong for arm, (_, wrong) in arms.items()}, 1000))
    speed = pd.Series({arm: speed for arm, (speed, _) in arms.items()})
    assert notebook["verdict"](table, speed, 2)[0] == wanted


def classified(wrong, of):
    rows = []
    for arm, count in wrong.items():
        rows.append({"arm": arm, "metric": "majority label", "value": 50})
        scores = [0] * count + [1] * (of - count)
        rows.append({"arm": arm, "metric": "accuracy", **mean_of_items([scores])})
    return pd.DataFrame(rows).assign(model="mine", task="classifier", seed=0)


def test_a_few_agreeing_rows_prove_nothing(notebook):
    assert notebook["quality"](classified({"dense": 0, "DYAD": 0}, 6)).high["DYAD"] == 50


@pytest.mark.parametrize(
    "bad",
    [
        {"batch": 0},
        {"distill_tokens": "1M"},
        {"tolerance": -1},
        {"variant": "xt"},
        {"scored": 3},
        {"data": "rows.csv"},
        {"model": 5},
        {"model": "someone/model"},
        {"device": "abacus"},
        {"trust_remote_code": "no"},
        {"calibration_tokens": 128, "n_dyad": 2},
    ],
)
def test_a_bad_parameter_is_named_before_any_work(bad, tmp_path):
    with pytest.raises(ParameterError, match=next(iter(bad))):
        run_notebook(NAME, tmp_path, **bad)
    assert not list(tmp_path.glob("results/*/*.json"))


def test_the_record_has_the_rows_that_a_run_gives(notebook):
    for study, ours in (
        ("conversion", notebook["results"]),
        ("conversion_costs", notebook["costs"]),
    ):
        record, ours = load_results(study=study), ours.query("task == 'classifier'")
        assert set(zip(record.arm, record.metric, strict=True)) == set(
            zip(ours.arm, ours.metric, strict=True)
        )
