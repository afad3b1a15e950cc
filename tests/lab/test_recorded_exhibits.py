"""The committed tables and figures follow from the committed results.

nbval runs every recorded cell and compares its text, which holds each table in full and a hash
of each figure's data. These tests see that no such cell escapes it, and tie figures/ to that text.
"""

import re
import runpy
from pathlib import Path

import nbformat
import numpy as np
import pytest
from matplotlib import pyplot, rc_context
from PIL import Image

from dyadlib.lab.figure_digest import figure_digest

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
REDRAW = "run scripts/redraw.py"


def code_cells(path):
    return [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]


def is_recorded(cell):
    return "recorded" in cell.metadata.get("tags", ())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_nbval_checks_every_cell_that_draws_the_recorded_study(path):
    for cell in code_cells(path):
        if re.search(r"\brecorded\w*\(|\.recorded|_recorded", cell.source):
            assert is_recorded(cell), f"this cell needs the tag `recorded`:\n{cell.source}"
        if is_recorded(cell):
            # nbval passes over a cell that has no count, or that asks to be passed over.
            assert "nbval-check-output" in cell.metadata.tags and cell.execution_count, REDRAW
            assert not re.search("nbval.(ignore|skip)", f"{cell.metadata} {cell.source}", re.I)


def test_the_committed_figures_are_those_of_the_recorded_cells():
    stamps = {
        found[1]: found[0]
        for path in NOTEBOOKS
        for cell in filter(is_recorded, code_cells(path))
        for output in cell.outputs
        if (
            found := re.search(
                r"(\S+) shows data \w+$", output.get("data", {}).get("text/plain", "")
            )
        )
    }
    files = {path.name for path in ROOT.glob("figures/*.p[nd][gf]")}
    assert files and files == {name + end for name in stamps for end in (".png", ".pdf")}, REDRAW
    for name, stamp in stamps.items():
        with Image.open(ROOT / "figures" / f"{name}.png") as image:
            assert image.info["Comment"] == stamp, REDRAW
        assert stamp.encode() in (ROOT / "figures" / f"{name}.pdf").read_bytes(), REDRAW


@pytest.mark.parametrize(
    "draw",
    [
        lambda axes, value: axes.plot([0, 1], [np.nan, value]),
        lambda axes, value: axes.bar(["a"], [value]),
        lambda axes, value: axes.scatter([0], [value]),
        lambda axes, value: axes.hlines([0], [0], [value]),
        lambda axes, value: axes.fill_between([0, 1], 0, value),
        lambda axes, value: axes.imshow([[0, value]]),
        lambda axes, value: axes.set_yticks([0], [f"{value:.2f}"]),
    ],
)
def test_a_digest_follows_the_data_but_not_its_last_bit_or_the_font(draw):
    def digest(value, **style):
        with rc_context(style):
            figure, axes = pyplot.subplots()
            draw(axes, value)
            pyplot.close(figure)
            return figure_digest(figure)

    elsewhere = digest(np.nextafter(54.5, 0), **{"font.family": "serif", "font.size": 30})
    assert elsewhere == digest(54.5) != digest(54.52)


@pytest.fixture
def write(tmp_path):
    def write(name, *cells):
        made = [nbformat.v4.new_code_cell(text, metadata={"tags": tags}) for text, *tags in cells]
        nbformat.write(nbformat.v4.new_notebook(cells=made), tmp_path / "notebooks" / name)
        return tmp_path / "notebooks" / name

    (tmp_path / "notebooks").mkdir()
    return write


@pytest.fixture
def redraw():
    return runpy.run_path(str(ROOT / "scripts/redraw.py"))["redraw"]


def test_redraw_keeps_printed_text_beside_its_own_exhibit(tmp_path, write, redraw):
    source = "print('a', flush=True); print('b'); display(1); print('c')"
    path = write("01_mixed.ipynb", (source, "recorded"))
    assert redraw(root=tmp_path) == []
    (cell,) = code_cells(path)
    assert [output.get("text") for output in cell.outputs] == ["a\nb\n", None, "c\n"]


def test_redraw_runs_the_recorded_cells_alone_and_leaves_a_failing_notebook(
    tmp_path, write, redraw
):
    draw = """import os, pathlib
(folder := pathlib.Path(os.environ["DYADLIB_OUT"], "figures")).mkdir()
(folder / "new.png").write_text("drawn")"""
    good = write(
        "01_good.ipynb",
        ("size = 3", "parameters"),
        ("raise SystemError",),
        (f"{draw}\nprint(size)", "recorded"),
    )
    bad = write("02_bad.ipynb", ("print(1)", "recorded"), ("print(size)", "recorded"))
    before = bad.read_bytes()
    assert redraw(root=tmp_path) == [bad.name] and bad.read_bytes() == before
    assert [output.text for cell in code_cells(good) for output in cell.outputs] == ["3\n"]
    assert (tmp_path / "figures" / "new.png").read_text() == "drawn"
    with pytest.raises(SystemExit, match="choose from good, bad"):
        redraw(["god"], tmp_path)
