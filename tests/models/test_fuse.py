"""A fused model is the same model."""

import copy
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tiny_architectures import inputs_for, tiny_model
from torch import nn
from transformers import AutoModelForCausalLM

from dyadlib import convert, densify, fuse
from dyadlib.kernels import extension

FAMILIES = ["gpt2", "gpt_neox", "llama"]


def logits(model):
    return model(**inputs_for(model)).logits


def fused_names(model):
    return [name for name, part in model.named_modules() if "Fused" in type(part).__name__]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("recompute", [False, True])
def test_outputs_and_gradients_in_training(family, recompute, monkeypatch):
    plain = convert(tiny_model(family, initializer_range=0.3)).train()
    fused, calls, kernel = fuse(copy.deepcopy(plain), recompute=recompute), [], extension.module.mlp
    monkeypatch.setattr(extension.module, "mlp", lambda *args: calls.append(kernel(*args)))
    outputs = []
    for model in (plain, fused):
        torch.manual_seed(1)  # the same dropout
        outputs.append(logits(model))
        outputs[-1].square().mean().backward()
    assert len(calls) == 2
    torch.testing.assert_close(*outputs, rtol=1e-4, atol=1e-4)
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "name", ["relu", "swish", "gelu", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh"]
)
def test_each_activation(name):
    block = convert(tiny_model("gpt_neox", hidden_act=name), init="fresh").gpt_neox.layers[0].mlp
    x = 5 * torch.randn(9, 32)
    expected = block(x)
    torch.testing.assert_close(fuse(block)(x), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpoints_are_unchanged(family, tmp_path):
    model = convert(tiny_model(family))
    model.save_pretrained(tmp_path / "plain")
    fuse(model).save_pretrained(tmp_path / "fused")
    for file in (tmp_path / "plain").iterdir():
        assert file.read_bytes() == (tmp_path / "fused" / file.name).read_bytes()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "fused")
    torch.testing.assert_close(logits(loaded), logits(model))
    assert fused_names(pickle.loads(pickle.dumps(model))) == fused_names(model) != []
    assert fused_names(densify(model)) == []
    torch.testing.assert_close(logits(loaded), logits(model))


def test_dense_blocks_are_left_alone():
    model = fuse(convert(tiny_model("gpt2"), exclude=["*.h.0.*"]))
    assert fused_names(model) == ["transformer.h.1.mlp"]


@pytest.mark.parametrize("part", ["", "up_proj", "act_fn"])
def test_hooks_are_refused_and_nothing_changes(part):
    model = convert(tiny_model("llama"))
    model.model.layers[1].mlp.get_submodule(part).register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match=r"layers\.1\.mlp.*hooks"):
        fuse(model)
    assert fused_names(model) == []


def test_adapters_are_refused_but_work_if_added_later():
    config = LoraConfig(target_modules=["up_proj"], init_lora_weights=False)
    plain, adapted = convert(tiny_model("llama")), []
    for model in (fuse(copy.deepcopy(plain)), plain):
        torch.manual_seed(1)
        adapted.append(logits(get_peft_model(model, config).base_model.model))
    assert torch.equal(*adapted)
    with pytest.raises(ValueError, match=r"up_proj.*adapter"):
        fuse(plain)


def test_other_refusals_name_their_cause():
    for model in (tiny_model("llama"), convert(tiny_model("opt")), nn.Linear(2, 2)):
        with pytest.raises(ValueError, match="nothing to fuse"):
            fuse(model)
    with pytest.raises(ValueError, match="no fused Tanh"):
        fuse(convert(tiny_model("llama", hidden_act="tanh")))
    with pytest.raises(ValueError, match="down_proj is dense"):
        fuse(convert(tiny_model("llama"), exclude=["*.down_proj"]))
