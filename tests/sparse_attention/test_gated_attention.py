"""Gated attention against stock attention and against the formula, on every architecture."""

import copy
import json
from functools import partial

import accelerate
import pytest
import torch
import transformers
from tiny_architectures import VOCABULARY, tiny_model

from dyadlib import convert
from dyadlib.models.gated_attention import Gate, gate_attention, gates_of
from dyadlib.models.gated_attention.record import BASE_TYPES

IDS = torch.randint(2, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(0))


def dense_model(model_type):
    torch.manual_seed(0)
    options = {"init_std" if model_type == "opt" else "initializer_range": 0.2}
    if model_type == "llama":
        options["num_key_value_heads"] = 2
    model = tiny_model(model_type, **options)
    model.set_attn_implementation("eager")
    return model


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize("model_type", BASE_TYPES)
def test_open_gates_change_nothing(model_type, relative):
    dense, mask = dense_model(model_type), torch.ones_like(IDS)
    mask[0, :3] = 0
    gated = gate_attention(copy.deepcopy(dense), relative=relative)
    ours, theirs = (m(IDS, attention_mask=mask).logits[mask.bool()] for m in (gated, dense))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("model_type", BASE_TYPES)
def test_a_relative_gate_drops_small_weights_and_does_not_renormalise(model_type):
    dense = dense_model(model_type)
    gated = gate_attention(copy.deepcopy(dense), 1.5, relative=True)
    ours, theirs = (m(IDS, output_attentions=True).attentions[0] for m in (gated, dense))
    torch.testing.assert_close(ours, theirs * (theirs > torch.tensor(-1.5).exp()))
    assert 0 < ours.count_nonzero() < theirs.count_nonzero()


def test_a_gate_reads_the_scaled_product_and_its_own_heads_bias():
    model, biases = gate_attention(dense_model("gpt2")), torch.tensor([-1.0, 0.0, 1.0, -99.0])
    gates_of(model)[0].bias.data = biases
    output, block = (
        model(IDS, output_attentions=True, output_hidden_states=True),
        model.transformer.h[0],
    )
    q, k, _ = block.attn.c_attn(block.ln_1(output.hidden_states[0])).view(2, 9, 3, 4, 8).unbind(2)
    scores = torch.einsum("bihd,bjhd->bhij", q, k) / 8**0.5
    assert torch.equal(output.attentions[0] > 0, (scores + biases[:, None, None] > 0).tril())


def test_training_draws_bernoulli_gates_and_passes_back_a_sigmoids_slope():
    torch.manual_seed(0)
    gate, scores = Gate(1, 1, False), torch.tensor([-1.0, 0.0, 2.0], requires_grad=True)
    gate.bias.data.zero_()
    gate.noise = 2.0
    drawn = gate(scores.expand(1, 1, 20_000, 3))
    assert drawn.unique().tolist() == [0, 1]
    torch.testing.assert_close(drawn.mean((0, 1, 2)), (scores / 2).sigmoid(), atol=0.01, rtol=0)
    gate.noise = 0.0
    (ours,) = torch.autograd.grad(gate(scores).sum(), scores)
    (slope,) = torch.autograd.grad((scores / gate.temperature).sigmoid().sum(), scores)
    torch.testing.assert_close(ours, slope)


def test_evaluation_gives_the_true_gradient():
    model = gate_attention(dense_model("gpt2").double(), 0.0)
    inputs = torch.randn(1, 4, 32, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: model(inputs_embeds=x).logits, inputs, fast_mode=True)


@pytest.mark.parametrize("model_type", BASE_TYPES)
def test_a_gated_model_saves_loads_and_generates(model_type, tmp_path):
    model = gate_attention(dense_model(model_type), relative=model_type in ("gpt2", "llama"))
    for gate in gates_of(model):
        for weight in gate.parameters():
            weight.data.uniform_(0, 1)
    model.save_pretrained(tmp_path)
    # Asking for another attention must not switch the gates off.
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="sdpa")
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)
    assert not torch.allclose(loaded(IDS).logits, dense_model(model_type)(IDS).logits, atol=0.01)
    options = {"attention_mask": torch.ones_like(IDS), "max_new_tokens": 5, "do_sample": False}
    assert torch.equal(
        loaded.generate(IDS, **options), model.generate(IDS, use_cache=False, **options)
    )


def test_the_stored_type_is_unknown_to_transformers_and_its_record_is_checked(tmp_path):
    gate_attention(dense_model("gpt2")).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (
        stored["model_type"] not in transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES
    )
    assert not hasattr(transformers, stored["architectures"][0])
    for change, message in (({"format_version": 2}, "upgrade"), ({"relative": 1}, "damaged")):
        (tmp_path / "config.json").write_text(
            json.dumps(stored | {"gates": stored["gates"] | change})
        )
        with pytest.raises(ValueError, match=message):
            transformers.AutoConfig.from_pretrained(tmp_path)


def test_a_stock_class_does_not_drop_the_gates(tmp_path):
    gate_attention(dense_model("gpt2"), 0.0).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has gates"):
        transformers.GPT2LMHeadModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("step", [1, -1])
def test_a_model_that_is_gated_and_converted_in_either_order_keeps_both(tmp_path, step):
    model = dense_model("llama")
    for change in [partial(gate_attention, bias=0.0), partial(convert, init="fresh")][::step]:
        change(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded(IDS).logits, model(IDS).logits)


def test_an_offloaded_model_is_refused_and_left_as_it_was(tmp_path):
    model = dense_model("gpt2")
    before = model(IDS).logits
    accelerate.disk_offload(model, tmp_path, execution_device="cpu")
    with pytest.raises(ValueError, match="offloaded"):
        gate_attention(model)
    assert not gates_of(model)
    torch.testing.assert_close(model(IDS).logits, before)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gate_attention(dense_model("gpt2")), "gated already"),
        (lambda: tiny_model("gptj"), "supported types"),
        (lambda: tiny_model("gpt2", "AutoModel"), "AutoModelForCausalLM"),
    ],
)
def test_what_cannot_be_gated_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        gate_attention(make())


def test_tilt_and_fill_are_changes_of_gpt2s_own_biases():
    ours, moved = (gate_attention(dense_model("gpt2"), 0.0) for _ in range(2))
    for gate, block in zip(gates_of(ours), moved.transformer.h, strict=True):
        tilt, fill = (x.data.normal_().flatten() for x in (gate.tilt, gate.fill))
        block.attn.c_attn.bias.data += torch.cat([0 * tilt, tilt, -fill])
        block.attn.c_proj.bias.data += fill @ block.attn.c_proj.weight.data
    torch.testing.assert_close(ours(IDS).logits, moved(IDS).logits, atol=1e-4, rtol=0)
