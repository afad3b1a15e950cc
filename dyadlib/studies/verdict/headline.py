"""The main findings as panels of points: each arm's cost and quality, beside dense and a floor."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import exp, isnan, nan
from statistics import fmean
from typing import Any, NamedTuple

import pandas as pd

from dyadlib.lab.arms import DENSE, NARROW, STRUCTURED
from dyadlib.lab.intervals import Interval, interval, paired_t
from dyadlib.lab.pair_sets import BLIMP, ZORRO
from dyadlib.studies.verdict import benchmarks
from dyadlib.studies.verdict.benchmarks import Benchmark, Estimate
from dyadlib.studies.verdict.costs import WithSpeedups, by_session
from dyadlib.studies.verdict.evidence import Evidence
from dyadlib.studies.verdict.pairing import PAPERS_ARM, Model, Pair, pairs, pretrained

CONTROLS = (NARROW, *STRUCTURED)
DYAD, UNIGRAM = "IT-4", "unigram"
_ARMS = re.compile("|".join([PAPERS_ARM.pattern, *CONTROLS]))
_TIMED_MODEL = "OPT-125m"
_PROFILED_AS = {"fastest dense": DENSE} | {name: arm for arm, name in STRUCTURED.items()}


class Point(NamedTuple):
    family: str  # "OPT" or "Pythia" for a trained model, and empty for a cost
    arm: str
    value: Interval  # NaN ends where nothing gives an interval
    seeds: int = 0


@dataclass(frozen=True)
class Panel:
    title: str
    unit: str
    decimals: int
    points: list[Point] = field(default_factory=list)
    scale: str = ""  # what these points alone were measured on
    floor: tuple[str, float] | None = None


@dataclass(frozen=True)
class Band:
    """Panels that were measured at one scale."""

    name: str
    scale: str
    note: str  # what the bars are
    panels: list[Panel]


def cost_band(evidence: Evidence, with_speedups: WithSpeedups) -> Band:
    places: set[str] = set()

    def panel(
        experiment: str, title: str, unit: str, decimals: int, points: Callable[..., list[Point]]
    ) -> Panel:
        # Timings compare only within a session. The fullest one on a CPU stands for the rest.
        found = [x for x in by_session(evidence, experiment) if x[0].settings["device"] == "cpu"]
        sessions = [
            ([row for each in session for row in each.numbers["rows"]], session[0])
            for session in found
        ]
        rows, result = max(sessions, key=lambda session: len(session[0]), default=([], None))
        rows = [row for row in rows if row.get("model", _TIMED_MODEL) == _TIMED_MODEL]
        if not rows or not result or result.settings["models"][0] != _TIMED_MODEL:
            return Panel(title, unit, decimals)
        places.add("{cpu}, {threads} threads".format(**result.hardware))
        scale = f"{rows[0]['tokens']:,} tokens"
        return Panel(title, unit, decimals, points(pd.DataFrame(rows)), scale)

    def speeds(rows: pd.DataFrame) -> list[Point]:
        rows = with_speedups(rows)
        rows = rows[rows["phase"].isin(["training", "total"])]
        return [Point("", DENSE, _alone(1))] + [
            Point("", arm, Interval(row.speedup, row.speedup_low, row.speedup_high))
            for row in rows.itertuples()
            if _ARMS.fullmatch((arm := _PROFILED_AS.get(row.arm, row.arm)).removesuffix(" torch"))
        ]

    def peaks(rows: pd.DataFrame) -> list[Point]:
        return [
            Point("", row.arm, _alone(row.peak_bytes / 2**20))
            for row in rows.itertuples()
            if row.arm == DENSE or _ARMS.fullmatch(row.arm)
        ]

    speed = "speed over the fastest dense (×)"
    panels = [
        panel("rivals", "Feed-forward block", speed, 2, speeds),
        panel("training step", "Whole step", speed, 2, speeds),
        panel("memory", "Peak memory", "MiB; lower is better", 0, peaks),
    ]
    scale = f"{_TIMED_MODEL} in float32, on a CPU ({'; '.join(sorted(places))})" if places else ""
    note = "Bars: the range between quartiles. The controls and the torch row are plain PyTorch"
    return Band("Cost of training", scale, note, panels)


def quality_band(evidence: Evidence, pair_scores: Estimate, glue_scores: Estimate) -> Band:
    compared = _comparable(pretrained(evidence))
    panels = [
        _perplexity_panel(compared),
        *(_grammar_panel(evidence, pair_scores, name) for name in (BLIMP, ZORRO)),
        _score_panel(benchmarks.glue_plus(evidence, glue_scores), "mean of nine tasks (%)"),
    ]
    note = "Bars: the 95% interval of the gap to dense, paired by seed"
    return Band("Quality, trained from scratch", _training_scale(compared), note, panels)


def missing_controls(quality: Band) -> list[str]:
    found = {point.arm for panel in quality.panels for point in panel.points}
    return [arm for arm in CONTROLS if arm not in found]


def findings_table(bands: Iterable[Band]) -> pd.DataFrame:
    rows = []
    for panel in (panel for band in bands for panel in band.panels):
        floors = [Point("", f"floor: {x[0]}", _alone(x[1])) for x in [panel.floor] if x]
        for point in panel.points + floors:
            rows.append(
                [panel.title, panel.unit, f"{point.family} {point.arm}".strip(), point.seeds or ""]
                + ["" if isnan(x) else f"{x:.{panel.decimals}f}" for x in point.value]
            )
    return pd.DataFrame(rows, columns=["measure", "unit", "arm", "seeds", "value", "low", "high"])


def answer(bands: Iterable[Band]) -> str:
    """DYAD-IT at n=4 beside dense, a line for each panel and family."""
    lines = []
    for band in bands:
        lines.append(f"{band.name}: {band.scale or 'nothing is recorded'}.")
        for panel in band.panels:
            dense = {point.family: point for point in panel.points if point.arm == DENSE}
            lines += [_sentence(panel, x, dense[x.family]) for x in panel.points if x.arm == DYAD]
    return "\n".join(lines)


def _sentence(panel: Panel, point: Point, dense: Point) -> str:
    value, low, high, theirs = (
        f"{x:,.{panel.decimals}f}" for x in (*point.value, dense.value.estimate)
    )
    line = f"  {panel.title}, {panel.unit}: {f'{point.family} {DYAD}'.strip()} {value}"
    line += f" ({low} to {high})" * (not isnan(point.value.low)) + f", dense {theirs}"
    if panel.floor:
        line += f", {panel.floor[0]} {panel.floor[1]:.{panel.decimals}f}"
    return f"{line}."


def _alone(value: float) -> Interval:
    return Interval(value, nan, nan)


def _comparable(models: Iterable[Model]) -> list[Pair]:
    """Each arm with its dense twin, on real data. Of several settings, the one with most seeds."""
    best: dict[tuple[str, str], Pair] = {}
    for pair in sorted(pairs(models, _ARMS, DENSE), key=lambda pair: len(pair.ours)):
        if not pair.obstacle and not any(x.is_sample for one in pair.results for x in one.data):
            best[pair.first.name, pair.first.arm] = pair
    return list(best.values())


def _points(compared: Sequence[Pair], values: Sequence[tuple[Interval, float]]) -> list[Point]:
    """From each pair's own value and its dense twin's. Dense shows the most seeds that it has."""
    points: dict[tuple[str, str], Point] = {}
    for pair, (ours, dense) in sorted(zip(compared, values, strict=True), key=_seed_count):
        family, seeds = pair.first.name, len(pair.ours)
        points[family, DENSE] = Point(family, DENSE, _alone(dense), seeds)
        # With one seed, an interval over the items alone would look the surest of all.
        shown = ours if seeds > 1 else _alone(ours.estimate)
        points[family, pair.first.arm] = Point(family, pair.first.arm, shown, seeds)
    return sorted(points.values(), key=lambda point: place(point.family, point.arm))


def _seed_count(entry: tuple[Pair, Any]) -> int:
    return len(entry[0].ours)


def place(family: str, arm: str) -> tuple[Any, ...]:
    """Sorts dense first, then the paper's arms in its order, then the controls."""
    variant, _, blocks = arm.partition(" ")[0].partition("-")
    if arm in (DENSE, *CONTROLS):
        return family, 2 * (arm != DENSE), (DENSE, *CONTROLS).index(arm)
    return family, 1, int(blocks), "ITOTDT".find(variant), arm


