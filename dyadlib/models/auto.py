"""Let the Auto classes of transformers load converted models without `trust_remote_code`."""

import importlib


def register() -> None:
    """Register now, and raise if that fails. Importing this package does it later, and warns."""
    importlib.import_module("dyadlib.models.configs")
