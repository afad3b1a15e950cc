import socket
from dataclasses import replace

import pytest
import torch

from dyadlib.cli import main
from dyadlib.commands import reproduce
from dyadlib.lab import precision, runner, training
from dyadlib.lab.architectures import PAPER_ARCHITECTURES, Architecture
from dyadlib.lab.arms import build_model
from dyadlib.lab.files import bundled
from dyadlib.lab.flops import count_flops
from dyadlib.lab.forecast import devices, models, report
from dyadlib.lab.forecast.work import Notebook
from dyadlib.lab.results import ResultStore, recorded
from dyadlib.lab.training_plans import plan

ESTIMATED = ["mnist", "pretraining", "blimp", "glue_plus", "open_llm", *reproduce._STUDIES]
ESTIMATED += ["sparse_attention", "circuits"]
NO_GPU = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture
def device(monkeypatch):
    """Every device multiplies at the rate of the machine that recorded the profiling study."""
    state = {"flops": 140e9, "free_bytes": 2**40}
    monkeypatch.setattr(devices, "probe", lambda kind, mixed: devices.Device(kind, **state))
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    return state


def estimate(name, results, preset="cpu", forecaster=None, **parameters):
    notebook = Notebook(name, preset, parameters, results)
    forecaster = forecaster or report.Forecaster()
    return forecaster.estimate(notebook, reproduce._forecast)


def printed(capsys, out, preset, *names, **parameters):
    reproduce.print_forecast(runner.make_plan(names, preset, out, parameters))
    return capsys.readouterr().out


def store_training(folder, job, tokens=2_000_000):
    settings = {"arm": job.arm, "architecture": job.architecture.settings(), "recipe": job.recipe}
    return ResultStore(folder).get_or_run(
        training.STUDY, 1, settings, job.seed, [], lambda key: {"train_tokens": tokens}
    )


@pytest.mark.parametrize(("family", "arm"), [("opt", "dense"), ("pythia", "IT-8")])
def test_the_closed_forms_are_what_torch_counts(family, arm):
    sizes = Architecture(family, 1, 256, 4, 1000, positions=16)
    with torch.device("meta"):
        model = build_model(sizes, arm)
    counted = count_flops(model, 16, batch=3, backward=True).nominal
    assert models.training_step(sizes, arm, 3, 16).flops == pytest.approx(counted, rel=1e-3)
    assert models.parameters(sizes, arm) == pytest.approx(model.num_parameters(), rel=0.02)


def test_the_recorded_steps_and_peaks_are_within_a_factor_of_two(device):
    checked = 0
    for result in recorded("profiling"):
        for row in result.numbers["rows"]:
            is_step = result.settings["experiment"] in ("training step", "whole model")
            arm = {"F.linear": "dense"}.get(row["arm"], row["arm"])
            if arm in ("dense", "IT-4", "IT-8") and ("peak_bytes" in row or is_step):
                sizes = PAPER_ARCHITECTURES[row["model"].lower()]
                work = models.training_step(sizes, arm, row["tokens"] / 128, 128)
                if not is_step:
                    assert 1 < work.memory / row["peak_bytes"] < 1.5
                elif row["phase"] == "total":
                    notebook = Notebook("step", "cpu", {}, None)
                    seconds = report.Forecaster().estimate(notebook, lambda n: n.add(work)).seconds  # noqa: B023
                    assert 0.5 < seconds / row["median"] < 2
                checked += 1
    assert checked > 20


@pytest.mark.parametrize("preset", ["cpu", "gpu", "paper"])
def test_every_long_notebook_has_an_estimate_and_nothing_is_written(preset, device, tmp_path):
    for name in ESTIMATED:
        found = estimate(name, tmp_path, preset)
        assert found.text.startswith("about") and "without" not in found.text, (name, found.text)
    assert not list(tmp_path.iterdir())


def test_the_estimate_follows_the_parameters(device, tmp_path):
    def seconds(name="pretraining", **parameters):
        return estimate(name, tmp_path, **parameters).seconds

    one = {"only": "OPT dense", "seeds": 1, "steps": 10_000}
    assert seconds(**one | {"seeds": 3}) == pytest.approx(3 * seconds(**one))
    assert seconds(**one | {"steps": 20_000}) == pytest.approx(2 * seconds(**one), rel=0.1)
    assert seconds(**one | {"only": "OPT IT-8"}) < seconds(**one) < seconds(**one | {"only": "OPT"})
    for name, less in [
        ("mnist", {"epochs": 1}),
        ("profiling", {"sequences": 1}),
        ("blimp", {"pairs": 2}),
        ("glue_plus", {"tasks": "RTE"}),
        ("compute_and_energy", {"encoder_arms": "shallow"}),
        ("open_llm", {"landmark": False}),
        ("convert_pretrained", {"distill_tokens": 0}),
    ]:
        assert seconds(name, **less) < seconds(name), name


def test_work_counts_once_for_the_notebooks_that_share_it(device, tmp_path):
    forecaster = report.Forecaster()
    estimate("glue_plus", tmp_path, "quick", forecaster)
    assert estimate("compute_and_energy", tmp_path, "quick", forecaster).seconds == 0
    assert estimate("compute_and_energy", tmp_path, "quick").seconds > 0

    forecaster = report.Forecaster()
    first, second = (estimate(n, tmp_path, "cpu", forecaster) for n in ("pretraining", "blimp"))
    assert first.seconds + second.seconds == pytest.approx(estimate("blimp", tmp_path).seconds)


def test_stored_results_are_subtracted(device, tmp_path):
    chosen = {"only": "OPT dense", "seeds": 2}
    whole = estimate("pretraining", tmp_path, **chosen).seconds
    first, second = plan("cpu", **chosen)
    store_training(tmp_path, first)
    store_training(tmp_path, replace(second, recipe=replace(second.recipe, learning_rate=0.123)))
    (tmp_path / training.STUDY / "damaged.json").write_text("{")
    left = estimate("pretraining", tmp_path, **chosen)
    assert left.seconds == pytest.approx(whole / 2) and "1 of 2 jobs are stored" in left.text
    store_training(tmp_path, second)
    assert estimate("pretraining", tmp_path, **chosen).text == "nothing left to compute"


def test_a_model_of_the_small_track_is_not_taken_for_the_large_one(device, tmp_path):
    store_training(tmp_path, plan("paper", "OPT-125m 10M dense")[0], tokens=14_000_000)
    assert estimate("pretraining", tmp_path, "paper", only="OPT-125m 10M dense").seconds == 0
    assert estimate("pretraining", tmp_path, "paper", only="OPT-125m 100M dense").seconds > 0


@pytest.mark.parametrize("name", ["profiling", "convert_pretrained"])
def test_the_recorded_results_are_recognised(name, device, monkeypatch):
    study = "profiling" if name == "profiling" else "conversion_costs"
    monkeypatch.setattr("dyadlib.lab.machine.hardware", lambda: recorded(study)[0].hardware)
    assert estimate(name, bundled("data") / "results").text == "nothing left to compute"


def test_what_has_no_estimate_is_named(device, tmp_path, capsys):
    text = printed(capsys, tmp_path, "cpu", "layer", "mnist", "blimp", landmark="me/mine", seeds=2)
    assert "01_layer  no estimate\n" in text and "and 1 with no estimate" in text
    assert "without me/mine" in text and "140 GFLOP/s" in text and "WARNING" not in text
    assert "no estimate for me/mine" in estimate("glue_plus", tmp_path, model="me/mine").text
    assert "no estimate (seeds must be" in estimate("blimp", tmp_path, seeds="many").text


def test_too_little_memory_is_warned_of(device, tmp_path):
    device["free_bytes"] = 10 * 2**30
    assert "WARNING" not in estimate("pretraining", tmp_path, "paper", only="OPT-125m").text
    assert "cuda has 10.0 GiB free" in estimate("pretraining", tmp_path, "paper").text


def test_a_short_run_prints_nothing(device, tmp_path, capsys):
    assert printed(capsys, tmp_path, "quick", "pretraining", steps=10) == ""
    assert "Estimated" in printed(capsys, tmp_path, "quick", "pretraining", steps=1_000_000)


@pytest.mark.parametrize("broken", ["devices.probe", "report.Forecaster.report"])
def test_a_failing_estimate_does_not_stop_the_run(broken, device, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(f"dyadlib.lab.forecast.{broken}", lambda *_: 1 / 0)
    monkeypatch.setattr(runner, "execute", lambda plan: print("ran") or [])
    assert main(["reproduce", "mnist", "--preset", "cpu", "--out", str(tmp_path)]) == 0
    assert "division by zero" in capsys.readouterr().out.partition("\nran\n")[0]


@NO_GPU
def test_pretrain_prints_its_estimate_first(tmp_path, capsys):
    assert main(["pretrain", "--preset", "gpu", "--out", str(tmp_path)]) == 2
    assert "GiB; no time, since torch finds no CUDA GPU" in capsys.readouterr().out


def test_the_probe_divides_the_work_by_its_time(monkeypatch):
    monkeypatch.setattr(devices, "_SECONDS", 0)
    monkeypatch.setattr(devices, "seconds_a_call", lambda call, *_: (call(), 0.5)[1])
    random_state, found = torch.get_rng_state(), devices.probe("cpu", mixed=False)
    assert found.flops == 2 * 512 * 768 * 3072 / 0.5 and found.free_bytes > 0
    assert torch.get_rng_state().equal(random_state)


@pytest.mark.parametrize(("has_units", "name"), [(True, "bfloat16"), (False, "float32")])
def test_mixed_precision_is_timed_in_the_type_that_it_runs_in(monkeypatch, has_units, name):
    multiplied = set()
    monkeypatch.setattr(devices, "_SECONDS", 0)
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: has_units)
    monkeypatch.setattr(torch, "mm", lambda x, y, out: multiplied.add(x.dtype))
    assert devices.probe("cpu", mixed=True).precision == name
    assert multiplied == {getattr(torch, name)}


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (59, "under a minute"),
        (754, "about 13 min"),
        (9000, "about 2.5 h"),
        (1e8, "about 1,200 days"),
    ],
)
def test_durations(seconds, text):
    assert report.duration(seconds) == text
