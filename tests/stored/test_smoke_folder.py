"""The output folder that release 999f728 left at `smoke`: its results, a model and a table."""

import base64
import json
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from notebook_code import run_notebook
from transformers import AutoModelForCausalLM, AutoTokenizer

from dyadlib.lab import grammar, load_results
from dyadlib.lab.circuit_curves import Curves
from dyadlib.lab.files import bundled
from dyadlib.lab.item_scores import unpacked
from dyadlib.lab.pair_sets import FILTERED
from dyadlib.lab.results import read_result, tidy
from dyadlib.lab.tokens import pack


@pytest.fixture
def folder(tmp_path):
    with tarfile.open(Path(__file__).parent / "999f728" / "smoke.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def numbers_in(value, path=""):
    if isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from numbers_in(part, f"{path}/{name}")
    elif isinstance(value, int | float) and not isinstance(value, bool):
        yield path, value


def lost_numbers(folder):
    """By study. A share may have become a percentage."""
    rows, lost = dict(list(load_results(folder).groupby("key"))), {}
    for path in folder.glob("results/*/*.json"):
        if (stored := json.loads(path.read_bytes()))["format"] == 1:
            own = rows[path.stem].dropna(axis=1, how="all")
            cells = pd.to_numeric(pd.Series(own.to_numpy().ravel()), errors="coerce").dropna()
            items = own["items"].dropna() if "items" in own else []
            cells = np.concatenate([cells, *(x for text in items for _, x in unpacked(text))])
            kept = {*np.float32(cells), *np.float32(cells.astype(float) / 100)}
            missing = [
                name for name, x in numbers_in(stored["numbers"]) if np.float32(x) not in kept
            ]
            lost |= {path.parent.name: missing[:5]} if missing else {}
    return lost


def test_every_stored_number_reaches_a_row(folder):
    assert load_results(folder).study.nunique() == 14
    assert lost_numbers(folder) == {}


def test_and_so_does_every_number_of_the_record():
    assert lost_numbers(bundled("data")) == {}


def in_format_1(folder, study):
    """The rows and the stored numbers of each such result, in that folder and in the record."""
    paths = [x for root in (folder, bundled("data")) for x in root.glob(f"results/{study}/*.json")]
    found = [(path, json.loads(path.read_bytes())) for path in paths]
    found = [(tidy([read_result(path)]), x["numbers"]) for path, x in found if x["format"] == 1]
    assert len(found) >= 5
    return found


def test_blimp_keeps_every_verdict(folder):
    for rows, numbers in in_format_1(folder, "blimp"):
        paradigms = numbers["paradigms"]
        bits = {
            name: "".join(f"{byte:08b}" for byte in base64.b64decode(x["right"]))[: x["scored"]]
            for name, x in paradigms.items()
        }
        (total,) = rows.query("metric == 'accuracy'").to_dict("records")
        kept = ["".join(map(str, x.astype(int))) for _, x in unpacked(total["items"])]
        assert sorted(kept) == sorted(bits.values())
        assert total["ties"] == sum(entry["ties"] for entry in paradigms.values())
        shares = pd.Series({name: 100 * x.count("1") / len(x) for name, x in bits.items()})
        each = rows.query("metric == 'paradigm accuracy'").set_index("paradigm").value
        assert each.to_dict() == pytest.approx(shares.to_dict())
        if total["task"] != FILTERED:
            assert total["value"] == pytest.approx(shares.mean())


def test_open_llm_keeps_each_number_under_its_name(folder):
    for rows, numbers in in_format_1(folder, "open_llm"):
        by_metric = rows.groupby("metric").value.mean()
        for name in numbers.keys() - {"scores", "parts", "backends", "chance", "chance_of_all"}:
            assert by_metric[name.replace("_", " ")] == numbers[name]


def test_its_circuits_keep_every_patched_metric(folder):
    for key, rows in load_results(folder, "circuits").groupby("key"):
        stored = json.loads((folder / "results" / "circuits" / f"{key}.json").read_bytes())
        for (unit, ranking), table in Curves.read(rows).patched.items():
            expected = np.loadtxt(stored["numbers"][unit][ranking])
            np.testing.assert_allclose(table, expected, rtol=1e-6)
    assert key


def test_its_model_still_has_the_loss_that_its_result_gives(folder):
    (saved,) = folder.glob("checkpoints/pretraining/*/model")
    model = AutoModelForCausalLM.from_pretrained(saved)
    blocks = pack(grammar.sentences(200, seed=1), AutoTokenizer.from_pretrained(saved), 32)
    ids = torch.as_tensor(blocks, dtype=torch.long)
    rows = load_results(folder).query("metric == 'validation loss'").set_index("key")
    assert model(ids, labels=ids).loss.item() == pytest.approx(rows.value[saved.parent.name])


def test_a_new_run_into_it_loses_nothing(folder):
    before = {path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}
    run_notebook("mnist", folder, "mnist_seeds", arms="IT-4")
    assert before <= {path.read_bytes() for path in folder.rglob("*.*") if path.is_file()}
