import copy

import pytest
import torch
from torch import nn

from dyadlib.lab.fitting_text import Text
from dyadlib.lab.int8 import Int8Linear, int8_runs_on
from dyadlib.lab.pruning import prune
from dyadlib.lab.text_blocks import unseen_passages
from dyadlib.lab.working_memory import working_bytes


def test_pruning_finds_the_units_that_matter():
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 16))
    model[2].weight.data[:, torch.randperm(64)[:36]] = 0  # which leaves 7/16 of them
    pruned = prune(copy.deepcopy(model), 4, "it", [{"input": torch.randn(512, 16)}])
    unseen = torch.randn(64, 16)
    assert pruned[0].out_features == 28
    torch.testing.assert_close(pruned(unseen), model(unseen), atol=1e-3, rtol=0)


@pytest.mark.skipif(not int8_runs_on(torch.device("cpu")), reason="no quantised kernels")
def test_int8_is_close_on_every_token_though_one_is_huge():
    linear, x = nn.Linear(64, 32), torch.randn(2, 5, 64)
    x[0, 0] *= 1000
    error = (Int8Linear(linear)(x) - linear(x)).norm(dim=-1) / linear(x).norm(dim=-1)
    assert 0 < error.max() < 0.03


def test_working_memory_counts_live_tensors_and_no_views():
    x = torch.ones(1000)
    assert working_bytes(lambda: (((x.view(10, 100) + 1) * 2).T - 3).sum()) == 2 * 4000


def test_the_other_text_spares_what_is_held_out(monkeypatch):
    passages = {"passage": ["7 " * 40, "ZQ, " * 9, "zq " * 7, "7 " * 40]}
    monkeypatch.setattr("dyadlib.lab.text_blocks.load_dataset", lambda *_, **__: passages)
    assert unseen_passages("zq " * 40).split("\n\n") == ["7 " * 40, "zq " * 7]


def test_distillation_takes_its_budget_and_other_text_only_past_two_passes():
    text = Text(None, torch.zeros(40, 128), torch.full((9, 128), 2), torch.ones(99, 128), False)
    for blocks, others in ((80, 0), (160, 80)):
        ids = torch.cat([batch["input_ids"] for batch in text.distillation(blocks * 128)])
        assert (len(ids), ids[:, 0].sum()) == (blocks, others)
