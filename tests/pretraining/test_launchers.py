"""Two processes on loopback against one. Three launches serve all the tests."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import own_models
import pytest
import torch
from launched_scenarios import CHECKPOINT, FIRST, PLANS, STRATEGIES, WITH_DROPOUT
from smoke_training import (
    STEPS,
    assert_same,
    interrupt,
    next_token_loss,
    smoke_plan,
    smoke_tokens,
    trained,
    value,
    watching,
)

from dyadlib import cli
from dyadlib.kernels import extension
from dyadlib.lab import training_state
from dyadlib.lab.team import Team

SCENARIOS = sys.modules["launched_scenarios"].__file__
# Under torch 2.9 every process prints one, and they come mixed up.
GREETING = re.compile(r"(?m)^(.*(Gloo|peer ranks|is connected to).*|\d*)\n")
PRETRAIN = ["-m", "dyadlib", "pretrain", "--preset", "smoke"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(port, *arguments):
    return ["torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", *arguments]


def launch(folder, *commands):
    """Run launchers side by side, and return each one's exit status, stdout and stderr."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    variables = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, "HF_HOME": str(folder)}
    logs = [[folder / f"{kind}{n}.txt" for kind in ("out", "err")] for n in range(len(commands))]
    with ExitStack() as stack:
        launchers = []
        for command, paths in zip(commands, logs, strict=True):
            out, err = (stack.enter_context(path.open("w")) for path in paths)
            command = [sys.executable, "-m", *map(str, command)]
            launcher = subprocess.Popen(command, stdout=out, stderr=err, env=os.environ | variables)
            launchers.append(stack.enter_context(launcher))
            stack.callback(launcher.terminate)  # a launcher then ends its own processes
        statuses = [launcher.wait(timeout=600) for launcher in launchers]
    return [
        (status, *(GREETING.sub("", path.read_text()) for path in paths))
        for status, paths in zip(statuses, logs, strict=True)
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("launched")


@pytest.fixture(scope="module")
def alone(folder):
    """Each model from one process, with what that process saw."""
    interrupt(folder / "begun alone", FIRST, after=CHECKPOINT)
    models = {}
    for name, one in PLANS.items():
        with watching() as seen:
            models[name] = trained(folder / "alone", one), seen
    return models


@pytest.fixture(scope="module")
def launched(folder, alone):
    (outcome,) = launch(folder, torchrun(free_port(), "--nproc-per-node=2", SCENARIOS, folder))
    assert (folder / "failed").exists(), outcome[2]
    return outcome


@pytest.fixture
def seen(folder, launched):
    return lambda name: [torch.load(folder / f"{name}.{rank}.pt") for rank in range(2)]


@pytest.fixture
def stored(folder, launched):
    """What a notebook gets from a scenario's output folder, which must need no training."""

    def reuse(name, one):
        with watching() as steps:
            model = trained(folder / name, one)
        assert not steps["batches"]
        return model

    return reuse


def assert_matches(ours, theirs):
    assert ours.result.key == theirs.result.key
    # Muon's steps in bfloat16 amplify rounding, as they do when one process reorders a batch.
    tolerance = 1e-2 if ours.recipe.optimiser == "Muon" else 1e-4
    np.testing.assert_allclose(ours.rows.value, theirs.rows.value, rtol=tolerance)
    first_steps = (value(model, "training curve")[0] for model in (ours, theirs))
    np.testing.assert_allclose(*first_steps, rtol=1e-4)

    files = [{path.name: path for path in model.folder.iterdir()} for model in (ours, theirs)]
    assert files[0].keys() == files[1].keys()
    assert files[0]["config.json"].read_text() == files[1]["config.json"].read_text()
    loss = next_token_loss(ours.load(), smoke_tokens().validation).item()
    assert loss == pytest.approx(value(ours, "validation loss"), rel=1e-5)


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_two_processes_give_one_process_s_model(alone, seen, stored, strategy, name):
    expected, seen_alone = alone[name]
    first, second = (process["batches"] for process in seen(f"{strategy} {name}"))
    shared = [sorted(a + b) for a, b in zip(first, second, strict=True)]
    assert shared == [sorted(batch) for batch in seen_alone["batches"]]
    model = stored(f"{strategy} {name}", PLANS[name])
    assert_matches(model, expected)
    assert model.rows.launch[0] == f"2 processes, {strategy.upper()}"
    assert not (model.folder.parent / "steps").exists()


@pytest.mark.parametrize("name", PLANS)
def test_fsdp_holds_half_of_each_weight_and_moment(alone, seen, name):
    whole = alone[name][1]["held"]
    assert whole
    for process in seen(f"fsdp {name}"):
        assert (process["held"], process["is_ddp"]) == ([size / 2 for size in whole], False)
    for process in seen(f"ddp {name}"):
        assert (process["held"], process["is_ddp"]) == (whole, True)


@pytest.mark.skipif(extension.module is None, reason="the native kernel is not built")
def test_fsdp_trains_on_the_native_kernel(stored):
    assert stored("fsdp Pythia IT-4", FIRST).rows.backends[0] == extension.label()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_resumed_run_ends_where_an_unbroken_one_does(seen, stored, strategy):
    for process in seen(f"{strategy} resumed"):
        assert len(process["batches"]) == STEPS - CHECKPOINT
    assert_same(*(stored(f"{strategy} {name}", WITH_DROPOUT) for name in ("resumed", "unbroken")))


def test_no_two_shares_have_the_same_dropout(seen):
    first, second = (process["noise"] for process in seen("ddp unbroken"))
    assert len({*first, *second}) == 2 * STEPS


def test_fsdp_resumes_one_process_s_checkpoint(alone, seen, stored):
    assert len(seen("begun alone")[1]["batches"]) == STEPS - CHECKPOINT
    assert_matches(stored("begun alone", FIRST), alone["Pythia IT-4"][0])


def test_failed_follower_ends_the_launch_and_one_process_resumes(folder, launched, alone):
    status, _, errors = launched
    assert status and "MemoryError: the follower ran out" in errors
    assert not list(folder.glob("failed/results/*/*.json"))
    with watching() as steps:
        model = trained(folder / "failed", FIRST)
    assert len(steps["batches"]) == STEPS - CHECKPOINT
    assert_matches(model, alone["Pythia IT-4"][0])


def test_only_the_leader_locks_and_prints(launched, seen):
    for name in ("ddp resumed", "fsdp resumed", "stored"):
        assert [process["locks"] for process in seen(name)] == [1, 0]
    assert [process["batches"] for process in seen("stored")] == [[], []]
    assert [line for line in launched[1].splitlines() if not line.startswith("ran ")] == [
        *(f"{x} IT-4, seed 0: resuming from step 40." for x in ("OPT", "OPT", "Pythia")),
        "reused  pretraining: train, Pythia, IT-4, seed 0",
    ]


@pytest.mark.parametrize("name", own_models.MODELS)
def test_own_models_get_the_whole_batch_s_gradients(seen, name):
    model, _, batch = own_models.build(name)
    for layer in own_models.dyad_layers(model):
        layer.backend = "sequential"
    batch = batch.double() if batch.is_floating_point() else batch
    expected = [grad.float() for grad in own_models.second_gradients(model.double(), batch)]
    for process in seen("own models"):
        for wrapping in own_models.WRAPPINGS:
            gradients, backends, sharded = process[name, wrapping]
            torch.testing.assert_close(gradients, expected, rtol=1e-4, atol=1e-6)
            assert backends == [extension.label() if extension.module else "torch"]
            assert set(sharded) == {wrapping != "ddp"}


def test_accelerate_s_own_fsdp_flag_shards_and_notebooks_reuse_the_model(tmp_path):
    options = ["--use_fsdp", "--num_processes=2", "--main_process_ip=127.0.0.1"]
    options.append(f"--main_process_port={free_port()}")
    arguments = ["--out", tmp_path, "-p", "only", "dense", "-p", "steps", "45"]
    command = ["accelerate.commands.launch", *options, *PRETRAIN, *arguments]
    ((status, printed, errors),) = launch(tmp_path, command)
    assert status == 0 and "UserWarning" not in errors, errors
    with watching() as steps:
        model = trained(tmp_path, smoke_plan("dense", steps=45))
    assert not steps["batches"]
    assert model.rows.launch[0] == "2 processes, FSDP"
    heading, _, loss, path = printed.splitlines()
    assert heading == "Pretraining at smoke: 2 processes, FSDP."
    assert f"{value(model, 'validation loss'):.4f} (SAMPLE: " in loss
    assert path.strip() == str(model.folder)


def test_leader_s_error_ends_the_other_node(tmp_path):
    """Each node has its own launcher, so none can end the other's processes."""
    arguments = ["--out", tmp_path, "-p", "only", "dense", "-p", "steps", "2"]
    port, options = free_port(), ["--nnodes=2", "--nproc-per-node=1"]
    nodes = [torchrun(port, *options, f"--node-rank={n}", *PRETRAIN, *arguments) for n in range(2)]
    first, second = launch(tmp_path, *nodes)
    assert first[1] == "Pretraining at smoke: 2 processes, DDP.\n"
    assert "dyadlib pretrain: NanoChat dense, seed 0 diverged, overfitted or stopped" in first[2]
    assert first[0] and second[0] and not second[1]
    assert not list(tmp_path.glob("results/*/*.json"))


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["--fsdp"], {}, "FSDP needs two or more processes"),
        ([], {"ACCELERATE_USE_FSDP": "true"}, "FSDP needs two or more processes"),
        ([], {"ACCELERATE_USE_DEEPSPEED": "true"}, "ACCELERATE_USE_DEEPSPEED=true asks"),
        (["-p", "step", "5"], {}, "did you mean 'steps'"),
        (["--preset", "paper"], {}, "this preset needs a CUDA GPU"),
    ],
)
def test_command_refuses_by_name(tmp_path, monkeypatch, capsys, arguments, variables, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for name, setting in variables.items():
        monkeypatch.setenv(name, setting)
    assert cli.main([*PRETRAIN[2:], "--out", str(tmp_path), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_batch_that_the_processes_do_not_divide_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"3 processes cannot share a batch of 8.*\[1, 2, 4, 8\]"):
        trained(tmp_path, FIRST, Team(size=3))


def test_notebook_under_a_launcher_is_sent_to_the_command(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="only `dyadlib pretrain` trains in several"):
        trained(tmp_path, FIRST)


def test_follower_that_cannot_see_the_checkpoint_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(Team, "share", lambda *_: (tmp_path / "checkpoint-20", {}))
    with pytest.raises(FileNotFoundError, match=r"process 1 cannot resume.*checkpoint-20"):
        training_state.resume(None, tmp_path, "", Team(rank=1, size=2))
