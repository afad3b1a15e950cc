"""The papers' numbers, from data/published."""

import pandas as pd

from dyadlib.lab.files import bundled

_LARGE_CORPUS_TOKENS = 50_000_000  # between BabyLM's two tracks under any tokenizer


def published(name: str, unverified: bool = False) -> pd.DataFrame:
    """Return data/published/<name>.csv.

    Rows whose `status` is "unverified" were never checked against their source. They are left
    out unless asked for, and whoever asks must show them marked as such.
    """
    tables = {path.stem: path for path in (bundled("data") / "published").glob("*.csv")}
    if name not in tables:
        raise ValueError(f"no published table {name!r}: choose from {', '.join(sorted(tables))}")
    frame = pd.read_csv(tables[name], dtype={"n_dyad": "Int64"})
    return frame if unverified else frame[frame["status"] != "unverified"].reset_index(drop=True)


def counterpart(
    names: pd.Index, model: str, arm: str, train_tokens: int
) -> tuple[str, str, str] | None:
    """The first of the paper's (architecture, track, arm) of our model's family, track and arm."""
    family = model.partition(" ")[0]
    wanted = ("100M" if train_tokens > _LARGE_CORPUS_TOKENS else "10M", arm)
    return next((name for name in names if name[0].startswith(family) and name[1:] == wanted), None)
