import shutil
import subprocess
import sys

import killable_run
import pytest
from transformers import Trainer

from dyadlib.lab import checkpoints, training


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    return lambda only: killable_run.pretrain(out, only)


@pytest.fixture
def steps_taken(monkeypatch):
    taken, step = [], Trainer.training_step

    def counted(self, *args, **kwargs):
        taken.append(self.state.global_step)
        return step(self, *args, **kwargs)

    monkeypatch.setattr(Trainer, "training_step", counted)
    return taken


def assert_same(resumed, expected):
    assert resumed.result.numbers == expected.result.numbers
    ours, theirs = (model.folder / "model.safetensors" for model in (resumed, expected))
    assert ours.read_bytes() == theirs.read_bytes()


def interrupt(out, only, monkeypatch, at):
    step = Trainer.training_step

    def interrupted(self, *args, **kwargs):
        if self.state.global_step == at:
            raise KeyboardInterrupt
        return step(self, *args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "training_step", interrupted)
        killable_run.pretrain(out, only)


@pytest.mark.parametrize(
    ("only", "method", "steps_done", "resumes_at"),
    [
        ("OPT IT-4", "training_step", 47, 40),
        ("Pythia dense", "_save_rng_state", 40, 20),  # with a checkpoint half written
    ],
)
def test_killed_process_ends_where_an_unbroken_one_does(
    tmp_path, unbroken, steps_taken, capsys, only, method, steps_done, resumes_at
):
    command = [sys.executable, killable_run.__file__, tmp_path, only, method, str(steps_done)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "frozen\n" in process.stdout
        finally:
            process.kill()
    assert not list(tmp_path.glob("results/*/*.json"))
    assert list(tmp_path.rglob("checkpoint-40/model.safetensors"))

    resumed = killable_run.pretrain(tmp_path, only)
    assert steps_taken == list(range(resumes_at, 60))
    assert f"resuming from step {resumes_at} of 60" in capsys.readouterr().out
    assert_same(resumed, unbroken(only))
    assert not list(tmp_path.rglob("checkpoint-*"))


@pytest.mark.parametrize("only", ["OPT dense", "Pythia IT-4"])
def test_interrupted_run_resumes_in_another_folder(tmp_path, unbroken, monkeypatch, only):
    interrupt(tmp_path / "old", only, monkeypatch, at=25)
    shutil.move(tmp_path / "old", tmp_path / "new")
    assert_same(killable_run.pretrain(tmp_path / "new", only), unbroken(only))
    assert not (tmp_path / "old").exists()


def test_damaged_checkpoint_gives_way_to_the_one_before(
    tmp_path, unbroken, monkeypatch, steps_taken
):
    interrupt(tmp_path, "OPT IT-4", monkeypatch, at=45)
    (weights,) = tmp_path.rglob("checkpoint-40/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + b"\xff" * 4)
    steps_taken.clear()
    resumed = killable_run.pretrain(tmp_path, "OPT IT-4")
    assert steps_taken[0] == 20
    assert_same(resumed, unbroken("OPT IT-4"))


def test_failure_after_the_last_step_costs_no_step(tmp_path, unbroken, monkeypatch, steps_taken):
    def full_disk(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(training, "seal", full_disk)
        killable_run.pretrain(tmp_path, "OPT IT-4")
    steps_taken.clear()
    resumed = killable_run.pretrain(tmp_path, "OPT IT-4")
    assert steps_taken == []
    assert_same(resumed, unbroken("OPT IT-4"))


def test_pruning_goes_by_step_number_and_spares_other_folders(tmp_path):
    for name in ("9", "10", "100", "notes"):
        (tmp_path / f"checkpoint-{name}").mkdir()
    checkpoints.prune_checkpoints(tmp_path, keep=2)
    left = {path.name.removeprefix("checkpoint-") for path in tmp_path.iterdir()}
    assert left == {"10", "100", "notes"}


def test_checkpoint_of_a_newer_format_is_refused_and_kept(tmp_path):
    seal = tmp_path / "checkpoint-5" / "dyadlib_seal.json"
    seal.parent.mkdir()
    seal.write_text('{"format": 2}')
    with pytest.raises(ValueError, match="newer dyadlib"):
        checkpoints.newest_whole_checkpoint(tmp_path)
    assert seal.exists()
