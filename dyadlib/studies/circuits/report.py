"""The circuits' tables, figures and answer."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import pandas as pd

from dyadlib.lab import circuit_curves
from dyadlib.lab.circuit_curves import (
    EDGES,
    GLOBAL,
    LEAST_PROMPTS,
    ORIGINAL,
    PER_PROMPT,
    RANKINGS,
    SPARSE,
    UNITS,
    Curves,
    Panel,
    Rule,
    factor_text,
    published_factor,
    unpack,
)
from dyadlib.lab.results import Result
from dyadlib.lab.run import Run
from dyadlib.studies.circuits.circuit_figure import (
    Edge,
    circuit_figure,
    circuit_size,
    strongest_edges,
)
from dyadlib.studies.circuits.figures import effect_figure
from dyadlib.studies.circuits.jobs import recorded
from dyadlib.studies.circuits.settings import choose_settings

_NAMED = 8  # the heads and MLPs that a table lists


class Report:
    """What a set of results shows. Its files' names start with `prefix`."""

    def __init__(
        self, run: Run, results: Sequence[Result], rule: Rule, prefix: str = "circuits"
    ) -> None:
        self.run, self.rule, self.prefix = run, rule, prefix
        self.panels = circuit_curves.panels(results, rule)
        self.sources = [source for result in results for source in result.data]

    @classmethod
    def of_recorded(cls, run: Run, rule: Rule) -> "Report":
        """With an empty panel for each that the cpu preset has and the record lacks."""
        report = cls(run, recorded(), rule, "circuits_recorded")
        if report.panels:
            have = {panel.task for panel in report.panels if not panel.integration_steps}
            for model, tasks in choose_settings("cpu").plan().items():
                name = model.rpartition("/")[2]
                report.panels += [Panel(name, task) for task in tasks if task not in have]
            report.panels.sort(
                key=lambda x: (x.integration_steps, circuit_curves.TASKS.index(x.task))
            )
        return report

    def show_accuracy(self) -> None:
        rows = [
            {
                **_who(panel, curves),
                "prompts": curves.metrics.shape[1],
                "accuracy": round(curves.accuracy, 1),
                "chance": round(curves.result.numbers["chance"], 1),
                "top_token": round(curves.result.numbers["top_token"], 1),
                "clean": round(curves.metrics[0].mean(), 2),
                "corrupted": round(curves.metrics[1].mean(), 2),
                "pairs_open": round(100 * curves.result.numbers.get("open_share", np.nan), 2),
                "remark": curves.obstacle,
            }
            for panel, curves in self._all()
        ]
        self._table("accuracy", rows, "Accuracy (%) and the mean metric, measured")

    def show_curves(self, unit: str) -> None:
        for steps, ranking in product(self._methods(unit), RANKINGS):
            panels = [panel for panel in self.panels if panel.integration_steps == steps]
            name = f"{self.prefix}_{unit}_{ranking.replace(' ', '_')}"
            title = f"Explained effect against {unit} kept, {ranking} ranking, measured"
            if steps and unit == EDGES:
                name, title = f"{name}_integrated_{steps}", f"{title} (integrated gradients)"
            figure = effect_figure(panels, unit, ranking, self.rule.threshold)
            self.run.figure(name, figure, title, self.sources)

    def show_factors(self) -> None:
        rows = []
        for unit, ranking, panel in product(UNITS, RANKINGS, self.panels):
            if panel.integration_steps not in self._methods(unit):
                continue
            for each in panel.comparisons():
                row = {"unit": unit, "ranking": ranking, **_who(panel, each.curves)}
                row["baseline"] = each.baseline.version
                for name, curves in (("baseline_needs", each.baseline), ("needs", each.curves)):
                    needed = curves.needed(unit, ranking)[0]
                    row[name] = "" if curves.obstacle else f"{needed:.{int(needed < 100)}f}"
                row["factor"] = each.obstacle or factor_text(each.factor(unit, ranking))
                is_papers = (each.curves.version, each.baseline.version) == (SPARSE, ORIGINAL)
                paper = published_factor(panel.task, unit, ranking) if is_papers else None
                rows.append(row | {"published": "{}× ({})".format(*paper) if paper else ""})
        title = f"How many times fewer it takes to explain {self.rule.threshold:g}, measured"
        self._table("factors", rows, title)

    def show_components(self) -> None:
        rows = []
        for panel, curves in self._all(able=True):
            scores = unpack(curves.result.numbers["head_scores"])
            best = np.argsort(-np.abs(scores), axis=None, kind="stable")[:_NAMED]
            places = zip(*np.unravel_index(best, scores.shape), strict=True)
            heads = [f"{'−' * bool(scores[at] < 0)}a{at[0]}.{at[1]}" for at in places]
            edges = strongest_edges(curves)
            direct = [edge for edge in edges if edge.target == "logits"]
            named = {
                "heads": heads,
                "heads to the logits": _sources(direct, "a"),
                "MLPs": _sources(edges, "m"),
            }
            rows.append(_who(panel, curves) | {kind: " ".join(x) for kind, x in named.items()})
        title = "The heads of largest effect (− lowers the metric), then sources by strongest edge"
        self._table("components", rows, title)

    def show_smallest_circuit(self) -> None:
        if not (able := list(self._all(able=True))):
            return
        panel, curves = min(able, key=lambda each: each[1].needed(EDGES, GLOBAL)[0])
        size = circuit_size(curves)
        edges = strongest_edges(curves)[:size]
        drawn = f"its {size:,} edges"
        drawn = drawn if len(edges) == size else f"the strongest {len(edges)} of {drawn}"
        who = f"{curves.version} {panel.model} on {panel.task}{_method(panel)}"
        title = f"The smallest circuit, {who}: {drawn}"
        self.run.figure(f"{self.prefix}_smallest", circuit_figure(edges), title, self.sources)

    def answer(self) -> str:
        lines = []
        for panel in self.panels:
            is_sample = any(curves.is_sample for curves in panel.versions)
            lines.append(f"{panel.task}, {panel.model}{_method(panel)}{' [SAMPLE]' * is_sample}:")
            lines += [f"  {line}." for line in _findings(panel)] or ["  not recorded."]
        return "\n".join(lines) or "It holds no results."

    def _methods(self, unit: str) -> list[int]:
        """Heads are patched, so their curves are the same under every way to score edges."""
        found = sorted({panel.integration_steps for panel in self.panels})
        return found if unit == EDGES else found[:1]

    def _all(self, able: bool = False) -> Iterator[tuple[Panel, Curves]]:
        for panel in self.panels:
            yield from ((panel, each) for each in panel.versions if not (able and each.obstacle))

    def _table(self, name: str, rows: list[dict[str, object]], title: str) -> None:
        if rows:
            self.run.table(f"{self.prefix}_{name}", pd.DataFrame(rows), title, self.sources)


