"""A notebook's run: its preset, its output folder, and the tables and figures that it leaves."""

import base64
import io
import os
import re
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dyadlib.lab.data import DataSource, data_root
from dyadlib.lab.files import bundled, write_atomically
from dyadlib.lab.presets import resolve_preset
from dyadlib.lab.results import ResultStore
from dyadlib.models.whole_files import saving

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

OUTPUT_FOLDERS = ("notebooks", "tables", "figures", "results", "checkpoints")
_TITLE_CHARACTERS_PER_INCH = 10


@dataclass(frozen=True)
class Run:
    """Where and at what size a notebook runs."""

    preset: str
    out: Path

    @classmethod
    def start(cls, preset: str | None = None, out: str | Path | None = None) -> "Run":
        """Check the settings, make the output folder and set the figure style."""
        from dyadlib.lab.style import use_style

        preset = resolve_preset(preset)
        if preset != "smoke":
            data_root()  # a wrong DYADLIB_DATA fails now, and not after the first training
        run = cls(preset, output_folder(preset, out))
        with saving(run.out):
            run.checkpoints.mkdir(parents=True, exist_ok=True)
        use_style()
        return run

    def __repr__(self) -> str:
        return f"Run(preset={self.preset!r})"  # no path, since notebooks keep their outputs

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints"

    @property
    def results(self) -> ResultStore:
        return ResultStore(self.out / "results")

    def table(
        self, name: str, frame: "pd.DataFrame", title: str, sources: Iterable[DataSource] = ()
    ) -> None:
        """Save tables/<name>.csv, .md and .tex, and show it.

        A CSV has no title, so there a sample gets a column.
        """
        from dyadlib.lab import tables

        samples = _sample_names(sources)
        title, frame = _marked(title, samples), tables.flatten(frame)
        saved = frame.assign(made_from=_sample_mark(samples)) if samples else frame
        exports = {
            "csv": tables.to_csv(saved),
            "md": tables.to_markdown(frame, title),
            "tex": tables.to_latex(frame, title),
        }
        for suffix, content in exports.items():
            write_atomically(self._path("tables", name, suffix), content.encode())
        text = f"{title}\n{frame.to_string(index=False, na_rep='')}"
        _show({"text/plain": text, "text/html": tables.to_html(frame, title)}, samples)

    def figure(
        self, name: str, fig: "Figure", title: str, sources: Iterable[DataSource] = ()
    ) -> None:
        """Give a figure its title, save figures/<name>.png and .pdf, show it and close it."""
        from matplotlib import pyplot

        from dyadlib.lab.figure_digest import figure_digest

        samples = _sample_names(sources)
        title = _marked(title, samples)
        width = int(fig.get_figwidth() * _TITLE_CHARACTERS_PER_INCH)
        fig.suptitle(textwrap.fill(title, width), parse_math=False)
        _keep_dollars(fig)
        # In both files and in the notebook's text, so that a test can tell if they belong together.
        stamp = f"{name} shows data {figure_digest(fig)}"
        png = _render(fig, format="png", dpi=200, metadata={"Title": title, "Comment": stamp})
        notes = {"Title": title, "Subject": stamp, "CreationDate": None}
        pdf = _render(fig, format="pdf", metadata=notes)
        write_atomically(self._path("figures", name, "png"), png)
        write_atomically(self._path("figures", name, "pdf"), pdf)
        preview = base64.b64encode(_render(fig, format="png", dpi=100)).decode()
        pyplot.close(fig)
        _show({"text/plain": f"Figure: {title}\n{stamp}", "image/png": preview}, samples)

    def _path(self, folder: str, name: str, suffix: str) -> Path:
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise ValueError(f"a table or figure needs a plain file name, not {name!r}")
        return self.out / folder / f"{name}.{suffix}"


def output_folder(preset: str, out: str | Path | None = None) -> Path:
    """Return the given folder, else DYADLIB_OUT, else runs/<preset>, as an absolute path."""
    # JupyterLab starts a kernel in notebooks/, and should find what the commands have made.
    base = Path("..") if Path.cwd() == bundled("notebooks").resolve() else Path()
    folder = Path(out or os.environ.get("DYADLIB_OUT") or base / "runs" / preset).expanduser()
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"the output folder {folder} is a file: choose another")
    return folder.resolve()


def _sample_names(sources: Iterable[DataSource]) -> list[str]:
    return sorted({source.name for source in sources if source.is_sample})


def _sample_mark(samples: list[str]) -> str:
    return f"SAMPLE: {'; '.join(samples)}"


def _marked(title: str, samples: list[str]) -> str:
    return f"{title} [{_sample_mark(samples)}]" if samples else title


def _keep_dollars(fig: "Figure") -> None:
    """No label is read as mathematics, but for the numbers on a logarithmic axis."""
    from matplotlib.text import Text

    for text in fig.findobj(Text):
        if "$" in text.get_text() and not text.get_text().startswith(r"$\mathdefault{"):
            text.set_parse_math(False)


def _render(fig: "Figure", **options: Any) -> bytes:
    buffer = io.BytesIO()
    fig.savefig(buffer, bbox_inches="tight", **options)
    return buffer.getvalue()


def _show(forms: dict[str, str], samples: list[str]) -> None:
    from IPython.core.getipython import get_ipython
    from IPython.display import display

    if get_ipython() is None:
        print(forms["text/plain"])
    else:
        # The runner reads this metadata to learn which notebooks ran on a sample.
        display(forms, raw=True, metadata={"dyadlib": {"samples": samples}} if samples else None)
