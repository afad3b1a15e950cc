"""Timing rivals side by side, so that a machine's drift falls on all of them alike."""

import ctypes
import gc
import platform
import random
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch

Name = TypeVar("Name")
_LEAST_SAMPLE_SECONDS = 0.002  # quicker calls are timed in batches


@dataclass(frozen=True)
class Timing:
    """Seconds a call: the median and the quartiles of `samples` samples."""

    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, seconds: list[float]) -> "Timing":
        low, median, high = statistics.quantiles(seconds, method="inclusive")
        return cls(median, low, high, len(seconds))


def interleave(
    rivals: Mapping[Name, Callable[[], object]],
    seconds: float,
    least_rounds: int = 5,
    device: torch.device | None = None,
    rest: float = 0,
) -> dict[Name, Timing]:
    """Warm up, then time each rival once a round, in a shuffled order, for about `seconds`.

    Rivals with thread pools of their own need a `rest` before each turn, in which the last one's
    threads stop spinning. A turn then lasts as long as the rest, or for one call.
    """
    repeats = {}
    for name, call in rivals.items():
        call()  # the first call may be mostly set-up
        taken = seconds_a_call(call, 1, device)
        repeats[name] = max(1, round(max(_LEAST_SAMPLE_SECONDS, rest) / taken))
    samples = interleaved_samples(rivals, seconds, least_rounds, device, repeats, rest)
    return {name: Timing.of(taken) for name, taken in samples.items()}


def interleaved_samples(
    rivals: Mapping[Name, Callable[[], object]],
    seconds: float,
    least_rounds: int,
    device: torch.device | None,
    repeats: Mapping[Name, int],
    rest: float = 0,
) -> dict[Name, list[float]]:
    """Every round's seconds a call, with no warm-up. A sample is the mean of `repeats` calls."""
    samples: dict[Name, list[float]] = {name: [] for name in rivals}
    order, shuffler = list(rivals), random.Random(0)
    rounds, deadline = 0, time.perf_counter() + seconds
    while rounds < max(least_rounds, 2) or time.perf_counter() < deadline:
        shuffler.shuffle(order)
        for name in order:
            if rest:
                time.sleep(rest)
                rivals[name]()  # which wakes its own threads
            samples[name].append(seconds_a_call(rivals[name], repeats[name], device))
        rounds += 1
    return samples


def interleave_phases(
    rivals: Mapping[Name, Callable[[], Iterator[str]]], rounds: int, device: torch.device
) -> dict[Name, dict[str, Timing]]:
    """As `interleave`, for rivals that yield each phase's name as it ends. Adds a "total"."""
    samples: dict[Name, list[dict[str, float]]] = {name: [] for name in rivals}
    order, shuffler = list(rivals), random.Random(0)
    for _ in range(1 + rounds):  # the first is the warm-up
        shuffler.shuffle(order)
        for name in order:
            phases = {}
            synchronise(device)
            start = time.perf_counter()
            for phase in rivals[name]():
                synchronise(device)
                now = time.perf_counter()
                phases[phase], start = now - start, now
            samples[name].append({**phases, "total": sum(phases.values())})
    return {
        name: {phase: Timing.of([sample[phase] for sample in taken[1:]]) for phase in taken[0]}
        for name, taken in samples.items()
    }


def seconds_a_call(
    call: Callable[[], object], repeats: int = 1, device: torch.device | None = None
) -> float:
    collecting = gc.isenabled()
    gc.disable()
    try:
        synchronise(device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronise(device)
        return (time.perf_counter() - start) / repeats
    finally:
        if collecting:
            gc.enable()


def synchronise(device: torch.device | None) -> None:
    if device is not None and device.type != "cpu":
        torch.accelerator.synchronize(device)


def keep_freed_memory() -> bool:
    """Have glibc reuse freed tensors, so that timings show arithmetic and not page faults."""
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt, trim_threshold, mmap_max = ctypes.CDLL(None).mallopt, -1, -4
    return bool(mallopt(trim_threshold, 2**31 - 1) and mallopt(mmap_max, 0))
