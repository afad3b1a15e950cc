"""Training a causal language model on the transformers Trainer, so that a kill loses little."""

import math
import os
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback, TrainingArguments
from transformers.utils import logging

from dyadlib.kernels import record_backends
from dyadlib.lab.checkpoints import newest_whole_checkpoint, prune_checkpoints, seal, sealed_notes
from dyadlib.lab.progress import progress_bar
from dyadlib.lab.strategies import trainer_class
from dyadlib.lab.team import ALONE, Team, launched_processes
from dyadlib.models.whole_files import saving

# What `accelerate launch` can turn on. Each would store other numbers under the recipe's key.
_LAUNCHER_SETTINGS = (
    "ACCELERATE_MIXED_PRECISION",
    "ACCELERATE_DYNAMO_BACKEND",
    "ACCELERATE_USE_DEEPSPEED",
    "ACCELERATE_USE_MEGATRON_LM",
    "ACCELERATE_USE_PARALLELISM_CONFIG",
)


class MissingGpu(RuntimeError, ValueError):
    """A ValueError too, so that commands report it in one line."""


@dataclass(frozen=True)
class Recipe:
    """How to train. The optimiser is AdamW, with gradients clipped to norm 1."""

    length: int  # tokens a block
    batch: int  # blocks a step, over all devices
    learning_rate: float
    warmup_steps: int
    schedule: str  # after the warm-up: "linear" decay to zero, or "constant_with_warmup"
    log_every: int
    evaluate_every: int  # a checkpoint follows each evaluation
    steps: int | None = None
    epochs: int | None = None  # instead of steps
    weight_decay: float = 0.1
    beta2: float = 0.999
    use_gpu: bool = False
    mixed_precision: bool = False  # fp16, since a T4 has no bf16

    def __post_init__(self) -> None:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError("a recipe needs either steps or epochs")
        # A checkpoint does not hold the losses since the last log, so a resumed curve would differ.
        if self.evaluate_every % self.log_every:
            raise ValueError("evaluate_every must be a multiple of log_every")

    def total_steps(self, blocks: int) -> int:
        return self.steps or math.ceil((self.epochs or 0) * blocks / self.batch)


def train(
    model: PreTrainedModel,
    train_blocks: np.ndarray,
    validation_blocks: np.ndarray,
    recipe: Recipe,
    seed: int,
    folder: Path,
    title: str,
    team: Team = ALONE,
    dyad_rate: float = 1.0,
) -> dict[str, Any]:
    """Train `model` in place, from the newest whole checkpoint in `folder` if there is one.

    Return its curves, as [step, nats per token], and the DYAD backends that ran. The batches
    depend on the seed alone. A diverged run raises FloatingPointError. Every process of
    `team` must call this, and the leader's `model` is the one that ends up trained and whole.
    DYAD weights learn at `dyad_rate` times the recipe's rate.
    """
    check_device(recipe, title)
    steps = recipe.total_steps(len(train_blocks))
    order = shuffled_epochs(len(train_blocks), steps * recipe.batch, seed)
    checkpoint, notes = _resume_from(folder, team) or (None, {"step": 0, "backends": []})
    if checkpoint and team.leads:
        print(f"{title}: resuming from step {notes['step']:,} of {steps:,}.", flush=True)
    with (
        without_transformers_bars(),
        record_backends() as used,
        progress_bar(title, steps, notes["step"]) if team.leads else tqdm(disable=True) as bar,
    ):
        used.update(notes["backends"])
        trainer = trainer_class(team)(
            model=model,
            args=_arguments(recipe, steps, seed, folder),
            train_dataset=_Blocks(train_blocks, order),
            eval_dataset=_Blocks(validation_blocks, np.arange(len(validation_blocks))),
            callbacks=[
                _LogLastStep(),
                _RefuseDivergence(title, model.config.vocab_size),
                *([_SealCheckpoints(used), _ShowProgress(bar)] if team.leads else []),
            ],
        )
        trainer.dyad_rate = dyad_rate
        trainer.remove_callback(PrinterCallback)
        try:
            trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
        except pickle.UnpicklingError as error:  # torch's own message advises unpickling it
            raise ValueError(
                f"{checkpoint} holds pickled objects other than tensors, which dyadlib neither "
                "writes nor loads: delete it"
            ) from error
    history = trainer.state.log_history
    return {
        "steps": steps,
        "tokens_seen": steps * recipe.batch * recipe.length,
        "train_curve": [[log["step"], log["loss"]] for log in history if "loss" in log],
        "validation_curve": [
            [log["step"], log["eval_loss"]] for log in history if "eval_loss" in log
        ],
        "backends": sorted(used),
        **({"launch": str(team)} if team.size > 1 else {}),
    }


def check_device(recipe: Recipe, title: str) -> None:
    """Refuse a recipe for GPUs on a CPU, where it would run for months."""
    if recipe.use_gpu and not torch.cuda.is_available():
        raise MissingGpu(
            f"{title} needs a CUDA GPU, and torch finds none: use the quick or cpu preset"
        )


