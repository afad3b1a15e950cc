"""12_verdict's rules, on made-up results whose verdicts can be worked out by hand."""

import itertools

import numpy as np
import pytest
from notebook_code import run_notebook
from scipy import stats

from dyadlib.lab import load_results
from dyadlib.lab.data import DataSource
from dyadlib.lab.glue_scores import MEANS
from dyadlib.lab.item_scores import mean_of_items
from dyadlib.lab.open_llm_scores import TASK_NAMES
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.published import published
from dyadlib.lab.results import Result
from dyadlib.lab.speedups import timing_rows
from dyadlib.lab.timing import Timing

HOLDS, FAILS, UNKNOWN, NOT_JUDGED = "holds", "does not hold", "cannot tell", "not judged"
_keys = itertools.count()


def store(folder, study, rows, sample=False, cpu="a CPU", **settings):
    key = f"key{next(_keys)}"
    hardware = {"cpu": cpu, "instruction_set": "AVX2", "threads": 2, "gpus": []}
    data = (DataSource(name="text", fingerprint="0", rows={}, is_sample=sample),)
    path = folder / "results" / study / f"{key}.json"
    Result(key, study, "job", settings, data, (), hardware, {}, rows).write(path)
    return path


def right(percent, metric="accuracy"):
    """Of 2,000 items, the first ones."""
    return {"metric": metric, **mean_of_items([np.arange(2000) < 20 * percent])}


def grammar(folder, floor=54, task="BLiMP and supplement", seeds=(0, 1, 2), settings=(), **arms):
    about = {"task": task, **dict(settings)}
    for (arm, percent), seed in itertools.product(arms.items(), seeds):
        who = {"model": "NanoChat", "arm": arm.replace("_", "-"), "seed": seed}
        store(folder, "blimp", [right(percent)], **who, **about)
    if floor:
        row = {"metric": "accuracy with ties halved", "value": floor}
        store(folder, "blimp", [row], model="unigram", arm="unigram", **about)


def losses(folder, arm, values, model="OPT", **settings):
    for seed, value in enumerate(values):
        row = {"metric": "validation loss", "value": value}
        store(folder, "pretraining", [row], model=model, arm=arm, seed=seed, **settings)


def times(seconds, phase="total", rounds=5, **about):
    """Each arm's quartiles lie 1% from its median."""
    timings = {arm: {phase: Timing(x, 0.99 * x, 1.01 * x, rounds)} for arm, x in seconds.items()}
    return timing_rows(timings, tokens=512, **about)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdict")
    losses(folder, "dense", [4.0])
    return run_notebook("verdict", folder, results=folder)


@pytest.fixture
def claims(notebook, tmp_path):
    def claims():
        evidence = notebook["read_evidence"](tmp_path)
        scores = notebook["scores_in"](evidence)
        found = notebook["quality_claims"](scores) | notebook["own_questions"](scores)
        found |= notebook["margin_claims"](scores)
        found |= notebook["cost_claims"](evidence) | notebook["circuit_claims"](evidence)
        assert len(notebook["summary"](found)) == len(found)
        return found

    return claims


def judged(claim):
    return {case.name: claim.judge(case) for case in claim.cases}


@pytest.mark.parametrize(("dyad", "expected"), [(78, HOLDS), (72, UNKNOWN), (60, FAILS)])
def test_the_whole_interval_decides(tmp_path, claims, dyad, expected):
    grammar(tmp_path, dense=80, IT_4=dyad)
    found = claims()
    (case,) = found["blimp"].cases
    assert found.pop("blimp").verdict() == expected
    gaps = (np.arange(2000) < 20 * dyad) - 0.9 * (np.arange(2000) < 1600)
    margin = stats.norm.ppf(0.975) * stats.sem(gaps) / 0.8
    assert case.ours == pytest.approx(100 * (dyad / 80 + np.array([0, -margin, margin])))
    (kept,) = found.pop("blimp_margin").cases
    assert kept.ours == pytest.approx(100 * (dyad - 54 + 80 * np.array([0, -margin, margin])) / 26)
    assert case.published == pytest.approx(100 * 60.47 / 59.16)
    assert {(claim.verdict(), len(claim.cases)) for claim in found.values()} == {(UNKNOWN, 0)}


