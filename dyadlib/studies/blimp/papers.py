"""The published scores: BLiMP's for GPT-2-large and humans, and DYAD's on the filtered set."""

import pandas as pd

from dyadlib.lab.arms import DENSE
from dyadlib.lab.pair_sets import BLIMP, FILTERED
from dyadlib.lab.pairs import phenomenon_name
from dyadlib.lab.published import counterpart, published
from dyadlib.studies.blimp.estimates import CHANCE, Score

_BLIMP_COLUMNS = {"gpt2_large_accuracy": "GPT-2-large", "human_accuracy": "humans"}


def blimp_paradigms() -> pd.DataFrame:
    """Percent by (phenomenon, paradigm), for GPT-2-large and for humans."""
    rows = published("blimp_gpt2")
    rows["phenomenon"] = rows["phenomenon"].map(phenomenon_name)
    rows = rows.set_index(["phenomenon", "paradigm"]).rename(columns=_BLIMP_COLUMNS)
    return 100 * rows[list(_BLIMP_COLUMNS.values())]


def paper_table() -> pd.DataFrame:
    """The DYAD paper's means, and the shares of dense that follow from its `mean_12`."""
    table = _dyad_scores()[["mean_17", "mean_12"]].rename_axis(columns=None)
    dense = table["mean_12"].xs(DENSE, level="arm").reindex(table.index.droplevel("arm"))
    baseline = pd.Series(dense.to_numpy(), table.index).drop(DENSE, level="arm")
    table["percent_of_dense"] = 100 * table["mean_12"] / baseline
    table["margin_kept"] = 100 * (table["mean_12"] - CHANCE) / (baseline - CHANCE)
    return table


def counterparts(scores: list[Score]) -> pd.DataFrame:
    """Published figures for one benchmark's scores: a column a model, by phenomenon and "total".

    On the filtered set these are the paper's models of the same family, arm and corpus track.
    """
    if scores[0].benchmark == BLIMP:
        paradigms = blimp_paradigms()
        table = paradigms.groupby("phenomenon").mean()
        table.loc["total"] = paradigms.mean()
        return table
    columns = {}
    if scores[0].benchmark == FILTERED:
        paper = _dyad_scores().rename(columns={"mean_12": "total"})
        for score in (score for score in scores if score.architecture):
            tokens = score.results[0].numbers["train_tokens"]
            if name := counterpart(paper.index, score.model, score.arm, tokens):
                columns[" ".join(name)] = paper.loc[name].reindex([*score.phenomena, "total"])
    return pd.DataFrame(columns)


def _dyad_scores() -> pd.DataFrame:
    """By (architecture, corpus, arm), a column a task. DENSE-EXT is not the authors' model."""
    rows = published("dyad_quality").query("benchmark == 'BLIMP' and variant != 'DENSE-EXT'")
    dyad = rows["variant"].str.removeprefix("DYAD-") + "-" + rows["n_dyad"].astype(str)
    rows = rows.assign(arm=dyad.where(rows["variant"] != "DENSE", DENSE))
    index = ["architecture", "corpus", "arm"]
    table = rows.pivot(index=index, columns="task", values="value")
    return table.reindex(pd.MultiIndex.from_frame(rows[index].drop_duplicates()))
