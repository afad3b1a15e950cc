"""The claims on time and memory, from the profiling study's results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import nan
from typing import Any

import pandas as pd

from dyadlib.lab.architectures import PAPER_ARCHITECTURES
from dyadlib.lab.arms import DENSE
from dyadlib.lab.data import fingerprint
from dyadlib.lab.intervals import Interval
from dyadlib.lab.results import Result
from dyadlib.studies.verdict import paper_tables
from dyadlib.studies.verdict.claims import Bar, Claim, Finding
from dyadlib.studies.verdict.evidence import MALFORMED, Evidence, unusable
from dyadlib.studies.verdict.pairing import PAPERS_ARM

WithSpeedups = Callable[..., pd.DataFrame]  # the profiling report's, which knows the dense arms

_DYAD, _SEQUENTIAL, _CAT = "IT-4", "IT-4 sequential", "IT-4 cat"
_SMALL, _LARGE = "OPT-125m", "OPT-350m"
_LEAST_ROUNDS = 3
_MEMORY_ALLOWANCE = 1.0  # in points, for a peak that is measured once


@dataclass(frozen=True)
class _Session:
    """One experiment's rows, from one machine under one set of settings."""

    rows: pd.DataFrame
    result: Result

    @property
    def is_on_cpu(self) -> bool:
        return self.result.settings["device"] == "cpu"

    def finding(self, case: str, row: Any, ours: Interval) -> Finding:
        """With the scale that `row` has, and no verdict if it is a toy's."""
        hardware, settings = self.result.hardware, self.result.settings
        if self.is_on_cpu:
            kernel = settings.get("kernel") or "torch"
            where = f"CPU ({hardware['cpu']}, {hardware['threads']} threads, {kernel})"
        else:
            where = f"GPU ({next(iter(hardware['gpus']), settings['device'])})"
        rounds = f", {row['samples']} rounds" if "samples" in row else ""
        finding = Finding(case, row["arm"], ours, f"{row['tokens']:,} tokens{rounds}, {where}")
        if not any(model.lower() in PAPER_ARCHITECTURES for model in settings["models"]):
            return replace(finding, obstacle="it measured toy models", counts=False)
        if row.get("samples", _LEAST_ROUNDS) < _LEAST_ROUNDS:
            return replace(finding, obstacle=f"fewer than {_LEAST_ROUNDS} rounds give no range")
        return finding


def training_speed(evidence: Evidence, with_speedups: WithSpeedups) -> Claim:
    paper = paper_tables.model_time_table().set_index(["model", "arm"])["speedup"]

    def findings(session: _Session) -> Iterator[Finding]:
        is_step = session.result.settings["experiment"] == "training step"
        for _, row in _totals(with_speedups(session.rows, "model")).iterrows():
            if PAPERS_ARM.fullmatch(row["arm"]) or row["arm"] == _SEQUENTIAL:
                case = f"{row['model']} {row['arm']}{', with AdamW' * is_step}"
                finding = session.finding(case, row, _speedup(row))
                name = (row["model"], row["arm"].split()[0])
                if name in paper.index and not is_step:
                    finding = replace(finding, published=paper[name], published_for="UNVERIFIED")
                yield finding

    return _claim(
        evidence,
        ["training step", "whole model"],
        findings,
        title="Training is at least 7% faster",
        measure="whole model's speed over the fastest dense",
        bar=Bar(1.07),
        published="1.07 to 1.15 in the abstract",
    )


def memory(evidence: Evidence) -> Claim:
    paper = paper_tables.memory_table().set_index(["model", "arm"])
    peaks, weights = (paper[f"{name}_percent_of_dense"] for name in ("unverified_peak", "weights"))

    def findings(session: _Session) -> Iterator[Finding]:
        dense = session.rows[session.rows["arm"] == DENSE].set_index("model")
        for _, row in session.rows.iterrows():
            if PAPERS_ARM.fullmatch(row["arm"]):
                name, theirs = (row["model"], row["arm"]), dense.loc[row["model"]]
                peak = 100 * row["peak_bytes"] / theirs["peak_bytes"]
                ours = Interval(peak, peak - _MEMORY_ALLOWANCE, peak + _MEMORY_ALLOWANCE)
                yield replace(
                    session.finding(" ".join(name), row, ours),
                    remark=f"{row['parameters'] / theirs['parameters']:.1%} of the parameters",
                    published=peaks.get(name, nan),
                    published_for="UNVERIFIED" * (name in peaks.index),
                )

    name = (_SMALL, _DYAD)
    return _claim(
        evidence,
        ["memory"],
        findings,
        title="Training takes less memory",
        measure="peak memory as % of dense's",
        bar=Bar(100, lower_is_better=True),
        published=f"{peaks[name]:.1f} on 4,096 tokens, UNVERIFIED; weights {weights[name]:.1f}",
        interval=f"range of ±{_MEMORY_ALLOWANCE:g} point around one measurement",
        decimals=1,
    )


