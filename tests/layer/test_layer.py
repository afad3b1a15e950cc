"""What `nn.Linear` does, `DyadLinear` does."""

import copy
import pickle
import subprocess
import sys

import oracle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dyadlib import DyadLinear
from dyadlib.kernels import record_backends

VARIANTS = ("it", "ot", "dt")
patterns = given(
    inputs=st.integers(1, 40),
    outputs=st.integers(1, 40),
    n=st.integers(1, 6),
    variant=st.sampled_from(VARIANTS),
)


def test_the_papers_initialisation():
    layer = DyadLinear(400, 800)
    assert layer.weight.shape == (8, 200, 100)
    for parameter in layer.parameters():
        assert 0.049 < parameter.abs().max() <= 0.05
        assert parameter.std().item() == pytest.approx(0.05 / 3**0.5, rel=0.05)


@patterns
def test_to_dense_and_the_count_of_nonzeros(inputs, outputs, n, variant):
    layer = DyadLinear(inputs, outputs, n_dyad=n, variant=variant)
    dense = layer.to_dense()
    assert torch.equal(dense.weight, oracle.dense_matrix(layer.weight, inputs, outputs, variant))
    assert torch.equal(dense.bias, layer.bias) and dense.bias is not layer.bias
    assert layer.pattern.nonzeros == dense.weight.count_nonzero()


@patterns
def test_from_dense_keeps_the_entries_inside_the_pattern(inputs, outputs, n, variant):
    dense = nn.Linear(inputs, outputs)
    layer = DyadLinear.from_dense(dense, n, variant)
    holders = oracle.dense_matrix(torch.ones_like(layer.weight), inputs, outputs, variant)
    assert torch.equal(layer.to_dense().weight, dense.weight * (holders > 0))
    only_u = layer.weight * (torch.arange(2 * n) < n)[:, None, None]
    from_u = oracle.dense_matrix(only_u, inputs, outputs, variant)
    assert torch.equal(from_u[holders == 2], dense.weight[holders == 2] / 2)


@pytest.mark.parametrize("backend", ["auto", "native", "torch", "sequential", "cat"])
def test_the_meta_device(backend):
    layer = DyadLinear(10, 7, device="meta", backend=backend)
    y = layer(torch.empty(2, 3, 10, device="meta"))
    y.sum().backward()
    assert y.shape == (2, 3, 7) and layer.weight.grad.is_meta


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8(dtype):
    layer, x = DyadLinear(10, 7).to(dtype), torch.randn(3, 10).to(dtype)
    expected = oracle.linear(*map(oracle.in_float64, (x, layer.weight, layer.bias)), layer)
    assert layer(x).dtype == dtype
    torch.testing.assert_close(layer(x).double(), expected, rtol=0.13, atol=0.002)


def test_the_authors_tensors_load():
    wl, wu, bias, x = (
        torch.randn(4, 3, 2),
        torch.randn(4, 3, 2),
        torch.randn(12, 1),
        torch.randn(8, 5),
    )
    model, state = nn.Sequential(DyadLinear(8, 12)), {"0.wl": wl, "0.wu": wu, "0.bias": bias}
    model.load_state_dict(state)
    expected = (wl @ x.view(4, 2, 5) + wu @ x.view(2, 4, 5).transpose(0, 1)).view(12, 5) + bias
    torch.testing.assert_close(model(x.T), expected.T)
    assert list(state) == ["0.wl", "0.wu", "0.bias"] and state["0.bias"] is bias
    with pytest.raises(RuntimeError, match="size mismatch"):
        nn.Sequential(DyadLinear(8, 12, n_dyad=2)).load_state_dict(state)


def test_a_default_device_does_not_move_the_output():
    layer, x = DyadLinear(10, 7), torch.randn(3, 10)
    expected = layer(x)
    with torch.device("meta"):
        assert torch.equal(layer(x), expected)


def test_a_layer_that_was_pickled_without_the_variants_mark_gets_it():
    stored = DyadLinear(8, 8)
    stored._buffers.clear()
    assert pickle.loads(pickle.dumps(stored)).state_dict().keys() == {
        "weight",
        "bias",
        "variant_it",
    }


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_copies(clone):
    layer, x = DyadLinear(10, 7, n_dyad=3, variant="dt"), torch.randn(4, 10)
    twin = clone(layer)
    assert torch.equal(twin(x), layer(x)) and repr(twin) == repr(layer)
    assert twin.weight.data_ptr() != layer.weight.data_ptr()


