import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch

from dyadlib.lab import machine
from dyadlib.lab.data import DataSource
from dyadlib.lab.files import write_atomically
from dyadlib.lab.results import ResultStore, read_result

SOURCE = DataSource("digits", {"train": 3}, "abc")
JOB = {"study": "toy", "version": 1, "settings": {"width": 8}, "seed": 0, "data": [SOURCE]}


def stored(folder, numbers=None, **changes):
    return ResultStore(folder).get_or_run(
        **{**JOB, "compute": lambda key: numbers or {"loss": 1.0}, **changes}
    )


def must_not_run(key):
    raise AssertionError("the job ran again")


def test_a_reused_result_equals_the_fresh_one(tmp_path):
    fresh = stored(tmp_path, {"curve": torch.tensor([1.5, 2]), "n": np.int64(3), "pair": (1, 2)})
    assert fresh.numbers == {"curve": [1.5, 2.0], "n": 3, "pair": [1, 2]}
    assert stored(tmp_path, compute=must_not_run) == fresh


def test_the_file_says_where_its_numbers_came_from(tmp_path):
    result = stored(tmp_path)
    fields = json.loads((tmp_path / "toy" / f"{result.key}.json").read_text())
    assert (fields["format"], fields["seed"], fields["settings"]) == (1, 0, {"width": 8})
    assert fields["data"][0]["rows"] == {"train": 3}
    assert fields["hardware"]["threads"] == torch.get_num_threads()
    assert torch.__version__.startswith(fields["libraries"]["torch"])


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"settings": {"width": 9}},
        {"seed": 1},
        {"data": [replace(SOURCE, fingerprint="abd")]},
        {"builds_on": ["another"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_part_of_the_key_makes_a_new_result(tmp_path, change):
    stored(tmp_path)
    assert stored(tmp_path, {"loss": 2.0}, **change).numbers == {"loss": 2.0}
    assert stored(tmp_path, compute=must_not_run).numbers == {"loss": 1.0}


def test_the_spelling_of_settings_does_not_change_the_key(tmp_path):
    @dataclass
    class Recipe:
        width: int
        layers: tuple

    first = stored(tmp_path, settings=Recipe(8, (1, 2)))
    assert stored(tmp_path, settings={"layers": [1, 2], "width": 8}).key == first.key


@pytest.mark.parametrize(("timed", "loss"), [(False, 1.0), (True, 2.0)])
def test_only_timings_depend_on_the_hardware(tmp_path, monkeypatch, timed, loss):
    stored(tmp_path, timed=timed)
    monkeypatch.setattr(machine, "hardware", lambda: {"cpu": "another"})
    assert stored(tmp_path, {"loss": 2.0}, timed=timed).numbers["loss"] == loss


def test_a_result_that_the_caller_refuses_is_replaced(tmp_path):
    stored(tmp_path)
    stored(tmp_path, {"loss": 2.0}, reuse_if=lambda result: False)
    assert stored(tmp_path, compute=must_not_run).numbers == {"loss": 2.0}


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_diverged_job_stores_nothing(tmp_path, value):
    with pytest.raises(FloatingPointError, match=r"toy numbers\['curve'\]\[1\]"):
        stored(tmp_path, {"curve": [1.0, value]})
    assert not list(tmp_path.rglob("*.json"))
    assert stored(tmp_path).numbers == {"loss": 1.0}


@pytest.mark.parametrize("content", [b"", b'{"format": 1, "ke', b"[]", b'{"format": 1}', b"\xff"])
def test_a_damaged_file_is_kept_and_the_job_runs_again(tmp_path, content):
    path = tmp_path / "toy" / f"{stored(tmp_path).key}.json"
    path.write_bytes(content)
    with pytest.warns(UserWarning, match="is damaged"):
        stored(tmp_path, {"loss": 2.0})
    assert read_result(path).numbers == {"loss": 2.0}
    assert path.with_suffix(".damaged").read_bytes() == content


def test_a_newer_format_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "toy" / f"{stored(tmp_path).key}.json"
    path.write_text('{"format": 2}')
    with pytest.raises(ValueError, match="upgrade dyadlib"):
        stored(tmp_path, compute=must_not_run)
    assert path.read_text() == '{"format": 2}'


def test_two_runs_into_one_folder_compute_a_job_once(tmp_path, monkeypatch):
    calls, other_is_waiting = [], threading.Event()
    monkeypatch.setattr("builtins.print", lambda *args, **kwargs: other_is_waiting.set())

    def compute(key):
        calls.append(key)
        assert other_is_waiting.wait(60)
        return {"loss": 1.0}

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: stored(tmp_path, compute=compute), range(2))
    assert first == second
    assert len(calls) == 1


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "table.csv"
    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*table\.csv"):
        write_atomically(path, b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
