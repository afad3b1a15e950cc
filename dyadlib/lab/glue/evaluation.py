"""Fine-tuning one model on each task, and storing what it then answers."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

from dyadlib.kernels import record_backends
from dyadlib.lab.data import fingerprint
from dyadlib.lab.finetuning import Tuning, finetune, predict
from dyadlib.lab.glue.answers import pack_answers, unpack_answers
from dyadlib.lab.glue.data import TaskData, scored_part, training_parts
from dyadlib.lab.glue.encoding import encode
from dyadlib.lab.glue.metrics import measure
from dyadlib.lab.precision import product_type
from dyadlib.lab.progress import progress_bar
from dyadlib.lab.results import Result, ResultStore
from dyadlib.lab.scoring import context_length

_VERSION = 2


@dataclass(frozen=True)
class Protocol:
    """Counts are the most rows that are taken of each task, and None means all of them."""

    train_rows: int | None
    held_out_rows: int | None  # from the training split; they choose the epoch
    scored_rows: int | None
    length: int  # tokens, or fewer if the model reads fewer
    tuning: Tuning


def score_tasks(
    store: ResultStore,
    study: str,
    who: dict[str, Any],
    load: Callable[[], tuple[Any, Any]],
    tasks: Sequence[TaskData],
    protocol: Protocol,
    seed: int,
    parent: Result | None = None,
) -> list[Result]:
    """One result for each task. `load` gives the model and its tokenizer, if a task needs them.

    `who` holds "model", "architecture" and "arm", and with the `parent` that made the weights it
    must tell them from any others. The model is left as it was. The seed draws the training
    rows, the head and the batches.
    """
    loaded = cache(load)

    def compute(data: TaskData, key: str) -> dict[str, Any]:
        model, tokenizer = loaded()
        with record_backends() as used:
            numbers = _finetune_and_score(model, tokenizer, data, protocol, seed)
        return numbers | {"backends": sorted(used)}

    results = []
    with progress_bar(f"Fine-tuning {who['model']}, seed {seed}", len(tasks)) as bar:
        for data in tasks:
            results.append(
                store.get_or_run(
                    study,
                    _VERSION,
                    {**who, "task": data.task.name, "protocol": asdict(protocol)},
                    seed,
                    [data.source, *(parent.data if parent else ())],
                    partial(compute, data),
                    builds_on=[parent] if parent else [],
                )
            )
            bar.update()
    return results


def _finetune_and_score(
    model: Any, tokenizer: Any, data: TaskData, protocol: Protocol, seed: int
) -> dict[str, Any]:
    task, tuning = data.task, protocol.tuning
    # RoBERTa's config counts two positions that it cannot use, and its tokenizer does not.
    length = min(protocol.length, context_length(model, tokenizer), tokenizer.model_max_length)
    train, held_out = (
        encode(part, task, tokenizer, length).rows
        for part in training_parts(data.train, protocol.train_rows, protocol.held_out_rows, seed)
    )
    judge = partial(measure, task.metrics[0])
    tuned = finetune(model, task.outputs, train, held_out, judge, tuning, seed)

    splits = {}
    for name, examples in data.scored.items():
        groups = scored_part(examples, protocol.scored_rows)
        items = [example for group in groups for example in group]
        rows, cut, questions_cut = encode(items, task, tokenizer, length)
        predictions = predict(tuned.classifier, rows.inputs, tuning)
        packed = pack_answers(rows.labels, predictions, [len(group) for group in groups])
        labels, predictions, _ = unpack_answers(packed)  # rounded, as later readers get them
        splits[name] = {
            "scores": {metric: measure(metric, labels, predictions) for metric in task.metrics},
            "scored": len(items),
            "items": fingerprint(items),
            "cut": cut,
            "questions_cut": questions_cut,
            **packed,
        }
    return {
        "train_rows": len(train.inputs),
        "held_out_rows": len(held_out.inputs),
        "length": length,
        "precision": str(product_type(model.device, tuning.mixed_precision)).removeprefix("torch."),
        "epoch": tuned.epoch,
        "curve": tuned.curve,
        "splits": splits,
    }
