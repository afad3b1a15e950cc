"""Calibration, the sampled head, the constraint and resuming, on tiny models."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from tiny_architectures import VOCABULARY, tiny_model

from dyadlib.lab import deadline, sparse_learner, sparse_models
from dyadlib.lab.corpus import corpus_of
from dyadlib.lab.sparse_gates import calibrate, measure, settle
from dyadlib.lab.sparse_learner import Learner, SampledHead
from dyadlib.lab.sparse_presets import GPT2, Recipe, choose_recipe
from dyadlib.lab.sparse_training import train_control, train_sparse
from dyadlib.models.gated_attention import gate_attention, gates_of

BLOCKS = torch.randint(2, VOCABULARY, (16, 12), generator=torch.Generator().manual_seed(0))
RECIPE = Recipe(steps=6, control_steps=8, rows=2, length=12, learning_rate=0.01)


@pytest.fixture(autouse=True)
def _float32_on_one_thread(monkeypatch, threads):
    monkeypatch.setattr(sparse_learner, "has_bfloat16", lambda device: False)
    threads(1)


def dense_model(model_type="gpt2"):
    torch.manual_seed(0)
    return tiny_model(
        model_type, **{"init_std" if model_type == "opt" else "initializer_range": 0.3}
    )


def sparse_run(recipe, file=None, model_type="gpt2", text=BLOCKS):
    model = gate_attention(dense_model(model_type))
    return model, train_sparse(model, dense_model(model_type), text, recipe, file)


def test_measure_agrees_with_the_models_own_loss_and_weights():
    model = gate_attention(dense_model(), 0.0)
    found, output = measure(model, BLOCKS), model(BLOCKS, labels=BLOCKS, output_attentions=True)
    assert found.loss == pytest.approx(output.loss.item(), abs=1e-5)
    causal = torch.stack(output.attentions)[..., torch.ones(12, 12).tril().bool()]
    assert found.open_pairs == pytest.approx(100 * (causal > 0).float().mean().item())


def test_the_sampled_head_estimates_the_denominator_without_bias():
    model, ids = dense_model(), BLOCKS[:1, :4]
    exact = model(ids).logits[0, :-1].log_softmax(-1)[range(3), ids[0, 1:]]
    head, ratios = SampledHead(model, BLOCKS, 32), []
    with torch.no_grad():
        for _ in range(600):
            head.draw(ids)
            ratios.append((exact - head.log_probabilities(model)[range(3), head.targets]).exp())
    assert len(head.tokens) == 32
    torch.testing.assert_close(torch.stack(ratios).mean(0), torch.ones(3), atol=0.06, rtol=0)
    (head := SampledHead(model, BLOCKS, VOCABULARY)).draw(ids)
    torch.testing.assert_close(head.log_probabilities(model)[range(3), head.targets], exact)


def test_calibration_beats_the_bias_alone_at_finding_the_weights_to_drop():
    model = gate_attention(dense_model())
    model.transformer.h[0].attn.c_attn.bias.data.normal_(std=3)  # levels that vary by row
    weights = model(BLOCKS, output_attentions=True).attentions[0]
    calibrate(model, BLOCKS, 0.1)

    def wrong():
        opened = model(BLOCKS, output_attentions=True).attentions[0] > 0
        return (opened != (weights > 0.1)).sum()

    calibrated = wrong()
    gates_of(model)[0].tilt.data.zero_()
    assert calibrated < wrong() / 2


@pytest.mark.parametrize("model_type", ["gpt2", "gpt_neox", "opt", "llama", "olmo"])
def test_the_calibrated_fill_minimises_the_heads_error(model_type):
    model, outputs = gate_attention(dense_model(model_type), relative=True), []
    attention = next(module for module in model.modules() if hasattr(module, "gate"))
    projection = next(
        getattr(attention, n)
        for n in ("c_proj", "dense", "out_proj", "o_proj")
        if hasattr(attention, n)
    )
    projection.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0]))

    def slope():
        model(BLOCKS)
        error = (outputs[-1] - outputs[0].detach()).square().sum()
        return torch.autograd.grad(error, attention.gate.fill)[0].norm()

    model(BLOCKS)
    calibrate(model, BLOCKS, 0.2)
    fitted = slope()
    attention.gate.fill.data.zero_()
    assert fitted < 1e-3 * slope()


def test_the_multiplier_brings_the_loss_to_the_limit_and_a_looser_one_closes_more():
    recipe = replace(RECIPE, steps=80, multiplier=0.5, multiplier_rate=0.05, bias_rate=0.1)
    # The model's own writing, since on random tokens closing gates lowers the cross-entropy.
    drawn = {"do_sample": True, "top_k": 0, "max_new_tokens": 10, "eos_token_id": None}
    shares, text = [], dense_model().generate(BLOCKS[:, :2].repeat(50, 1), **drawn)
    for margin in (0.15, 0.4):
        _, curves = sparse_run(replace(recipe, margin=margin, rows=16), text=text)
        shares.append(sum(curves["value"][-10:]) / 10)
        for step in range(1, 80):
            room = curves["allowed"][step - 1] - curves["excess"][step - 1]
            assert room * (curves["multiplier"][step] - curves["multiplier"][step - 1]) >= 0
        assert sum(curves["excess"][-20:]) / 20 == pytest.approx(margin, rel=0.5)
    assert shares[1] < 0.8 * shares[0]


def test_settling_meets_a_limit_that_can_be_met_and_reports_one_that_cannot():
    dense = dense_model()
    blocks = dense.generate(BLOCKS[:, :2], max_new_tokens=10, min_new_tokens=10)
    limit, model = measure(dense, blocks).loss + 0.2, gate_attention(dense, 0.5, relative=True)
    assert measure(model, blocks).loss > limit
    settled = settle(model, blocks, limit, 3)
    assert (
        settled["settled met"]
        and settled["validation loss"] == measure(model, blocks).loss <= limit
    )
    for gate in gates_of(model):
        gate.bias.data -= 0.5
    assert measure(model, blocks).loss > limit
    assert not settle(model, blocks, 0.0, 3)["settled met"]


@pytest.mark.parametrize(("steps", "checked"), [(16, [0, 4, 8]), (32, [0, 4, 8, 12, 16])])
def test_a_control_that_only_gets_worse_stops_halfway_as_the_original(steps, checked, monkeypatch):
    monkeypatch.setattr("dyadlib.lab.sparse_training._MOST_STEPS_BETWEEN_CHECKS", 4)
    model, validation = dense_model(), dense_model().generate(BLOCKS[:, :2], max_new_tokens=10)
    rows = train_control(model, BLOCKS, validation, replace(RECIPE, control_steps=steps))
    found = {row["metric"]: row for row in rows}
    assert (found["best step"]["value"], found["check"]["step"]) == (0, checked)
    torch.testing.assert_close(model.state_dict(), dense_model().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("job", ["control", "sparse", "LoRA"])
def test_a_run_that_is_out_of_time_resumes_and_ends_as_an_unbroken_one(job, tmp_path, monkeypatch):
    def train(file):
        if job == "control":
            return (model := dense_model()), train_control(model, BLOCKS, BLOCKS, RECIPE, file)
        return sparse_run(replace(RECIPE, lora_rank=2 * (job == "LoRA")), file)

    whole, curves = train(None)
    descend, taken = Learner.descend, []

    def counted(self, *arguments):
        taken.append(len(self.history))
        descend(self, *arguments)

    monkeypatch.setattr(Learner, "descend", counted)
    monkeypatch.setattr(deadline, "seconds_left", lambda: 0 if len(taken) == 5 else 1)
    with pytest.raises(deadline.OutOfTime):
        train(tmp_path / "state")
    monkeypatch.setattr(deadline, "seconds_left", lambda: 1)
    resumed, resumed_curves = train(tmp_path / "state")
    assert taken[:6] == [0, 1, 2, 3, 4, 5] and resumed_curves == curves
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_lora_on_olmo_is_merged_as_a_low_rank_change_of_attention_alone():
    model, _ = sparse_run(replace(RECIPE, lora_rank=2), model_type="olmo")
    before = gate_attention(dense_model("olmo")).state_dict()
    assert model.state_dict().keys() == before.keys()
    for name, weight in model.state_dict().items():
        if ".gate." not in name:
            rank = torch.linalg.matrix_rank(weight - before[name], atol=1e-6)
            assert rank == 2 * ("self_attn" in name), name


def test_sampled_text_follows_the_model():
    toy = sparse_models.toy(8)
    blocks = sparse_models.written_by(toy, 600, 8, seed=0)
    log_p = toy.load()(blocks).logits[:, 1:-1].log_softmax(-1)
    entropy = -(log_p.exp() * log_p).sum(-1).mean().item()
    surprise = -log_p.gather(-1, blocks[:, 2:, None]).mean().item()
    assert surprise == pytest.approx(entropy, abs=0.07)


def test_the_three_splits_share_no_text(monkeypatch):
    toy = replace(sparse_models.toy(16), about={"model": "mine"})
    lines = [" ".join(map(str, range(n, n + 4))) for n in range(0, 400, 4)]
    corpus = corpus_of("mine", ["the dog sleeps."] * 99, lines, is_sample=False)
    monkeypatch.setattr(sparse_models, "checkpoint", lambda *_: toy)
    monkeypatch.setattr(sparse_models, "ten_million_words", lambda *_: corpus)
    text = sparse_models.load_subject("cpu", "mine", RECIPE)
    assert set(toy.tokenizer().decode(text.fit.flatten())) == set("the dog sleeps.")
    validation, test = (set(map(tuple, x.tolist())) for x in (text.validation, text.test))
    assert len(validation) > 9 < len(test) and validation.isdisjoint(test)


def test_the_limit_is_on_the_cross_entropy_of_batches_that_the_control_has_not_read(monkeypatch):
    draw, read = SampledHead.draw, []
    monkeypatch.setattr(
        SampledHead, "draw", lambda x, ids: (read.extend(ids.tolist()), draw(x, ids))
    )
    recipe = replace(RECIPE, control_steps=3, steps=5)
    train_control(dense_model(), BLOCKS, BLOCKS, recipe)
    _, curves = sparse_run(recipe)
    assert sorted(read) == sorted(BLOCKS.tolist())
    smoothed = pd.Series(curves["cross_entropy"]).ewm(alpha=0.1, adjust=False).mean()
    assert curves["excess"] == pytest.approx(list(smoothed), rel=2e-3)


@pytest.mark.parametrize("all_weights", [True, False])
def test_all_weights_train_or_only_the_attentions(all_weights):
    model, _ = sparse_run(replace(RECIPE, all_weights=all_weights), model_type="llama")
    for name, before in dense_model("llama").state_dict().items():
        trains = all_weights or "self_attn" in name or "norm" in name
        assert torch.equal(model.state_dict()[name], before) != trains, name


def test_a_model_that_caps_its_logits_is_refused():
    with pytest.raises(ValueError, match="caps its logits"):
        sparse_models._check(tiny_model("nanochat", final_logit_softcapping=15.0))


@pytest.mark.parametrize(
    "wrong",
    [{"margin": 0}, {"margin": float("nan")}, {"steps": 2.5}, {"seed": True}, {"relative": "no"}],
)
def test_a_bad_parameter_is_named(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        choose_recipe("cpu", GPT2, **wrong)
