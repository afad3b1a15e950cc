"""What it takes to run each notebook at `quick`, from the measurement that ships in data/."""

import pandas as pd

from dyadlib.lab.files import bundled
from dyadlib.lab.quick_costs import quick_costs

_NOT_MEASURED = "not measured"


def table() -> tuple[pd.DataFrame, str]:
    """A row for each notebook and one for all of them, with the table's title."""
    costs = quick_costs()
    measured = costs.notebooks if costs else {}
    names = [path.stem for path in sorted(bundled("notebooks").glob("[0-9][0-9]_*.ipynb"))]
    rows = []
    for label, members in [*((name, [name]) for name in names), ("all, in order", names)]:
        if all(name in measured for name in members):
            found = [measured[name] for name in members]
            seconds, peak = sum(x.seconds for x in found), max(x.peak_bytes for x in found)
            label += " [SAMPLE]" * any(x.used_samples for x in found)
            rows.append(
                [label, "{}:{:02}".format(*divmod(round(seconds), 60)), f"{peak / 2**30:.1f}"]
            )
        else:
            rows.append([label, _NOT_MEASURED, _NOT_MEASURED])
    title = "Time and peak memory at quick"
    if costs:
        title += ", measured in one run on {cores} cores of {cpu}".format(**costs.hardware)
    return pd.DataFrame(rows, columns=["notebook", "time (min:s)", "peak memory (GiB)"]), title