def test_nearly_constant_answers_pass_on_the_score_and_fail_on_the_margin(tmp_path, claims):
    grammar(tmp_path, dense=59, IT_4=55)
    assert (claims()["blimp"].verdict(), claims()["blimp_margin"].verdict()) == (HOLDS, FAILS)


@pytest.mark.parametrize("dyad", [74, 80])
def test_one_seed_does_not_settle_the_margin(tmp_path, claims, dyad):
    grammar(tmp_path, seeds=[0], dense=80, IT_4=dyad)
    found = claims()
    (kept,) = found["blimp_margin"].cases
    assert not kept.ours[1] < 90 < kept.ours[2]
    assert (found["blimp"].verdict(), found["blimp_margin"].verdict()) == (HOLDS, UNKNOWN)


@pytest.mark.parametrize(("dense", "floor"), [(53, 54), (55, 54), (51, 40), (80, None)])
def test_dense_must_be_shown_to_clear_the_floor(tmp_path, claims, dense, floor):
    grammar(tmp_path, floor, dense=dense, IT_4=dense)
    claim = claims()["blimp"]
    assert claim.cases[0].ours[1] > 90 and claim.verdict() == UNKNOWN
    assert "floor" in claim.cases[0].doubt


@pytest.mark.parametrize(("floor", "expected"), [(50, HOLDS), (70, UNKNOWN)])
def test_means_need_every_task_and_have_floors_of_their_own(tmp_path, claims, floor, expected):
    glue = [right(70, "score"), right(floor, "constant's score")]
    open_llm = [right(70), {"metric": "chance", "value": floor}]
    for study, rows, tasks in [
        ("glue_plus", glue, [task for task, _ in MEANS["GLUE+"]]),
        ("open_llm", open_llm, TASK_NAMES),
    ]:
        for arm, done in {"dense": tasks, "IT-4": tasks, "IT-8": tasks[1:]}.items():
            for task in done:
                store(tmp_path, study, rows, model="OPT", arm=arm, seed=0, task=task)
        assert judged(claims()[study]) == {"OPT IT-4": expected}


def test_samples_and_a_readers_layer_are_shown_and_not_judged(tmp_path, claims, notebook):
    grammar(tmp_path, settings={"sample": True}, dense=80, IT_4=80)
    assert list(judged(claims()["blimp"]).values()) == [NOT_JUDGED]
    assert claims()["blimp"].verdict() == UNKNOWN

    grammar(tmp_path, dense=80, IT_4=80, mine=55, Monarch=55)
    found = claims()
    assert list(judged(found["blimp"]).values()) == [HOLDS, NOT_JUDGED, NOT_JUDGED]
    assert found["blimp"].verdict() == HOLDS
    notebook["show"](notebook["run"], "made", found, figure="all")
    table = (notebook["run"].out / "tables" / "made_blimp.md").read_text("utf-8")
    assert "your own layer" in table and "SAMPLE" in table.splitlines()[0]


def test_only_like_settings_and_common_seeds_are_compared(tmp_path, claims):
    grammar(tmp_path, settings={"width": 64}, dense=65, IT_4=65)
    grammar(tmp_path, settings={"width": 128}, dense=90, IT_4=65)
    grammar(tmp_path, settings={"width": 64}, seeds=[7], IT_4=10)
    grammar(tmp_path, settings={"width": 256}, IT_4=99)
    assert judged(claims()["blimp"]) == {
        "NanoChat (width 64) IT-4": HOLDS,
        "NanoChat (width 128) IT-4": FAILS,
        "NanoChat (width 256) IT-4": UNKNOWN,
    }


def test_an_arm_meets_dense_of_its_own_rate_or_the_only_one(tmp_path, claims):
    losses(tmp_path, "dense", [4.0, 4.1], learning_rate=0.01)
    losses(tmp_path, "IT-4", [3.0, 3.1], learning_rate=0.02)
    assert claims()["perplexity"].verdict() == HOLDS
    losses(tmp_path, "dense", [2.0, 2.1], learning_rate=0.02)
    assert claims()["perplexity"].verdict() == FAILS
    losses(tmp_path, "dense", [2.0, 2.1], learning_rate=0.02)  # which nothing tells apart
    assert claims()["perplexity"].verdict() == UNKNOWN


