"""The size of the profiling study at each preset."""

from dataclasses import dataclass, replace

import torch

from dyadlib.lab.architectures import PAPER_ARCHITECTURES, Architecture

MODELS = {
    "OPT-125m": PAPER_ARCHITECTURES["opt-125m"],
    "OPT-350m": PAPER_ARCHITECTURES["opt-350m"],
    "Pythia-160m": PAPER_ARCHITECTURES["pythia-160m"],
    "tiny OPT": Architecture("opt", 1, 32, 2, 64, positions=128),
    "tiny Pythia": Architecture("pythia", 1, 32, 2, 64, positions=128),
}
SEQUENCE_LENGTH = 128
_MOST_SEQUENCES = 256


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    models: tuple[str, ...] = ("OPT-125m", "OPT-350m", "Pythia-160m")  # feed-forward layers alone
    whole_models: tuple[str, ...] = models  # the first also takes whole training steps
    memory_models: tuple[str, ...] = models
    layer_sequences: int = 32  # in a minibatch
    model_sequences: int = 32
    step_sequences: int = 32
    rounds: int = 7
    seconds: float = 1.0  # for each point of a sweep, unless its rounds take longer
    widths: tuple[int, ...] = (32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 4096)
    tokens: tuple[int, ...] = (1, 4, 8, 16, 64, 256, 1024, 4096, 16384)
    sweep_tokens: int = 512  # while the width varies


_TINY = ("tiny OPT", "tiny Pythia")
_PRESETS = {
    "smoke": Settings("cpu", _TINY, _TINY, _TINY[:1], 1, 1, 1, 2, 0, (16, 32), (1, 16), 16),
    "quick": Settings(
        whole_models=("OPT-125m",),
        memory_models=("OPT-125m",),
        layer_sequences=4,
        model_sequences=1,
        step_sequences=1,
        rounds=3,
        seconds=0.2,
        widths=(32, 64, 128, 256, 512, 1024, 2048),
        tokens=(1, 4, 16, 64, 256, 1024),
        sweep_tokens=256,
    ),
    "cpu": Settings(model_sequences=4, step_sequences=16, rounds=5),
    # A 16 GB card cannot hold OPT-350m's arms side by side.
    "gpu": Settings(
        whole_models=("OPT-125m", "Pythia-160m"), model_sequences=16, step_sequences=16
    ),
    "paper": Settings(rounds=100),
}


def choose_settings(
    preset: str, device: str | None = None, sequences: int | None = None
) -> Settings:
    """The preset's settings, on the given device or else on the best one here."""
    best = torch.accelerator.current_accelerator(check_available=True)
    usable = ["cpu"] if best is None else ["cpu", best.type]
    device = device or ("cpu" if preset in ("smoke", "cpu") else usable[-1])
    if device not in usable:
        raise ValueError(f"device must be one of {usable} on this machine, got {device!r}")
    settings = replace(_PRESETS[preset], device=device)
    if sequences is None:
        return settings
    if type(sequences) is not int or not 1 <= sequences <= _MOST_SEQUENCES:
        raise ValueError(f"sequences must be a whole number from 1 to {_MOST_SEQUENCES}")
    return replace(
        settings, layer_sequences=sequences, model_sequences=sequences, step_sequences=sequences
    )
