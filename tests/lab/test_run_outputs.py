import csv
import html
import io
import re
import warnings

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from matplotlib import font_manager, pyplot
from matplotlib.figure import Figure
from PIL import Image

from dyadlib.lab import lettering, tables
from dyadlib.lab.data import DataSource
from dyadlib.lab.files import bundled
from dyadlib.lab.presets import resolve_preset
from dyadlib.lab.published import published
from dyadlib.lab.run import Run

REAL = DataSource("MNIST", {"test": 1}, "a")
SAMPLE = DataSource("a few digits", {"test": 1}, "b", is_sample=True)


@pytest.fixture
def run(tmp_path):
    return Run.start("02_toy", "smoke", tmp_path)


def saved_rows(run, name):
    with (run.out / "tables" / f"{name}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def test_arguments_come_before_variables_and_variables_before_defaults(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("DYADLIB_PRESET", "DYADLIB_OUT", "DYADLIB_DATA"):
        monkeypatch.delenv(name, raising=False)

    def started(*given):
        run = Run.start("mine", *given)
        return run.preset, run.out

    assert started() == ("quick", tmp_path / "runs" / "quick")
    monkeypatch.setenv("DYADLIB_PRESET", "cpu")
    monkeypatch.setenv("DYADLIB_OUT", "there")
    assert started() == ("cpu", tmp_path / "there")
    assert started("smoke", "here") == ("smoke", tmp_path / "here")


def test_a_wrong_preset_says_where_it_came_from(monkeypatch):
    monkeypatch.setenv("DYADLIB_PRESET", "fast")
    with pytest.raises(ValueError, match="'fast' in DYADLIB_PRESET: choose from smoke"):
        resolve_preset()


@pytest.mark.parametrize("source", [REAL, SAMPLE], ids=["real", "sample"])
def test_tables_and_figures_say_when_they_come_from_a_sample(run, capsys, source):
    run.job("toy")(lambda data: {"accuracy": 98.5})([REAL, source])
    run.table("scores", pd.DataFrame({"accuracy": [98.5]}), "Scores")
    run.figure("curve", pyplot.subplots()[0], "Curve")
    mark = " [SAMPLE: a few digits]" if source.is_sample else ""
    assert f"Scores{mark}\n" in capsys.readouterr().out
    assert ("SAMPLE: a few digits" in saved_rows(run, "scores")[1]) == source.is_sample
    with Image.open(run.out / "figures" / "curve.png") as image:
        assert image.info["Title"] == f"Curve{mark}"
    assert (run.out / "figures" / "curve.pdf").read_bytes().startswith(b"%PDF")


def test_a_reused_folder_shows_no_earlier_exhibit_as_current(run):
    frame, other = pd.DataFrame({"a": [1]}), Run.start("03_other", "smoke", run.out)
    run.table("any_name", frame, "A")
    run.figure("curve", pyplot.subplots()[0], "B")
    other.table("other_scores", frame, "C")
    (run.out / "tables" / "toy_unlisted.csv").touch()
    Run.start("02_toy", "smoke", run.out)
    assert {path.stem for path in run.out.glob("[tf]*/*.*")} == {"other_scores"}
    set_aside = {path.stem for path in run.out.glob("*/earlier/*")}
    assert set_aside == {"any_name", "curve", "toy_unlisted"}


def test_a_named_index_and_stacked_headings_become_plain_columns(run):
    frame = pd.DataFrame({"arm": ["a", "a"], "loss": [1, 3]}).groupby("arm").agg(["min", "max"])
    run.table("losses", frame, "Losses")
    assert saved_rows(run, "losses") == [["arm", "loss min", "loss max"], ["a", "1", "3"]]


def test_text_stays_text_and_numbers_stay_numbers(run):
    frame = pd.DataFrame({"=name": ["=1+1", 'a,"b"\rc', "<b>é</b>"], "gap": [-0.5, 1.0, None]})
    run.table("text", frame, "Text")
    assert saved_rows(run, "text") == [
        ["'=name", "gap"],
        ["'=1+1", "-0.5"],
        ['a,"b"\rc', "1.0"],
        ["<b>é</b>", ""],
    ]
    page = tables.to_html(frame, "<i>")
    assert "&lt;b&gt;é" in page and "<i>" not in page


def test_markdown_shows_text_as_typed(run):
    texts = ["a|b", r"c\|d", "*e* _f_ g_h", "<b>&amp;", "[i](j) `k` ~~l~~", "two\nlines"]
    run.table("text", pd.DataFrame({"<i>": texts}), "A *title*")
    page = MarkdownIt("js-default", {"html": True}).render((run.out / "tables/text.md").read_text())
    shown = re.findall(r"<(?:strong|th|td)\b[^>]*>([^<]*)</", page)
    assert list(map(html.unescape, shown)) == ["A *title*", "<i>", *texts[:-1], "two lines"]


def test_latex_has_no_command_from_the_text_and_aligns_numbers(run):
    frame = pd.DataFrame(
        {"a_b": [r"\input{x} & 5%", "[$1] --~"], "gap": [-0.25, 1], "n": [3, None]}
    )
    run.table("text", frame, "#1", [SAMPLE.name])
    lines = (run.out / "tables/text.tex").read_text().splitlines()
    assert lines[2:4] == [r"\caption{\#1 {[}SAMPLE: a few digits{]}}", r"\begin{tabular}{lrr}"]
    assert [line for line in lines if " & " in line] == [
        r"a\_b & gap & n \\",
        r"\textbackslash{}input\{x\} \& 5\% & $-$0.25 & 3 \\",
        r"{[}\$1{]} -{}-\textasciitilde{} & 1.00 &  \\",
    ]


def test_a_table_cannot_be_saved_outside_its_folder(run):
    with pytest.raises(ValueError, match="plain file name"):
        run.table("../scores", pd.DataFrame({"a": [1]}), "Scores")


def test_unverified_figures_come_only_when_asked_for():
    assert published("dyad_quality").query("benchmark == 'MNIST'").empty
    assert len(published("dyad_quality", unverified=True).query("benchmark == 'MNIST'")) == 2
    with pytest.raises(ValueError, match="choose from blimp_gpt2"):
        published("blimp")


@pytest.mark.parametrize(
    "name", sorted(path.stem for path in (bundled("data") / "published").glob("*.csv"))
)
def test_every_published_row_has_a_status_and_a_source(name):
    table = published(name, unverified=True)
    assert set(table["status"]) <= {"reported", "derived", "unverified"}
    assert table["source"].notna().all()


@pytest.mark.parametrize("has_font", [True, False])
def test_letters_that_the_font_lacks_take_another_font_or_latin_letters(monkeypatch, has_font):
    # Of matplotlib's own fonts, STIX has this hiragana letter, and none has the Chinese ones.
    own = [x for x in font_manager.fontManager.ttflist if "mpl-data" in x.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    lettering._family_with.cache_clear()
    name, shown = ("の model", "の model") if has_font else ("中文 model", "ZhongWen model")
    figure = Figure()
    axes = figure.subplots()
    axes.barh([name], [1], label=name)
    legend, title = axes.legend(), figure.suptitle(name)
    lettering.make_legible(figure)
    with warnings.catch_warnings(action="error"):  # matplotlib warns of each box that it draws
        figure.savefig(io.BytesIO(), format="png")
    assert {x.get_text() for x in (title, *legend.texts, *axes.get_yticklabels())} == {shown}
