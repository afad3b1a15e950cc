"""Every backend, variant and instruction set against the float64 oracle."""

from contextlib import nullcontext

import oracle
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dyadlib import DyadLinear
from dyadlib.kernels import extension, record_backends

VARIANTS = ("it", "ot", "dt")
NATIVE = [f"native:{name}" for name in extension.INSTRUCTION_SETS]
EVERY = ["sequential", "cat", "torch", *NATIVE]


def check(label, tokens, *sizes, dtype=torch.float32, **options):
    torch.manual_seed(0)
    backend, _, name = label.partition(":")
    layer = DyadLinear(*sizes, dtype=dtype, backend=backend, **options)
    with extension.instruction_set(name) if name else nullcontext(), record_backends() as used:
        oracle.assert_matches(layer, torch.randn(*tokens, sizes[0], dtype=dtype))
    assert used == {label}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("label", EVERY)
@settings(max_examples=60)
@given(
    tokens=st.lists(st.integers(0, 14), max_size=2) | st.tuples(st.integers(1, 300)),
    sizes=st.tuples(st.integers(0, 260), st.integers(0, 260)),
    n=st.integers(1, 9) | st.sampled_from([16, 50]),
    bias=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
)
def test_random_shapes(label, variant, tokens, sizes, n, bias, dtype):
    check(label, tokens, *sizes, bias, dtype=dtype, n_dyad=n, variant=variant)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("label", NATIVE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "n"),
    [
        (1, 768, 3072, 4),  # the few-token kernel
        (5, 1001, 803, 3),
        (40, 3072, 768, 8),  # weights read in place
        (70, 3301, 403, 2),  # several passes over a row
        (600, 403, 1001, 4),  # several blocks of tokens
        (9000, 50, 70, 3),  # a narrow layer's stretches of tokens
        (66, 2050, 2300, 4),  # several slabs of packed weights
    ],
)
def test_each_path_of_the_kernel(label, variant, dtype, tokens, inputs, outputs, n):
    check(label, [tokens], inputs, outputs, dtype=dtype, n_dyad=n, variant=variant)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("backend", ["sequential", "cat", "torch"])
@pytest.mark.parametrize("tokens", [5, 50])
def test_float64(backend, variant, tokens):
    check(backend, [3, tokens], 22, 15, dtype=torch.float64, variant=variant)


@pytest.mark.parametrize("backend", ["auto", "torch", "sequential", "cat"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    "view",
    [
        lambda width: torch.randn(width, 140).T,
        lambda width: torch.randn(280, 2 * width)[::2, ::2],
        lambda width: torch.randn(140, width + 3)[:, 3:],
        lambda width: torch.randn(width).expand(140, width),
        lambda width: torch.randn(()).expand(140, width),
        lambda width: torch.randn(140 * width + 1)[1:].view(140, width),
        lambda width: torch._neg_view(torch.randn(140, width)),
    ],
)
def test_strided_and_expanded_inputs_and_gradients(backend, variant, view):
    oracle.assert_matches(DyadLinear(32, 48, backend=backend, variant=variant), view(32), view(48))


def test_strided_parameters():
    layer = DyadLinear(32, 48)
    layer.weight.data = torch.randn(8, 8, 12).mT
    layer.bias.data = torch.randn(96)[::2]
    oracle.assert_matches(layer, torch.randn(70, 32))
