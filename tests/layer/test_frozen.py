"""Frozen layers and blocks compute what the float64 oracle does, and cannot go stale."""

import copy
import io

import block_oracle
import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dyadlib import DyadLinear, DyadMLP, densify, freeze, summarize
from dyadlib.kernels import extension

STORED = [None, torch.int8]
VARIANTS = st.sampled_from(["it", "ot", "dt"])
TOKENS = st.sampled_from([0, 1, 2, 5, 7, 24, 49, 97, 200])
SEEDED = settings(max_examples=60)


def frozen(module, dtype=None):
    return freeze(copy.deepcopy(module), dtype)


def matrix(layer):
    weight = layer.state_dict()["weight"].double()
    return oracle.dense_matrix(weight, layer.in_features, layer.out_features, layer.variant)


def on_a_grid(tokens, width):
    """Inputs that eight bits hold exactly, with another step and zero for each token."""
    steps = torch.randint(256, (tokens, width))
    steps[:, 0], steps[:, -1] = 0, 255
    return (steps - torch.randint(256, (tokens, 1))) / 2.0 ** torch.randint(5, 10, (tokens, 1))


@pytest.mark.parametrize("isa", extension.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@SEEDED
@given(st.integers(1, 300), st.integers(1, 600), st.integers(1, 9), VARIANTS, TOKENS, st.booleans())
def test_a_layer(isa, dtype, inputs, outputs, n, variant, tokens, bias):
    layer = DyadLinear(inputs, outputs, bias, dtype=dtype, n_dyad=n, variant=variant)
    x = torch.randn(tokens, inputs, dtype=dtype)
    with extension.instruction_set(isa):
        packed = frozen(layer)
    expected = oracle.linear(*map(oracle.in_float64, (x, layer.weight, layer.bias)), layer)
    assert packed(x).dtype is dtype
    oracle.assert_near(packed(x), expected, dtype)
    oracle.assert_near(matrix(packed), matrix(layer), dtype)


@pytest.mark.parametrize("isa", extension.INSTRUCTION_SETS)
@SEEDED
@given(st.integers(2, 300), st.integers(1, 600), st.integers(1, 9), VARIANTS, TOKENS)
def test_int8_rounds_the_weights_by_half_a_step_and_is_exact_after_that(
    isa, inputs, outputs, n, variant, tokens
):
    layer = DyadLinear(inputs, outputs, n_dyad=n, variant=variant)
    with extension.instruction_set(isa):
        packed = frozen(layer, torch.int8)
    # Where U and V are not merged, each of an entry's two weights is rounded.
    assert (matrix(packed) - matrix(layer)).abs().max() <= layer.weight.abs().max() * 2 / 127
    x = on_a_grid(tokens, inputs)
    oracle.assert_near(packed(x), x.double() @ matrix(packed).T + layer.bias, torch.float32)
    assert torch.equal(matrix(packed), matrix(frozen(layer, torch.int8)))  # on any CPU


def test_each_output_and_each_token_has_a_scale_of_its_own():
    layer, sizes = DyadLinear(256, 64, bias=False), 10.0 ** torch.arange(-8, 8)
    layer.weight.data *= sizes[:, None]
    x = torch.randn(16, 256) * sizes[:, None]
    scale = sizes[:, None] * sizes.repeat(4)
    assert ((frozen(layer, torch.int8)(x) - layer(x)) / scale).abs().max() < 0.02


@pytest.mark.parametrize("isa", extension.INSTRUCTION_SETS)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_sums_neither_saturate_nor_overflow(isa, sign):
    layer = DyadLinear(4 * 32_768, 4, bias=False)
    layer.weight.data = layer.pattern.extract(torch.full((4, layer.in_features), float(sign)))
    with extension.instruction_set(isa):
        freeze(layer, torch.int8)
    x = torch.tensor([[1.0], [-1.0]]).expand(2, layer.in_features)
    torch.testing.assert_close(layer(x), sign * 57_344 * x[:, :4])


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_token_shows_and_spares_the_others(stored, bad):
    layer, x = freeze(DyadLinear(40, 40), stored), torch.randn(3, 40)
    x[1, 7], x[2] = bad, 0
    assert layer(x).isfinite().all(1).tolist() == [True, False, True]
    assert torch.equal(layer(x)[2], layer.state_dict()["bias"])


@pytest.mark.parametrize("isa", extension.INSTRUCTION_SETS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@SEEDED
@given(
    st.integers(2, 100),
    st.integers(1, 300),
    st.integers(1, 5),
    VARIANTS,
    TOKENS,
    st.sampled_from(list(block_oracle.ACTIVATIONS)),
    st.booleans(),
)
def test_a_block(isa, dtype, width, hidden, n, variant, tokens, activation, gated):
    options = {"activation": activation, "gated": gated, "n_dyad": n, "variant": variant}
    block = DyadMLP(width, hidden, dtype=dtype, **options)
    x = torch.randn(tokens, width, dtype=dtype)
    expected = block_oracle.reference(copy.deepcopy(block).double(), x.double())
    with extension.instruction_set(isa):
        exact, rounded = frozen(block), frozen(block, torch.int8)
    oracle.assert_near(exact(x), expected, dtype)
    assert (rounded(x) - expected).norm() <= 0.03 * max(expected.norm(), 1)


@pytest.mark.parametrize("stored", STORED)
def test_a_block_is_one_call_unless_a_hook_would_be_missed(stored, monkeypatch):
    block, x = freeze(DyadMLP(64, 256, gated=True), stored), torch.randn(2, 5, 64)
    calls, kernel = [], extension.module.frozen
    monkeypatch.setattr(extension.module, "frozen", lambda *args: calls.append(kernel(*args)))
    fused = block(x)
    block.up.register_forward_hook(lambda *_: None)
    torch.testing.assert_close(block(x), fused, atol=1e-3, rtol=0)
    assert len(calls) == 1 + 3


def test_a_block_may_be_frozen_in_part():
    block, x = DyadMLP(64, 256), torch.randn(5, 64)
    expected = block(x)
    freeze(block.up)
    torch.testing.assert_close(block(x), expected)
    freeze(block.down, torch.int8)
    torch.testing.assert_close(block(x), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("tokens", [1, 30, 130, 400])
def test_neither_threads_nor_other_tokens_change_the_bits(threads, stored, tokens):
    block, x = freeze(DyadMLP(500, 900, variant="dt"), stored), torch.randn(tokens, 500)
    first = block(x[:1])
    results = []
    for count in (1, 2, 3):
        threads(count)
        results.append(block(x))
    assert all(torch.equal(results[0], y) and torch.equal(y[:1], first) for y in results)


@pytest.mark.parametrize("stored", STORED)
def test_it_saves_and_loads(stored):
    model, x = freeze(DyadMLP(48, 200, variant="ot"), stored), torch.randn(9, 48)
    torch.save(model, file := io.BytesIO())
    other, plain = freeze(DyadMLP(48, 200, variant="ot"), stored), DyadMLP(48, 200, variant="ot")
    for each in (other, plain):
        each.load_state_dict(model.state_dict())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for same in (other, freeze(plain, stored), unpickled, copy.deepcopy(model)):
        torch.testing.assert_close(same(x), model(x))


@pytest.mark.parametrize("stored", STORED)
def test_loading_and_casting_pack_anew(stored):
    layer, new, x = freeze(DyadLinear(32, 32), stored), DyadLinear(32, 32), torch.randn(4, 32)
    layer.load_state_dict(new.state_dict())
    assert torch.equal(layer(x), frozen(new, stored)(x))
    assert "weight" in layer.load_state_dict({"bias": torch.ones(32)}, strict=False).missing_keys
    torch.testing.assert_close(layer(x), frozen(new, stored)(x) - new.bias + 1)
    with pytest.raises(RuntimeError, match="variant 'dt'"):
        layer.load_state_dict(DyadLinear(32, 32, variant="dt").state_dict())
    before = layer(x)
    oracle.assert_near(layer.bfloat16()(x.bfloat16()), before, torch.bfloat16)
    assert layer.is_int8 == (stored is not None) and layer.weight.dtype is torch.bfloat16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer.weight.mul_(2), "only in packed form"),
        (lambda layer: layer.weight.data.zero_(), "only in packed form"),
        (lambda layer: setattr(layer.bias, "data", torch.ones(8)), "only in packed form"),
        (lambda layer: setattr(layer, "bias", nn.Parameter(torch.ones(8))), "only in packed form"),
        (lambda layer: layer.weight.requires_grad_(), "only in packed form"),
        (lambda layer: copy.deepcopy(layer).train()(torch.ones(8)), "no gradients"),
        (lambda layer: layer.reset_parameters(), "only in packed form"),
        (lambda layer: layer.to("meta"), "CPU alone"),
        (lambda layer: layer.double(), "no kernel for torch.float64"),
        (lambda layer: layer(torch.ones(8, requires_grad=True)).sum().backward(), "no gradients"),
        (lambda layer: layer(torch.ones(8).bfloat16()), "has dtype torch.bfloat16"),
        (lambda layer: layer(torch.ones(9)), "in_features=8"),
        (lambda layer: densify(nn.Sequential(layer)), "it is frozen"),
        (lambda layer: torch.export.export(layer, (torch.ones(8),)), "exported"),
    ],
)
def test_what_cannot_work_is_refused_and_changes_nothing(change, message):
    layer, x = freeze(DyadLinear(8, 8)), torch.randn(8)
    before = layer(x)
    with pytest.raises((RuntimeError, ValueError), match=message):
        change(layer)
    assert torch.equal(layer(x), before)


