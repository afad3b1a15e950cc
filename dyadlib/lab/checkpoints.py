"""Telling whole folders of weights from those that a kill or a bad disk cut short.

A folder counts only once it is sealed: its last file lists the checksums of all the others.
"""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dyadlib.lab.files import locked
from dyadlib.models.distilling.checkpoint import is_whole
from dyadlib.models.whole_files import remove_partial_files, saving

_SEAL = "dyadlib_seal.json"
_FORMAT = 1


def seal(folder: Path, notes: dict[str, Any]) -> None:
    """Mark `folder` as whole, and keep `notes` with it."""
    files = {path.name: _checksum(path) for path in sorted(folder.iterdir()) if path.is_file()}
    files.pop(_SEAL, None)
    # A seal that is itself cut short is not JSON, so this write need not be atomic.
    text = json.dumps({"format": _FORMAT, "files": files, "notes": notes})
    (folder / _SEAL).write_text(text, encoding="utf-8")


def sealed_notes(folder: Path) -> dict[str, Any] | None:
    """Return the folder's notes, or None unless every file is as it was when sealed."""
    try:
        record = json.loads((folder / _SEAL).read_text(encoding="utf-8"))
        if record["format"] <= _FORMAT:
            files = record["files"].items()
            is_sound = all(_checksum(folder / name) == checksum for name, checksum in files)
            return record["notes"] if is_sound else None
    except (FileNotFoundError, AttributeError, LookupError, TypeError, ValueError):
        return None
    raise ValueError(f"{folder} was written by a newer dyadlib: upgrade, or use another folder")


def discard(folder: Path) -> None:
    """Delete a folder that is not whole. If it once was, say so, since work will be repeated."""
    if (folder / _SEAL).exists():
        print(f"{folder} is damaged, so its work is done again.", flush=True)
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def filling(folder: Path) -> Iterator[None]:
    """If writing the folder fails, name the cause and give back the room that it took."""
    try:
        with saving(folder):
            yield
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise


def can_resume(file: Path) -> bool:
    """Whether this file of `torch.save` is there and whole. A damaged one is deleted."""
    if file.exists() and not is_whole(file):
        print(f"{file} is damaged, so its work is done again.", flush=True)
        file.unlink()
    return file.exists()


def fit_once(
    folder: Path,
    fit: Callable[[Path], tuple[Any, dict[str, Any]]],
    save: Callable[[Any, Path], None],
) -> Any | None:
    """Fit, save and seal a model, and return it. If `folder` holds it already, return None.

    `fit` gets a file from which a killed fit may resume, and gives the model and its notes.
    """
    with locked(folder.with_suffix(".lock"), f"{folder.parent.name}/{folder.name}"):
        model, resume_from = None, folder.with_suffix(".resume")
        if sealed_notes(folder) is None:
            discard(folder)
            remove_partial_files(resume_from, older_than=0)
            can_resume(resume_from)
            model, notes = fit(resume_from)
            with filling(folder):
                save(model, folder)
                seal(folder, notes)
        resume_from.unlink(missing_ok=True)
        return model


def newest_whole_checkpoint(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the checkpoint to resume from with its notes, and delete the broken ones after it."""
    for checkpoint in reversed(_checkpoints(folder)):
        notes = sealed_notes(checkpoint)
        if notes is not None:
            return checkpoint, notes
        discard(checkpoint)
    return None


def prune_checkpoints(folder: Path, keep: int) -> None:
    """Delete all but the newest `keep` checkpoints."""
    for checkpoint in _checkpoints(folder)[::-1][keep:]:
        shutil.rmtree(checkpoint)


def _checkpoints(folder: Path) -> list[Path]:
    steps = {path: path.name.removeprefix("checkpoint-") for path in folder.glob("checkpoint-*")}
    return sorted((path for path in steps if steps[path].isdigit()), key=lambda p: int(steps[p]))


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
