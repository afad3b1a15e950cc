"""Finding the files that ship with the package, writing files whole, and locking them."""

from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dyadlib.models.whole_files import replacing, saving

_PACKAGE = Path(__file__).resolve().parents[1]


def bundled(name: str) -> Path:
    """Return the project's "notebooks" or "data" folder, in a wheel or in a checkout."""
    for root in (_PACKAGE / "_bundled", _PACKAGE.parent):
        if (root / name).is_dir():
            return root / name
    raise FileNotFoundError(f"this copy of dyadlib lacks its {name} folder: install it again")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that a crash or a full disk leaves its old content or the new, never part."""
    with replacing(path) as file:
        file.write(content)


def locked(path: Path, job: str) -> Any:
    """Hold a job's lock, so that two runs into one folder do it once between them.

    The system releases the lock of a process that dies, so a lock's file may stay.
    """
    lock = FileLock(path)
    with saving(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            return lock.acquire(timeout=1)
        except Timeout:
            print(f"Waiting for another run, which is computing {job}.", flush=True)
            return lock.acquire()
