"""The profiling notebook's arithmetic and instruments. Nothing here asserts a speed."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from notebook_code import run_notebook

from dyadlib import DyadLinear
from dyadlib.lab import layer_times, load_results, model_costs, rivals, timing
from dyadlib.lab.architectures import PAPER_ARCHITECTURES, Architecture
from dyadlib.lab.fastest_dense import FastestLinear
from dyadlib.lab.files import bundled
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.speedups import timing_rows
from dyadlib.lab.timing import Timing
from dyadlib.pattern import Pattern

TINY = Architecture("OPT", 1, 32, 128, 2, 64, positions=128)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """All of it at smoke, with the memory measured in this process and no picture rendered."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_costs, "footprint", in_process)
        patch.setattr(timing, "keep_freed_memory", bool)
        patch.setattr("dyadlib.lab.run._render", lambda *_, **__: b"")
        return run_notebook("profiling", tmp_path_factory.mktemp("run"))


def in_process(*given):
    rows = model_costs._footprint(*given)
    return [row | {"value": max(row["value"], 1)} for row in rows]  # the peak may be behind us


@pytest.mark.parametrize("name", rivals.RIVALS)
def test_each_rival_has_half_the_dense_weights(name):
    block = rivals.rival_block(name, 768, 3072, device="meta")
    weights = sum(each.numel() for each in block.parameters() if each.dim() > 1)
    assert weights == pytest.approx(768 * 3072, rel=0.011)
    assert block(torch.empty(2, 5, 768, device="meta")).shape == (2, 5, 768)


def test_block_diagonal_against_its_matrix():
    layer, x = rivals.BlockDiagonal(8, 12, 2, bias=True), torch.randn(3, 5, 8)
    layer.bias.data.normal_()
    torch.testing.assert_close(layer(x), x @ torch.block_diag(*layer.weight).T + layer.bias)


def test_monarch_against_its_matrices():
    layer, x = rivals.Monarch(8, 32, 12, 4, bias=False), torch.randn(5, 8)
    order = torch.arange(32).view(4, 4, 2).transpose(0, 1).flatten()
    matrix = torch.block_diag(*layer.second) @ torch.block_diag(*layer.first)[order]
    assert matrix.count_nonzero() == matrix.numel()  # every output reads every input
    torch.testing.assert_close(layer(x), x @ matrix.T)


def test_phases_on_a_pretend_clock(monkeypatch):
    now = [0.0]

    def step():
        now[0] += 1 if now[0] else 50  # a slow warm-up is not counted
        yield "forward"
        now[0] += 2
        yield "backward"

    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    found = timing.interleave_phases({"arm": step}, 3, torch.device("cpu"))["arm"]
    expected = {"forward": 1, "backward": 2, "total": 3}
    assert found == {phase: Timing(s, s, s, 3) for phase, s in expected.items()}


def test_the_feed_forward_time_is_the_mean_of_two_layers(monkeypatch):
    now = iter(range(10**6))  # each phase takes one second
    monkeypatch.setattr(timing.time, "perf_counter", lambda: next(now))
    rows = layer_times.time_feed_forward(layer_times.Timer(), {"float32": ["F.linear"]}, 8, 2)
    assert [row["value"] for row in rows if row["arm"] == "dense"] == [0.5, 0.5, 1]


def test_speed_ups_are_over_the_better_dense_and_meet_the_papers_float32(notebook):
    seconds = {"fastest dense": 0.012, "F.linear": 0.010, "IT-4": 0.005, "IT-4 cat": 0.020}
    timings = {arm: {"total": Timing(s, s, s, 2)} for arm, s in seconds.items()}
    table = notebook["beside_the_paper"](pd.DataFrame(timing_rows(timings, model="OPT-125m")), "ff")
    assert table["speed-up"].tolist() == [0.83, 1, 2, 0.5]
    assert table["paper speed-up"].dropna().tolist() == [1, 1.10, 1.32]


def test_a_step_trains_its_own_arm_with_every_dense_layer_on_the_fastest_path(monkeypatch):
    def inspected(rivals, rounds, device):
        models.update({arm: step.args[0] for arm, step in rivals.items()})
        before = {arm: block(arm).fc1.weight.clone() for arm in rivals}
        assert list(rivals["OT-8 cat"]()) == ["forward", "backward", "optimiser"]
        moved.extend(arm for arm in rivals if not block(arm).fc1.weight.equal(before[arm]))
        return timing.interleave_phases(rivals, rounds, device)

    def block(arm):
        return models[arm].model.decoder.layers[0]

    models, moved = {}, []
    monkeypatch.setattr(model_costs, "interleave_phases", inspected)
    arms = ["fastest dense", "F.linear", "IT-4", "OT-8 cat"]
    model_costs.time_model(layer_times.Timer(rounds=2), arms, TINY, 1, update=True)
    assert moved == ["OT-8 cat"]
    assert [type(block(arm).fc2) for arm in arms] == [FastestLinear, torch.nn.Linear] + 2 * [
        DyadLinear
    ]
    assert block("OT-8 cat").fc1.pattern.arguments == (32, 128, 8, "ot")
    assert type(block("IT-4").self_attn.q_proj) is type(models["IT-4"].lm_head) is FastestLinear