def test_perplexity_has_the_paired_t_interval_and_needs_every_rival(tmp_path, claims):
    dense, dyad = [4.0, 4.2, 4.1], [4.1, 4.31, 4.19]
    for arm, values in {"dense": dense, "IT-4": dyad, "narrow": [5, 5.2, 5.1], "IT-8": [9]}.items():
        losses(tmp_path, arm, values)
    found = claims()
    assert judged(found["perplexity"]) == {"OPT IT-4": FAILS, "OPT IT-8": UNKNOWN}
    ends = 100 * np.expm1(stats.ttest_rel(dyad, dense).confidence_interval())
    assert found["perplexity"].cases[0].ours[1:] == pytest.approx(ends)
    assert list(judged(found["controls_perplexity"]).values()) == [HOLDS, *[UNKNOWN] * 3]


@pytest.mark.parametrize(
    ("seconds", "model", "rounds", "expected"),
    [
        (0.8, "OPT-125m", 5, HOLDS),
        (0.93, "OPT-125m", 5, UNKNOWN),
        (1.0, "OPT-125m", 5, FAILS),
        (0.8, "OPT-125m", 2, UNKNOWN),
        (0.8, "tiny OPT", 5, NOT_JUDGED),
    ],
)
def test_speed_is_over_the_faster_dense(tmp_path, claims, seconds, model, rounds, expected):
    arms = {"fastest dense": 2.0, "F.linear": 1.0, "IT-4": seconds}
    store(tmp_path, "profiling", times(arms, rounds=rounds, task="whole model", model=model))
    assert judged(claims()["training_speed"]) == {f"{model} IT-4": expected}


def test_gains_are_ratios_within_one_machine_and_the_papers_widths(tmp_path, claims):
    for model, seconds, cpu in [("125m", 0.8, "a"), ("350m", 0.4, "a"), ("350m", 0.9, "b")]:
        about = {"task": "whole model", "model": f"OPT-{model}"}
        store(tmp_path, "profiling", times({"F.linear": 1, "IT-4": seconds}, **about), cpu=cpu)
    for width, seconds in {32: 9, 768: 0.5, 1536: 0.1, 2048: 1, 4096: 0.1}.items():
        about = {"task": "width sweep", "width": width}
        store(tmp_path, "profiling", times({"F.linear": 1, "IT-4": seconds}, "training", **about))
    forms = {"F.linear": 1, "IT-4 sequential": 0.9, "IT-4 cat": 0.6}
    for model in ("OPT-125m", "Pythia-160m"):  # of one shape, so timed once
        store(tmp_path, "profiling", times(forms, task="feed-forward", model=model))
    found = claims()
    (size,), (width,), (cat,) = (found[name].cases for name in ("size", "width", "cat"))
    assert size.ours == pytest.approx([2, 2 * (0.99 / 1.01) ** 2, 2 * (1.01 / 0.99) ** 2])
    assert (width.ours[0], cat.ours[0]) == pytest.approx((0.5, 1.5))


@pytest.mark.parametrize(("peak", "expected"), [(980, HOLDS), (995, UNKNOWN), (1020, FAILS)])
def test_memory_must_fall_by_more_than_the_allowance(tmp_path, claims, peak, expected):
    rows = [{"metric": "peak bytes", "arm": ["dense", "IT-4"], "value": [1000, peak]}]
    store(tmp_path, "profiling", rows, task="memory", model="OPT-125m", tokens=512)
    assert claims()["memory"].verdict() == expected


