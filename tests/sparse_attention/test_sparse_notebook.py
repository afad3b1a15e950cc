"""10_sparse_attention: its rows against the saved models, and what it reuses."""

import shutil

import numpy as np
import pytest
import torch
from notebook_code import run_notebook, unrendered_figures
from tiny_architectures import tiny_model
from transformers import AutoModelForCausalLM

from dyadlib.lab import load_results
from dyadlib.lab.loading import save_model
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.sparse_presets import TOY
from dyadlib.lab.toy_model import toy_gpt2
from dyadlib.lab.versions import has_dyad_layers

_figures = pytest.fixture(scope="module", autouse=True)(unrendered_figures)


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    return run_notebook("sparse_attention", tmp_path_factory.mktemp("sparse"))


@pytest.mark.parametrize("study", ["control", "training", "scores", "margins"])
def test_a_run_has_the_records_rows(names, study):
    ours, record = (load_results(x, f"sparse_{study}") for x in (names["run"].out, None))
    assert set(zip(ours.arm, ours.metric, strict=True)) == set(
        zip(record.arm, record.metric, strict=True)
    )
    assert set(record) == set(ours)


@torch.no_grad()
def test_the_table_has_the_saved_models_own_losses(names):
    (subject,) = names["subjects"].values()
    blocks, found = subject.test[:8], {}
    for arm, study in (("control", "sparse_control"), ("sparse", "sparse_training")):
        rows = load_results(names["run"].out, study).query(f"model == {TOY!r}")
        (key,) = set((rows.query("margin == 0.045") if arm == "sparse" else rows).key)
        model = AutoModelForCausalLM.from_pretrained(names["run"].checkpoints / study / key)
        found[arm] = np.array([model(ids[None], labels=ids[None]).loss for ids in blocks])
    row = names["losses"](names["scores"]).query("arm == 'sparse' and cut == ''").squeeze()
    gaps = found["sparse"] - found["control"]
    expected = found["sparse"].mean(), gaps.mean(), gaps.mean() + 1.96 * gaps.std(ddof=1) / 8**0.5
    assert (row.loss, row["above control"], row.high) == pytest.approx(expected, abs=1e-3)


@torch.no_grad()
def test_our_own_it4_keeps_its_layers_its_bos_and_the_loss_that_its_row_gives(names):
    subject, sparse = names["subject"], names["sparse"]
    model, blocks = AutoModelForCausalLM.from_pretrained(sparse.folder), subject.test[:8]
    assert has_dyad_layers(model) and (blocks[:, 0] == model.config.bos_token_id).all()
    rows = names["margin_scores"][-1].set_index("metric")
    assert (rows.layers == "IT-4").all() and (rows.margin == 0.3).all()
    assert rows.value["held-out loss"] == pytest.approx(model(blocks, labels=blocks).loss.item())


def test_another_margin_shares_the_control_and_lost_weights_are_made_again(names, tmp_path, capsys):
    out = shutil.copytree(names["run"].out, tmp_path / "out")

    def states(**parameters):
        capsys.readouterr()
        run_notebook("sparse_attention", out, until="scores = pd.concat", **parameters)
        lines = map(str.split, capsys.readouterr().out.splitlines())
        return [" ".join(words[:2]) for words in lines if words[0] in ("ran", "reused")]

    assert states(margin=0.3) == [
        "reused sparse_control:",
        "ran sparse_training:",
        "ran sparse_scores:",
    ]
    shutil.rmtree(out / "checkpoints")
    assert all(state.startswith("reused") for state in states())
    assert "ran sparse_training:" in states(scored=9)


def test_a_readers_rotary_model_gets_relative_gates_and_no_control_of_its_own(tmp_path):
    tokenizer = toy_gpt2(16)[1]
    model = tiny_model("llama", vocab_size=len(tokenizer), initializer_range=0.2)
    model.generation_config.temperature = 0.5  # without sampling, which save_pretrained refuses
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(model.generation_config), "validate", lambda *_, **__: None)
        save_model(model, tmp_path / "mine", tokenizer)
    given = {"model": tmp_path / "mine", "control_steps": 0}
    names = run_notebook("sparse_attention", tmp_path / "out", **given)
    row = names["validation"](names["training"]).squeeze()
    assert (row.model, row["gate reads"], row["control kept at"]) == ("mine", "weight", "0 of 0")
    table = names["losses"](names["scores"]).query("cut == ''").set_index("arm")
    assert table["above control"]["original"] == 0
    with pytest.raises(ParameterError, match="length must be at most 64 for mine"):
        run_notebook("sparse_attention", tmp_path / "out", **given, length=128)


@pytest.mark.parametrize(
    "wrong",
    [{"scored": 2}, {"margin": "wide"}, {"model": "no such folder"}, {"own_margins": "0.1, wide"}],
)
def test_a_bad_parameter_is_named_before_any_work(tmp_path, wrong):
    with pytest.raises(ParameterError, match=next(iter(wrong))):
        run_notebook("sparse_attention", tmp_path, **wrong)
    assert not list(tmp_path.rglob("*.json"))
