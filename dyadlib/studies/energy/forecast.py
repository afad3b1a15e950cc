"""The work of converting and fine-tuning the energy notebook's encoder."""

from dataclasses import replace

from dyadlib.lab.arms import DENSE
from dyadlib.lab.forecast import models
from dyadlib.lab.forecast.tuning import fine_tuning
from dyadlib.lab.forecast.work import Notebook
from dyadlib.lab.glue.tasks import GLUE_TASKS
from dyadlib.studies.energy.encoders import STUDY
from dyadlib.studies.energy.settings import DYAD_ARM, SHALLOW, TOKENS, choose_settings


def forecast(notebook: Notebook) -> None:
    if name := notebook.parameters.get("model"):
        notebook.left_out.add(str(name))
        return
    settings = choose_settings(notebook.preset, **notebook.given("encoder_arms"))
    if not (model := models.hub_model(notebook, settings.model)):
        return
    protocol, device = settings.protocol, "cuda" if settings.needs_gpu else None
    for arm in settings.arms:
        stored = notebook.find(STUDY, {"model": f"{settings.title} {arm}", "protocol": protocol})
        if DYAD_ARM.match(arm):
            work = models.calibration(model, settings.calibration_tokens, TOKENS)
            notebook.add(work, done=stored, device=device)
        shape = (
            (replace(model, layers=model.layers // 2), DENSE) if arm == SHALLOW else (model, arm)
        )
        for task in GLUE_TASKS:
            notebook.add(
                fine_tuning(*shape, task, protocol),
                done=any(result.settings["task"] == task for result in stored),
                device=device,
                mixed=protocol.tuning.mixed_precision,
            )
