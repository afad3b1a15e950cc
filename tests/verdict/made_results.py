"""Result files with chosen numbers, in the form in which the studies store them."""

import json
from dataclasses import asdict

import numpy as np

from dyadlib.lab.data import DataSource, fingerprint
from dyadlib.lab.glue.answers import pack_answers
from dyadlib.lab.glue.tasks import TASKS as GLUE
from dyadlib.lab.pairs import Pair
from dyadlib.lab.scoring import PairScores
from dyadlib.studies.blimp.verdicts import pack_verdicts
from dyadlib.studies.open_llm.item_scores import pack_scores
from dyadlib.studies.open_llm.tasks import TASKS as OPEN_LLM
from dyadlib.studies.verdict.evidence import STUDIES

HARDWARE = {"cpu": "a CPU", "threads": 2, "gpus": []}


def first(right, of=1000):
    """The first `right` items are right."""
    return (np.arange(of) < right).astype(int)


def store(folder, study, settings, numbers, seed=0, data=(), parent=None, hardware=HARDWARE):
    fields = {
        "format": 1,
        "study": study,
        "version": STUDIES[study].version,
        "settings": settings,
        "seed": seed,
        "data": [*map(asdict, data), *(parent["data"] if parent else ())],
        "builds_on": [parent["key"]] if parent else [],
        "hardware": hardware,
        "libraries": {},
    }
    fields |= {"key": fingerprint(fields), "numbers": numbers}
    path = folder / study / f"{fields['key']}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(fields))
    return fields | {"folder": folder, "path": path}


def train(folder, arm, seed=0, loss=4.0, rate=0.002, steps=100, model="OPT", is_sample=False):
    recipe = {"learning_rate": rate, "steps": steps}
    settings = {"model": model, "arm": arm, "architecture": {}, "recipe": recipe}
    numbers = {"parameters": 1000, "tokens_seen": steps, "train_tokens": 9, "validation_loss": loss}
    numbers["unigram_loss"] = 6.0
    text = DataSource("a corpus", {}, f"text {is_sample}", is_sample)
    return store(folder, "pretraining", settings, numbers, seed, [text])


def score(model, study, name, settings, numbers):
    family, arm = model["settings"]["model"], model["settings"]["arm"]
    settings = {"model": f"{family} {arm}", "architecture": family, "arm": arm} | settings
    data = [DataSource(name, {}, name)]
    return store(model["folder"], study, settings, numbers, model["seed"], data, model)


def score_pairs(model, right, /, benchmark="filtered BLiMP", paradigms=1, **settings):
    pairs = [Pair("", "", f"p{index % paradigms}", "binding") for index in range(len(right))]
    verdicts = pack_verdicts(pairs, pairs, PairScores(right - 0.5, np.zeros(len(right))))
    settings |= {"benchmark": benchmark, "per_paradigm": None}
    return score(model, "blimp", benchmark, settings, {"paradigms": verdicts})


def score_glue(model, right, without=()):
    """On every task, where the labels take turns."""
    labels = np.arange(len(right)) % 2
    entry = pack_answers(labels, np.where(right, labels, 1 - labels), [1] * len(right))
    entry |= {"items": "ab", "scored": len(right)}
    for name in GLUE.keys() - {"stsb", *without}:
        numbers = {"splits": {split.name: entry for split in GLUE[name].splits}, "train_rows": 9}
        score(model, "glue_plus", name, {"task": name, "protocol": {}}, numbers)


def score_open_llm(model, right):
    numbers = {"scores": pack_scores(right), "parts": {"all": len(right)}, "chance": 0.25}
    for name in OPEN_LLM:
        score(model, "open_llm", name, {"task": name, "items": None, "sample": "s"}, numbers)


def classify(folder, arm, seed, accuracy, hardware=HARDWARE):
    settings = {"arm": arm, "learning_rate": 0.01, "epochs": 1, "scored_on": "test"}
    digits = DataSource("MNIST", {"test": 10}, "digits")
    numbers = {"accuracy": accuracy, "parameters": 1000}
    return store(folder, "mnist", settings, numbers, seed, [digits], hardware=hardware)


def timed(arm, seconds, spread=0.01, **labels):
    quartiles = {"median": seconds, "low": seconds * (1 - spread), "high": seconds * (1 + spread)}
    return {"arm": arm, "phase": "total", "tokens": 512, "samples": 5} | quartiles | labels


def profile(folder, experiment, rows, hardware=HARDWARE, **changes):
    settings = {"experiment": experiment, "part": "", "device": "cpu", "models": ["OPT-125m"]}
    return store(folder, "profiling", settings | changes, {"rows": rows}, hardware=hardware)
