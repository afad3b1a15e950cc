"""The tests that need a GPU, against the dense layer in float64."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dyadlib import DyadLinear, DyadMLP
from dyadlib.kernels.activations import activate
from dyadlib.kernels.gpu import device as devices
from dyadlib.kernels.gpu import tiles, tuning
from dyadlib.pattern import VARIANTS

Found = Iterator[dict[str, Tensor]]  # a situation runs a module, and yields each set of results
# The largest error allowed, as a share of the largest value.
_TOLERANCES = {"float32": 2e-5, "tf32": 4e-3, "float16": 4e-3, "bfloat16": 3e-2}
LARGE = "offsets past 32 bits"
_BLOCKS: tuple[dict[str, Any], ...] = (
    {"activation": "relu"},
    {"activation": "gelu", "variant": "ot", "recompute": True},
    {"activation": "silu", "gated": True, "bias": False},
    {"activation": "gelu_tanh", "variant": "dt"},
)


class Skipped(Exception):
    """This machine lacks what the check needs."""


@dataclass(frozen=True)
class Sizes:
    tokens: int = 2500  # no multiple of a tile, and enough for several bands and stretches
    layers: tuple[tuple[int, int, int], ...] = ((768, 3072, 4), (2048, 1024, 8), (1001, 403, 3))
    tiles: int = tiles.MOST_TILES
    many_values: int = 2**31  # in the tensors that test 64-bit offsets


def checks(device: torch.device, half: str, sizes: Sizes) -> dict[str, Callable[[], None]]:
    """The ReLU block's comes first. Where Triton cannot run, they test the torch backend alone."""
    best = "torch" if devices.machine_obstacle(device) else "triton"
    usual, *others = sizes.layers

    def check(how: Any, kind: Any, shape: Any = usual, dtype: str = half, **options: Any) -> Any:
        options = {"device": device, "n_dyad": shape[2], "backend": best} | options
        return partial(_check, how, partial(kind, *shape[:2], **options), dtype, sizes)

    found = {}
    for options in _BLOCKS:
        name = f"{best}: block, {', '.join(f'{key}={value}' for key, value in options.items())}"
        found[name] = check(_every_tile, DyadMLP, **options)
    cases = [("torch", usual, half), ("torch", sizes.layers[-1], "float32")]
    if best == "triton":
        cases += [(best, usual, precision) for precision in _TOLERANCES]
        cases += [(best, shape, half) for shape in others]
    for (backend, shape, precision), variant in product(cases, VARIANTS):
        name = f"{backend}: {variant.upper()}-{shape[2]}, {shape[0]} to {shape[1]}, {precision}"
        options = {"variant": variant, "backend": backend}
        found[name] = check(_every_tile, DyadLinear, shape, precision, **options)
    return found | {
        "the same bits on every run": check(_repeated, DyadLinear),
        "autocast": check(_autocast, DyadMLP),
        "torch.compile": check(_compiled, DyadLinear),
        # These two may run no kernel, since at this size a trial can find torch faster.
        "auto under autocast": check(_autocast, DyadMLP, backend="auto"),
        "auto under torch.compile": check(_compiled, DyadMLP, backend="auto"),
        "a CUDA graph": check(_graphed, DyadLinear, bias=False),
        "another stream": check(_on_a_stream, DyadLinear),
        "another device": check(_on_another_device, DyadLinear),
        LARGE: check(_large, DyadLinear),
    }


def _check(situation: Callable[..., Found], make: Any, precision: str, sizes: Sizes) -> None:
    module = make().to(getattr(torch, precision.replace("tf32", "float32")))
    first, last = (module.up, module.down) if isinstance(module, DyadMLP) else (module, module)
    widths = first.in_features, last.out_features
    x, grad = (first.weight.new_empty(sizes.tokens, width).normal_() for width in widths)
    if getattr(module, "activation", "") == "relu":  # exact sums: none rounds across the kink
        x.clamp_(-1, 1).round_()
        for parameter in first.parameters():
            parameter.data.normal_().clamp_(-1, 1).round_().div_(16)
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if precision == "tf32" else "ieee"
    try:
        for found in situation(module, x, grad, sizes):
            twin = copy.deepcopy(module).to(x.device, torch.float64)
            expected = _results(twin, x.double(), grad, partial(_oracle, twin))
            for name, true in expected.items():
                error = (found[name].to(true) - true).abs().max() / true.abs().max()
                if not error <= _TOLERANCES[precision]:
                    raise AssertionError(f"{name} is off by {error:.2g} of its largest value")
    finally:
        matmul.fp32_precision = before


