from dyadlib.lab.forecast.work import Notebook
from dyadlib.studies.circuits.forecast import forecast


def test_the_forecast_counts_training_only_where_a_version_needs_it(tmp_path):
    def steps(**parameters):
        notebook = Notebook("circuits", "cpu", {"threshold": 0.8, **parameters}, tmp_path)
        forecast(notebook)
        return notebook.steps

    assert len(steps()) == 2 * 2 + 2 * 5 + 2 * 3
    few, many = (steps(versions="original", tasks="IOI", prompts=n) for n in (100, 1000))
    assert len(few) == 1 and 9 < many[0].work.flops / few[0].work.flops < 10
