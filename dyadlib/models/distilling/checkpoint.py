"""The file from which an interrupted distillation goes on."""

import hashlib
import pickle
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dyadlib.models.fitting.batches import Batch
from dyadlib.models.whole_files import replacing, saving

FORMAT = 1


class Progress:
    """The steps taken so far, and a running hash of all that they depended on."""

    def __init__(
        self, path: Path | None, trained: Mapping[str, Tensor], optimiser: torch.optim.Optimizer
    ) -> None:
        self.path, self.trained, self.optimiser = path, trained, optimiser
        self.losses: list[float] = []
        self._hash = hashlib.sha256()
        self._start = _digest(trained.values()) if path else None
        self.depends_on((name, tuple(weight.shape)) for name, weight in trained.items())

    def depends_on(self, items: Iterable[tuple[str, Any]]) -> None:
        for name, value in items if self.path else ():
            if isinstance(value, Tensor):
                self._hash.update(repr((name, value.dtype, tuple(value.shape))).encode())
                self._hash.update(_content(value))
            elif isinstance(value, str | int | float | tuple):
                self._hash.update(repr((name, value)).encode())

    def resume(self, batches: Iterator[Batch]) -> None:
        """Skip the batches that a stored run has taken, and load its state if they match."""
        state = _read(self.path) if self.path else None
        if state is None:
            return
        for batch in islice(batches, len(state["losses"])):
            self.depends_on(batch.items())
        if self._hash.hexdigest() != state["digest"]:
            raise ValueError(
                f"{self.path} is from a run with other models, settings or batches: give the same "
                "batches in the same order, delete it, or name another file"
            )
        # No error: an interrupted student has moved on, and a calibration rounds by machine.
        began = state.get("start", self._start)
        if self._start != began and self._start != _digest(state["weights"].values()):
            warnings.warn(
                f"the run in {self.path} began from other weights than the model has now, and its "
                "weights replace them. Unless this model is that run's, name another file",
                stacklevel=3,
            )
        self._start = began
        with torch.no_grad():
            for name, weight in self.trained.items():
                weight.copy_(state["weights"][name])
        self.optimiser.load_state_dict(state["optimiser"])
        self.losses += state["losses"]

    def save(self) -> None:
        if self.path:
            weights = {name: weight.detach() for name, weight in self.trained.items()}
            state = {"digest": self._hash.hexdigest(), "losses": self.losses, "weights": weights}
            rest = {"start": self._start, "optimiser": self.optimiser.state_dict()}
            with replacing(self.path) as file:
                torch.save({"dyadlib_distill_format": FORMAT, **state, **rest}, file)


def is_whole(path: Path) -> bool:
    """Whether a checkpoint agrees with its own checksums, which `torch.load` does not read."""
    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                return not torch.serialization.get_crc32_options() or archive.testzip() is None
        except (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError):
            return False


def _digest(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(_content(tensor))
    return digest.hexdigest()


def _content(tensor: Tensor) -> bytearray:
    """Its bytes, without numpy, which torch does not require."""
    data = bytearray(tensor.nbytes)
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return data


def _read(path: Path) -> dict[str, Any] | None:
    """The stored state, or None if there is no file yet. Nothing but tensors is unpickled."""
    if not path.exists():
        with saving(path):  # so that a wrong path fails now, and not at the first save
            path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.parent).close()
        return None
    if path.is_dir():
        raise IsADirectoryError(f"checkpoint must name a file, and {path} is a folder")
    damaged = f"{path} is damaged, or is no checkpoint of distill: delete it, or name another file"
    if not is_whole(path):
        raise ValueError(damaged)
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        stored_format = int(state["dyadlib_distill_format"])
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, TypeError) as error:
        raise ValueError(damaged) from error
    if stored_format > FORMAT:
        raise ValueError(f"{path} was written by a newer dyadlib: upgrade, or name another file")
    return state
