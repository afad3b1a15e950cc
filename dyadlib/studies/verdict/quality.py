"""The claim that DYAD keeps 90% of dense's quality, on each benchmark."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import isnan, nan

import numpy as np
import pandas as pd

from dyadlib.lab.arms import DENSE
from dyadlib.lab.intervals import Interval, margin_kept
from dyadlib.lab.pair_sets import BLIMP, FILTERED, GRAMMAR, ZORRO
from dyadlib.lab.published import counterpart
from dyadlib.studies.verdict import benchmarks, paper_tables
from dyadlib.studies.verdict.benchmarks import Benchmark, Estimate
from dyadlib.studies.verdict.claims import UNKNOWN, Bar, Claim, Finding, Margin
from dyadlib.studies.verdict.evidence import Evidence
from dyadlib.studies.verdict.pairing import ONE_SEED, PAPERS_ARM, Model, Pair, examine, pairs

_BAR = Bar(90)


def blimp(evidence: Evidence, estimate: Estimate) -> Claim:
    """The paper used the filtered set, so only that has published figures."""
    shares, findings = paper_tables.shares_of_dense("BLiMP mean_12"), []
    for name in (FILTERED, BLIMP, GRAMMAR):
        benchmark = benchmarks.minimal_pairs(evidence, estimate, name)
        findings += _findings(benchmark, shares if name == FILTERED else None, f" on {name}")
    return _claim("BLiMP", findings, evidence.lacks("BLiMP", "blimp"), _in_brief(shares))


def glue_plus(evidence: Evidence, estimate: Estimate) -> Claim:
    shares = paper_tables.shares_of_dense("GLUE+ mean_9")
    findings = _findings(benchmarks.glue_plus(evidence, estimate), shares)
    return _claim("GLUE+", findings, evidence.lacks("GLUE+", "glue_plus"), _in_brief(shares))


def open_llm(evidence: Evidence, estimate: Estimate) -> Claim:
    shares = paper_tables.shares_of_dense("Open LLM mean")
    findings = _findings(benchmarks.open_llm(evidence, estimate), shares)
    return _claim("Open LLM", findings, evidence.lacks("Open LLM", "open_llm"), _in_brief(shares))


def mnist(evidence: Evidence) -> Claim:
    accuracy = paper_tables.mnist_table().set_index("arm")["accuracy"]
    share = 100 * accuracy["IT-4"] / accuracy[DENSE]
    findings = [
        replace(finding, published=share, published_for="another network, UNVERIFIED")
        if finding.arm == "IT-4"
        else finding
        for finding in _findings(benchmarks.mnist(evidence))
    ]
    return _claim("MNIST", findings, evidence.lacks("MNIST", "mnist"), f"{share:.1f}, UNVERIFIED")


def zorro(evidence: Evidence, estimate: Estimate) -> Claim:
    """Our question: small models get further from chance on Zorro than on BLiMP."""
    findings = _findings(benchmarks.minimal_pairs(evidence, estimate, ZORRO))
    return _claim(ZORRO, findings, evidence.lacks(ZORRO, "blimp"))


def _claim(name: str, findings: Sequence[Finding], absent: str, published: str = "") -> Claim:
    title = f"At least {_BAR.value:g}% of dense on {name}"
    return Claim(title, "score as % of dense's", _BAR, list(findings), absent, published)


def _findings(benchmark: Benchmark, shares: pd.Series | None = None, on: str = "") -> list[Finding]:
    findings = []
    for pair in pairs(benchmark.models, PAPERS_ARM, DENSE):
        case = f"{pair.first.name} {pair.first.arm}{on}"
        finding = examine(pair, case, partial(_compare, benchmark))
        if shares is not None and (name := _counterpart(pair.first, shares.index)):
            finding = replace(finding, published=shares[name], published_for=" ".join(name[:2]))
        findings.append(finding)
    return findings


def _compare(benchmark: Benchmark, pair: Pair, finding: Finding) -> Finding:
    ours, dense, chance, items = benchmark.scores(pair)
    share, kept = margin_kept(ours, dense, 0), margin_kept(ours - chance, dense - chance, 0)
    obstacle, remark = finding.obstacle, ""
    if isnan(share.estimate):
        share = Interval(100 * ours[0] / dense[0] if dense[0] else nan, nan, nan)
        obstacle = obstacle or "dense's own interval reaches 0, so the share has no bound"
    if len(pair.ours) == 1 and benchmark.resamples_items:
        remark = "one seed: the interval covers the items, and not the luck of training"
    elif len(pair.ours) == 1:
        share, kept = (Interval(each.estimate, nan, nan) for each in (share, kept))
        obstacle = obstacle or ONE_SEED
    # A tenth of the margin, unlike a tenth of the score, is within the luck of one seed.
    verdict = UNKNOWN if obstacle or len(pair.ours) == 1 else _BAR.judge(kept)
    margin = Margin(ours[0], dense[0], float(np.ravel(chance)[0]), kept, verdict)
    scale = f"{finding.scale}, {items}"
    return replace(
        finding, ours=share, scale=scale, obstacle=obstacle, remark=remark, margin=margin
    )


def _counterpart(model: Model, names: pd.Index) -> tuple[str, str, str] | None:
    return counterpart(names, model.name, model.arm, model.training.numbers["train_tokens"])


def _in_brief(shares: pd.Series) -> str:
    return f"{shares.min():.1f} to {shares.max():.1f} over {len(shares)} models, one run each"