def _oracle(module: Any, x: Tensor) -> Tensor:
    if isinstance(module, DyadLinear):
        return functional.linear(x, module.pattern.expand(module.weight), module.bias)
    ups = [_oracle(layer, x) for layer in (module.up, module.gate) if layer is not None]
    return _oracle(module.down, activate(module.activation, *ups))


def _results(module: Any, x: Tensor, grad: Tensor, call: Any = None) -> dict[str, Tensor]:
    wanted = {"input": x.detach().requires_grad_(), **dict(module.named_parameters())}
    y = (module if call is None else call)(wanted["input"])
    grads = torch.autograd.grad(y, [*wanted.values()], grad.to(y.dtype))
    names = (f"the gradient of {name}" for name in wanted)
    return {"the output": y.detach(), **dict(zip(names, grads, strict=True))}


def _every_tile(module: Any, x: Tensor, grad: Tensor, sizes: Sizes) -> Found:
    for index in range(sizes.tiles):
        with tuning.forced(index):
            found = _results(module, x, grad)
        yield found


def _repeated(module: Any, x: Tensor, grad: Tensor, sizes: Sizes) -> Found:
    first, *later = (_results(module, x, grad) for _ in range(1 + sizes.tiles))
    if not all(torch.equal(first[name], again[name]) for name in first for again in later):
        raise AssertionError("the results differ between runs")
    yield first


def _autocast(module: Any, x: Tensor, grad: Tensor, sizes: Sizes) -> Found:
    call = torch.autocast(x.device.type, x.dtype)(module.float().forward)
    found = _results(module, x.float(), grad, call)
    if found["the output"].dtype is not x.dtype:
        raise AssertionError(f"the output is in {found['the output'].dtype}")
    yield found


def _compiled(module: Any, x: Tensor, grad: Tensor, sizes: Sizes) -> Found:
    if devices.machine_obstacle(x.device):
        raise Skipped("it needs Triton")
    yield _results(module, x, grad, torch.compile(module, fullgraph=True))


def _graphed(module: Any, x: Tensor, grad: Tensor, sizes: Sizes) -> Found:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):  # the warm-up that torch asks for
        _results(module, x, grad)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        found = _results(module, x, grad)
    for changed in (x, grad, module.weight.data):
        changed.normal_()
    graph.replay()
    yield found


def _on_a_stream(module: Any, x: Tensor, grad: Tensor, sizes: Sizes) -> Found:
    _results(module, x, grad)  # so that no compiling or tuning hides a race
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**8)  # a kernel on any other stream would run before x is changed
        found = _results(module, x.normal_(), grad)
    torch.cuda.current_stream().wait_stream(side)
    yield found


def _twin_of(device: torch.device) -> torch.device:
    """Of the same kind: an older card, which may only drive a screen, could not run the kernels."""
    for other in (torch.device("cuda", index) for index in range(torch.cuda.device_count())):
        if other != device and devices.describe(other) == devices.describe(device):
            return other
    raise Skipped("it needs two GPUs of one kind")


def _on_another_device(module: Any, x: Tensor, grad: Tensor, sizes: Sizes) -> Found:
    other = _twin_of(x.device)
    yield _results(module.to(other), x.to(other), grad.to(other))


def _large(module: Any, x: Tensor, grad: Tensor, sizes: Sizes) -> Found:
    """The last tokens of a long batch, whose other tokens are zero. It takes about 16 GB."""
    if module.backend != "triton":
        raise Skipped("it needs Triton")
    before = sizes.many_values // max(module.in_features, module.out_features) + 1
    try:
        found = _results(module, *(functional.pad(each, (0, 0, before, 0)) for each in (x, grad)))
    except torch.OutOfMemoryError as error:
        raise Skipped("it needs about 16 GB") from error
    yield found | {name: found[name][before:] for name in ("the output", "the gradient of input")}
