"""A model with its tasks, and the versions of it whose circuits are compared."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from dyadlib.lab.circuit_curves import CONVERTED, DYAD_ON_TASKS, ORIGINAL, TASKS
from dyadlib.lab.language_model import language_model_class
from dyadlib.lab.loading import load_model, weights_fingerprint
from dyadlib.lab.run import Run
from dyadlib.lab.scoring import context_length
from dyadlib.lab.sparsifying import Pair, sparsified_pair
from dyadlib.lab.sparsifying.recipes import TOY, choose_recipe
from dyadlib.lab.sparsifying.subject import load_subject
from dyadlib.studies.circuits.anatomy import Anatomy
from dyadlib.studies.circuits.own_task import own_task, read_prompts
from dyadlib.studies.circuits.prompts import Misaligned, TextPrompt, encoder
from dyadlib.studies.circuits.settings import Settings
from dyadlib.studies.circuits.tasks import COPY, Task, generate
from dyadlib.studies.circuits.versions import Version, converted, original, trained


@dataclass(frozen=True, repr=False)
class Family:
    name: str  # with no path, which would reach the tables
    tasks: list[Task]
    versions: Callable[[Run, Pair | None], Iterator[Version]]  # trains each when it is reached

    def __repr__(self) -> str:
        return "\n".join(f"{self.name}, {task!r}" for task in self.tasks)


def load_families(settings: Settings) -> list[Family]:
    """Check the models and make their tasks, before anything is trained."""
    rows = {} if settings.task_file is None else read_prompts(settings.task_file)
    load = _preset_family if settings.model is None else _own_family
    return [load(settings, model, rows) for model in settings.plan()]


def _preset_family(settings: Settings, name: str, rows: dict[TextPrompt, str]) -> Family:
    subject = load_subject(settings.preset, name, choose_recipe(settings.preset, name))
    is_toy = subject.name == TOY.strip("<>")

    def tasks_of(chosen: Settings) -> list[Task]:
        if is_toy and not rows:
            sizes = chosen.prompts, chosen.ranking_prompts, chosen.seed
            tasks = [generate(COPY, [subject.tokenizer], *sizes)]
        else:
            tasks = _tasks(chosen, name, rows, [_reader(subject.original, subject.tokenizer)])
        return [replace(task, is_sample=is_toy) for task in tasks]

    def versions(run: Run, given: Pair | None) -> Iterator[Version]:
        pair = cache(lambda: given or sparsified_pair(run, name))
        for version in settings.of(name):
            if version == ORIGINAL:
                yield original(subject)
            elif version in CONVERTED:
                # All the model's tasks, so that running fewer of them fits the same weights.
                seen = tasks_of(replace(settings, tasks=TASKS)) if version == DYAD_ON_TASKS else ()
                yield converted(run, subject, settings.calibration_blocks, seen)
            else:
                yield trained(pair(), version)

    return Family(subject.name, tasks_of(settings), versions)


def _own_family(settings: Settings, name: str, rows: dict[TextPrompt, str]) -> Family:
    checkpoints = {ORIGINAL: name}
    if settings.compared is not None:
        checkpoints[f"{_short(settings.compared)} (compared)"] = settings.compared
    versions, readers = [], []
    for version, checkpoint in checkpoints.items():
        model, tokenizer = load_model(checkpoint, language_model_class, device="cpu")
        Anatomy(model)  # refuses what it cannot take apart
        config = json.loads(model.config.to_json_string())
        config.pop("transformers_version", None)
        identity = weights_fingerprint(model, [config, tokenizer.get_vocab()])
        versions.append(
            Version(version, identity, partial(load_model, checkpoint, language_model_class))
        )
        readers.append(_reader(model, tokenizer))
    tasks = _tasks(settings, name, rows, readers)
    return Family(_short(name), tasks, lambda run, pair: iter(versions))


def _short(name: str) -> str:
    return Path(name).expanduser().resolve().name


def _reader(model: Any, tokenizer: Any) -> tuple[Any, int]:
    return tokenizer, context_length(model, tokenizer)


def _tasks(
    settings: Settings, name: str, rows: dict[TextPrompt, str], readers: list[tuple[Any, int]]
) -> list[Task]:
    """Prompts that suit every tokenizer, so that all versions see the same."""
    tokenizers, sizes = [each for each, _ in readers], (settings.ranking_prompts, settings.seed)
    tasks, causes = [], []
    if settings.task_file is not None:
        tasks.append(own_task(settings.task_file, rows, tokenizers, settings.long_prompts, *sizes))
    for task in settings.plan()[name]:
        try:
            tasks.append(generate(task, tokenizers, settings.scored(task), *sizes))
        except Misaligned as error:
            causes.append(str(error))
    if not tasks:
        raise ValueError(f"no task is left for {_short(name)}: {'; '.join(causes)}")
    for cause in causes:
        print(f"Left out for {_short(name)}, since {cause}.")
    for tokenizer, most in readers:
        for each in tasks:
            prompts = map(encoder(tokenizer), each.scored + each.ranking)
            if (length := max(len(prompt.clean) for prompt in prompts)) > most:
                raise ValueError(f"{each.name} has {length} tokens, but a model reads only {most}")
    return tasks
