"""The job that fine-tunes one model on one task, and its settings. Two notebooks share them."""

import shutil
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dyadlib.kernels import record_backends
from dyadlib.lab.data import checked_model
from dyadlib.lab.finetuning import Tuning, finetune, load_body, predict
from dyadlib.lab.glue_data import TaskData, scored_part, training_parts
from dyadlib.lab.glue_encoding import encode
from dyadlib.lab.glue_scores import measured, score_rows
from dyadlib.lab.loading import usable_device
from dyadlib.lab.parameters import blaming, flag
from dyadlib.lab.precision import product_type
from dyadlib.lab.pretraining import Pretrained
from dyadlib.lab.results import Row
from dyadlib.lab.scoring import context_length
from dyadlib.lab.training import MissingGpu
from dyadlib.lab.versions import Version
from dyadlib.layer import DyadLinear


@dataclass(frozen=True)
class Protocol:
    """Counts are the most rows that are taken of each task, and None means all of them."""

    train_rows: int | None
    held_out_rows: int | None  # from the training split; they choose the epoch
    scored_rows: int | None
    length: int  # tokens, or fewer if the model reads fewer
    tuning: Tuning
    needs_gpu: bool = False

    @property
    def labels(self) -> dict[str, Any]:
        rows = {name: x for name, x in asdict(self).items() if name.endswith("_rows")}
        tuning = {"length": self.length, **asdict(self.tuning)}
        return rows | {f"tuning_{name.removeprefix('learning_')}": x for name, x in tuning.items()}


# A Tuning starts with its rate, batch and epochs. Those of `paper` are BabyLM's.
PROTOCOLS = {
    "smoke": Protocol(32, 8, 24, 48, Tuning(2e-3, 16, 2)),
    "quick": Protocol(96, 32, 100, 64, Tuning(5e-4, 16, 2)),
    "cpu": Protocol(3000, 300, 2000, 128, Tuning(2e-3, 16, 2)),
    "gpu": Protocol(10_000, 1000, None, 128, Tuning(5e-5, 32, 3, mixed_precision=True), True),
    "paper": Protocol(None, 5000, None, 128, Tuning(5e-5, 64, 10, patience=3), True),
}
# The arms that are fine-tuned unless others are asked for. At `cpu`, that leaves out the rivals.
USUAL_ARMS = {"cpu": "IT-4, OT-4, DT-4, IT-8"}


def named_model(name: Any, trust_remote_code: bool = False) -> Version:
    """Its arm is that of its own layers. Only the last part of a path reaches the results."""
    read = partial(load_body, trust_remote_code=flag("trust_remote_code", trust_remote_code))
    with blaming("model"):
        model, tokenizer = read(name := checked_model(name))
    dyads = [layer for layer in model.modules() if isinstance(layer, DyadLinear)]
    arm = " ".join(sorted({f"{x.variant.upper()}-{x.n_dyad}" for x in dyads})) or "dense"
    version = Version.of(model, tokenizer).on_disk(name, lambda place: read(place)[0])
    about = {"model": Path(name).resolve().name, "arm": arm, "seed": 0, "weights": version.origin}
    return replace(version, about=about)


def score_task(
    data: TaskData, model: Pretrained | Version, protocol: Protocol, folder: Path
) -> list[Row]:
    """Fine-tune a copy of the model, and score it. Its seed draws the rows, head and batches."""
    if protocol.needs_gpu and not torch.cuda.is_available():
        raise MissingGpu("this preset needs a CUDA GPU, and torch finds none: use quick or cpu")
    task, tuning, seed = data.task, protocol.tuning, model.labels["seed"]
    body, tokenizer = model.load().to(usable_device(None)), model.tokenizer()
    # RoBERTa's config counts two positions that it cannot use, and its tokenizer does not.
    length = min(protocol.length, context_length(body, tokenizer), tokenizer.model_max_length)
    parts = training_parts(data.splits["train"], protocol.train_rows, protocol.held_out_rows, seed)
    train, held_out = (encode(part, task, tokenizer, length).rows for part in parts)
    judge = partial(measured, task.measures[0])
    with record_backends() as used:
        tuned = finetune(body, task.outputs, train, held_out, judge, tuning, seed, folder / "epoch")
    shutil.rmtree(folder, ignore_errors=True)

    rows: list[Row] = []
    for epoch, point in enumerate(tuned.curve, 1):
        rows += [{"metric": name, "epoch": epoch, "value": x} for name, x in point.items()]
    precision = str(product_type(body.device, tuning.mixed_precision)).removeprefix("torch.")
    counts = {"train rows": len(parts[0]), "held out rows": len(parts[1]), "length": length}
    for title, split in task.splits.items():
        items = scored_part(data.splits[split], protocol.scored_rows)
        (inputs, labels), cut, questions_cut = encode(items, task, tokenizer, length)
        said = predict(tuned.classifier, inputs, tuning)
        rows += score_rows(title, labels, said, np.array([x.group for x in items], object))
        counts |= {"epoch": tuned.epoch, "scored": len(items)}
        counts |= {"cut": cut, "questions cut": questions_cut}
        rows += [{"task": title, "metric": name, "value": x} for name, x in counts.items()]
        rows.append({"task": title, "metric": "precision", "text": precision})
    return [row | {"backends": ", ".join(sorted(used))} for row in rows]
