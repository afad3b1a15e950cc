"""Each claim of the DYAD paper beside our evidence, with a verdict computed from stored results.

A claim is a function from `Evidence` to a `Claim`. What it needs of another study, such as that
study's `estimate`, the notebook passes in.
"""

from dyadlib.studies.verdict import (
    circuits,
    costs,
    headline,
    paper_figures,
    paper_tables,
    quality,
    questions,
)
from dyadlib.studies.verdict.evidence import read_evidence
from dyadlib.studies.verdict.headline_drawing import headline_figure
from dyadlib.studies.verdict.report import answer, show, show_summary

__all__ = [
    "answer",
    "circuits",
    "costs",
    "headline",
    "headline_figure",
    "paper_figures",
    "paper_tables",
    "quality",
    "questions",
    "read_evidence",
    "show",
    "show_summary",
]
