"""Higher derivatives, torch.func, compilation and export."""

from contextlib import nullcontext

import oracle
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from dyadlib import DyadLinear
from dyadlib.kernels import extension, record_backends


@pytest.fixture(params=["it", "ot", "dt"])
def layer(request):
    return DyadLinear(10, 14, variant=request.param)


def near(got, expected):
    oracle.assert_near(got, expected, torch.float32)


def test_double_backward(layer):
    def second_order(call, x, weight):
        of_x, of_weight = torch.autograd.grad(call().tanh().sum(), [x, weight], create_graph=True)
        return torch.autograd.grad(of_x.square().sum() + of_weight.square().sum(), [x, weight])

    x = torch.randn(6, 10, requires_grad=True)
    twins = [oracle.in_float64(tensor) for tensor in (x, layer.weight, layer.bias)]
    ours = second_order(lambda: layer(x), x, layer.weight)
    theirs = second_order(lambda: oracle.linear(*twins, layer), *twins[:2])
    for got, expected in zip(ours, theirs, strict=True):
        near(got, expected)


@pytest.mark.parametrize(
    "jacobian",
    [
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.func.jacfwd(f)(x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    ],
)
def test_jacobians(layer, jacobian):
    near(jacobian(layer, torch.randn(10)), layer.to_dense().weight)


def test_forward_mode(layer):
    x, tangent = torch.randn(2, 5, 10)
    with forward_ad.dual_level():
        got = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent
    near(got, tangent @ layer.to_dense().weight.T)


def test_per_sample_gradients(layer):
    def loss(weight, x):
        return torch.func.functional_call(layer, {"weight": weight}, x).square().sum()

    x = torch.randn(3, 10)
    got = torch.func.vmap(torch.func.grad(loss), (None, 0))(layer.weight, x)
    for sample, gradient in zip(x, got, strict=True):
        weight = oracle.in_float64(layer.weight)
        oracle.linear(sample.double(), weight, layer.bias.double(), layer).square().sum().backward()
        near(gradient, weight.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(layer, reentrant):
    x = torch.randn(5, 10, requires_grad=True)
    expected = torch.autograd.grad(layer(x).square().sum(), layer.weight)[0]
    checkpoint(layer, x, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(layer.weight.grad, expected)


@pytest.mark.parametrize("backend", ["auto", "torch", "sequential", "cat"])
def test_compiles_to_one_graph(layer, backend):
    torch.compiler.reset()
    layer.backend = backend
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager", dynamic=True)
    for tokens in (5, 70):
        oracle.assert_matches(layer, torch.randn(2, tokens, 10), call=compiled)


def test_inductor_keeps_the_native_kernel():
    torch.compiler.reset()
    layer = DyadLinear(10, 14, bias=False)
    compiled = torch.compile(layer, fullgraph=True)
    with record_backends() as used:
        oracle.assert_matches(layer, torch.randn(10, 70).T, call=compiled)
    assert used == {extension.label()}


def test_compiled_under_autocast_and_vmap(layer):
    torch.compiler.reset()
    x = torch.randn(3, 5, 10)
    mapped = torch.vmap(lambda rows: layer(rows))  # torch 2.9 compiles the vmap of no bare module
    near(torch.compile(mapped, fullgraph=True, backend="aot_eager")(x), layer(x))
    with torch.autocast("cpu"):
        got = torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert got.dtype == torch.bfloat16
    oracle.assert_near(got, layer(x), torch.bfloat16)


def test_the_operators_are_well_formed(layer):
    x = torch.randn(5, 10, requires_grad=True)
    arguments = (x, layer.weight, layer.bias, *layer.pattern.arguments)
    assert set(torch.library.opcheck(torch.ops.dyadlib.linear, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_needs_no_dyadlib(layer, strict):
    shapes = [{0: torch.export.Dim("tokens")}]
    program = torch.export.export(
        layer, (torch.randn(5, 10),), dynamic_shapes=shapes, strict=strict
    )
    assert not any("dyadlib" in str(node.target) for node in program.graph.nodes)
    x = torch.randn(9, 10)
    near(program.module()(x), layer.to_dense()(x))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*")
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda f, x: torch.fx.symbolic_trace(f)])
def test_tracing(layer, trace):
    x = torch.randn(9, 10)
    near(trace(layer, torch.randn(5, 10))(x), layer.to_dense()(x))


@pytest.mark.parametrize("backend", ["auto", "native", "torch"])
@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_checkpointing_with_only_one_pass_counted(backend, counted):
    def counter(phase):
        return FlopCounterMode(display=False) if phase == counted else nullcontext()

    module, x = DyadLinear(16, 32, backend=backend), torch.randn(5, 16, requires_grad=True)
    expected = torch.autograd.grad(module(x).square().sum(), x)[0]
    with counter("forward"):
        y = checkpoint(module, x, use_reentrant=False)
    with counter("backward"):
        y.square().sum().backward()
    near(x.grad, expected)


def test_flop_counters_see_the_products():
    with FlopCounterMode(display=False) as counter:
        DyadLinear(16, 32, backend="auto")(torch.randn(5, 16))
    assert counter.get_total_flops() == 2 * 5 * 16 * 32 * 2 // 4