def test_peak_memory_holds_weights_gradients_and_both_moments():
    ballast = torch.ones(2**28)  # the parent's own peak must not count
    sizes = replace(PAPER_ARCHITECTURES["OPT-125m"], depth=3, vocabulary=4000)
    found = {
        row["metric"]: row["value"] for row in model_costs.footprint("cpu", "IT-8", sizes, 1, "")
    }
    count = found["parameters"]
    assert count == 82_771_968 - 768 * (50272 - 4000) - 9 * (
        4 * 768 * 769 + 768 * 3072 // 2 + 9 * 768
    )
    assert found["checkpoint bytes"] == pytest.approx(4 * count, rel=0.001)
    assert 16 * count < found["peak bytes"] < min(21 * count, ballast.nbytes)


def test_this_run_and_the_record_have_the_same_rows(notebook):
    ours, record = load_results(notebook["run"].out, "profiling"), load_results(study="profiling")

    def kinds(rows):
        rows = rows[(rows.task != "") & (rows.task != "memory") | (rows.arm == "IT-4")]
        rows = rows[(rows.task != "precisions") | (rows.arm != "F.linear")]  # added since
        return set(zip(rows.task, rows.arm, rows.metric, strict=True))

    assert kinds(ours) == kinds(record)
    assert set(ours.device) == {"cpu"} and ours.tokens.notna().all()
    assert not ours.duplicated(["task", "model", "arm", "metric", "width", "tokens", "dtype"]).any()


def test_every_stored_time_and_size_reaches_a_row():
    values = set(load_results(study="profiling").value)
    for path in (bundled("data") / "results" / "profiling").glob("*.json"):
        for old in json.loads(path.read_bytes()).get("numbers", {}).get("rows", ()):
            assert {
                old[name] for name in ("median", "peak_bytes", "flops") if name in old
            } <= values


@pytest.mark.parametrize(("variant", "share"), [("it", 7 / 16), ("dt", (4 * 7 + 2 * 8) / 6 / 16)])
def test_the_roofline_at_its_two_extremes(notebook, variant, share):
    estimate, (_, h100) = notebook["estimate"], notebook["CARDS"]
    pattern = Pattern(2048, 8192, 4, variant)
    roofline, load_bound = estimate(pattern, 16384, h100, 1e15, 1e30).values()
    assert roofline == pytest.approx(1 / share) and load_bound < 1 / share
    # With weights negligible, count the passes over a narrow tensor and over one 4 times as wide.
    roofline, _ = estimate(pattern, 10**12, h100, 1e30, 1e12).values()
    assert roofline == pytest.approx((7 + 12 * 4) / (7 + 8 * 4))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("profiling", {"device": "tpu"}),
        ("profiling", {"sequences": 0}),
        ("profiling", {"gpu_results": 5}),
        ("profiling", {"gpu_results": "no such folder"}),
        ("profiling", {"gpu_results": __file__}),
        ("profiling", {"gpu_results": next((bundled("data") / "results/mnist").glob("*.json"))}),
        ("layer", {"n_dyad": 17}),
        ("layer", {"in_features": "wide"}),
    ],
)
def test_a_wrong_parameter_is_named_before_any_job(tmp_path, monkeypatch, name, wrong):
    monkeypatch.setattr(timing, "keep_freed_memory", bool)
    with pytest.raises(ParameterError, match=next(iter(wrong))):
        run_notebook(name, tmp_path, **wrong)
    assert not list(tmp_path.glob("results/*/*.json"))


def test_apples_gpu_is_used_only_if_named(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "keep_freed_memory", bool)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    for device, expected in {None: "cpu", "mps": "mps"}.items():
        names = run_notebook("profiling", tmp_path, "timer = ", preset="quick", device=device)
        assert names["timer"].device == expected


def test_the_peak_is_read_as_windows_and_macos_give_it(monkeypatch):
    """Both give bytes: psutil's `peak_wset`, and macOS's `ru_maxrss`."""
    process = SimpleNamespace(memory_info=lambda: SimpleNamespace(peak_wset=7))
    usage = SimpleNamespace(RUSAGE_SELF=0, getrusage=lambda _: SimpleNamespace(ru_maxrss=9))
    monkeypatch.setitem(sys.modules, "psutil", SimpleNamespace(Process=lambda: process))
    for system, resource, peak in (("win32", None, 7), ("darwin", usage, 9)):
        monkeypatch.setitem(sys.modules, "resource", resource)
        monkeypatch.setattr(model_costs, "sys", SimpleNamespace(platform=system))
        assert model_costs._own_peak() == peak
