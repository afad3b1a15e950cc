"""The benchmarks of minimal pairs: BLiMP, BabyLM's filtered BLiMP and Zorro."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dyadlib.lab import data, grammar
from dyadlib.lab.pairs import Pair, pairs_from_rows, read_pairs

BLIMP, FILTERED, ZORRO, GRAMMAR = "BLiMP", "filtered BLiMP", "Zorro", "grammar pairs"

# The two that are not on the Hub: the folder under DYADLIB_DATA, and where to get its files.
_FOLDERS = {
    FILTERED: (
        "babylm-2023-blimp",
        "blimp_filtered/ in filter_data.zip at https://github.com/babylm/evaluation-pipeline-2023",
    ),
    ZORRO: ("zorro", "sentences/babyberta/ at https://github.com/phueb/Zorro"),
}


@dataclass(frozen=True, repr=False)
class PairSet:
    name: str
    pairs: Sequence[Pair]
    source: data.DataSource


def blimp_pairs() -> list[Pair]:
    # One call for all 67 paradigms: loading them as configurations takes many times as long.
    rows = data.load_dataset("nyu-mll/blimp", data_files="*/train-*.parquet", split="train")
    columns = ["sentence_good", "sentence_bad", "UID", "linguistics_term"]
    return pairs_from_rows(rows.select_columns(columns).to_list(), "nyu-mll/blimp")


def blimp() -> PairSet:
    return _pair_set(BLIMP, blimp_pairs())


def grammar_pairs(per_paradigm: int) -> PairSet:
    """The stand-in for BLiMP where it is out of reach."""
    pairs = pairs_from_rows(grammar.minimal_pairs(per_paradigm, seed=0), GRAMMAR)
    return _pair_set(GRAMMAR, pairs, is_sample=True)


def from_folder(name: str, folder: str | Path | None) -> PairSet:
    """FILTERED or ZORRO, from the given folder or else from under DYADLIB_DATA."""
    default, origin = _FOLDERS[name]
    found = folder or data.local_folder(default)
    if found is None:
        raise data.DataUnavailable(
            f"{name} is not on the Hub. Download {origin}, and give its folder as the notebook's "
            f"parameter or keep it as DYADLIB_DATA/{default}"
        )
    return _pair_set(name, read_pairs(found))


def _pair_set(name: str, pairs: list[Pair], is_sample: bool = False) -> PairSet:
    content = [(pair.good, pair.bad, pair.paradigm, pair.phenomenon) for pair in pairs]
    source = data.DataSource(name, {"test": len(pairs)}, data.fingerprint(content), is_sample)
    return PairSet(name, pairs, source)
