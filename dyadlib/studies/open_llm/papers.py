"""The DYAD paper's published scores, and those of them that match our models."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dyadlib.lab.published import counterpart, published
from dyadlib.lab.training_plans import DENSE
from dyadlib.studies.open_llm.estimates import Score, with_mean
from dyadlib.studies.open_llm.tasks import MEAN, TASKS


def paper_table() -> pd.DataFrame:
    """By (architecture, corpus, arm), a column a task. DENSE-EXT is not the authors' model."""
    rows = published("dyad_quality").query("benchmark == 'OPENLLM' and variant != 'DENSE-EXT'")
    columns = {task.published_as: name for name, task in TASKS.items()} | {("mean", "score"): MEAN}
    dyad = rows["variant"].str.removeprefix("DYAD-") + "-" + rows["n_dyad"].astype(str)
    rows = rows.assign(
        arm=dyad.where(rows["variant"] != "DENSE", DENSE),
        column=[columns.get(key) for key in zip(rows["task"], rows["metric"], strict=True)],
    ).dropna(subset="column")
    index = ["architecture", "corpus", "arm"]
    table = rows.pivot(index=index, columns="column", values="value")
    order = pd.MultiIndex.from_frame(rows[index].drop_duplicates())
    return table.reindex(order)[list(columns.values())].rename_axis(columns=None)


def counterparts(scores: Sequence[Score]) -> dict[str, dict[str, float]]:
    """For each model trained here, the paper's first of the same family, arm and corpus track."""
    paper, found = paper_table(), {}
    for score in scores:
        if (tokens := score.first.numbers.get("train_tokens")) is None:
            continue
        if name := counterpart(paper.index, score.model, score.arm, tokens):
            found[" ".join(name)] = paper.loc[name].to_dict()
    return found


def chance_of_all(score: Score) -> dict[str, float]:
    """Chance on all the items, which the paper scored. It is NaN if our data did not hold them."""
    chances = {}
    for name, task in TASKS.items():
        source, split = score.results[name][0].data[0], task.scored_split
        is_whole = not source.is_sample and source.rows[split] == task.official_rows[split]
        chances[name] = 100 * score.number(name, "chance_of_all") if is_whole else np.nan
    return with_mean(chances)