def _who(panel: Panel, curves: Curves) -> dict[str, object]:
    task = panel.task + ", integrated" * bool(panel.integration_steps)
    return {"model": panel.model, "task": task, "version": curves.version}


def _method(panel: Panel) -> str:
    return ", integrated gradients" * bool(panel.integration_steps)


def _sources(edges: Sequence[Edge], kind: str) -> list[str]:
    return list(dict.fromkeys(x.source for x in edges if x.source.startswith(kind)))[:_NAMED]


def _findings(panel: Panel) -> Iterator[str]:
    for curves in panel.versions:
        if curves.obstacle:
            yield f"{curves.version} {curves.obstacle}"
        elif curves.version == ORIGINAL:
            own, shared = (curves.needed(EDGES, ranking)[0] for ranking in (PER_PROMPT, GLOBAL))
            yield f"original needs {own:,.0f} edges per prompt, and {shared:,.0f} globally"
    for each in (each for each in panel.comparisons() if not each.obstacle):
        for ranking in RANKINGS:
            factor = each.factor(EDGES, ranking)
            word = "fewer" if factor.low > 1 else "more" if factor.high < 1 else None
            claim = f"needs {word} edges than" if word else "is not told apart from"
            if each.curves.prompts < LEAST_PROMPTS:
                claim = "has too few prompts to be told apart from"
            text = f"{each.curves.version} {claim} {each.baseline.version}"
            yield f"{text} ({ranking}: factor {factor_text(factor)})"
