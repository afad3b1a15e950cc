"""Making a reader's own words legible in a figure: in any script, and never as mathematics."""

from collections.abc import Set
from functools import cache

from anyascii import anyascii
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


def make_legible(figure: Figure) -> None:
    """Letters that the font lacks take an installed font that has them, or else Latin letters."""
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        labels = [label.get_text() for label in axis.get_ticklabels()]
        if labels != (spelt := list(map(_spelt, labels))):  # their formatter would undo an edit
            axis.set_ticks(axis.get_ticklocs(), spelt)
    for text in figure.findobj(Text):
        text.set_text(words := _spelt(text.get_text()))
        if others := {_family_with(letter) for letter in _lacking(words)}:
            text.set_fontfamily([*text.get_fontfamily(), *sorted(filter(None, others))])
            text.set_fontweight("normal")  # its bold face may have fewer letters
        if "$" in words and not words.startswith(r"$\mathdefault{"):  # a logarithmic axis's own
            text.set_parse_math(False)


def _spelt(words: str) -> str:
    lacking = _lacking(words)
    return "".join(anyascii(x) if x in lacking and not _family_with(x) else x for x in words)


def _lacking(words: str) -> set[str]:
    usual = _letters(font_manager.findfont(font_manager.FontProperties()))
    return {letter for letter in words if not letter.isascii() and ord(letter) not in usual}


@cache
def _family_with(letter: str) -> str | None:
    # "Last Resort" has a box for every letter.
    fonts = (x for x in font_manager.fontManager.ttflist if "Resort" not in x.name)
    upright = (x for x in fonts if x.style == "normal" and x.weight == 400)
    return next((font.name for font in upright if ord(letter) in _letters(font.fname)), None)


@cache
def _letters(file: str) -> Set[int]:
    try:
        return FT2Font(file).get_charmap().keys()
    except OSError:  # matplotlib's list of fonts outlives their files
        return set()
