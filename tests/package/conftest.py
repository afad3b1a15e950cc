import sys

import pytest
from installs import copy_project


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A committed copy of the project, in a folder with an awkward name."""
    if sys.platform == "win32":
        pytest.skip("needs symbolic links")
    return copy_project(tmp_path_factory.mktemp("source") / "mon dépôt")