def _perplexity_panel(compared: Sequence[Pair]) -> Panel:
    values = []
    for pair in compared:
        ours, dense = (
            [model.training.numbers["validation_loss"] for model in side]
            for side in (pair.ours, pair.theirs)
        )
        gap = paired_t([own - theirs for own, theirs in zip(ours, dense, strict=True)])
        values.append((Interval(*(exp(fmean(dense) + nats) for nats in gap)), exp(fmean(dense))))
    losses = [pair.first.training.numbers["unigram_loss"] for pair in compared]
    floor = (UNIGRAM, exp(losses[0])) if losses else None
    return Panel("Perplexity", "lower is better", 1, _points(compared, values), floor=floor)


def _grammar_panel(evidence: Evidence, estimate: Estimate, name: str) -> Panel:
    """Word frequency alone beats a coin, so it is the floor wherever it was scored."""
    benchmark = benchmarks.minimal_pairs(evidence, estimate, name)
    trained = {model.training.key for model in benchmark.models}
    unigrams = [
        result
        for result in evidence.of("blimp")
        if (result.settings["arm"], result.settings["benchmark"]) == (UNIGRAM, name)
        and trained.issuperset(result.builds_on)
    ]
    floor = (UNIGRAM, estimate(unigrams[:1])[0].ties_halved) if unigrams else None
    return _score_panel(benchmark, "accuracy (%)", floor, "chance")


def _score_panel(
    benchmark: Benchmark,
    unit: str,
    floor: tuple[str, float] | None = None,
    otherwise: str = "constant",
) -> Panel:
    compared, values = _comparable(benchmark.models), []
    for pair in compared:
        ours, dense, chance, _ = benchmark.scores(pair)
        values.append((interval(dense[0] + ours - dense), float(dense[0])))
        floor = floor or (otherwise, chance if isinstance(chance, float) else float(chance[0]))
    points = _points(compared, values)
    return Panel(benchmark.name, unit, 1, points, floor=floor if points else None)


def _training_scale(compared: Sequence[Pair]) -> str:
    if not compared:
        return ""
    trainings = [pair.theirs[0].training for pair in compared]
    parameters, tokens = (
        " to ".join(dict.fromkeys(f"{end(values) / 1e6:,.2f}M" for end in (min, max)))
        for values in ([x.numbers[key] for x in trainings] for key in ("parameters", "tokens_seen"))
    )
    corpus = "; ".join(dict.fromkeys(training.data[0].name for training in trainings))
    return f"{parameters} parameters (the paper's least is 125M), {tokens} tokens of {corpus}"
