"""The work of the GLUE+ notebook, and of the part of it that the energy notebook needs."""

from dyadlib.lab.forecast import models
from dyadlib.lab.forecast.tuning import fine_tuning
from dyadlib.lab.forecast.work import Notebook
from dyadlib.lab.glue.tasks import GLUE_TASKS
from dyadlib.studies.glue_plus.evaluation import STUDY
from dyadlib.studies.glue_plus.settings import PAPER_ARMS, choose_settings


def forecast(notebook: Notebook) -> None:
    if name := notebook.parameters.get("model"):
        notebook.left_out.add(str(name))
        return
    names = ("tasks", "train_rows", "scored_rows", "tuning_epochs", "tuning_rate")
    settings = choose_settings(notebook.preset, **notebook.given(*names))
    protocol, jobs = settings.protocol, models.chosen_jobs(notebook)
    if not notebook.parameters.get("only"):
        jobs = [job for job in jobs if job.arm in PAPER_ARMS]
    for job, trained in models.pretraining(notebook, jobs):
        for task in settings.tasks if notebook.name == STUDY else GLUE_TASKS:
            notebook.add(
                fine_tuning(job.architecture, job.arm, task, protocol),
                done=notebook.find(STUDY, {"task": task, "protocol": protocol}, parent=trained),
                device="cuda" if settings.needs_gpu else None,
                mixed=protocol.tuning.mixed_precision,
                shared_as=(job, task, protocol),
            )
