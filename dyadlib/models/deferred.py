"""Load our glue for another library when the program loads that library, and no sooner."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(library: str, glue: str) -> None:
    """Import the module `glue` as soon as the module `library` has been imported."""
    if sys.modules.get(library) is not None:
        _import_or_warn(glue)
    else:
        sys.meta_path.insert(0, _Watcher(library, glue))


def _import_or_warn(glue: str) -> None:
    # An unsuitable version of the library must not stop someone who wants only the layer.
    try:
        importlib.import_module(glue)
    except Exception as error:
        warnings.warn(f"{glue} does not fit the installed libraries: {error!r}", stacklevel=2)


class _Watcher:
    """An import hook that finds nothing itself: it only wraps the loader of one module."""

    def __init__(self, library: str, glue: str) -> None:
        self.library, self.glue, self.searching = library, glue, False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.library or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.glue)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, glue: str) -> None:
        self.loader, self.glue = loader, glue

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader  # leave no trace on the library
        self.loader.exec_module(module)
        _import_or_warn(self.glue)
