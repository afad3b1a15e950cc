import zlib
from dataclasses import replace

import numpy as np
import pytest

from dyadlib.lab import pair_sets, pair_settings
from dyadlib.lab.keys import Key
from dyadlib.lab.pair_rows import benchmark_rows
from dyadlib.lab.pair_sets import BLIMP, FILTERED, MEAN_17, SUPPLEMENT, ZORRO, PairSet
from dyadlib.lab.pairs import Pair
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.published import published

RIGHT, WRONG, TIE = ("ab", "a"), ("a", "ab"), ("a", "b")
TASKS = "hypernym qa_congruence_easy qa_congruence_tricky subject_aux_inversion turn_taking"


def by_length(sentences):
    assert len(set(sentences)) == len(sentences)
    return np.array([len(sentence) for sentence in sentences], float)


def totals(benchmarks, metric="accuracy"):
    rows = benchmark_rows(benchmarks, by_length)
    return {row["task"]: row["value"] for row in rows if row["metric"] == metric}


def test_each_benchmark_has_its_own_mean():
    twins = {"ax": [RIGHT] * 2, "bx": [WRONG] * 2, "cy": [RIGHT, WRONG, WRONG, TIE]}
    pairs = [Pair(*pair, *names) for names, own in twins.items() for pair in own]
    sets = [PairSet(name, pairs, sizes={"a": 30, "b": 10, "c": 4}) for name in (BLIMP, FILTERED)]
    assert totals(sets) == pytest.approx({BLIMP: (100 + 0 + 25) / 3, FILTERED: (75 + 25) / 2})
    assert totals(sets, "accuracy with ties halved")[FILTERED] == pytest.approx((75 + 37.5) / 2)


def test_the_papers_17_accuracies_give_the_papers_two_means():
    query = "benchmark == 'BLIMP' and architecture == 'OPT-350m' and arm == 'dense'"
    scores = published("dyad_quality").query(query).set_index("task").value.to_dict()
    expected = {MEAN_17: scores.pop("mean_17"), FILTERED: scores.pop("mean_12")}
    pairs = {FILTERED: [], SUPPLEMENT: []}
    for number, (name, percent) in enumerate(scores.items()):
        size = 2000 + 200 * number  # unequal, so that pooling all the pairs would show
        twins = [RIGHT if n < round(size * percent / 100) else WRONG for n in range(size)]
        part = SUPPLEMENT if name in TASKS.split() else FILTERED
        pairs[part] += [Pair(*pair, name, name) for pair in twins]
    sets = [PairSet(*item) for item in pairs.items()]
    found = totals(sets)
    assert {task: found[task] for task in expected} == pytest.approx(expected, abs=0.01)
    assert MEAN_17 not in totals(sets[:1])
    assert MEAN_17 not in totals([sets[0], replace(sets[1], pairs=sets[1].pairs[:9])])


def test_the_pairs_set_aside_are_never_among_those_reported():
    whole = pair_sets.grammar_pairs(100)
    aside = [pair for pair in whole.pairs if zlib.crc32(pair.good.encode()) % 10 == 0]
    assert 40 < len(aside) < 120 and whole.part(True).pairs == aside
    assert whole.part().pairs == [pair for pair in whole.pairs if pair not in aside]
    drawn = whole.part().drawn(5)
    assert len(drawn.pairs) == 40 and set(drawn.pairs).isdisjoint(aside)
    assert (drawn.split, sum(drawn.sizes.values())) == ("test", 800 - len(aside))


def test_a_key_follows_the_pairs():
    whole = pair_sets.grammar_pairs(10)
    edited = replace(whole, pairs=[replace(whole.pairs[0], bad="No."), *whole.pairs[1:]])
    keys = [str(Key(one)) for one in (whole, pair_sets.grammar_pairs(10), edited, whole.drawn(5))]
    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_a_benchmark_that_is_not_there_is_left_out_with_a_word(monkeypatch, capsys):
    monkeypatch.delenv("DYADLIB_DATA", raising=False)
    monkeypatch.setattr(pair_sets, "blimp", lambda: pair_sets.grammar_pairs(20))
    assert len(pair_settings.chosen_benchmarks("cpu", False, {ZORRO: None})) == 1
    assert "Left out: Zorro" in capsys.readouterr().out


def test_a_landmark_out_of_reach_stops_a_run_unless_it_may_go_without(tmp_path, capsys):
    missing = str(tmp_path / "nowhere")
    assert pair_settings.chosen_landmark(missing, may_go_without=True) == {}
    assert "without the landmark" in capsys.readouterr().out
    with pytest.raises(ParameterError, match=r"landmark.*nowhere"):
        pair_settings.chosen_landmark(missing, may_go_without=False)
