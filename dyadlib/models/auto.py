"""Let the Auto classes of transformers load converted models without `trust_remote_code`."""

from __future__ import annotations

import importlib.util
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_AUTO_CONFIG_MODULE = "transformers.models.auto.configuration_auto"


def register() -> None:
    """Register converted models of every architecture now. This imports transformers."""
    from transformers.models.auto.configuration_auto import AutoConfig

    # The import above may have run the hook, and so this function, already: that does no harm.
    from dyadlib.models.configs import MODEL_TYPE, DyadConfig

    AutoConfig.register(MODEL_TYPE, DyadConfig, exist_ok=True)


def register_on_import() -> None:
    """Register as soon as the program loads the Auto classes, without importing them for it."""
    if _AUTO_CONFIG_MODULE in sys.modules:
        _register_or_warn()
    elif not any(isinstance(finder, _AutoConfigWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AutoConfigWatcher())


def _register_or_warn() -> None:
    # An unsuitable transformers must not break the import for someone who wants only the layer.
    try:
        register()
    except Exception as error:
        warnings.warn(f"dyadlib cannot register with this transformers: {error!r}", stacklevel=2)


class _AutoConfigWatcher:
    """An import hook that finds nothing itself, and registers once one module has run."""

    searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _AUTO_CONFIG_MODULE or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _RegisteringLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _RegisteringLoader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        # If that module is what asked for the import, it is half run, and registers by itself.
        if "dyadlib.models.configs" not in sys.modules:
            _register_or_warn()
