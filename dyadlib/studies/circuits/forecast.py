"""The work of the notebook that finds circuits."""

from dataclasses import replace
from itertools import product

from dyadlib.lab.architectures import Architecture
from dyadlib.lab.arms import DENSE
from dyadlib.lab.circuit_curves import CONTROL, CONVERTED, SPARSE, STUDY
from dyadlib.lab.forecast import models
from dyadlib.lab.forecast.work import Notebook, Work
from dyadlib.lab.sparsifying.recipes import choose_recipe
from dyadlib.lab.sparsifying.work import add_pair, architecture
from dyadlib.studies.circuits.graph import Graph
from dyadlib.studies.circuits.measuring import counts_up_to
from dyadlib.studies.circuits.settings import Settings, choose_settings

# From a prompt's first corrupted token to its end.
_TOKENS = {"Greater-Than": 3, "IOI": 13, "Docstring": 31, "IOI Long": 29}
_EDGE_PASSES = 1.7  # a run with patched edges, in plain ones
_BATCH_BYTES = 2**30


def forecast(notebook: Notebook) -> None:
    unread = ("threshold", "least_accuracy")
    given = {name: value for name, value in notebook.parameters.items() if name not in unread}
    settings = choose_settings(notebook.preset, **given)
    if own := {settings.model, settings.compared, settings.task_file} - {None}:
        notebook.left_out |= set(map(str, own))
        return
    for name, tasks in settings.plan().items():
        if not (model := architecture(notebook, name)):
            continue
        sparse = add_pair(notebook, name) if {CONTROL, SPARSE} & set(settings.of(name)) else None
        for version, task in product(settings.of(name), tasks):
            who = {"model": name.rpartition("/")[2], "version": version, "task": task}
            how = {key: getattr(settings, key) for key in ("per_decade", "integration_steps")}
            rows = {"scored": settings.scored(task), "ranking": settings.ranking_prompts}
            found = notebook.find(STUDY, who | how, seed=settings.seed)
            is_stored = any(result.data[0].rows == rows for result in found)
            work = _job(model, settings, task)
            if version in CONVERTED and task == tasks[0]:
                length = choose_recipe(notebook.preset, name).length
                work += models.calibration(model, settings.calibration_blocks * length, length)
            notebook.add(work, done=is_stored and (sparse or version not in (CONTROL, SPARSE)))


def _job(model: Architecture, settings: Settings, task: str) -> Work:
    heads, edges = model.layers * model.heads, Graph(model.layers, model.heads, model.heads).edges
    scoring = 2 + 2 * _EDGE_PASSES * max(1, settings.integration_steps)
    curves = _EDGE_PASSES * len(counts_up_to(edges, settings.per_decade))
    curves += len(counts_up_to(heads, 2 * settings.per_decade))
    passes = settings.scored(task) * (scoring + heads / 2 + 2 * curves)
    passes += settings.ranking_prompts * scoring
    body = models.forward(model, DENSE, passes, _TOKENS[task], head=False)
    logits = 2 * passes * model.vocabulary * model.width
    memory = 4 * 2.3 * models.parameters(model) + _BATCH_BYTES  # the original, and one at work
    return replace(body, flops=body.flops + logits, memory=memory)
