"""Tensors past 2**31 elements, where 32-bit offsets would wrap. They need 14 GiB of memory."""

import os

import oracle
import pytest
import torch

from dyadlib import DyadLinear, DyadMLP
from dyadlib.kernels import native
from dyadlib.pattern import Pattern

BF16 = torch.bfloat16
MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
pytestmark = pytest.mark.skipif(MEMORY < 20 * 2**30, reason="needs a machine with 20 GiB")


def only_the_end_filled(tokens, width):
    tensor = torch.zeros(tokens, width, dtype=BF16)
    tensor[-50:].normal_()
    return tensor


@pytest.mark.parametrize("sizes", [(1024, 16), (16, 1024)])
def test_many_tokens(sizes):
    layer = DyadLinear(*sizes, dtype=BF16, variant="dt", backend="native")
    x, grad = (only_the_end_filled(2**21 + 100, width) for width in sizes)
    y = layer(x.requires_grad_())
    y.backward(grad)
    twins = [oracle.in_float64(tensor) for tensor in (x[-50:], layer.weight, layer.bias)]
    expected = oracle.linear(*twins, layer)
    expected.backward(grad[-50:].double())
    oracle.assert_near(y[-50:], expected, BF16)
    for got, twin in zip([x.grad[-50:], layer.weight.grad, layer.bias.grad], twins, strict=True):
        oracle.assert_near(got, twin.grad, BF16)


def test_many_tokens_through_the_fused_block():
    block, x = DyadMLP(1024, 16, dtype=BF16), only_the_end_filled(2**21 + 100, 1024)
    with torch.no_grad():
        oracle.assert_near(block(x)[-50:], block.double()(x[-50:].double()), BF16)


def test_many_weights():
    pattern = Pattern(2**16, 2**16 + 512)
    weight, last_rows = torch.zeros(pattern.weight_shape, dtype=BF16), slice(-9, None)
    # V's last block reads every fourth input.
    corner = weight[-1, last_rows].normal_(std=0.01).double()
    x, grad = torch.randn(13, 2**16, dtype=BF16), torch.randn(13, 2**16 + 512, dtype=BF16)
    for tokens in (1, 13):
        y = native.linear(x[:tokens], weight, None, pattern)
        oracle.assert_near(y[:, last_rows], x[:tokens, 3::4].double() @ corner.T, BF16)
    of_x = native.input_grad(grad, weight, pattern)
    oracle.assert_near(of_x[:, 3::4], grad[:, last_rows].double() @ corner, BF16)
    del weight
    of_weight, _ = native.parameter_grads(grad, x, pattern, with_bias=False)
    expected = grad[:, last_rows].double().T @ x[:, 3::4].double()
    oracle.assert_near(of_weight[-1, last_rows], expected, BF16)
