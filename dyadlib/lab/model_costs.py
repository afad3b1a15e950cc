"""The time, memory and energy of whole language models, with random weights, on random tokens."""

import copy
import gc
import importlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from dyadlib import convert, fuse
from dyadlib.kernels import record_backends
from dyadlib.lab import power
from dyadlib.lab.architectures import Architecture
from dyadlib.lab.fastest_dense import use_fastest_dense
from dyadlib.lab.layer_times import Timer, dyad_options
from dyadlib.lab.speedups import FASTEST, STOCK, Row, timing_rows
from dyadlib.lab.timing import interleave_phases
from dyadlib.lab.working_memory import release_memory

SEQUENCE_LENGTH = 128
RECOMPUTING = "IT-4 fused, recomputing"
_ADAMW = partial(torch.optim.AdamW, lr=1e-4, fused=True)  # fused is Trainer's default
_CHILD = "import json, pickle, sys; print(json.dumps(pickle.load(sys.stdin.buffer)()))"


def time_model(
    timer: Timer, arms: list[str], sizes: Architecture, sequences: int, update: bool, **about: Any
) -> list[Row]:
    """Forward and backward, and AdamW's `update`, under autocast if `about` names a `dtype`.

    To save memory, arms share the dense weights.
    """
    dense, tokens = _dense(sizes, sequences, timer.device)
    shared = {id(each): each for each in dense.parameters()}
    models = {arm: _as_arm(copy.deepcopy(dense, dict(shared)), arm) for arm in arms}
    # It passes over the other arms' weights, which have no gradient.
    optimiser = _ADAMW(torch.nn.ModuleList(models.values()).parameters()) if update else None
    step = partial(_step, tokens=tokens, optimiser=optimiser, half=about.get("dtype"))
    rivals = {
        arm: partial(step, model if arm == STOCK else use_fastest_dense(model))
        for arm, model in models.items()
    }
    with record_backends() as used:
        timings = interleave_phases(rivals, timer.rounds, tokens.device)
    return timing_rows(timings, tokens=tokens.numel(), backends=", ".join(sorted(used)), **about)


def joules(
    device: str,
    arms: list[str],
    sizes: Architecture,
    sequences: int,
    counter: power.Counter,
    **about: Any,
) -> list[Row]:
    """Of a training step and of a pass over one sequence, by the device's counter, in float32."""
    rows, idle = [], power.idle_watts(counter)
    for arm in arms:
        model, tokens = _dense(sizes, sequences, device)
        optimiser = _ADAMW((model := _as_arm(model, arm)).parameters())
        works = {
            "training step": (tokens, partial(_whole_step, model, tokens, optimiser)),
            "inference": (tokens[:1], partial(torch.no_grad()(model), tokens[:1], use_cache=False)),
        }
        for name, (read, work) in works.items():
            model.train(name == "training step")
            with record_backends() as used:
                drawn = power.measure(counter, work)
            row = about | {"arm": arm, "work": name, "tokens": read.numel()}
            row |= {"counter": counter.name, "backends": ", ".join(sorted(used))}
            found = {
                "joules": drawn.joules,
                "joules over idle": drawn.joules - idle * drawn.seconds,
            }
            rows += [row | {"metric": key, "value": x / drawn.calls} for key, x in found.items()]
    return rows


def footprint(device: str, arm: str, sizes: Architecture, sequences: int, model: str) -> list[Row]:
    """Parameters, checkpoint bytes and peak bytes. On a CPU, the peak takes a fresh process."""
    measure = partial(_footprint, device, arm, sizes, sequences, model)
    if device != "cpu":
        return measure()
    release_memory()  # which earlier timings kept
    # A fixed, low threshold makes glibc return freed tensors, so the peak counts live ones.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}
    variables["PYTHONPATH"], command = os.pathsep.join(sys.path), [sys.executable, "-Pc", _CHILD]
    ran = subprocess.run(command, input=pickle.dumps(measure), env=variables, capture_output=True)
    if ran.returncode:
        cause = ran.stderr[-2000:].decode(errors="replace") * (ran.returncode > 0)
        raise RuntimeError(f"could not measure {model} {arm}: {cause or 'killed, for memory?'}")
    return json.loads(ran.stdout.splitlines()[-1])


def _footprint(device: str, arm: str, sizes: Architecture, sequences: int, name: str) -> list[Row]:
    _dense(sizes, sequences, "meta")  # so that the baseline includes the imports
    baseline = _own_peak() if device == "cpu" else torch.accelerator.memory_allocated()
    model, tokens = _dense(sizes, sequences, device)
    optimiser = _ADAMW((model := _as_arm(model, arm)).parameters())
    gc.collect()  # the dense layers that were replaced
    with record_backends() as used:
        _whole_step(model, tokens, optimiser)
        if device != "cpu":  # or the peak could be that of the first step's trials of Triton
            torch.accelerator.reset_peak_memory_stats()
        _whole_step(model, tokens, optimiser)  # holds the optimiser's state and the activations
    peak = _own_peak() if device == "cpu" else torch.accelerator.max_memory_allocated()
    found = {"parameters": model.num_parameters(), "peak bytes": peak - baseline}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        found["checkpoint bytes"] = sum(file.stat().st_size for file in Path(folder).iterdir())
    about = {"task": "memory", "model": name, "arm": arm, "tokens": tokens.numel()}
    about["backends"] = ", ".join(sorted(used))
    return [about | {"metric": metric, "value": value} for metric, value in found.items()]


def _own_peak() -> int:
    if sys.platform == "win32":
        return importlib.import_module("psutil").Process().memory_info().peak_wset
    if sys.platform == "darwin":
        return (usage := importlib.import_module("resource")).getrusage(usage.RUSAGE_SELF).ru_maxrss
    # Linux's getrusage can report the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def _dense(sizes: Architecture, sequences: int, device: str) -> tuple[Any, torch.Tensor]:
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(sizes.config()).train()
        return model, torch.randint(2, sizes.vocabulary, (sequences, SEQUENCE_LENGTH))


def _as_arm(model: Any, arm: str) -> Any:
    if arm == RECOMPUTING:
        return fuse(_as_arm(model, "IT-4"), recompute=True)
    is_dense = arm in ("dense", FASTEST, STOCK)
    return model if is_dense else convert(model, init="fresh", **dyad_options(arm))


def _whole_step(model: Any, tokens: torch.Tensor, optimiser: Any) -> None:
    list(_step(model, tokens, optimiser))


def _step(model: Any, tokens: torch.Tensor, optimiser: Any, half: Any = None) -> Iterator[str]:
    with torch.autocast(tokens.device.type, half and getattr(torch, half), enabled=bool(half)):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    yield "forward"
    loss.backward()
    yield "backward"
    if optimiser is not None:
        optimiser.step()
        yield "optimiser"
    model.zero_grad()
