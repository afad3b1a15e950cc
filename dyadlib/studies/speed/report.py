"""The profiling study's tables and its answer."""

import pandas as pd

from dyadlib.lab.published import published
from dyadlib.studies.speed.settings import MODELS
from dyadlib.studies.speed.study import Measured
from dyadlib.studies.speed.workloads import DENSE, STOCK

_MIB = 2**20
# The authors' plain layer runs its two products in sequence, so it is our "sequential".
_PAPERS_NAMES = {
    ("DENSE", None): [DENSE],
    ("DYAD-IT", 4): ["IT-4", "IT-4 sequential"],
    ("DYAD-OT", 4): ["OT-4"],
    ("DYAD-DT", 4): ["DT-4"],
    ("DYAD-IT", 8): ["IT-8"],
    ("DYAD-IT-CAT", 4): ["IT-4 cat"],
}


def with_speedups(rows: pd.DataFrame, *groups: str) -> pd.DataFrame:
    """Add each row's speed-up over the better of its group's two dense arms, with a range."""
    keys = [*groups, "phase"]
    dense = rows[rows["arm"].isin([DENSE, STOCK])].sort_values("median").drop_duplicates(keys)
    joined = rows.merge(dense[[*keys, "median", "low", "high"]], on=keys, suffixes=("", "_dense"))
    return joined.assign(
        speedup=joined["median_dense"] / joined["median"],
        speedup_low=joined["low_dense"] / joined["high"],
        speedup_high=joined["high_dense"] / joined["low"],
    )


def _spread_percent(timed: pd.Series) -> float:
    """Half the range between the quartiles, as a share of the median."""
    return round(50 * (timed["high"] - timed["low"]) / timed["median"], 1)


def minibatch_table(measured: Measured) -> pd.DataFrame:
    """Median milliseconds by phase. The spread is the total's."""
    rows, table = with_speedups(measured.rows, "model"), []
    for (model, arm), group in rows.groupby(["model", "arm"], sort=False):
        total = group[group["phase"] == "total"].iloc[0]
        times = zip(group["phase"], group["median"], strict=True)
        table.append(
            {
                "model": model,
                "tokens": total["tokens"],
                "arm": arm,
                **{f"{phase}_ms": round(1000 * median, 2) for phase, median in times},
                "spread_%": _spread_percent(total),
                "speedup": round(total["speedup"], 2),
            }
        )
    return pd.DataFrame(table)


def beside_the_paper(measured: Measured, scope: str) -> pd.DataFrame:
    """`minibatch_table` with the paper's fp32 figures. Those for whole models are unverified."""
    paper = published("dyad_timing", unverified=scope == "model")
    paper = paper[(paper["scope"] == scope) & ~paper["precision"].str.contains("fp16", na=False)]
    rows = [
        {"model": row["architecture"], "arm": arm, "ms": row["total_ms"]}
        for _, row in paper.iterrows()
        for arm in _papers_arms(row)
    ]
    ours = minibatch_table(measured)
    theirs = pd.DataFrame([row for row in rows if row["model"] in MODELS])
    dense = theirs[theirs["arm"] == DENSE].set_index("model")["ms"]
    theirs["speedup"] = theirs["model"].map(dense) / theirs["ms"]
    prefix = "unverified_paper" if scope == "model" else "paper"
    theirs = theirs.round(2).rename(columns={"ms": f"{prefix}_ms", "speedup": f"{prefix}_speedup"})
    return ours.merge(theirs, how="left", on=["model", "arm"])


def _papers_arms(row: pd.Series) -> list[str]:
    n_dyad = None if pd.isna(row["n_dyad"]) else int(row["n_dyad"])
    return _PAPERS_NAMES.get((row["variant"], n_dyad), [])


def sweep_table(measured: Measured) -> pd.DataFrame:
    keys = ["varied", "width", "tokens"]
    rows = with_speedups(measured.rows, *keys)
    ours = rows[~rows["arm"].isin([DENSE, STOCK])]
    return ours.pivot_table("speedup", keys, ["phase", "arm"], sort=False).sort_index().round(2)


def papers_width_sweep() -> pd.Series:
    """The published speed-up of -CAT at n=4, by width."""
    paper = published("dyad_timing")
    sweep = paper[paper["architecture"].str.contains("1.3B", regex=False)]
    times = sweep.pivot(index="width", columns="variant", values="total_ms")
    return times["DENSE"] / times["DYAD-IT-CAT"]