def gain_with_width(evidence: Evidence, with_speedups: WithSpeedups) -> Claim:
    """Judged over doublings within the paper's widths, since at small ones overhead decides."""
    paper = paper_tables.width_table().set_index("width")["speedup"]
    least, most = paper.index.min(), paper.index.max()

    def findings(session: _Session) -> Iterator[Finding]:
        rows = with_speedups(session.rows, "varied", "width", "tokens")
        rows = rows[(rows["varied"] == "width") & (rows["phase"] == "training")]
        rows = rows[rows["arm"] == _DYAD].sort_values("width")
        within = rows[rows["width"].between(least, most)]
        for _, narrow in within[2 * within["width"] <= within["width"].max()].iterrows():
            wide = within.iloc[-1]
            ratio = paper.get(wide["width"], nan) / paper.get(narrow["width"], nan)
            yield replace(across(session, narrow, wide), published=ratio, published_for="-CAT")
        if len(rows) > max(len(within), 1):
            finding = across(session, rows.iloc[0], rows.iloc[-1])
            remark = f"{finding.remark}; outside the paper's widths of {least} to {most}"
            yield replace(finding, remark=remark, counts=False)

    def across(session: _Session, narrow: Any, wide: Any) -> Finding:
        case = f"{_DYAD}, width {wide['width']} over {narrow['width']}"
        return _growth(session, case, narrow, wide)

    return _claim(
        evidence,
        ["sweeps"],
        findings,
        title="The gain grows with width",
        measure="a layer's speed-up when wide, over that when narrow",
        published=f"{paper[most] / paper[least]:.2f}, from width {least} to {most}",
    )


def gain_with_size(evidence: Evidence, with_speedups: WithSpeedups) -> Claim:
    paper = paper_tables.layer_time_table().set_index(["model", "arm"])["speedup"]

    def findings(session: _Session) -> Iterator[Finding]:
        rows = _totals(with_speedups(session.rows, "model"))
        rows = rows[rows["arm"] == _DYAD].set_index("model")
        if {_SMALL, _LARGE} <= set(rows.index):
            case = f"{_DYAD}, {_LARGE} over {_SMALL}"
            yield _growth(session, case, rows.loc[_SMALL], rows.loc[_LARGE])

    ratio = paper[_LARGE, _DYAD] / paper[_SMALL, _DYAD]
    return _claim(
        evidence,
        ["whole model"],
        findings,
        title="The gain grows with the model's size",
        measure="the larger model's speed-up over the smaller one's",
        absent=evidence.lacks(f"both {_SMALL} and {_LARGE}", "profiling --preset cpu"),
        published=f"{ratio:.2f}, for their feed-forward layers alone",
    )


def cat_gain(evidence: Evidence) -> Claim:
    times = paper_tables.layer_time_table().set_index(["arm", "model"])["total_ms"]
    paper = (times[_DYAD] / times[_CAT]).dropna()

    def findings(session: _Session) -> Iterator[Finding]:
        rows = _totals(session.rows)
        plain = rows[rows["arm"] == _SEQUENTIAL].set_index("model")
        # Models with the same layers share one measurement, which must count once.
        cats = rows[rows["arm"] == _CAT].drop_duplicates(["median", "low", "high"])
        for _, row in cats.iterrows():
            model = row["model"]
            ours = _ratio(_seconds(plain.loc[model]), _seconds(row))
            yield replace(session.finding(model, row, ours), published=paper.get(model, nan))

    return _claim(
        evidence,
        ["feed-forward"],
        findings,
        title="-CAT is faster than the two products in sequence",
        measure="a layer's speed as -CAT over its speed in sequence",
        published=", ".join(f"{ratio:.2f} on {model}" for model, ratio in paper.items()),
    )


def _claim(
    evidence: Evidence,
    experiments: list[str],
    examine: Callable[[_Session], Iterator[Finding]],
    **fields: Any,
) -> Claim:
    """Unless `fields` say otherwise, the claim is that a ratio of speeds exceeds 1."""
    findings, on_cpu = [], set()
    for experiment in experiments:
        for results in by_session(evidence, experiment):
            try:
                rows = pd.DataFrame([row for each in results for row in each.numbers["rows"]])
                if gaps := rows.columns[rows.isna().any()].tolist():
                    raise ValueError(f"a row lacks {', '.join(gaps)}")
                session = _Session(rows, results[0])
                findings += list(examine(session))
                on_cpu.add(session.is_on_cpu)
            except MALFORMED as error:
                findings.append(Finding(f"profiling/{results[0].key}", obstacle=unusable(error)))
    usual: dict[str, Any] = {
        "bar": Bar(1),
        "absent": evidence.lacks(" or ".join(experiments), "profiling"),
        "interval": "range between quartiles",
        "decimals": 2,
        "caveat": "Ours ran on a CPU, and the paper's on a GPU." if on_cpu == {True} else "",
    }
    return Claim(findings=findings, **usual | fields)


def by_session(evidence: Evidence, experiment: str) -> list[list[Result]]:
    """Timings compare only within one machine and one set of settings."""
    groups: dict[str, list[Result]] = {}
    for result in sorted(evidence.of("profiling"), key=lambda one: str(one.settings.get("part"))):
        if result.settings["experiment"] == experiment:
            key = fingerprint({**result.settings, "part": None}, result.hardware)
            groups.setdefault(key, []).append(result)
    return list(groups.values())


def _totals(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["phase"] == "total"]


def _seconds(row: Any) -> Interval:
    return Interval(row["median"], row["low"], row["high"])


def _speedup(row: Any) -> Interval:
    return Interval(row["speedup"], row["speedup_low"], row["speedup_high"])


def _ratio(top: Interval, bottom: Interval) -> Interval:
    return Interval(top.estimate / bottom.estimate, top.low / bottom.high, top.high / bottom.low)


def _growth(session: _Session, case: str, small: Any, large: Any) -> Finding:
    finding = session.finding(case, large, _ratio(_speedup(large), _speedup(small)))
    return replace(finding, remark=f"speed-ups {large['speedup']:.2f} and {small['speedup']:.2f}")
