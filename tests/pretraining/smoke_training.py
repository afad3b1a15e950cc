"""Training one smoke model, and watching its steps."""

import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import torch
from torch.distributed.tensor import DTensor
from torch.nn.functional import cross_entropy

from dyadlib.lab.pretraining import load_text, pretrain_all
from dyadlib.lab.pretraining_presets import plan
from dyadlib.lab.run import Run
from dyadlib.lab.team import ALONE
from dyadlib.lab.tokens import tokenize
from dyadlib.lab.training import Learner

STEPS = 60


def smoke_plan(only, dropout=0.0, **changes):
    (one,) = plan("smoke", only, **changes)
    return replace(one, architecture=replace(one.architecture, dropout=dropout))


def trained(out, one, team=ALONE):
    (model,) = pretrain_all(Run("smoke", out), [one], team)
    return model


@cache
def smoke_tokens():
    one = plan("smoke")[0]
    return tokenize(*load_text("smoke", one.text), one.recipe.length, one.recipe.by_sentence)


def next_token_loss(model, blocks):
    """Each sentence runs through the model as an input of its own, with no mask."""
    ids, start = torch.as_tensor(blocks, dtype=torch.long), smoke_tokens().tokenizer.bos_token_id
    logits = [
        model(sentence[None]).logits[0]
        for row in ids[:, :-1]
        for sentence in row.tensor_split((row == start).nonzero()[:, 0])
        if len(sentence)
    ]
    return cross_entropy(torch.cat(logits), ids[:, 1:].flatten())


def value(model, metric):
    values = model.rows.query("metric == @metric").value
    return values.tolist() if metric.endswith("curve") else values.item()


def values_held(tensor):
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).numel()


@contextmanager
def watching(before_step=lambda steps_seen: None):
    """Record this process's steps, from torch: a patch of `Learner` would change every key."""
    seen, as_tensor = {"batches": [], "noise": []}, torch.as_tensor

    def watched(blocks, *args, **kwargs):
        caller = sys._getframe(1)
        if caller.f_code is Learner.loss.__code__ and torch.is_grad_enabled():
            before_step(len(seen["batches"]))
            learner = caller.f_locals["self"]
            seen["batches"].append(blocks.tolist())
            seen["noise"].append(torch.initial_seed())
            seen["is_ddp"] = isinstance(learner.shared, torch.nn.parallel.DistributedDataParallel)
            states = [x for optimiser in learner.optimisers for x in optimiser.state.items()]
            seen["held"] = [
                values_held(tensor)
                for weight, state in states
                for tensor in (weight, *state.values())
                if tensor.ndim
            ]
        return as_tensor(blocks, *args, **kwargs)

    with mock.patch.object(torch, "as_tensor", watched):
        yield seen


def interrupt(out, one, after):
    def ctrl_c(steps_seen):
        if steps_seen == after:
            raise KeyboardInterrupt

    try:
        with watching(ctrl_c):
            trained(out, one)
    except KeyboardInterrupt:
        return
    raise AssertionError("it ended before the interruption")


def assert_same(model, expected):
    assert model.result.key == expected.result.key
    assert model.result.rows == expected.result.rows
    torch.testing.assert_close(
        model.load().state_dict(), expected.load().state_dict(), atol=0, rtol=0
    )
