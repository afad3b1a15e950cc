"""Writing a file whole or not at all, and saying why a write failed."""

import errno
import glob
import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ABANDONED_SECONDS = 600  # a partial file that nothing has written to for so long has no owner
# safetensors and tokenizers pass on Rust's words, and torch those of its zip writer.
_RUST_ERROR = re.compile(r"\(os error (\d+)\)")
_TORCH_ERROR = re.compile("unexpected pos|iostream error|PytorchStreamWriter failed")


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Turn any library's failure to write `path` into an OSError that says what to do."""
    try:
        yield
    except Exception as error:
        if code := _error_number(error):
            cause = os.strerror(code)
        elif _TORCH_ERROR.search(str(error)):
            code, cause = errno.ENOSPC, "A write failed, most likely on a full disk,"
        else:
            raise
        remedy = "Make room" if code in _NO_ROOM else "Make that place writable"
        raise OSError(
            code, f"{cause} while saving {path}. {remedy} and run again: earlier work is kept"
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. Several writers do not mix."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with saving(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_partial_files(path, _ABANDONED_SECONDS)
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def remove_partial_files(path: Path, older_than: float) -> None:
    """Delete what killed writers of `path` left, at least so many seconds ago."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(FileNotFoundError):
            if not older_than or time.time() - partial.stat().st_mtime > older_than:
                partial.unlink()


def _error_number(error: BaseException | None) -> int | None:
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error.errno
        if found := _RUST_ERROR.search(str(error)):
            return int(found[1])
        # torch's writer fails a second time as it closes, which hides the first error.
        error = error.__context__ if _TORCH_ERROR.search(str(error)) else None
    return None
