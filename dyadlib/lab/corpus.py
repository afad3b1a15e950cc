"""The text that language models train on: BabyLM, a stand-in for it, or the sample grammar."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd

from dyadlib.lab import grammar
from dyadlib.lab.data import DataSource, DataUnavailable, fingerprint, load_dataset, local_folder

BABYLM = {"10M": "nilq/babylm-10M", "100M": "nilq/babylm-100M"}
STAND_IN = "open-english-10M"  # not on the Hub
PASSAGE_LINES = 32


@dataclass(frozen=True)
class Corpus:
    """Lines of text. `source.name` gives the training words as counted, never as advertised."""

    source: DataSource
    words: int
    train: list[str] = field(repr=False)
    validation: list[str] = field(repr=False)


def babylm(track: str, validation_words: int, training_words: int | None = None) -> Corpus:
    """Load a BabyLM 2023 track, or samples of about so many words of its splits."""
    return _load(BABYLM[track], "BabyLM", validation_words, training_words)


def ten_million_words(validation_words: int, training_words: int | None = None) -> Corpus:
    """BabyLM's 10M track, or the open stand-in for it where DYADLIB_DATA holds that."""
    if local_folder(STAND_IN) is None:
        return babylm("10M", validation_words, training_words)
    return _load(STAND_IN, f"{STAND_IN}, a stand-in for BabyLM", validation_words, training_words)


def _load(hub_id: str, name: str, validation_words: int, training_words: int | None) -> Corpus:
    splits, lines = _splits(hub_id), {}
    for split, words in (("train", training_words), ("validation", validation_words)):
        if "text" not in splits.get(split, ()):
            raise ValueError(f"{hub_id} has no {split!r} split with a 'text' column")
        stripped = (text.strip() for text in splits.pop(split)["text"].dropna())
        lines[split] = sample_passages([text for text in stripped if text], words)
        if not lines[split]:
            raise ValueError(f"the {split!r} split of {hub_id} has no text")
    return corpus_of(name, lines["train"], lines["validation"], is_sample=False)


def _splits(hub_id: str) -> dict[str, pd.DataFrame]:
    """A copy in the Hub's own layout is read without `datasets`, which a GPU node may lack."""
    folder, names = local_folder(hub_id), ("train", "validation")
    files = {x: sorted(folder.glob(f"data/{x}-*.parquet")) for x in names} if folder else {}
    if files.get("train"):
        return {name: pd.concat(map(_parquet, own)) for name, own in files.items() if own}
    if not find_spec("datasets"):
        raise DataUnavailable(
            f"cannot load {hub_id}: the library `datasets` is not installed, and there is no "
            f"DYADLIB_DATA/{hub_id}/data/train-*.parquet"
        )
    return {name: rows.to_pandas() for name, rows in load_dataset(hub_id).items() if name in names}


def _parquet(file: Path) -> pd.DataFrame:
    try:
        return pd.read_parquet(file)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {file} (under DYADLIB_DATA): {error}") from error


def grammar_corpus(sentences: int) -> Corpus:
    """Generate a stand-in of so many training sentences."""
    train, validation = grammar.sentences(sentences, seed=0), grammar.sentences(200, seed=1)
    return corpus_of("toy grammar", train, validation, is_sample=True)


def sample_passages(lines: Sequence[str], words: int | None) -> list[str]:
    """Keep random runs of lines, in their order, until they hold `words` words; None keeps all.

    BabyLM's splits are sorted by source, so their first lines are all of one kind. Runs of lines
    keep the context that single lines would lose. The draw is the same for every seed.
    """
    if words is None:
        return list(lines)
    starts, total = [], 0
    for start in np.random.default_rng(0).permutation(range(0, len(lines), PASSAGE_LINES)):
        if total >= words:
            break
        starts.append(start)
        total += count_words(lines[start : start + PASSAGE_LINES])
    return [line for start in sorted(starts) for line in lines[start : start + PASSAGE_LINES]]


def describe_words(count: int) -> str:
    """Round to three figures, as in "1.47M words"."""
    rounded = float(f"{count:.3g}")
    unit, suffix = (1e6, "M") if rounded >= 1e6 else (1e3, "k") if rounded >= 1e3 else (1, "")
    return f"{rounded / unit:g}{suffix} words"


def count_words(lines: Sequence[str]) -> int:
    return sum(len(line.split()) for line in lines)


def corpus_of(name: str, train: list[str], validation: list[str], is_sample: bool) -> Corpus:
    words = count_words(train)
    source = DataSource(
        name=f"{name}, {describe_words(words)}",
        rows={"train": len(train), "validation": len(validation)},
        fingerprint=fingerprint(train, validation),
        is_sample=is_sample,
    )
    return Corpus(source, words, train, validation)
