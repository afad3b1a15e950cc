"""Reading curves as counts and factors, on curves whose crossings are known."""

import numpy as np
import pandas as pd
import pytest

from dyadlib.lab.circuit_curves import Curves, by_layers, factors, over_seeds

COUNTS = np.array([1, 10, 100, 1000, 10_000])


def made(arm, halfway, clean=(4.0,) * 20, prompt_set="a"):
    """Prompt by prompt, the effect rises by 0.5 a decade, and is 0.5 at `halfway` edges."""
    clean, halfway = np.array(clean), np.broadcast_to(halfway, 20)[:, None]
    effect = (0.5 + 0.5 * np.log10(COUNTS / halfway)).clip(0, 1)
    patched = pd.DataFrame(-1 + (clean[:, None] + 1) * effect, columns=COUNTS)
    curves = Curves(clean, np.full(20, -1.0), {("edges", "per prompt"): patched}, chance=50)
    who = {"study": "circuits", "model": "gpt2", "task": "IOI", "arm": arm, "key": arm, "seed": 0}
    how = {"integration_steps": 0, "per_decade": 1, "prompt_set": prompt_set, "sample": False}
    return pd.DataFrame(curves.rows()).assign(**who, **how)


@pytest.mark.parametrize(
    ("effect", "needed"),
    [([0, 0.8, 1, 0.2, 1], 10**1.5), ([0.95, 0, 0, 0, 1], 1), ([0, 0, 0, 0, 0.5], 10_000)],
)
def test_a_crossing_is_the_first_and_lies_on_the_drawn_line(effect, needed):
    patched = {("edges", "global"): pd.DataFrame([effect], columns=COUNTS)}
    curves = Curves(np.ones(1), np.zeros(1), patched, chance=50)
    assert curves.needed("edges", "global")[0] == pytest.approx(needed)


def test_a_factor_is_the_ratio_of_the_counts_and_its_interval_is_paired():
    halfway = np.repeat([100, 1000], 10)
    original = made("original", halfway)
    found = factors(pd.concat([made("sparse", halfway / 10), original]), threshold=0.6)
    assert list(found[["factor", "low", "high"]].iloc[0]) == pytest.approx([10] * 3, rel=1e-3)
    assert np.ptp(Curves.read(original).needed("edges", "per prompt", 0.6)) > 100
    needed = made("original", 100).query("metric == 'edges needed'").value.item()
    assert needed == pytest.approx(10**2.8)
    assert factors(pd.concat([original, made("sparse", 10, prompt_set="b")])).empty


def test_a_model_that_cannot_do_the_task_gets_a_remark_and_no_count():
    unable = made("sparse", 10, clean=[4] * 12 + [-0.5] * 8)
    assert "edges needed" not in set(unable.metric)
    both = pd.concat([made("original", 100), unable])
    assert factors(both).remark.item() == "sparse cannot do the task (60% right)"
    assert factors(both).factor.isna().all()
    assert factors(both, least_accuracy=55).remark.item() == ""
    assert "no better on clean" in Curves.read(made("sparse", 10, clean=[-1] * 20)).obstacle(0)


def test_a_table_that_starts_at_zero_has_its_own_ends():
    table = pd.DataFrame([[2.0, 2.5, 3.6, 4.0]] * 3, columns=[0, 1, 10, 100])
    curves = Curves(np.full(3, 4.0), np.full(3, -4.0), {("pairs", "per prompt"): table}, chance=50)
    assert curves.effect("pairs", "per prompt")[:, 0] == pytest.approx([0.25, 0.8, 1])
    assert curves.needed("pairs", "per prompt")[0] == pytest.approx(10**1.5)


def test_seeds_pool_to_a_geometric_mean_with_a_t_interval():
    parts = [
        made("sparse", halfway).assign(model=f"net {x}", layers=x, seed=seed, key=f"{x} {seed}")
        for seed, own in enumerate([50, 25, 12.5])
        for x, halfway in (("dense", 100), ("IT-4", own))
    ]
    found = factors(by_layers(pd.concat(parts)), "dense", threshold=0.5)
    row = over_seeds(found).squeeze()
    assert (row.model, row.arm, row.seeds) == ("net sparse", "IT-4", 3)
    spread = 2 ** (4.3027 / 3**0.5)
    assert (row.factor, row.low, row.high) == pytest.approx((4, 4 / spread, 4 * spread), rel=1e-3)
    assert over_seeds(found[:1]).low.item() == found.low[0]
    assert by_layers(made("sparse", 10)).empty