@pytest.mark.parametrize("backend", ["auto", "torch", "sequential", "cat"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(backend, dtype):
    layer = DyadLinear(32, 24, backend=backend)
    dense, x = layer.to_dense(), torch.randn(9, 32, requires_grad=True)
    with torch.autocast("cpu", dtype):
        y, expected = layer(x), dense(x)
        assert copy.deepcopy(layer).double()(x.double()).dtype == torch.float64
    assert y.dtype == expected.dtype == dtype
    oracle.assert_near(y, expected, dtype)
    of_x, of_weight = torch.autograd.grad(y.sum(), [x, layer.weight])
    assert of_weight.dtype == torch.float32
    oracle.assert_near(of_x, torch.autograd.grad(expected.sum(), x)[0], dtype)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("frozen", ["x", "weight", "bias", "x weight", "x bias", "weight bias"])
def test_frozen_operands(backend, frozen):
    layer = DyadLinear(12, 8, backend=backend)
    tensors = {"x": torch.randn(5, 12), "weight": layer.weight, "bias": layer.bias}
    twins = {name: oracle.in_float64(tensor) for name, tensor in tensors.items()}
    for name, tensor in tensors.items():
        tensor.requires_grad_(name not in frozen.split())
    layer(tensors["x"]).relu_().square().sum().backward()  # an in-place edit of the output, too
    oracle.linear(*twins.values(), layer).relu().square().sum().backward()
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            oracle.assert_near(tensor.grad, twins[name].grad, torch.float32, name)
        else:
            assert tensor.grad is None


def test_weights_changed_without_a_trace_are_seen():
    layer, x = DyadLinear(64, 64, bias=False), torch.randn(100, 64)
    before = layer(x)
    layer.weight.data.mul_(2)
    assert torch.equal(layer(x), 2 * before)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"n_dyad": 0}, ValueError, "n_dyad"),
        ({"n_dyad": 2.0}, TypeError, "n_dyad"),
        ({"in_features": -1}, ValueError, "in_features"),
        ({"variant": "xt"}, ValueError, "variant.*'xt'"),
        ({"backend": "fast"}, ValueError, "backend.*'fast'"),
        ({"dtype": torch.int32}, TypeError, "int32"),
        ({"dtype": "float32"}, TypeError, "dtype.*'float32'"),
    ],
)
def test_wrong_options(options, error, cause):
    with pytest.raises(error, match=cause):
        DyadLinear(**{"in_features": 8, "out_features": 8, **options})


@pytest.mark.parametrize("backend", ["auto", "native", "torch", "sequential", "cat"])
@pytest.mark.parametrize(
    ("x", "error", "cause"),
    [
        (torch.zeros(2, 8), RuntimeError, r"in_features=7.*\(2, 8\)"),  # the padded width
        (torch.zeros(()), RuntimeError, "in_features=7"),
        (torch.zeros(2, 7, dtype=torch.float64), RuntimeError, "float64.*float32"),
        (torch.zeros(2, 7, dtype=torch.int64), RuntimeError, "int64"),
        (torch.zeros(2, 7, device="meta"), RuntimeError, "meta"),
        (torch.zeros(2, 7).to_sparse(), TypeError, "sparse"),
        ([0.0] * 7, TypeError, "list"),
    ],
)
def test_wrong_inputs(backend, x, error, cause):
    with pytest.raises(error, match=cause):
        DyadLinear(7, 8, backend=backend)(x)


def test_auto_falls_back_and_a_named_backend_does_not():
    x = torch.randn(3, 8, dtype=torch.float64)
    with record_backends() as used:
        DyadLinear(8, 8).double()(x)
    assert used == {"torch"}
    with pytest.raises(RuntimeError, match=r"'native' cannot run.*float64"):
        DyadLinear(8, 8, backend="native").double()(x)


def test_importing_needs_torch_alone():
    script = (
        "import sys, torch; before = set(sys.modules); import dyadlib;"
        "new = {name.split('.')[0] for name in set(sys.modules) - before};"
        "print(sorted(new - sys.stdlib_module_names), 'torch._dynamo' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == "['dyadlib'] False"