def test_a_refusal_leaves_the_whole_model_as_it_was():
    model = nn.Sequential(DyadLinear(8, 8), DyadLinear(8, 8).double())
    with pytest.raises(ValueError, match=r"cannot freeze 1: .*float64"):
        freeze(model)
    assert type(model[0]) is DyadLinear and model.training
    with pytest.raises(ValueError, match="no DYAD layer"):
        freeze(nn.Linear(8, 8))
    with pytest.raises(ValueError, match=r"None or torch\.int8"):
        freeze(model, torch.float16)
    with pytest.raises(ValueError, match="could overflow"):
        freeze(DyadLinear(4 * 32_769, 4), torch.int8)


def test_tied_weights_are_refused_and_a_shared_layer_is_not():
    first, second = DyadLinear(8, 8), DyadLinear(8, 8)
    second.weight = first.weight
    with pytest.raises(ValueError, match="another module holds"):
        freeze(nn.Sequential(first, second))
    assert freeze(nn.Sequential(first, first))[1].packed_bytes


@pytest.mark.parametrize("stored", STORED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_survives_a_copy_and_an_unrelated_load(stored, dtype):
    with torch.inference_mode():
        model, x = nn.Sequential(DyadLinear(256, 256, dtype=dtype)), torch.randn(9, 256).to(dtype)
    before = freeze(model, stored)(x)
    model.load_state_dict({}, strict=False)
    assert torch.equal(model(x), before) and torch.equal(copy.deepcopy(model)(x), before)


def test_freezing_twice_and_counting():
    model = nn.Sequential(DyadLinear(64, 128), nn.Linear(128, 2))
    before, layer = summarize(model), model[0]
    assert freeze(freeze(freeze(model), torch.int8)) is model and model[0] is layer
    assert layer.is_int8 and not model.training and summarize(model) == before
    assert layer.packed.weights.nbytes == layer.pattern.nonzeros
    with FlopCounterMode(display=False) as counter:
        layer(torch.ones(3, 64))
    assert counter.get_total_flops() == 2 * 3 * 64 * 128 / 2


@pytest.mark.parametrize("stored", STORED)
def test_under_compile_and_autocast(stored):
    model = freeze(nn.Sequential(nn.Linear(16, 32), DyadMLP(32, 64), DyadLinear(32, 8)), stored)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for tokens in (3, 5):
        x = torch.randn(tokens, 16)
        assert torch.equal(compiled(x), model(x))
    model[2].load_state_dict(DyadLinear(32, 8).state_dict())
    assert torch.equal(compiled(x), model(x))
    with pytest.raises(RuntimeError, match="no gradients"):
        compiled(x).sum().backward()
    with torch.autocast("cpu", torch.bfloat16):
        cast = model(x)
    assert cast.dtype is torch.bfloat16
    oracle.assert_near(cast, model(x), torch.bfloat16)


def test_freezing_again_rounds_nothing_again():
    layer, x = freeze(DyadLinear(64, 64).bfloat16(), torch.int8), torch.randn(9, 64).bfloat16()
    before = layer(x)
    assert torch.equal(freeze(layer)(x), before)


def test_a_block_refuses_to_train_though_only_its_last_layer_is_in_train_mode():
    block = freeze(DyadMLP(16, 32))
    block.down.train()
    with pytest.raises(RuntimeError, match="no gradients"):
        block(torch.ones(16))
