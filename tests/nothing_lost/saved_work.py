"""Each kind of work that is saved, at a tiny size, and ways to watch it and to break it."""

import multiprocessing
import os
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import PreTrainedModel

from dyadlib.lab import training
from dyadlib.lab.glue.data import load_tasks
from dyadlib.lab.glue.evaluation import score_tasks
from dyadlib.lab.run import Run
from dyadlib.lab.sparsifying import learner, sparsified_pair
from dyadlib.lab.sparsifying.recipes import TOY
from dyadlib.lab.toy_model import toy_gpt2
from dyadlib.lab.training_plans import plan
from dyadlib.models.distilling import loop
from dyadlib.studies import conversion, glue_plus
from dyadlib.studies.conversion.settings import TOY_LANGUAGE_MODEL
from dyadlib.studies.conversion.stages import DISTILLED, Stages

AWKWARD = "mes résultats [1] {é} 100%"

_tokenize = cache(training.tokenize)
_subject = cache(lambda: conversion.load_subject(_CONVERSION, TOY_LANGUAGE_MODEL))
_CONVERSION = conversion.choose_settings("smoke")


def pretraining(run, changed=False):
    (job,) = plan("smoke", "OPT IT-4", steps=20, learning_rate=0.02 if changed else None)
    job = replace(job, recipe=replace(job.recipe, evaluate_every=10))
    return [training.pretrain(run, job, _tokenize("smoke", job.text, job.recipe.length)).result]


def distillation(run, changed=False):
    settings = replace(_CONVERSION, variant="ot" if changed else "it")
    stages = Stages(run, settings, _subject())
    result = stages.score(DISTILLED)
    stages.model(DISTILLED)  # a stored score alone needs no weights
    return [result]


def sparse_training(run, changed=False):
    return list(sparsified_pair(run, TOY, learning_rate=0.01 if changed else None).results)


def fine_tuning(run, changed=False):
    protocol = glue_plus.choose_settings("smoke", tuning_rate=0.01 if changed else None).protocol
    who, tasks = {"model": "toy"}, load_tasks("smoke", glue_plus.choose_settings("smoke").tasks[:2])
    return score_tasks(run.results, "tuned", who, lambda: toy_gpt2(64), tasks, protocol, seed=0)


KINDS = (pretraining, distillation, sparse_training, fine_tuning)


def do(work, out, on_event=lambda event, file: None, **options):
    """Return the work's results and events: "step", "checkpoint", "model" and "result".

    `on_event` gets each of the last three with its file, once that is written and before it counts.
    """
    events = []

    def note(event, file=None):
        events.append(event)
        on_event(event, file)

    with _watched(note):
        return work(Run("smoke", out), **options), events


@contextmanager
def _watched(note):
    save, save_pretrained, rename = torch.save, PreTrainedModel.save_pretrained, Path.replace

    def saved(state, file):
        save(state, file)
        if not isinstance(file, str):
            file.flush()
        note("checkpoint", file if isinstance(file, str) else file.name)

    def saved_pretrained(model, folder, **options):
        save_pretrained(model, folder, **options)
        if not Path(folder).name.startswith("checkpoint-"):
            note("model", Path(folder, "model.safetensors"))

    def renamed(partial, target):
        if target.suffix == ".json":
            note("result", partial)
        return rename(partial, target)

    hook = register_optimizer_step_post_hook(lambda *_: note("step"))
    with pytest.MonkeyPatch.context() as patch, hook:
        patch.setattr(torch, "save", saved)
        patch.setattr(PreTrainedModel, "save_pretrained", saved_pretrained)
        patch.setattr(Path, "replace", renamed)
        for module in (loop, learner):
            patch.setattr(module, "SAVE_SECONDS", -1)
        yield


class Forked:
    """A call in a process of its own. A new Python would spend ten seconds on its imports."""

    def __init__(self, function):
        if not hasattr(os, "fork") or torch.cuda.is_available():
            pytest.skip("needs fork, which CUDA does not survive")
        context = multiprocessing.get_context("fork")
        self._answer, sender = context.Pipe(duplex=False)

        def call():
            try:
                sender.send(function())
            except BaseException as error:
                sender.send(error)

        self._process = context.Process(target=call, daemon=True)
        self._process.start()
        sender.close()

    def outcome(self):
        """What it returned or raised, or else its exit code."""
        try:
            assert self._answer.poll(300), "the process hangs"
            return self._answer.recv()
        except EOFError:
            self._process.join()
            return self._process.exitcode
        finally:
            self._process.kill()
            self._process.join()


def cut_in_half(file):
    os.truncate(file, os.path.getsize(file) // 2)


def weights(out):
    files = sorted(out.rglob("model.safetensors"))
    return {file.relative_to(out): file.read_bytes() for file in files}
