"""Redraw the recorded study's tables and figures, after a change to data/ or to their code.

Usage: python scripts/redraw.py [NAME ...]        NAME: verdict, 05_blimp, ...; default: all

Only the cells tagged `recorded` run, after the parameters and `Run.start`. Their outputs go into
the tracked notebooks, and their figures into figures/.
"""

import copy
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbformat import NotebookNode

from dyadlib.lab.files import write_atomically
from dyadlib.lab.kernel import kernel_manager_class

ROOT = Path(__file__).resolve().parents[1]
RECORDED = "recorded"
CHECKED = "nbval-check-output"  # has nbval compare the cell's output with the committed one


def tags(cell: NotebookNode) -> list[str]:
    return cell.metadata.get("tags", [])


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def choose(names: Sequence[str], folder: Path) -> list[Path]:
    spellings = {
        path: {path.stem[3:], path.stem, path.name}
        for path in sorted(folder.glob("[0-9][0-9]_*.ipynb"))
        if any(RECORDED in tags(cell) for cell in nbformat.read(path, as_version=4).cells)
    }
    if unknown := set(names).difference(*spellings.values()):
        sys.exit(
            f"no notebook called {', '.join(sorted(unknown))} has a cell tagged `{RECORDED}`: "
            f"choose from {', '.join(path.stem[3:] for path in spellings)}"
        )
    return [path for path in spellings if not names or spellings[path] & set(names)]


def run_cell(client: NotebookClient, source: str) -> list[NotebookNode]:
    cell = nbformat.v4.new_code_cell(source)
    client.nb.cells = [cell]
    client.execute_cell(cell, 0)
    # The kernel cuts text wherever it flushes. nbclient's own merging would move it past figures.
    outputs: list[NotebookNode] = []
    for output in cell.outputs:
        if output.get("name") == "stderr":
            raise CellExecutionError(f"{source}\nwrote to stderr:\n{output.text}", "stderr", "")
        if outputs and output.output_type == outputs[-1].output_type == "stream":
            outputs[-1].text += output.text
        else:
            outputs.append(output)
    return outputs


def redraw_notebook(client: NotebookClient, path: Path) -> None:
    """Write the notebook only once all its recorded cells have run."""
    notebook = nbformat.read(path, as_version=4)
    before = copy.deepcopy(notebook)
    run_cell(client, "%reset -f")  # so that no notebook leans on another's names
    for count, cell in enumerate(code_cells(notebook), 1):
        if RECORDED in tags(cell):
            cell.outputs = run_cell(client, cell.source)
            cell.metadata.tags = list(dict.fromkeys([*tags(cell), CHECKED]))
            for numbered in (cell, *cell.outputs):
                if "execution_count" in numbered:
                    numbered.execution_count = count
        elif "parameters" in tags(cell) or "Run.start(" in cell.source:
            run_cell(client, cell.source)
    if notebook != before:
        write_atomically(path, (nbformat.writes(notebook) + "\n").encode())


def redraw(names: Sequence[str] = (), root: Path = ROOT) -> list[str]:
    """Return the notebooks that failed. They and their figures stay as they were."""
    paths = choose(names, root / "notebooks")
    failed, drawn = [], set()
    with tempfile.TemporaryDirectory() as out:
        client = NotebookClient(
            nbformat.v4.new_notebook(),
            kernel_name="python3",
            kernel_manager_class=kernel_manager_class(
                {"DYADLIB_PRESET": "smoke", "DYADLIB_OUT": out}
            ),
            record_timing=False,
            startup_timeout=180,
        )
        with client.setup_kernel():  # one for all, since the imports take longest
            for path in paths:
                shutil.rmtree(Path(out, "figures"), ignore_errors=True)
                try:
                    redraw_notebook(client, path)
                except CellExecutionError as error:
                    print(f"{path.name} failed:\n{error}", file=sys.stderr)
                    failed.append(path.name)
                    continue
                for figure in Path(out).glob("figures/*"):
                    write_atomically(root / "figures" / figure.name, figure.read_bytes())
                    drawn.add(figure.name)
                print(f"redrew {path.name}")
    if not names and not failed:
        for figure in sorted(root.glob("figures/*")):
            if figure.suffix in (".png", ".pdf") and figure.name not in drawn:
                figure.unlink()
                print(f"removed {figure.name}, which no notebook draws")
    return failed


if __name__ == "__main__":
    if any(name.startswith("-") for name in sys.argv[1:]):
        sys.exit(__doc__)
    sys.exit(1 if redraw(sys.argv[1:]) else 0)
