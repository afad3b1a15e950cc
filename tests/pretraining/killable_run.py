"""Pretrain one smoke model with dropout, and freeze on the way so that a test can kill it.

Usage: python killable_run.py OUT MODEL TRAINER_METHOD STEPS_DONE
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

from transformers import Trainer

from dyadlib.lab import training
from dyadlib.lab.run import Run
from dyadlib.lab.training_plans import plan


def pretrain(out, only):
    (job,) = plan("smoke", only)
    # Dropout shows whether the random state is restored. The 60 steps pass an epoch's end.
    job = replace(job, architecture=replace(job.architecture, dropout=0.1))
    text = training.tokenize("smoke", job.text, job.recipe.length)
    return training.pretrain(Run("smoke", Path(out)), job, text)


def freeze_before(method, steps_done):
    original = getattr(Trainer, method)

    def frozen(self, *args, **kwargs):
        if self.state.global_step == steps_done:
            print("frozen", flush=True)
            time.sleep(600)
        return original(self, *args, **kwargs)

    setattr(Trainer, method, frozen)


if __name__ == "__main__":
    out, only, method, steps_done = sys.argv[1:]
    freeze_before(method, int(steps_done))
    pretrain(out, only)
