"""Frozen Hugging Face models generate, save and load, and take torch's quantiser beside ours."""

import copy
import warnings

import pytest
import torch
from tiny_architectures import inputs_for, tiny_model
from torch import nn
from transformers import AutoModelForCausalLM

from dyadlib import convert, distill, freeze, fuse
from dyadlib.frozen import FrozenDyadLinear
from dyadlib.lab.flops import count_flops


def logits(model):
    return model(**inputs_for(model)).logits


@pytest.mark.parametrize("family", ["gpt2", "opt", "llama", "t5"])
def test_it_generates_what_it_did(family):
    auto = "AutoModelForSeq2SeqLM" if family == "t5" else "AutoModelForCausalLM"
    model = convert(tiny_model(family, auto, decoder_start_token_id=0)).eval()
    options = {"max_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    ids, before = inputs_for(model)["input_ids"], logits(model)
    expected = model.generate(ids, **options)
    assert torch.equal(freeze(model).generate(ids, **options), expected)
    torch.testing.assert_close(logits(model), before)


@pytest.mark.parametrize("stored", [None, torch.int8])
def test_saving_and_fusing_in_either_order(stored, tmp_path):
    plain = convert(tiny_model("llama"))
    model = freeze(fuse(copy.deepcopy(plain)), stored)
    assert torch.equal(logits(fuse(freeze(plain, stored))), logits(model))
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(logits(freeze(fuse(loaded), stored)), logits(model))


@pytest.mark.parametrize("ours_first", [True, False])
def test_with_torchs_quantiser_on_the_dense_layers(ours_first):
    model = convert(tiny_model("opt")).eval()
    expected = logits(model)
    with warnings.catch_warnings(action="ignore"):  # it is deprecated, and still the usual one
        model = freeze(model, torch.int8) if ours_first else model
        model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    model = model if ours_first else freeze(model, torch.int8)
    block = model.model.decoder.layers[0]
    assert type(block.fc1) is FrozenDyadLinear and block.fc1.is_int8
    assert block.self_attn.q_proj.weight().dtype is torch.qint8
    assert (logits(model) - expected).norm() < 0.05 * expected.norm()


def test_its_flops_are_counted_and_distilling_it_is_refused():
    teacher = tiny_model("opt")
    model = convert(copy.deepcopy(teacher))
    before = count_flops(model, 8)
    assert count_flops(freeze(model), 8) == before
    with pytest.raises(ValueError, match="frozen"):
        distill(model, teacher, [inputs_for(model)])
