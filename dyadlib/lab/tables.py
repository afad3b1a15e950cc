"""Tables as CSV, HTML, Markdown and LaTeX, in which text stays text."""

import html
import re
from collections.abc import Callable
from numbers import Real
from typing import Any

import pandas as pd

_FORMULA_STARTS = ("=", "+", "-", "@")
# An underscore between two letters or digits starts no emphasis.
_MARKDOWN_SIGNS = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX_SIGNS = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # or they would be options of the row's end above
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "`": r"\textasciigrave{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "−": "$-$",
        "≥": r"$\geq$",
        "≤": r"$\leq$",
        "↔": r"$\leftrightarrow$",
        "√": r"$\surd$",
    }
)
_MOST_DECIMALS = 6


def flatten(frame: pd.DataFrame) -> pd.DataFrame:
    """Give a frame one header row, and turn an index that means something into columns."""
    flat = frame.copy()
    flat.columns = pd.Index(
        " ".join(map(str, name)).strip() if isinstance(name, tuple) else str(name)
        for name in frame.columns
    )
    only_row_numbers = frame.index.name is None and pd.api.types.is_integer_dtype(frame.index)
    return flat.reset_index(drop=only_row_numbers, allow_duplicates=True)


def to_csv(frame: pd.DataFrame) -> str:
    """Write CSV in which no cell or heading is a formula to a spreadsheet."""
    safe = frame.astype(object).map(_defuse).rename(columns=_defuse)
    # With both characters in the terminator, the writer quotes a cell that holds either.
    return safe.to_csv(index=False, lineterminator="\r\n")


def to_html(frame: pd.DataFrame, title: str) -> str:
    """Write HTML in which neither markup nor a pair of dollar signs is interpreted."""
    table = frame.to_html(index=False, escape=True, na_rep="", border=0)
    heading = f"<p><strong>{html.escape(title)}</strong></p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{table}</div>'


def to_markdown(frame: pd.DataFrame, title: str) -> str:
    """Write a GitHub table under its title, with no markup from either."""
    header, *body = _printed(frame, _as_markdown, minus="-")
    rule = ["--:" if is_number else ":--" for is_number in _number_columns(frame)]
    rows = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *body))
    return f"**{_as_markdown(title)}**\n\n{rows}"


def to_latex(frame: pd.DataFrame, title: str) -> str:
    """Write a `table` for the booktabs package, with no command from its cells or its title."""
    header, *body = (" & ".join(row) + r" \\" for row in _printed(frame, _as_latex, minus="$-$"))
    alignment = "".join("r" if is_number else "l" for is_number in _number_columns(frame))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_as_latex(title)}}}",
        rf"\begin{{tabular}}{{{alignment}}}",
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _as_markdown(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\g<0>", _one_line(text))


def _as_latex(text: str) -> str:
    return re.sub("-(?=-)", "-{}", _one_line(text).translate(_LATEX_SIGNS))  # "--" is a dash


def _one_line(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f]+", " ", text).strip()


def _is_number(cell: Any) -> bool:
    return isinstance(cell, Real) and not isinstance(cell, bool)


def _number_columns(frame: pd.DataFrame) -> list[bool]:
    return [all(map(_is_number, column.dropna())) for _, column in frame.items()]


def _printed(frame: pd.DataFrame, escape: Callable[[str], str], minus: str) -> list[list[str]]:
    """The header and then each row. A column's floats get the decimals that the longest needs."""
    columns = []
    for name, column in frame.items():
        floats = (f"{cell:.{_MOST_DECIMALS}f}" for cell in column if isinstance(cell, float))
        decimals = max((len(text.partition(".")[2].rstrip("0")) for text in floats), default=0)
        cells = [escape(str(name))]
        for cell, is_missing in zip(column, column.isna(), strict=True):
            if is_missing:
                cells.append("")
            elif _is_number(cell):
                cells.append(_number(cell, decimals).replace("-", minus))
            else:
                cells.append(escape(str(cell)))
        columns.append(cells)
    return [list(row) for row in zip(*columns, strict=True)]


def _number(cell: Any, decimals: int) -> str:
    if not isinstance(cell, float):
        return str(cell)
    return f"{cell:.3g}" if 0 < abs(cell) < 10**-_MOST_DECIMALS else f"{cell:.{decimals}f}"


def _defuse(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell
