import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

from dyadlib.lab import load_results, machine
from dyadlib.lab.data import DataSource
from dyadlib.lab.files import write_atomically
from dyadlib.lab.run import Run

SOURCE = DataSource("digits", {"train": 3}, "abc")


@pytest.fixture
def job(tmp_path):
    return Run("smoke", tmp_path).job("toy")


def drawn(seed=0, width=8, data=SOURCE):
    """No two runs of it agree, so equal numbers were reused."""
    return {"loss": int.from_bytes(os.urandom(4))}


def loss(frame):
    return frame.value.item()


def test_a_reused_result_equals_the_fresh_one_and_each_says_which(job, capsys):
    @job
    def curve(arm, seed):
        return [
            {"metric": "loss", "step": [1, 2], "value": torch.tensor([1.5, 2]), "n": np.int8(3)}
        ]

    fresh, reused = curve("IT-4", 7), curve(seed=7, arm="IT-4")
    pd.testing.assert_frame_equal(fresh, reused)
    columns = ["study", "arm", "seed", "metric", "value", "step", "n"]
    assert fresh[columns].to_numpy().tolist() == [
        ["toy", "IT-4", 7, "loss", 1.5, 1, 3],
        ["toy", "IT-4", 7, "loss", 2.0, 2, 3],
    ]
    first, second = capsys.readouterr().out.splitlines()
    assert first.startswith("ran     toy: curve, IT-4, seed 7")
    assert second == "reused  toy: curve, IT-4, seed 7"


def test_a_folder_loads_as_one_tidy_frame_that_says_where_it_came_from(job, tmp_path):
    made = pd.concat([job(drawn)(seed) for seed in range(2)], ignore_index=True)
    frame = load_results(tmp_path)
    pd.testing.assert_frame_equal(frame, made)
    assert list(frame)[:7] == ["study", "model", "arm", "seed", "task", "metric", "value"]
    assert (frame.data[0], frame.width[0], frame["sample"][0]) == ("digits", 8, False)
    fields = json.loads((tmp_path / "results" / "toy" / f"{frame.key[0]}.json").read_text())
    assert fields["hardware"]["threads"] == torch.get_num_threads()
    assert torch.__version__.startswith(fields["libraries"]["torch"])
    with pytest.raises(FileNotFoundError, match="holds no results"):
        load_results(tmp_path / "elsewhere")
    with pytest.raises(FileNotFoundError, match="no study 'Toy', but toy"):
        load_results(tmp_path, "Toy")


@pytest.mark.parametrize(
    "change", [{"width": 9}, {"seed": 1}, {"data": DataSource("digits", {"train": 3}, "abd")}]
)
def test_other_arguments_make_a_result_beside_the_first(job, tmp_path, change):
    first = loss(job(drawn)())
    assert loss(job(drawn)(**change)) != first == loss(job(drawn)())
    assert len(load_results(tmp_path)) == 2


def test_a_sweep_over_functions_keeps_each_under_its_name(job, tmp_path):
    for activation in (torch.relu, torch.tanh):
        job(lambda activation: {"output": activation(torch.ones(()))})(activation)
    outputs = load_results(tmp_path).set_index("activation").value
    assert outputs.round(2).to_dict() == {"relu": 1, "tanh": 0.76}


def test_edited_code_takes_the_place_of_the_old_until_the_edit_is_undone(job, tmp_path):
    def version(scale):
        def scaled():
            return {"loss": scale * drawn()["loss"]}

        return job(scaled)

    first = loss(version(1)())
    assert loss(version(-1)()) == loss(load_results(tmp_path)) < 0
    assert loss(version(1)()) == loss(load_results(tmp_path)) == first


def test_a_job_runs_again_when_the_one_that_it_builds_on_has_changed(job, tmp_path):
    def scored(scale):
        def trained():
            return {"weight": scale}

        def score(model):
            return {"score": model.rows[0]["value"]}

        return loss(job(score)(job(trained).result()))

    assert [scored(1), scored(2)] == [1, 2]
    assert load_results(tmp_path).value.tolist() == [2, 2]


@pytest.mark.parametrize("timed", [False, True])
def test_only_timings_depend_on_the_hardware(tmp_path, monkeypatch, timed):
    timing, here = Run("smoke", tmp_path).job("toy", timed)(drawn), machine.hardware()
    first = loss(timing())
    monkeypatch.setattr(machine, "hardware", lambda: here | {"cpu": "another"})
    assert (loss(timing()) != first) == timed


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_diverged_job_stores_nothing(job, tmp_path, value):
    with pytest.raises(FloatingPointError, match="the value of loss in"):
        job(lambda: {"loss": [1.0, value]})()
    assert not list(tmp_path.rglob("*.json"))


@pytest.mark.parametrize("content", [b"", b'{"format": 2, "ke', b"[]", b'{"format": 1}', b"\xff"])
def test_a_damaged_file_is_kept_and_the_job_runs_again(job, tmp_path, content):
    path = tmp_path / "results" / "toy" / f"{job(drawn).result().key}.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match="is damaged"):
        load_results(tmp_path)
    with pytest.warns(UserWarning, match="is damaged"):
        assert loss(job(drawn)()) == loss(load_results(tmp_path))
    assert path.with_suffix(".damaged").read_bytes() == content


def test_a_newer_format_is_refused_and_left_alone(job, tmp_path):
    path = tmp_path / "results" / "toy" / f"{job(drawn).result().key}.json"
    path.write_text('{"format": 3}')
    with pytest.raises(ValueError, match="upgrade dyadlib"):
        job(drawn)()
    assert path.read_text() == '{"format": 3}'


def test_two_runs_into_one_folder_compute_a_job_once(job, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.print", lambda *_, **__: (tmp_path / "waits").touch())

    def slow(folder):
        while not (folder.parents[2] / "waits").exists():
            os.sched_yield()
        return drawn()

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: loss(job(slow)()), range(2))
    assert first == second


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "table.csv"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*table\.csv"):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
