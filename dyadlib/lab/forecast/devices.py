"""How fast a device multiplies matrices just now, and how much memory it has free."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path

import psutil
import torch

from dyadlib.lab.precision import product_type
from dyadlib.lab.timing import seconds_a_call

_SECONDS = 0.7
_WIDTH = 768
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Device:
    name: str
    flops: float  # a second
    free_bytes: int
    precision: str = "float32"


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def probe(device: str, mixed: bool) -> Device | None:
    """None if a CUDA GPU is asked for and there is none."""
    if device == "cpu":
        return _measure(device, mixed)
    if device == "cuda" and not torch.cuda.is_available():
        return None
    return _in_new_process(device, mixed)


def _in_new_process(device: str, mixed: bool) -> Device:
    """A process that has used a GPU keeps some of its memory, and may lock the notebooks out."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps([device, mixed])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    if ran.returncode:
        cause = ran.stderr.strip().rpartition("\n")[2]
        raise RuntimeError(f"could not time {device}: {cause}")
    return Device(*json.loads(ran.stdout.splitlines()[-1]))


def _measure(device: str, mixed: bool) -> Device:
    """Times the up projection of OPT-125m."""
    if device == "cuda":
        name, free = torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0]
    else:
        threads = torch.get_num_threads()
        name = f"the CPU ({threads} thread{'s' * (threads > 1)})" if device == "cpu" else device
        free = _free_memory()
    tokens, generator = 512 if device == "cpu" else 4096, torch.Generator().manual_seed(0)
    dtype = product_type(torch.device(device), mixed)
    x, weight, y = (
        torch.randn(shape, generator=generator).to(device, dtype)
        for shape in ((tokens, _WIDTH), (4 * _WIDTH, _WIDTH), (tokens, 4 * _WIDTH))
    )

    def seconds() -> float:
        return seconds_a_call(lambda: torch.mm(x, weight.T, out=y), 4, x.device)

    seconds()  # to warm up
    deadline = time.perf_counter() + _SECONDS
    samples = [seconds()]
    while time.perf_counter() < deadline:
        samples.append(seconds())
    flops = 2 * tokens * weight.numel() * len(samples) / sum(samples)
    return Device(name, flops, free, str(dtype).removeprefix("torch."))


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            free = min(free, int(Path(path).read_text()))
    return free


if __name__ == "__main__":
    print(json.dumps(astuple(_measure(*json.loads(sys.argv[1])))))
