"""Loads the compiled kernels, and chooses the instruction set that they use."""

import ctypes
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

module: Any = None
missing = ""  # why `module` is None
try:
    module = importlib.import_module("dyadlib.kernels._native")
except ModuleNotFoundError:
    missing = "dyadlib is without its C++ kernel: " + (
        "it was imported from its clone, where only `pip install -e .` provides one"
        if (Path(__file__).parent / "csrc").is_dir()
        else "install it again with GCC or Clang at hand"
    )
except ImportError as error:
    missing = f"dyadlib's C++ kernel does not load ({error})"

TILE_SHAPES: dict[str, tuple[int, ...]] = dict(module.instruction_sets()) if module else {}
INSTRUCTION_SETS = tuple(TILE_SHAPES)  # the best first


def _index_of(name: str) -> int:
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"DYADLIB_ISA must be one of {INSTRUCTION_SETS} on this CPU, got {name!r}")
    return INSTRUCTION_SETS.index(name)


chosen = _index_of(os.environ["DYADLIB_ISA"]) if module and os.environ.get("DYADLIB_ISA") else 0


def label() -> str:
    """The name under which the native backend is recorded, such as "native:avx2"."""
    return f"native:{INSTRUCTION_SETS[chosen]}"


@contextmanager
def instruction_set(name: str) -> Iterator[None]:
    global chosen
    before, chosen = chosen, _index_of(name)
    try:
        yield
    finally:
        chosen = before


def _borrow_torchs_threads() -> bool:
    """Run on whichever OpenMP torch loaded. Failing that, the kernel starts threads of its own."""
    try:
        parallel = ctypes.CDLL(torch._C.__file__).GOMP_parallel  # searches its dependencies too
    except (OSError, AttributeError):
        return False
    module.borrow_openmp(ctypes.cast(parallel, ctypes.c_void_p).value)
    return True


SHARES_THREADS = module is not None and _borrow_torchs_threads()