def test_a_damaged_study_and_a_failed_gpu_are_named_and_left_out(tmp_path, claims, capsys):
    grammar(tmp_path, dense=80, IT_4=80)
    rows = times({"F.linear": 1, "IT-4": 0.5}, task="whole model", model="OPT-125m")
    for outcome in ("passed", "failed"):
        check = {"metric": "check", "part": "sums", "outcome": outcome}
        for part in (rows, [check]):
            store(tmp_path, "gpu", part, cpu=f"one that {outcome}")
    (damaged := store(tmp_path, "mnist", [right(99)])).write_text("{")
    found, printed = claims(), capsys.readouterr().out
    assert damaged.name in printed and "failed the check 'sums'" in printed
    assert found["blimp"].verdict() == HOLDS and len(found["training_speed"].cases) == 1


def test_a_run_or_its_results_may_be_named_and_nothing_else(tmp_path, notebook):
    read, folder = notebook["read_evidence"], tmp_path / "run"
    losses(folder, "dense", [4.0])
    assert list(read(folder)) == list(read(str(folder / "results"))) == ["pretraining"]
    for wrong in (5, "", tmp_path, tmp_path / "absent", folder / "results" / "pretraining"):
        with pytest.raises(ParameterError, match=r"^results"):
            read(wrong)


def test_the_papers_means_follow_from_its_scores_by_task(notebook):
    stored = published("dyad_quality").query("benchmark == 'GLUE+'")
    stored = stored.set_index(["task", "architecture", "corpus", "arm"]).value.sort_index()
    for ours, theirs in {"11-score": "mean", "QA": "mean_qa", "NLI": "mean_nli"}.items():
        derived = notebook["paper"][f"{ours} mean"].to_dict()
        assert derived == pytest.approx(stored[theirs].to_dict(), abs=0.011)


def test_a_sparse_circuit_must_beat_the_original_and_the_control(notebook):
    rows = load_results(study="circuits").query("task == 'Anaphor' and layers == 'dense'")
    needed = rows.query("metric == 'edges needed'").pivot_table("value", "seed", "arm").prod()

    def cases(*arms):
        found = notebook["circuit_claims"]({"circuits": rows[rows.arm.isin(arms)]})
        return found["circuits"].cases

    (case,) = cases("original", "control", "sparse")
    least = needed[["original", "control"]].min() / needed["sparse"]
    assert case.ours[0] == pytest.approx(least ** (1 / 3))
    assert not case.doubt and cases("original", "sparse")[0].doubt
    assert not cases("original") and not cases("sparse") and not cases("DYAD")


def test_circuits_without_our_own_models_are_judged_too(notebook):
    rows = load_results(study="circuits").query("model == 'gpt2'").drop(columns="layers")
    cases = notebook["circuit_claims"]({"circuits": rows})["circuits_dyad"].cases
    assert {case.name for case in cases if case.arm == "DYAD"} == {
        "gpt2 DYAD, Greater-Than",
        "gpt2 DYAD, IOI",
    }
    assert "IT-4" not in {case.arm for case in cases}


def test_our_scores_stand_beside_the_papers_by_task(tmp_path):
    for (arm, percent), seed in itertools.product({"dense": 70, "IT-4": 60}.items(), (0, 1)):
        part = right(percent + 2 * seed, "phenomenon accuracy") | {"phenomenon": "binding"}
        who = {"model": "NanoChat", "arm": arm, "seed": seed}
        store(tmp_path, "blimp", [right(80), part], task="filtered BLiMP", **who)
        store(tmp_path, "blimp", [right(90), part | {"value": 5}], task="Zorro", **who)
    unpaired = {"model": "NanoChat", "arm": "dense", "seed": 2, "task": "filtered BLiMP"}
    store(tmp_path, "blimp", [right(80), part | {"value": 99}], **unpaired)
    names = run_notebook("verdict", tmp_path / "out", results=tmp_path)
    theirs = names["by_task"]["blimp"][1].xs(("OPT-125m", "10M"))
    table, seeds = names["beside_the_paper"](names["scores_in"](names["evidence"]), theirs)
    assert table.loc["binding", "ours"].to_dict() == {"floor": 50, "dense": 71, "IT-4": 61}
    assert table.loc["binding", "paper"][["dense", "IT-4"]].tolist() == [68.7, 66.0]
    assert len(table) == 17 and table["ours"].dense.count() == 1 and seeds == "2"
