"""Our circuits' factors beside those of Draye, Lei et al. (arXiv:2512.05865)."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import pandas as pd

from dyadlib.lab import circuit_curves as curves
from dyadlib.lab.circuit_curves import CONTROL, CONVERTED, ORIGINAL, SPARSE, Panel
from dyadlib.studies.verdict.claims import UNKNOWN, Bar, combined
from dyadlib.studies.verdict.evidence import MALFORMED, Evidence, unusable

NOT_RECORDED = "not recorded"
_FEWER = Bar(1)


def sparse_table(evidence: Evidence) -> pd.DataFrame:
    """A row for each published factor. Its verdict is on "fewer", and not on the factor's size."""
    rows = []
    for unit, ranking, task in product(curves.UNITS, curves.RANKINGS, curves.TASKS):
        factor, theirs = curves.published_factor(task, unit, ranking) or (None, "")
        case = {"unit": unit, "ranking": ranking, "task": task}
        paper = {"published": f"{factor}× ({theirs})"}
        rows += [case | paper | ours for ours in _rows(evidence, SPARSE, task, unit, ranking)]
    return pd.DataFrame(rows)


def dyad_table(evidence: Evidence) -> pd.DataFrame:
    """The same for GPT-2 converted to DYAD, of which the paper says nothing."""
    return pd.DataFrame(
        {"unit": unit, "ranking": ranking, "task": task, "version": version} | ours
        for version in CONVERTED
        for unit, ranking, task in product(curves.UNITS, curves.RANKINGS, curves.TASKS[:2])
        for ours in _rows(evidence, version, task, unit, ranking)
    )


def _rows(
    evidence: Evidence, version: str, task: str, unit: str, ranking: str
) -> list[dict[str, Any]]:
    baselines = (ORIGINAL, CONTROL) if version == SPARSE else (ORIGINAL,)

    def without(cause: str) -> list[dict[str, Any]]:
        cells = {f"against {name}": cause for name in baselines}
        return [{"our model": "", **cells, "needs fewer": UNKNOWN}]

    try:
        results = [each for each in evidence.of(curves.STUDY) if each.settings["task"] == task]
        panels = [
            panel
            for panel in curves.panels(results, curves.Rule())
            if any(each.version == version and not each.is_sample for each in panel.versions)
        ]
        if unit == curves.HEADS:  # another way to score edges repeats the same head curves
            panels = [x for x in panels if x.integration_steps == panels[0].integration_steps]
        rows = [_row(panel, version, baselines, unit, ranking) for panel in panels]
        return rows or without(NOT_RECORDED)
    except MALFORMED as error:
        return without(unusable(error))


def _row(
    panel: Panel, version: str, baselines: Iterable[str], unit: str, ranking: str
) -> dict[str, Any]:
    found = [each for each in panel.comparisons() if each.curves.version == version]
    notes = [f"{panel.versions[0].prompts} prompts"]
    notes += [f"{panel.integration_steps} integration steps"] * bool(panel.integration_steps)
    numbers = next(each for each in panel.versions if each.version == version).result.numbers
    if "open_share" in numbers:
        notes.append(f"{numbers['open_share']:.1%} open")
    row, verdicts = {"our model": f"{panel.model} ({', '.join(notes)})"}, set()
    for name in baselines:
        cells = []
        for each in (each for each in found if each.baseline.version == name):
            factor = each.factor(unit, ranking)
            cells.append(each.obstacle or curves.factor_text(factor))
            is_unsure = each.obstacle or each.curves.prompts < curves.LEAST_PROMPTS
            verdicts.add(UNKNOWN if is_unsure else _FEWER.judge(factor))
        row[f"against {name}"] = "; ".join(cells) or NOT_RECORDED
        verdicts |= set() if cells else {UNKNOWN}
    return row | {"needs fewer": combined(verdicts)}
