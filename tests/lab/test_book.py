"""The committed notebooks read as one book: linked in order, and with nothing stray in them."""

import re
import runpy
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook, new_output

ROOT = Path(__file__).parents[2]
BOOK = {path: nbformat.read(path, 4) for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
CONTROLS = "application/vnd.jupyter.widget-view+json"
MOST_LINES = 45
STRAY = re.compile(
    r"(?<![\w.<>/])/(home|Users|root|tmp|work|var|opt|mnt|usr|private|content)/|\b[A-Z]:\\"
    r"|site-packages|Warning\b|Traceback| at 0x[0-9a-f]+|\x1b\["
)

each_notebook = pytest.mark.parametrize("path", BOOK, ids=lambda path: path.stem)


def cells(path, kind):
    return [cell for cell in BOOK[path].cells if cell.cell_type == kind]


def strays(output):
    data = output.get("data", {})
    if output.output_type == "error" or output.get("name") == "stderr" or CONTROLS in data:
        return [output]
    texts = [output.get("text", ""), *(data[form] for form in data if form.startswith("text/"))]
    return [line for text in texts for line in text.splitlines() if STRAY.search(line)]


@each_notebook
def test_outputs_hold_no_warning_error_or_machine_path(path):
    outputs = [output for cell in cells(path, "code") for output in cell.outputs]
    assert outputs and not [stray for output in outputs for stray in strays(output)]
    assert BOOK[path].metadata.keys() == {"kernelspec", "language_info"}
    assert BOOK[path].metadata.kernelspec.name == "python3"


@pytest.mark.parametrize(
    "output",
    [
        new_output("stream", name="stderr", text="anything"),
        new_output("stream", text="saved to /home/me/runs"),
        new_output("stream", text="saved to C:\\runs"),
        new_output("display_data", {"text/html": "<td>UserWarning: old</td>"}),
        new_output("execute_result", {"text/plain": "<Explorer at 0x7f3a>"}),
    ],
)
def test_strays_are_noticed(output):
    assert strays(output)


@each_notebook
def test_cells_are_short_and_figures_go_through_the_run(path):
    for cell in cells(path, "code"):
        assert len(cell.source.splitlines()) <= MOST_LINES, cell.source
        # `Run.figure` saves both PNG and PDF.
        assert not re.search(r"savefig|plt\.show", cell.source)


@each_notebook
def test_links_lead_somewhere(path):
    text = "\n".join(cell.source for cell in cells(path, "markdown"))
    for target, _, anchor in (x.partition("#") for x in re.findall(r"\]\((?!http)(\S+?)\)", text)):
        assert (path.parent / target).is_file(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", (path.parent / target).read_text("utf-8"), re.M)
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_each_links_to_its_neighbours_and_the_first_to_all():
    for before, after in pairwise(BOOK):
        assert re.search(rf"Next: \[[^]]+\]\({after.name}\)", BOOK[before].cells[-1].source)
        assert re.search(rf"Previous: \[[^]]+\]\({before.name}\)", BOOK[after].cells[-1].source)
    first, *rest = BOOK
    guide = "".join(cell.source for cell in cells(first, "markdown"))
    assert all(f"({path.name})" in guide for path in rest)


def test_kept_outputs_lose_controls_and_progress_but_not_a_widgets_picture(tmp_path):
    keep = runpy.run_path(str(ROOT / "scripts/keep_outputs.py"))["keep_outputs"]
    keep.__globals__["TRACKED"] = tmp_path
    forms = [
        {"text/plain": "Scoring: 1,200 steps"},
        {CONTROLS: {"model_id": "a"}, "text/plain": "a caption", "image/png": "AAAA"},
    ]
    ran = new_code_cell("widget()", outputs=[new_output("display_data", each) for each in forms])
    printed = ("ran     a: b (1 s)\n", "3 words\nreused  a: c\n")
    ran.outputs += [new_output("stream", text=text) for text in printed]
    (tmp_path / "run").mkdir()
    nbformat.write(new_notebook(cells=[new_code_cell("widget()")]), tmp_path / "a.ipynb")

    def keep_run(preset="quick", samples=(), **parameters):
        metadata = {
            "papermill": {"exception": None, "end_time": "noon", "parameters": parameters},
            "dyadlib": {"preset": preset, "samples": list(samples)},
        }
        nbformat.write(new_notebook(cells=[ran], metadata=metadata), tmp_path / "run" / "a.ipynb")
        keep(tmp_path / "run" / "a.ipynb")

    for lesser in ({"preset": "smoke"}, {"samples": ["toy"]}, {"seeds": 1}):
        with pytest.raises(SystemExit, match="at quick, on real data"):
            keep_run(**lesser)
    assert not nbformat.read(tmp_path / "a.ipynb", 4).cells[0].outputs
    keep_run()
    (cell,) = nbformat.read(tmp_path / "a.ipynb", 4).cells
    picture, text = cell.outputs
    assert picture.data == {"text/plain": "a caption", "image/png": "AAAA"}
    assert text.text == "3 words\n"
