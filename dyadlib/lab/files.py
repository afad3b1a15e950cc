"""Finding the files that ship with the package, and writing files whole or not at all."""

import os
import uuid
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


def bundled(name: str) -> Path:
    """Return the project's "notebooks" or "data" folder, in a wheel or in a checkout."""
    for root in (_PACKAGE / "_bundled", _PACKAGE.parent):
        if (root / name).is_dir():
            return root / name
    raise FileNotFoundError(f"this copy of dyadlib lacks its {name} folder: install it again")


def write_atomically(path: Path, content: bytes) -> None:
    """Write `path` so that a crash or a full disk leaves its old content or the new, never part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
