"""The study from end to end at `smoke`: its stored results, its words and its estimate."""

import json
import shutil
from dataclasses import replace

import pytest

from dyadlib.lab.forecast.work import Notebook
from dyadlib.lab.language_model import load_language_model
from dyadlib.lab.run import Run
from dyadlib.lab.sparsifying import sparsified_pair
from dyadlib.lab.sparsifying.recipes import TOY
from dyadlib.studies import sparse_attention
from dyadlib.studies.sparse_attention.forecast import forecast

SETTINGS = sparse_attention.choose_settings("smoke")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run("smoke", tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def outcome(run):
    return sparse_attention.study(run, SETTINGS, TOY)


def made_up(outcome, original, control, sparse, share, control_steps=4, best_step=4):
    """With those losses, and a sparse model of 6 steps."""
    numbers = {
        "original": {"losses": [original] * len(sparse)},
        "control": {"losses": [control] * len(sparse)},
        "sparse": {"losses": sparse, "share": share},
    }
    training = replace(
        outcome.training,
        settings=outcome.training.settings | {"steps": 6, "control_steps": control_steps},
        numbers=outcome.training.numbers | {"control": {"best_step": best_step}},
    )
    return replace(outcome, training=training, scores=replace(outcome.scores, numbers=numbers))


def test_the_stored_losses_are_those_of_the_saved_models(run, outcome):
    pair = sparsified_pair(run, TOY)
    blocks = pair.subject.text.test[: SETTINGS.scoring.scored]
    for name in ("control", "sparse"):
        model = load_language_model(getattr(pair, name), device="cpu").model
        losses = [model(ids[None], labels=ids[None]).loss.item() for ids in blocks]
        assert outcome.scores.numbers[name]["losses"] == pytest.approx(losses, abs=1e-4)
    assert 0 < outcome.scores.numbers["sparse"]["share"] < 1


def test_another_margin_shares_the_control_and_lost_weights_are_trained_again(run, outcome):
    pair = sparsified_pair(run, TOY, margin=1)
    assert pair.results[0].numbers == outcome.training.numbers["control"]
    assert pair.results[1].key != outcome.training.key
    shutil.rmtree(pair.sparse)
    assert sparsified_pair(run, TOY, margin=1.0).results == pair.results
    assert (pair.sparse / "model.safetensors").is_file()


def test_the_recorded_study_is_put_together_from_its_files(run, outcome, tmp_path, monkeypatch):
    monkeypatch.setattr("dyadlib.lab.results.bundled", lambda name: tmp_path)
    assert sparse_attention.recorded_outcomes() == []
    shutil.copytree(run.results.folder, tmp_path / "results")
    assert sparse_attention.recorded_outcomes() == [outcome]
    path = tmp_path / "results" / outcome.training.study / f"{outcome.training.key}.json"
    retrained = json.loads(path.read_text())
    retrained["numbers"]["weights"] = "other"
    path.write_text(json.dumps(retrained))
    assert sparse_attention.recorded_outcomes() == []


@pytest.mark.parametrize(
    ("original", "sparse", "share", "words"),
    [
        (4.0, [3.04] * 8, 0.04, "against the control. That meets our"),
        (4.0, [3.04] * 8, 0.06, "misses"),
        (4.0, [3.04] * 8, 0.04, "is at -0.960, but fine-tuning alone gave the control 1.000"),
        (2.9, [3.04] * 8, 0.04, "against the original. That misses"),
        (4.0, [3.0, 3.09] * 4, 0.04, "though its interval does not"),
    ],
)
def test_the_answer_holds_the_sparse_model_to_the_better_dense_one(
    outcome, original, sparse, share, words
):
    assert words in sparse_attention.answer(made_up(outcome, original, 3.0, sparse, share))


def test_the_answer_is_held_to_the_best_control_of_the_same_model_and_blocks(outcome):
    short = made_up(outcome, 4.0, 3.0, [3.04] * 8, 0.04)
    full = made_up(outcome, 4.0, 2.9, [2.94] * 8, 0.04, control_steps=6, best_step=6)
    said = sparse_attention.answer(short, [short, full])
    assert "at +0.040 nats" in said and "Against the original it is at -0.960" in said
    assert "of 6 steps, it is at +0.140 nats (+0.140 to +0.140). That misses" in said
    assert sparse_attention.answer(full, [short, full]) == sparse_attention.answer(full)

    other_model = replace(full, scores=replace(full.scores, settings={"model": "another"}))
    other_text = replace(full, scores=replace(full.scores, data=()))
    other_blocks = made_up(outcome, 4.0, 2.9, [2.94] * 9, 0.04)
    others = [other_model, other_text, other_blocks]
    assert sparse_attention.answer(short, others) == sparse_attention.answer(short)


@pytest.mark.parametrize(
    ("control_steps", "ending"), [(5, ""), (6, ", matched control"), (7, ", longer control")]
)
def test_the_label_says_how_long_the_control_is(outcome, control_steps, ending):
    made = made_up(outcome, 4.0, 3.0, [3.04] * 8, 0.04, control_steps)
    assert made.label == f"toy language model, margin 0.045{ending}"


def test_no_recorded_model_overwrites_the_figures_of_another():
    labels = [each.label for each in sparse_attention.recorded_outcomes()]
    assert len(set(labels)) == len(labels) > 1


def test_no_control_is_named_where_it_decides_nothing(outcome):
    here, there = (made_up(outcome, loss, 3.0, [2.94] * 8, 0.04) for loss in (2.9, 2.89999))
    said = sparse_attention.answer(here, [there])
    assert "meets" in said and "control" not in said
    assert "improving" not in sparse_attention.answer(made_up(outcome, 4.0, 3.0, [3.5] * 8, 0.04))


@pytest.mark.parametrize(
    ("control_steps", "best_step", "is_doubted"),
    [(4, 4, True), (4, 2, False), (6, 6, True), (0, 0, False)],
)
def test_a_target_met_against_a_control_that_was_cut_short_is_doubted(
    outcome, control_steps, best_step, is_doubted
):
    made = made_up(outcome, 4.0, 3.0, [3.04] * 8, 0.04, control_steps, best_step)
    assert ("still improving" in sparse_attention.answer(made)) == is_doubted


def test_every_preset_has_an_estimate_that_follows_the_steps(tmp_path):
    def flops(preset, **parameters):
        notebook = Notebook("sparse_attention", preset, parameters, tmp_path)
        forecast(notebook)
        assert not notebook.left_out
        return sum(step.work.flops for step in notebook.steps)

    assert flops("quick") < flops("cpu", steps=100) < flops("cpu") < flops("gpu") < flops("paper")
