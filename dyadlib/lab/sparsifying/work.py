"""The work of `sparsified_pair`, for the estimates before a long run."""

from dataclasses import asdict, replace
from typing import Any

from dyadlib.lab.architectures import Architecture
from dyadlib.lab.arms import DENSE
from dyadlib.lab.forecast import models
from dyadlib.lab.forecast.work import Notebook, Work
from dyadlib.lab.results import Result
from dyadlib.lab.sparsifying.control import check_count
from dyadlib.lab.sparsifying.pair import CONTROL_STUDY, SPARSE_STUDY, control_settings
from dyadlib.lab.sparsifying.recipes import OLMO, choose_recipe
from dyadlib.lab.sparsifying.text import sampled_blocks

_OLMO = Architecture("pythia", 32, 4096, 32, 50304)  # a decoder of about its cost
_STEP_PASSES = 7 / 3  # forward, backward, and the gradients of a third of the weights


def architecture(notebook: Notebook, name: str) -> Architecture | None:
    return _OLMO if name == OLMO else models.hub_model(notebook, name)


def add_pair(notebook: Notebook, name: str, **parameters: Any) -> Result | None:
    """Add a pair's training, as if in float32. Returns the sparse model's result, if stored."""
    if not (model := architecture(notebook, name)):
        return None
    recipe, who = choose_recipe(notebook.preset, name, **parameters), {"model": name.split("/")[-1]}
    block = models.forward(model, DENSE, 1, recipe.length)
    narrow = replace(model, vocabulary=min(model.vocabulary, recipe.candidates))
    forward = models.forward(narrow, DENSE, recipe.rows, recipe.length)
    memory = models.training_step(narrow, DENSE, recipe.rows, recipe.length).memory
    if recipe.lora_rank:  # two copies of the weights, but neither gradients nor Adam's state
        memory -= 2 * 4 * models.parameters(model)
    step, check = forward * _STEP_PASSES + Work(memory=memory), block * recipe.validation_blocks

    settings, checks = control_settings(recipe), 1 + check_count(recipe.control_steps)
    notebook.add(
        block * sampled_blocks(recipe) + step * recipe.control_steps + check * checks,
        done=notebook.find(CONTROL_STUDY, who | settings),
        shared_as=(name, *settings.values()),
    )
    teaching = forward * min(recipe.steps, recipe.text_blocks / recipe.rows)
    stored = notebook.find(SPARSE_STUDY, who | asdict(recipe))
    work = step * recipe.steps + teaching + check * (2 + recipe.bisections)
    notebook.add(work, done=stored, shared_as=(name, recipe))
    return stored[0] if stored else None
