"""The layer as the paper defines it, in float64, sharing no code with dyadlib."""

import torch

TOLERANCES = {
    torch.float64: 1e-12,
    torch.float32: 2e-5,
    torch.float16: 4e-3,
    torch.bfloat16: 3e-2,
}


def dense_matrix(weight, in_features, out_features, variant):
    n, b, a = weight.shape[0] // 2, weight.shape[1], weight.shape[2]
    u, v = torch.block_diag(*weight[:n]), torch.block_diag(*weight[n:])
    # Feature k * n + i is entry k of block i.
    if variant in ("it", "dt"):
        v = v[:, [feature % n * a + feature // n for feature in range(n * a)]]
    if variant in ("ot", "dt"):
        v = v[[feature % n * b + feature // n for feature in range(n * b)]]
    return (u + v)[:out_features, :in_features]


def linear(x, weight, bias, layer):
    matrix = dense_matrix(weight, layer.in_features, layer.out_features, layer.variant)
    return torch.nn.functional.linear(x, matrix, bias)


def in_float64(tensor):
    return None if tensor is None else tensor.detach().double().requires_grad_()


def assert_near(got, expected, dtype, what=""):
    """Within the dtype's tolerance, relative to the largest expected value, or to 1."""
    assert got.shape == expected.shape, what
    scale = expected.abs().max().item() if expected.numel() else 0
    tolerance = TOLERANCES[dtype] * max(scale, 1)
    torch.testing.assert_close(
        got.double(), expected.double(), rtol=0, atol=tolerance, msg=lambda text: f"{what}: {text}"
    )


def assert_matches(layer, x, grad=None, call=None):
    """Compare the output and every gradient with the oracle's."""
    x = x.detach().requires_grad_()
    y = (layer if call is None else call)(x)
    grad = torch.randn_like(y) if grad is None else grad
    ours = [tensor for tensor in (x, layer.weight, layer.bias) if tensor is not None]
    x64, weight64, bias64 = map(in_float64, (x, layer.weight, layer.bias))
    expected = linear(x64, weight64, bias64, layer)
    assert y.dtype == x.dtype and y.is_contiguous()
    assert_near(y, expected, y.dtype, "output")
    theirs = torch.autograd.grad(expected, [x64, weight64, bias64][: len(ours)], grad.double())
    names = ("input gradient", "weight gradient", "bias gradient")
    for got, wanted, name in zip(torch.autograd.grad(y, ours, grad), theirs, names, strict=False):
        assert got.dtype == x.dtype
        assert_near(got, wanted, y.dtype, name)
