"""The native kernel's own promises: it is built, repeatable, safe, and optional."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from dyadlib import DyadLinear
from dyadlib.kernels import extension, record_backends


def output_and_gradients(layer, x):
    x = x.clone().requires_grad_()
    y = layer(x)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], y.detach())


def python(script):
    return subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True
    )


def test_auto_runs_the_kernel_on_torchs_threads():
    with record_backends() as used:
        DyadLinear(8, 8)(torch.randn(2, 8))
    assert used == {f"native:{extension.INSTRUCTION_SETS[0]}"}
    assert extension.SHARES_THREADS or sys.platform != "linux"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("variant", ["it", "ot", "dt"])
@pytest.mark.parametrize(("tokens", "inputs"), [(2, 500), (40, 500), (300, 500), (1100, 50)])
def test_any_number_of_threads_gives_the_same_bits(threads, dtype, variant, tokens, inputs):
    layer = DyadLinear(inputs, 900, dtype=dtype, variant=variant, backend="native")
    x = torch.randn(tokens, inputs, dtype=dtype)
    results = []
    for count in (1, 2, 2, 7, 64):
        threads(count)
        results.append(output_and_gradients(layer, x))
    for result in results[1:]:
        assert all(map(torch.equal, result, results[0]))


def test_several_python_threads_at_once():
    layers = [DyadLinear(256 + 8 * i, 300, backend="native") for i in range(4)] * 8
    inputs = [torch.randn(100, layer.in_features) for layer in layers]
    expected = list(map(output_and_gradients, layers, inputs))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(output_and_gradients, layers, inputs))
    for got, wanted in zip(results, expected, strict=True):
        assert all(map(torch.equal, got, wanted))


def test_after_a_fork():
    printed = python("""
import os, signal, torch, dyadlib
torch.set_num_threads(2)
layer, x = dyadlib.DyadLinear(512, 512, backend="native"), torch.randn(200, 512)
expected = layer(x).tolist()
if (child := os.fork()) == 0:
    signal.alarm(60)
    os._exit(0 if layer(x).tolist() == expected else 1)
print(os.waitpid(child, 0)[1])
""")
    assert printed.stdout.strip() == "0"


@pytest.mark.parametrize("tokens", [2, 40, 100])
def test_a_nan_stays_in_its_own_token(tokens):
    layer, x = DyadLinear(30, 50, backend="native"), torch.randn(tokens, 30)
    x[1] = torch.nan
    y = layer(x)
    assert y[1].isnan().all() and y.isnan().sum() == 50
    assert layer(torch.randn(tokens, 30)).isfinite().all()  # nor does it linger in scratch


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_parameter_of_the_wrong_shape_is_never_read(name):
    layer = DyadLinear(64, 64, backend="native")
    setattr(layer, name, nn.Parameter(torch.zeros(3)))
    with pytest.raises(RuntimeError, match=f"{name} must have shape"):
        layer(torch.randn(2, 64))


@pytest.mark.parametrize("replaced", ["weight", "x"])
def test_nor_one_replaced_before_the_backward_pass(replaced):
    layer, x = DyadLinear(64, 64, backend="native"), torch.randn(2, 64, requires_grad=True)
    y = layer(x)
    {"weight": layer.weight, "x": x}[replaced].data = torch.zeros(3)
    with pytest.raises(RuntimeError, match="must have shape"):
        y.sum().backward()


def test_nor_freed_memory():
    layer = DyadLinear(64, 64, backend="native")
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        layer(torch.randn(2, 64))


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("variant", ["it", "ot", "dt"])
def test_keeps_for_backward_only_the_input_and_the_weight(backend, variant):
    layer = DyadLinear(64, 128, backend=backend, variant=variant)
    x, kept = torch.randn(4, 50, 64, requires_grad=True), set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: kept.add(tensor.untyped_storage().data_ptr()), lambda _: None
    ):
        layer(x)
    assert kept == {x.data_ptr(), layer.weight.data_ptr()}


@pytest.mark.parametrize("wrap", ["", "torch.compile(fullgraph=True, backend='eager')"])
def test_without_the_kernel_the_layer_says_so_once(wrap):
    printed = python(f"""
import sys, warnings, torch
sys.modules["dyadlib.kernels._native"] = None
warnings.simplefilter("always")
from dyadlib import DyadLinear
x = torch.randn(3, 8)
for layer in DyadLinear(8, 8), DyadLinear(8, 4):
    torch.testing.assert_close({wrap}(layer)(x), layer.to_dense()(x))
try:
    DyadLinear(8, 8, backend="native")(x)
except RuntimeError as error:
    print(error)
""")
    assert printed.stderr.count("slower torch path") == 1
    assert "without its C++ kernel" in printed.stdout


def test_an_unknown_instruction_set_is_named():
    with pytest.raises(ValueError, match="'sse1'"), extension.instruction_set("sse1"):
        pass