def check_launch(recipe: Recipe, team: Team) -> None:
    """Refuse a launch that could not give what one process gives."""
    if launched_processes() > team.size:
        raise ValueError(
            f"this is one of {launched_processes()} processes (WORLD_SIZE), and only "
            "`dyadlib pretrain` trains in several: launch that, then run this without a launcher"
        )
    if recipe.batch % team.size:
        counts = [count for count in range(1, recipe.batch + 1) if recipe.batch % count == 0]
        raise ValueError(
            f"{team.size} processes cannot share a batch of {recipe.batch}: "
            f"launch one of {counts} in all"
        )
    harmless = ("no", "false", "fp16") if recipe.mixed_precision else ("no", "false")
    for name in _LAUNCHER_SETTINGS:
        if os.environ.get(name, "no").lower() not in harmless:
            raise ValueError(
                f"{name}={os.environ[name]} would change the preset's recipe: "
                "turn it off in accelerate's options or configuration"
            )


def shuffled_epochs(blocks: int, count: int, seed: int) -> np.ndarray:
    """Return `count` block numbers: every block once, then every block again in a new order."""
    rng = np.random.default_rng(seed)
    epochs = [rng.permutation(blocks) for _ in range(math.ceil(count / blocks))]
    return np.concatenate(epochs)[:count]


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """Hide the bar that transformers draws for each save and load."""
    were_enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if were_enabled:
            logging.enable_progress_bar()


def _resume_from(folder: Path, team: Team) -> tuple[Path, dict[str, Any]] | None:
    newest = team.share(newest_whole_checkpoint(folder) if team.leads else None)
    if newest and not team.leads and sealed_notes(newest[0]) is None:
        raise FileNotFoundError(
            f"process {team.rank} cannot resume, since its machine has no whole {newest[0]}: "
            "share the output folder between the machines, or copy that checkpoint to each"
        )
    return newest


def _arguments(recipe: Recipe, steps: int, seed: int, folder: Path) -> TrainingArguments:
    arguments = TrainingArguments(
        output_dir=str(folder),
        seed=seed,
        max_steps=steps,
        train_sampling_strategy="sequential",  # the blocks come shuffled
        learning_rate=recipe.learning_rate,
        warmup_steps=recipe.warmup_steps,
        lr_scheduler_type=recipe.schedule,
        weight_decay=recipe.weight_decay,
        adam_beta2=recipe.beta2,
        max_grad_norm=1.0,
        use_cpu=not recipe.use_gpu,
        fp16=recipe.mixed_precision,
        dataloader_pin_memory=False,
        logging_steps=recipe.log_every,
        logging_nan_inf_filter=False,  # it would log the recent mean in place of a NaN
        eval_strategy="steps",
        eval_steps=recipe.evaluate_every,
        prediction_loss_only=True,
        save_steps=recipe.evaluate_every,
        disable_tqdm=True,
        report_to="none",
        log_on_each_node=False,
        log_level_replica="error",
        ddp_find_unused_parameters=False,
    )
    # The Trainer multiplies its batch by the devices that it finds.
    devices = arguments.world_size * max(1, arguments.n_gpu)
    if recipe.batch % devices:
        raise ValueError(
            f"{devices} devices cannot share a batch of {recipe.batch}: "
            "choose fewer with CUDA_VISIBLE_DEVICES"
        )
    arguments.per_device_train_batch_size = recipe.batch // devices
    arguments.per_device_eval_batch_size = recipe.batch // devices
    return arguments


class _Blocks(torch.utils.data.Dataset):
    def __init__(self, blocks: np.ndarray, order: np.ndarray) -> None:
        self.blocks, self.order = blocks, order

    def __len__(self) -> int:
        return len(self.order)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids = torch.tensor(self.blocks[self.order[index]], dtype=torch.long)
        return {"input_ids": ids, "labels": ids}


class _LogLastStep(TrainerCallback):
    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log |= state.global_step == state.max_steps


class _RefuseDivergence(TrainerCallback):
    """Stops before the next checkpoint, so that none holds a diverged model."""

    def __init__(self, title: str, vocabulary: int) -> None:
        self.title = title
        self.uniform_loss = math.log(vocabulary)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # Training losses may spike and recover. An untrained model is within a nat of uniform.
        limits = {"loss": math.inf, "eval_loss": self.uniform_loss + 1}
        for name in limits.keys() & logs.keys():
            if not logs[name] < limits[name]:
                raise FloatingPointError(
                    f"{self.title} diverged: its loss is {logs[name]:.3g} at step "
                    f"{state.global_step}, where guessing gives {self.uniform_loss:.3g}. "
                    f"Try a learning_rate below {args.learning_rate:g}"
                )


class _SealCheckpoints(TrainerCallback):
    def __init__(self, backends: set[str]) -> None:
        self.backends = backends

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        folder, step = Path(args.output_dir), state.global_step
        with saving(checkpoint := folder / f"checkpoint-{step}"):
            seal(checkpoint, {"step": step, "backends": sorted(self.backends)})
        prune_checkpoints(folder, keep=2)  # one to spare, should the newest be damaged later


class _ShowProgress(TrainerCallback):
    def __init__(self, bar: tqdm) -> None:
        self.bar = bar

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self.bar.set_postfix_str(f"loss {logs['loss']:.3f}", refresh=False)
