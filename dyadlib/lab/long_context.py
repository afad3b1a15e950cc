"""A last stage of pretraining, on running text, for models that have read only single sentences."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from dyadlib.lab.checkpoints import discard, sealed_notes
from dyadlib.lab.corpus import sample_passages
from dyadlib.lab.pretraining import Pretrained, save_pretrained
from dyadlib.lab.results import Row
from dyadlib.lab.run import Run
from dyadlib.lab.team import ALONE
from dyadlib.lab.tokens import Tokens, pack
from dyadlib.lab.training import Learner, Recipe, train, validation_loss

_LONGER, _SHARE_OF_STEPS, _SHARE_OF_RATE = 4, 0.04, 0.3


def with_long_context(run: Run, models: Sequence[Pretrained]) -> list[Pretrained]:
    """Each such model after 4% more steps on blocks four times as long. Others stay as they are."""
    return [_lengthened(run, one) if one.recipe.by_sentence else one for one in models]


def _lengthened(run: Run, start: Pretrained) -> Pretrained:
    old = start.recipe
    length = min(_LONGER * old.length, start.config.max_position_embeddings)
    steps = math.ceil(_SHARE_OF_STEPS * (old.steps or 0)) or 1
    batch = max(1, old.batch * old.length // length)
    recipe = replace(old, by_sentence=False, length=length, batch=batch, steps=steps, epochs=None)
    recipe = replace(recipe, learning_rate=_SHARE_OF_RATE * old.learning_rate, evaluate_every=steps)
    job = run.job("long_context")(_read_on)
    result = job.result(recipe, start)  # in this order, its columns are those of `start`
    again = partial(job.rerun, recipe, start)
    folder = job.folder(result.key) / "model"
    return replace(start, result=result, recipe=recipe, folder=folder, retrain=again)


def _read_on(recipe: Recipe, start: Pretrained, folder: Path) -> list[Row]:
    if notes := sealed_notes(folder / "model"):  # only its result was lost
        return notes["rows"]
    discard(folder / "model")
    tokenizer, corpus = start.tokenizer(), start.corpus
    read = (recipe.steps or 0) * recipe.batch * recipe.length
    passages = sample_passages(corpus.train, read)  # a word is a token or more
    held_out = corpus.validation * math.ceil(recipe.length / len(corpus.validation))
    tokens = Tokens(tokenizer, *(pack(x, tokenizer, recipe.length) for x in (passages, held_out)))
    learner = Learner(start.load(), recipe, start.arm.rate)
    before = validation_loss(learner, tokens.validation, recipe.batch)
    title = "{model} {arm}, seed {seed}, on running text".format(**start.labels)
    log = train(learner, tokens, recipe, start.labels["seed"], folder / "steps", title, ALONE)
    values = {"loss before": before, "loss after": log["validation"][-1][1], "tokens read": read}
    rows: list[Row] = [{"metric": name, "value": x} for name, x in values.items()]
    save_pretrained(learner.model, start.arm, tokens, folder / "model", rows)
    shutil.rmtree(folder / "steps")
    return rows
