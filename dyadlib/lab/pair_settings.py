"""From a notebook's parameters to benchmarks and a landmark, checked before any model trains."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dyadlib.lab import pair_sets
from dyadlib.lab.data import DataUnavailable, model_reachable, real_or_sample
from dyadlib.lab.language_model import LanguageModel, load_language_model
from dyadlib.lab.pair_sets import FILTERED, SUPPLEMENT, ZORRO, PairSet
from dyadlib.lab.parameters import ParameterError, blaming, whole_or_all

_PARAMETERS = {FILTERED: "filtered_folder", SUPPLEMENT: "supplement_folder", ZORRO: "zorro_folder"}


def pair_count(name: str, value: Any) -> int | None:
    """None stands for "all"."""
    if (count := whole_or_all(name, value)) == 1:
        raise ParameterError(f"{name} must be at least 2, since one pair gives no interval")
    return count


def chosen_benchmarks(
    preset: str,
    validate: bool,
    folders: Mapping[str, Any],
    own_pairs: Any = None,
    columns: Any = None,
    order: Any = None,
) -> list[PairSet]:
    """BLiMP or its stand-in, those of `folders` that can be found, and the reader's own, whole."""
    own = []
    if own_pairs is not None:
        given = {"own_pairs": own_pairs, "pair_columns": columns, "pair_order": order}
        with blaming(", ".join(name for name in given if given[name] is not None)):
            own.append(pair_sets.own_pairs(_path(own_pairs), columns, order))
    found = []
    for name, folder in folders.items():
        if folder is not None:
            with blaming(_PARAMETERS[name]):
                found.append(pair_sets.from_folder(name, _path(folder)).part(validate))
        elif preset != "smoke":
            try:
                found.append(pair_sets.from_folder(name).part(validate))
            except DataUnavailable as error:
                print(f"Left out: {error}.")
    blimp = real_or_sample(preset, pair_sets.blimp, lambda: pair_sets.grammar_pairs(200))
    return [blimp.part(validate), *found, *own]


def chosen_landmark(landmark: Any, may_go_without: bool) -> dict[str, LanguageModel]:
    """The model, or none, under a name that holds no path."""
    if landmark is False:
        return {}
    if not (isinstance(landmark, str | Path) and landmark):
        raise ParameterError(f"landmark must be a Hub id, a folder or False, not {landmark!r}")
    if may_go_without and not model_reachable(str(landmark)):
        print(f"Going without the landmark: {landmark} cannot be reached on the Hub.")
        return {}
    with blaming("landmark (False goes without one)"):
        return {Path(landmark).expanduser().resolve().name: load_language_model(landmark)}


def _path(value: Any) -> Path:
    if not (isinstance(value, str | Path) and value):
        raise ValueError(f"give the name of a file or folder, not {value!r}")
    return Path(value)
