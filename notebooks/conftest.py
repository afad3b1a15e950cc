"""Under nbval, the notebooks run at the smoke preset, in a fresh output folder."""

import os
import shutil
import tempfile
from pathlib import Path

import pytest

_HERE = Path(__file__).parent
_changes = pytest.MonkeyPatch()
_folders = []


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if _HERE in item.path.parents and not _folders:
        _folders.append(tempfile.mkdtemp(prefix="dyadlib-nbval-"))
        _changes.setenv("DYADLIB_OUT", _folders[0])
        _changes.setenv("DYADLIB_PRESET", os.environ.get("DYADLIB_PRESET") or "smoke")


def pytest_unconfigure():
    _changes.undo()
    for folder in _folders:
        shutil.rmtree(folder, ignore_errors=True)
