"""Each notebook's time and peak memory in one run at `quick`, kept in data/quick_costs.json."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dyadlib.lab.files import bundled, write_atomically

FORMAT = 1
FILE_NAME = "quick_costs.json"


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int  # resident, of the kernel and its children
    used_samples: bool


@dataclass(frozen=True)
class QuickCosts:
    hardware: dict[str, Any]
    libraries: dict[str, str]
    notebooks: dict[str, Cost]  # by names such as "05_blimp"

    def write(self, path: Path) -> None:
        text = json.dumps({"format": FORMAT, **asdict(self)}, indent=1)
        write_atomically(path, f"{text}\n".encode())


def quick_costs() -> QuickCosts | None:
    """Return the costs that ship with the project, or None if none are recorded."""
    path = bundled("data") / FILE_NAME
    if not path.exists():
        return None
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise ValueError(f"format {fields['format']}, not {FORMAT}")
        notebooks = {name: Cost(**cost) for name, cost in fields["notebooks"].items()}
        return QuickCosts(fields["hardware"], fields["libraries"], notebooks)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"cannot read {path} ({error!r}): install dyadlib again") from error
