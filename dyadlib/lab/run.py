"""A notebook's run: its preset, its output folder, and the tables and figures that it leaves."""

import base64
import io
import os
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dyadlib.lab.data import data_root
from dyadlib.lab.files import bundled, write_atomically
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.presets import PRESETS, preset_that_fits, resolve_preset
from dyadlib.models.whole_files import saving

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from dyadlib.lab.jobs import Job
    from dyadlib.lab.results import Result

OUTPUT_FOLDERS = ("notebooks", "tables", "figures", "results", "checkpoints")
_TITLE_CHARACTERS_PER_INCH = 10


@dataclass(frozen=True)
class Run:
    """Where and at what size a notebook runs."""

    preset: str
    out: Path = field(compare=False)
    notebook: str = field(default="run", compare=False)
    samples: set[str] = field(default_factory=set, compare=False)  # stand-ins that its jobs used

    @classmethod
    def start(
        cls,
        notebook: str,
        preset: str | None = None,
        out: str | Path | None = None,
        prefix: str | None = None,
    ) -> "Run":
        """Check the settings, make the output folder and set the figure style.

        The notebook's earlier tables and figures move to earlier/, so that none passes for this
        run's. Their names start with `prefix`, which for "02_mnist" is "mnist" unless given.
        """
        from dyadlib.lab.style import use_style

        preset = preset_that_fits(notebook) if preset is None else resolve_preset(preset)
        if preset != "smoke":
            data_root()  # a wrong DYADLIB_DATA fails now, and not after the first training
        run = cls(preset, output_folder(preset, out), _file_name(notebook))
        with saving(run.out):
            run.checkpoints.mkdir(parents=True, exist_ok=True)
            run._set_aside(prefix or re.sub(r"^\d+_", "", notebook))
        use_style()
        return run

    def __repr__(self) -> str:
        return f"Run(preset={self.preset!r})"  # no path, since notebooks keep their outputs

    @property
    def checkpoints(self) -> Path:
        return self.out / "checkpoints"

    def settings(self, table: Mapping[str, Any], **parameters: Any) -> dict[str, Any]:
        """This preset's row of `table`, or the next smaller one's, under the parameters given."""
        smaller = PRESETS[PRESETS.index(self.preset) :: -1]
        row = next(table[preset] for preset in smaller if preset in table)
        return dict(row) | {k: v for k, v in parameters.items() if v is not None or k not in row}

    def job(self, study: str, timed: bool = False) -> Callable[[Callable[..., Any]], "Job"]:
        """Decorate a function as a `Job`. A `timed` one is reused only on the same hardware."""
        from dyadlib.lab.jobs import Job

        return lambda function: Job(function, study, self.out, timed, self._note)

    def table(
        self, name: str, frame: "pd.DataFrame", title: str, samples: Iterable[str] | None = None
    ) -> None:
        """Save tables/<name>.csv, .md and .tex, and show it.

        The title names any sample that this run's jobs have used, and so does a column of the
        CSV. Give `samples=()` for a table of other numbers, such as recorded or published ones.
        """
        from dyadlib.lab import tables

        marks = sorted(self.samples if samples is None else set(samples))
        title, frame = _marked(title, marks), tables.flatten(frame)
        saved = frame.assign(made_from=_sample_mark(marks)) if marks else frame
        exports = {
            "csv": tables.to_csv(saved),
            "md": tables.to_markdown(frame, title),
            "tex": tables.to_latex(frame, title),
        }
        for suffix, content in exports.items():
            self._save("tables", name, suffix, content.encode())
        text = f"{title}\n{frame.to_string(index=False, na_rep='')}"
        _show({"text/plain": text, "text/html": tables.to_html(frame, title)}, marks)

    def figure(
        self, name: str, fig: "Figure", title: str, samples: Iterable[str] | None = None
    ) -> None:
        """Title a figure as `table` does, save figures/<name>.png and .pdf, and show it."""
        from matplotlib import pyplot

        from dyadlib.lab.lettering import make_legible

        marks = sorted(self.samples if samples is None else set(samples))
        title = _marked(title, marks)
        width = int(fig.get_figwidth() * _TITLE_CHARACTERS_PER_INCH)
        fig.suptitle(textwrap.fill(title, width), parse_math=False)
        make_legible(fig)
        png = _render(fig, format="png", dpi=200, metadata={"Title": title})
        fig.set_layout_engine("none")  # it is laid out now, which is half of the work
        pdf = _render(fig, format="pdf", metadata={"Title": title, "CreationDate": None})
        self._save("figures", name, "png", png)
        self._save("figures", name, "pdf", pdf)
        preview = base64.b64encode(_render(fig, format="png", dpi=100)).decode()
        pyplot.close(fig)
        _show({"text/plain": f"Figure: {title}", "image/png": preview}, marks)

    def _note(self, result: "Result") -> None:
        self.samples.update(source.name for source in result.data if source.is_sample)

    @property
    def _made(self) -> Path:
        """Lists the notebook's exhibits, since a reader's own may have any name."""
        return self.out / "results" / ".exhibits" / f"{self.notebook}.txt"

    def _save(self, folder: str, name: str, suffix: str, content: bytes) -> None:
        with saving(self._made):
            self._made.parent.mkdir(parents=True, exist_ok=True)
            with self._made.open("a", encoding="utf-8") as made:
                print(_file_name(name), file=made)
        write_atomically(self.out / folder / f"{name}.{suffix}", content)

    def _set_aside(self, prefix: str) -> None:
        made = self._made.read_text(encoding="utf-8").split() if self._made.exists() else []
        for folder in (self.out / "tables", self.out / "figures"):
            for path in list(folder.glob("*.*")):
                if path.stem in made or path.name.startswith(f"{prefix}_"):
                    (folder / "earlier").mkdir(exist_ok=True)
                    with suppress(FileNotFoundError):  # another run into this folder was first
                        path.replace(folder / "earlier" / path.name)
        self._made.unlink(missing_ok=True)


def output_folder(preset: str, out: str | Path | None = None) -> Path:
    """Return the given folder, else DYADLIB_OUT, else runs/<preset>, as an absolute path."""
    if not isinstance(out, str | Path | None):
        raise ParameterError(f"out must name a folder, not {out!r}")
    # JupyterLab starts a kernel in notebooks/, and should find what the commands have made.
    base = Path("..") if Path.cwd() == bundled("notebooks").resolve() else Path()
    folder = Path(out or os.environ.get("DYADLIB_OUT") or base / "runs" / preset).expanduser()
    if folder.exists() and not folder.is_dir():
        raise ParameterError(f"out: the output folder {folder} is a file, so choose another")
    return folder.resolve()


def _file_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"a notebook, table or figure needs a plain file name, not {name!r}")
    return name


def _sample_mark(samples: list[str]) -> str:
    return f"SAMPLE: {'; '.join(samples)}"


def _marked(title: str, samples: list[str]) -> str:
    return f"{title} [{_sample_mark(samples)}]" if samples else title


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
