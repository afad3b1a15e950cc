"""What a conversion to DYAD is fitted on, and what it is then tested on."""

from dataclasses import replace

import pytest

from dyadlib.lab.circuit_curves import unpack
from dyadlib.lab.run import Run
from dyadlib.studies import circuits
from dyadlib.studies.circuits import versions
from dyadlib.studies.circuits.prompts import encoder


@pytest.fixture
def convert_and_study(tmp_path, monkeypatch):
    def study(version, **changes):
        fitted, real = [], versions.convert

        def convert(model, calibration):
            fitted.extend(tuple(row) for x in calibration for row in x["input_ids"].tolist())
            return real(model, calibration=calibration)

        monkeypatch.setattr(versions, "convert", convert)
        run = Run("smoke", tmp_path)
        settings = replace(circuits.choose_settings("smoke", versions=version), **changes)
        (family,) = circuits.load_families(settings)
        (result,) = circuits.study(run, settings, family)
        encode = encoder(next(family.versions(run, None)).load()[1])
        (task,) = family.tasks
        return result, fitted, list(map(encode, task.scored)), list(map(encode, task.ranking))

    return study


def test_text_alone_leaves_every_prompt_as_a_test(convert_and_study):
    result, fitted, scored, ranking = convert_and_study("DYAD")
    assert not {each.clean for each in scored + ranking} & set(fitted)
    assert unpack(result.numbers["metrics"]).shape[1] == len(scored + ranking)


def test_prompts_that_are_fitted_are_neither_scored_nor_counted_for_accuracy(convert_and_study):
    result, fitted, scored, ranking = convert_and_study("DYAD+tasks", calibration_blocks=8)
    assert result.settings["version"] == "DYAD+tasks"
    assert {row for each in ranking for row in (each.clean, each.corrupted)} <= set(fitted)
    assert not {each.clean for each in scored} & set(fitted)
    assert unpack(result.numbers["metrics"]).shape[1] == len(scored)


def test_many_prompts_leave_half_of_the_calibration_to_text(convert_and_study):
    result, fitted, *_ = convert_and_study("DYAD+tasks", calibration_blocks=8, ranking_prompts=40)
    assert result.data[1].rows["fit"] == 4 and 7 * 16 < sum(map(len, fitted)) <= 8 * 16
