"""A widget that puts the reader's own sentence pair to the notebook's models."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ipywidgets
from matplotlib.figure import Figure

from dyadlib.lab import training
from dyadlib.lab.checkpoints import sealed_notes
from dyadlib.lab.language_model import load_language_model
from dyadlib.lab.results import Result
from dyadlib.lab.run import Run
from dyadlib.lab.style import colour
from dyadlib.lab.widgets import Explorer, View
from dyadlib.studies.blimp.evaluation import LANDMARK, UNIGRAM
from dyadlib.studies.blimp.settings import Settings

MOST_CHARACTERS = 300
_EXAMPLE = "The dogs are in the garden.", "The dogs is in the garden."


class Judge(NamedTuple):
    label: str
    arm: str
    model: str | Path  # loaded for each pair and then dropped, so that memory holds only one


def pair_widget(run: Run, settings: Settings, results: Sequence[Result]) -> Explorer:
    """The landmark, which takes seconds to load, joins in only when its box is ticked."""
    controls = {
        name: ipywidgets.Text(text, description=label, layout={"width": "45em"})
        for name, label, text in zip(("good", "bad"), ("right", "wrong"), _EXAMPLE, strict=True)
    }
    landmark = []
    if settings.landmark:
        landmark = [Judge(Path(settings.landmark).resolve().name, LANDMARK, settings.landmark)]
        controls["with_landmark"] = ipywidgets.Checkbox(False, description="ask the landmark too")
    return Explorer(partial(_ask, trained_judges(run, results), landmark), controls, "Score")


def trained_judges(run: Run, results: Sequence[Result]) -> list[Judge]:
    """The first seed of each model that `results` score, if its weights are still there."""
    judges: dict[str, Judge] = {}
    for result in results:
        label, arm = result.settings["model"], result.settings["arm"]
        if arm not in (UNIGRAM, LANDMARK):
            folder = run.checkpoints / training.STUDY / result.builds_on[0] / "model"
            if label not in judges and sealed_notes(folder) is not None:
                mark = " [SAMPLE]" * any(source.is_sample for source in result.data[1:])
                judges[label] = Judge(label + mark, arm, folder)
    return list(judges.values())


def judge_pair(judges: Sequence[Judge], good: str, bad: str) -> View:
    good, bad = (" ".join(sentence.split()) for sentence in (good, bad))
    if not all(0 < len(sentence) <= MOST_CHARACTERS for sentence in (good, bad)):
        raise ValueError(f"each sentence needs 1 to {MOST_CHARACTERS} characters")
    if not judges:
        raise ValueError("the output folder holds no model's weights; use a new `out` to train")
    leads = []
    for judge in judges:
        first, second = load_language_model(judge.model).score([good, bad])
        leads.append(first - second)

    figure = Figure(figsize=(8, 0.9 + 0.3 * len(judges)))
    axes = figure.subplots()
    bars = axes.barh(range(len(judges)), leads, color=[colour(judge.arm) for judge in judges])
    axes.bar_label(bars, fmt="{:+.2f}", padding=3)
    axes.set_yticks(range(len(judges)), [judge.label for judge in judges], parse_math=False)
    reach = 1.25 * max(1, *map(abs, leads))
    axes.set(xlim=(-reach, reach), ylim=(len(judges) - 0.4, -0.6))
    axes.set_xlabel("log-probability of the right sentence, less the wrong one's (nats)")
    axes.axvline(0, color="#777777", lw=1)
    axes.grid(False, axis="y")
    right = sum(lead > 0 for lead in leads)
    return View(f"{right} of {len(judges)} models prefer {good!r} to {bad!r}", figure)


def _ask(
    trained: list[Judge], landmark: list[Judge], good: str, bad: str, with_landmark: bool = False
) -> View:
    return judge_pair(trained + landmark * with_landmark, good, bad)
