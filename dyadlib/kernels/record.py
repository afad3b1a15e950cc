"""A record of which backends really ran, so that results need not assume it."""

from collections.abc import Iterator
from contextlib import contextmanager

open_records: dict[int, set[str]] = {}


@contextmanager
def record_backends() -> Iterator[set[str]]:
    """Collect the backends that run inside, on any thread, as "torch" or "native:avx2"."""
    used: set[str] = set()
    open_records[id(used)] = used
    try:
        yield used
    finally:
        del open_records[id(used)]


def note(backend: str) -> None:
    for used in tuple(open_records.values()):
        used.add(backend)
