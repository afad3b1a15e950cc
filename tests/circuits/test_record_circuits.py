"""The recording script at `smoke`, over two machines that train to different weights."""

import importlib
import shutil
from pathlib import Path

import pytest

from dyadlib.lab.results import read_result
from dyadlib.lab.run import Run
from dyadlib.lab.sparsifying import learner
from dyadlib.lab.sparsifying.recipes import TOY


def test_a_later_machine_neither_repeats_nor_mixes_what_is_recorded(tmp_path, monkeypatch, threads):
    threads(1)
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    script, record = importlib.import_module("record_circuits"), tmp_path / "record"
    monkeypatch.setattr("record_study.RECORDED", record)
    monkeypatch.setattr(script, "RECORDED", record)
    monkeypatch.setattr(script, "PRESET", "smoke")
    first, later = Run("smoke", tmp_path / "first"), Run("smoke", tmp_path / "later")

    def stored():
        return {path: read_result(path) for path in record.glob("*/*.json")}

    def studies():
        return sorted(each.study.removeprefix("sparse_") for each in stored().values())

    script.record_pair(first, TOY, False)
    script.record_circuits(first, TOY, "sparse", ["IOI"], 5)
    before = stored()
    assert studies() == ["circuits", "control", "scores", "training"]

    monkeypatch.setattr(learner, "_LEAST_SIZE", 0.5)  # other rates, under the same keys
    script.record_pair(later, TOY, False)
    with pytest.raises(SystemExit, match="--replace"):
        script.record_circuits(later, TOY, "control", ["IOI"], 0)
    assert stored() == before and not later.out.exists()

    script.record_pair(later, TOY, False, margin=0.3, steps=1)
    assert before.items() < stored().items() and not script.holds_recorded_weights(later, TOY)

    script.record_pair(later, TOY, True)
    assert studies() == ["control", "scores", "scores", "training", "training"]
    assert not any(each in before.values() for each in stored().values())
    assert script.holds_recorded_weights(later, TOY)
    assert not script.holds_recorded_weights(first, TOY)

    monkeypatch.setattr(script, "PUSH", {"margin": 0.3, "steps": 1})
    with pytest.raises(SystemExit, match="run `push` first"):
        script.record_circuits(first, TOY, "sparser", ["IOI"], 0)
    assert not script.holds_recorded_weights(later, TOY, margin=0.3, steps=3)
    lost = Run("smoke", shutil.copytree(later.out, tmp_path / "lost"))
    shutil.rmtree(lost.checkpoints / "sparse_control")
    with monkeypatch.context() as changed, pytest.raises(SystemExit, match="not the recorded one"):
        changed.setattr(learner, "_LEAST_SIZE", 0.25)
        script.record_circuits(lost, TOY, "sparser", ["IOI"], 0)
    assert "circuits" not in studies()
    script.record_circuits(later, TOY, "sparser", ["IOI"], 0)
    (pushed,) = script.held("circuits", TOY, version="sparser")
    assert pushed.settings["weights"] == script.held_pair(TOY, margin=0.3)[0].numbers["weights"]

    before = stored()
    script.record_pair(later, TOY, False, control_steps=6, steps=6)
    added = [each for path, each in stored().items() if before.get(path) != each]
    assert before.items() < stored().items() and len(added) == 3
    assert {each.settings.get("control_steps") for each in added} == {6, None}
    monkeypatch.setattr(learner, "_LEAST_SIZE", 0.25)
    script.record_pair(lost, TOY, True, control_steps=6, steps=6)
    assert len(stored()) == len(before) + 3 and not any(each in added for each in stored().values())
    monkeypatch.setattr(learner, "_LEAST_SIZE", 0.5)

    script.record_pair(later, TOY, True, margin=0.3, steps=2)
    assert "circuits" not in studies()
