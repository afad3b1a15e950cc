"""Copy the repository's address from pyproject.toml into each notebook's Colab cell.

On Colab a notebook is alone, so it must carry the address itself.
Usage: python scripts/stamp_address.py
"""

import json
import re
import tomllib
from pathlib import Path

import nbformat

ROOT = Path(__file__).resolve().parents[1]


def stamp(root: Path) -> list[str]:
    """Return the names of the notebooks that changed."""
    url = tomllib.loads((root / "pyproject.toml").read_text())["project"]["urls"].get("repository")
    line = f"address = {json.dumps(f'git+{url}' if url else '')}"
    changed = []
    for path in sorted((root / "notebooks").glob("[0-9][0-9]_*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        cell = next(cell for cell in notebook.cells if cell.cell_type == "code")
        source = re.sub(r'address = "[^"]*"', lambda _: line, cell.source)
        if source != cell.source:
            cell.source = source
            nbformat.write(notebook, path)
            changed.append(path.name)
    return changed


if __name__ == "__main__":
    print(f"changed {len(stamp(ROOT))} notebooks")
