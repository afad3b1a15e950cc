"""The study's tables and titles, and its answer in words."""

import re
from collections.abc import Iterable
from statistics import fmean

import pandas as pd

from dyadlib.lab.run import Run
from dyadlib.studies.sparse_attention import figures
from dyadlib.studies.sparse_attention.figures import PUBLISHED_SHARE, TARGET_EXCESS, TARGET_SHARE
from dyadlib.studies.sparse_attention.outcome import Outcome

_PREFIX = "sparse_attention"


def show_training(run: Run, outcome: Outcome, prefix: str = _PREFIX) -> None:
    recipe = outcome.training.settings
    tokens = recipe["steps"] * recipe["rows"] * recipe["length"]
    title = f"{outcome.label}: training on {tokens:,} tokens, with sampled gates"
    run.figure(
        _name(prefix, "training", outcome), figures.training(outcome), title, outcome.sources
    )


def losses(outcome: Outcome) -> pd.DataFrame:
    numbers = outcome.scores.numbers
    models = {
        "original": numbers["original"],
        f"dense control, at step {outcome.control_step:,}": numbers["control"],
        "sparse": numbers["sparse"],
        **{f"sparse, biases {each['shift']:+g}": each for each in numbers["shifts"]},
        **{f"control, weights over {each['threshold']:g}": each for each in numbers["thresholds"]},
    }
    above = [f"above the {outcome.reference}", "low", "high"]
    rows = [
        (
            name,
            len(each["losses"]),
            round(100 * each["share"], 2),
            fmean(each["losses"]),
            *outcome.excess(each),
        )
        for name, each in models.items()
    ]
    return pd.DataFrame(rows, columns=["model", "blocks", "open pairs (%)", "loss", *above]).round(
        3
    )


def show_losses(run: Run, outcome: Outcome, prefix: str = _PREFIX) -> None:
    length = outcome.training.settings["length"]
    title = f"{outcome.label}: nats a token on held-out blocks of {length} tokens, with hard gates"
    run.table(_name(prefix, "losses", outcome), losses(outcome), title, outcome.sources)
    title = f"{outcome.label}: what closing pairs costs, and which heads stay open"
    name = _name(prefix, "trade_off", outcome)
    run.figure(name, figures.trade_off(outcome), title, outcome.sources)


def show_maps(run: Run, outcome: Outcome, prefix: str = _PREFIX) -> None:
    """And what each model writes."""
    title = f"{outcome.label}: attention before and after"
    run.figure(_name(prefix, "maps", outcome), figures.maps(outcome), title, outcome.sources)
    numbers = outcome.scores.numbers
    print(f"{outcome.label}: greedy continuations of {numbers['prompt']!r}:")
    for version in ("original", "control", "sparse"):
        print(f"  {version:8}  {numbers[version]['sample']!r}")


def answer(outcome: Outcome, others: Iterable[Outcome] = ()) -> str:
    """The target is judged against the best dense model, which may be the control of another."""
    sparse, best = outcome.scores.numbers["sparse"], outcome.with_best_reference(others)
    share, own, (excess, low, high) = sparse["share"], outcome.excess(sparse), best.excess(sparse)
    if share > TARGET_SHARE or excess > TARGET_EXCESS:
        verdict = "misses"
    else:
        verdict = "meets" if high <= TARGET_EXCESS else "meets, though its interval does not,"
    gap = "{:+.3f} nats ({:+.3f} to {:+.3f})".format
    sentences = [
        f"{outcome.label}: {share:.2%} of the pairs stay open, "
        f"at {gap(*own)} against the {outcome.reference}."
    ]
    if best is not outcome:
        sentences.append(
            f"Against a better control, of {best.control_step:,} steps, "
            f"it is at {gap(excess, low, high)}."
        )
    sentences.append(
        f"That {verdict} our target of {TARGET_SHARE:.0%} within {TARGET_EXCESS} nats, and is "
        f"{share / PUBLISHED_SHARE:.1f} times the published {PUBLISHED_SHARE:.1%}."
    )
    if verdict != "misses" and best.reference == "control" and best.control_was_cut_short:
        sentences.append(
            f"But the control was still improving when its {best.control_step:,} steps ran out, "
            "so a longer one may be further ahead."
        )
    if outcome.reference != "original":
        sentences.append(
            f"Against the original it is at {own.estimate - outcome.control_gain:+.3f}, "
            f"but fine-tuning alone gave the control {outcome.control_gain:.3f}."
        )
    if outcome.training.numbers["relative"]:
        sentences.append("Its gates read the attention weight, and not q·k as the paper's do.")
    if not outcome.training.numbers["settled"]["met"]:
        sentences.append("No shift of the gates met the margin on validation text.")
    if any(source.is_sample for source in outcome.sources):
        sentences.append("It was measured on a SAMPLE, and says nothing about real text.")
    return " ".join(sentences)


def _name(prefix: str, what: str, outcome: Outcome) -> str:
    return "_".join([prefix, what, *re.findall(r"\w+", outcome.label.lower())])