def memory_table(measured: Measured) -> pd.DataFrame:
    rows = measured.rows
    dense_peak = rows[rows["arm"] == "dense"].set_index("model")["peak_bytes"]
    table = rows[["model", "tokens", "arm", "parameters"]].assign(
        checkpoint_mib=(rows["checkpoint_bytes"] / _MIB).round(1),
        peak_mib=(rows["peak_bytes"] / _MIB).round().astype(int),
        peak_over_dense=(rows["peak_bytes"] / rows["model"].map(dense_peak)).round(3),
    )
    paper = published("dyad_memory", unverified=True)
    paper = paper.assign(
        model=paper["architecture"],
        arm=["dense" if pd.isna(n) else f"IT-{n}" for n in paper["n_dyad"]],
    ).pivot(index=["model", "arm"], columns="quantity", values="value")
    paper = pd.DataFrame(
        {
            "parameters_from_authors_config": paper["parameters_total"],
            "unverified_paper_peak_mb": paper["training_gpu_memory_mb"],
        }
    ).map("{:.0f}".format)
    return table.merge(paper.reset_index(), how="left", on=["model", "arm"])


def rivals_table(measured: Measured) -> pd.DataFrame:
    table = []
    for arm, group in with_speedups(measured.rows).groupby("arm", sort=False):
        first = group.iloc[0]
        row = {"arm": arm, "weights": first["weights"], "flops_a_token": first["flops"]}
        for _, timed in group.iterrows():
            phase = timed["phase"]
            row[f"{phase}_ms"] = round(1000 * timed["median"], 2)
            row[f"{phase}_spread_%"] = _spread_percent(timed)
            row[f"{phase}_speedup"] = round(timed["speedup"], 2)
        table.append(row)
    return pd.DataFrame(table)


def precision_table(measured: Measured) -> pd.DataFrame:
    """Three ways to compare, of which the second is unfair."""
    totals = measured.rows[measured.rows["phase"] == "total"].set_index("arm")["median"] * 1000
    dense, dyad, dense_half, dyad_half = totals
    half = totals.index[-1].rpartition(" ")[2]
    paper = published("dyad_timing").query("architecture == 'OPT-125m' and scope == 'ff'")
    papers_dense = paper.query("variant == 'DENSE'")["total_ms"].item()
    papers_dyad = paper.query("variant == 'DYAD-IT' and n_dyad == 4")
    is_half = papers_dyad["precision"].str.contains("fp16")
    papers_single, papers_half = (
        papers_dyad[rows]["total_ms"].item() for rows in (~is_half, is_half)
    )
    table = pd.DataFrame(
        [
            ("paper", "float32", "float32", papers_dense, papers_single),
            ("paper", "float32", "float16", papers_dense, papers_half),
            ("measured", "float32", "float32", dense, dyad),
            ("measured", "float32", half, dense, dyad_half),
            ("measured", half, half, dense_half, dyad_half),
        ],
        columns=["source", "dense_dtype", "dyad_dtype", "dense_ms", "dyad_ms"],
    )
    table["speedup"] = table["dense_ms"] / table["dyad_ms"]
    return table.assign(like_with_like=table["dense_dtype"] == table["dyad_dtype"]).round(2)


def answer(
    layers: Measured, step: Measured, sweeps: Measured, memory: Measured, rivals: Measured
) -> str:
    layer = minibatch_table(layers).query("arm == 'IT-4'").iloc[0]
    whole = minibatch_table(step).query("arm == 'IT-4'").iloc[0]
    peak = memory_table(memory).query("arm == 'IT-4'").iloc[0]
    swept = with_speedups(sweeps.rows, "varied", "width", "tokens").query("arm == 'IT-4'")
    lost = swept[swept["speedup"] < 1]
    blocks = rivals_table(rivals).set_index("arm")["training_speedup"]
    others = blocks.drop([DENSE, STOCK, "IT-4", "IT-4 torch"])
    return "\n".join(
        [
            f"DYAD-IT at n=4 on {layers.where}, against the fastest dense:",
            f"- {layer['model']}'s feed-forward layers train at {layer['speedup']:.2f} times its "
            f"speed, on {layer['tokens']:,} tokens.",
            f"- A whole training step runs at {whole['speedup']:.2f} times, on "
            f"{whole['tokens']:,} tokens.",
            f"- Peak training memory is {peak['peak_over_dense']:.0%} of dense, on "
            f"{peak['tokens']:,} tokens.",
            f"- It is slower at {len(lost)} of the sweeps' {len(swept)} points"
            + (f", the widest at width {lost['width'].max()}." if len(lost) else "."),
            f"- Its block trains at {blocks['IT-4']:.2f} times. The best rival of equal size, "
            f"{others.idxmax()}, trains at {others.max():.2f} times.",
        ]
    )
