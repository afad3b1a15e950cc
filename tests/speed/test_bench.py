"""The benchmark's baseline is correct and its arithmetic is right. Nothing here asserts a speed."""

import json
from dataclasses import replace
from functools import partial

import oracle
import pytest
import torch

from dyadlib import cli
from dyadlib.lab import bench, deployed_dense, layer_times, serving, timing
from dyadlib.lab import fastest_dense as dense


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", ["", "b", "ab"])
def test_every_way_to_multiply_is_right(dtype, transposed):
    a, b, bias = (torch.randn(shape, dtype=dtype) for shape in [(20, 12), (30, 12), (30,)])
    a = a.T.contiguous().T if "a" in transposed else a
    b = b.T.contiguous().T if "b" in transposed else b
    ways = dense.ways(a, b)
    assert any("oneDNN" in name for name in ways) or not torch.backends.mkldnn.is_available()
    for name, way in ways.items():
        oracle.assert_near(way(a, b, bias), a.double() @ b.double().T + bias, dtype, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_baselines_gradients(dtype):
    layer = dense.FastestLinear(12, 30, dtype=dtype)
    ours = [torch.randn(2, 10, 12, dtype=dtype, requires_grad=True), layer.weight, layer.bias]
    twins, grad = list(map(oracle.in_float64, ours)), torch.randn(2, 10, 30, dtype=dtype)
    expected = torch.autograd.grad(torch.nn.functional.linear(*twins), twins, grad.double())
    for got, wanted in zip(torch.autograd.grad(layer(ours[0]), ours, grad), expected, strict=True):
        oracle.assert_near(got, wanted, dtype)


def test_interleaving_on_a_pretend_clock(monkeypatch):
    now, calls = [0.0], []

    def take(name, seconds):
        now[0] += seconds if name in calls else 100  # a slow first call is not counted
        calls.append(name)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    found = timing.interleave({"a": partial(take, "a", 1), "b": partial(take, "b", 3)}, 30)
    assert found == {"a": timing.Timing(1, 1, 1, 8), "b": timing.Timing(3, 3, 3, 8)}
    assert all(sorted(calls[i : i + 2]) == ["a", "b"] for i in range(4, len(calls), 2))


def test_a_quick_call_is_batched_even_after_a_slow_first_one(monkeypatch):
    now, calls = [0.0], []

    def call():
        now[0] += 0.0001 if calls else 1
        calls.append(None)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    timing.interleave({"a": call}, 0, least_rounds=2)
    assert len(calls) == 2 + 2 * 20


def test_speedups_are_geometric_means_against_the_better_dense():
    def shape(wrapped, stock, ours):
        medians = {"fastest dense": wrapped, "F.linear": stock, "IT-4": ours}
        return {"seconds": {name: {"median": value} for name, value in medians.items()}}

    shapes = [shape(2, 4, 1), shape(9, 8, 1)]
    assert bench.speedup(shapes, "IT-4") == pytest.approx(4)
    assert bench.speedup(shapes, "IT-4", ["F.linear"]) == pytest.approx(32**0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@torch.no_grad()
def test_every_deployed_peer_computes_the_dense_blocks(dtype):
    blocks, x = [layer_times.block("F.linear", 64, 256) for _ in range(2)], torch.randn(24, 64)
    expected = blocks[1](blocks[0](x))
    found = deployed_dense.peers(blocks, len(x), dtype)
    assert any("ONNX Runtime" in name for name in found) and len(found) > 1
    for name, way in found.items():
        y = way(x if dtype is torch.int8 else x.to(dtype))
        most = {torch.float32: 1e-5, torch.bfloat16: 0.02, torch.int8: 0.05}[dtype]
        assert (y - expected).norm() < most * expected.norm(), name


def test_a_race_is_against_the_quickest_peer_and_ours_is_frozen(monkeypatch):
    def timed(calls, seconds, rest):
        ours.append(calls["IT-4"].__wrapped__.func)
        seconds = {"IT-4": 2, "ONNX Runtime, int8": 3}
        return {arm: timing.Timing(seconds.get(arm, 9), 0, 9, 2) for arm in calls}

    ours = []
    monkeypatch.setattr(serving, "interleave", timed)
    rows = serving.race(serving.Case("a case", 1.6, 1, torch.int8, width=16, blocks=3), 0)
    (row,) = (row for row in rows if row["arm"] == "IT-4")
    assert (row["speedup"], row["quickest_dense"]) == (1.5, "ONNX Runtime, int8")
    assert [block.up.is_int8 for block in ours[0]] == [True] * 3


def test_a_rest_comes_before_every_turn(monkeypatch):
    events = []
    monkeypatch.setattr(timing.time, "sleep", events.append)
    timing.interleaved_samples({"a": lambda: events.append("a")}, 0, 2, None, {"a": 1}, rest=0.5)
    assert events == [0.5, "a", "a"] * 2


def test_the_command(monkeypatch, capsys):
    cases = [replace(x, width=16, tokens=2, blocks=1) for x in serving.CASES if not x.trains]
    monkeypatch.setattr(serving, "CASES", cases)
    monkeypatch.setattr(bench, "SIZES", {"width": 64, "hidden": 128, "tokens": (9,), "seconds": 0})
    monkeypatch.setattr(bench, "keep_freed_memory", lambda: False)
    assert cli.main(["bench", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["limits"] == pytest.approx({"IT-4": 16 / 7, "IT-8": 64 / 15})
    assert result["cases"][0]["backends"][0].startswith("native:")
    assert {"IT-4 sequential", "IT-8 cat", "DT-8"} < set(result["cases"][1]["speedups"])
    assert cli.main(["bench"]) == 0
    printed = capsys.readouterr().out
    assert all(title in printed for title in [*bench.CASES, *(case.title for case in cases)])


def test_the_cases_run_what_their_titles_say(monkeypatch):
    def inspected(calls, seconds):
        found.append(calls["IT-4"]())
        return dict.fromkeys(calls, timing.Timing(1, 1, 1, 2))

    found = []
    monkeypatch.setattr(bench, "SIZES", {"width": 16, "hidden": 32, "tokens": (9,), "seconds": 0})
    monkeypatch.setattr(bench, "keep_freed_memory", lambda: False)
    monkeypatch.setattr(bench, "interleave", inspected)
    monkeypatch.setattr(serving, "CASES", ())
    bench.measure()
    single, half = torch.float32, torch.bfloat16
    assert [(len(each), *each[0].shape, each[0].dtype) for each in found] == [
        *[(1, 9, 32, single), (1, 9, 16, single)],  # a layer's output, up and then down
        *[(3, 9, 16, single), (3, 9, 32, single)],  # its three gradients
        (1, 9, 16, single),
        *[(3, 9, 16, half), (3, 9, 32, half)],
        (12, 1, 16, single),
    ]


@pytest.mark.parametrize("option", ["--out", "--minutes"])
def test_these_options_need_gpu(capsys, option):
    assert cli.main(["bench", option, "5"]) == 2
    assert f"{option} needs --gpu" in capsys.readouterr().err
