import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_data") and not os.environ.get("DYADLIB_DATA"):
        pytest.skip("needs real data: set DYADLIB_DATA")
    if item.get_closest_marker("hub_model"):
        from dyadlib.lab.data import model_reachable

        if not model_reachable("openai-community/gpt2"):
            pytest.skip("needs a model from the Hugging Face Hub, which cannot be reached")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def threads():
    """Sets torch's thread count until the test ends."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
