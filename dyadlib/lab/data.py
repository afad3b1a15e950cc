"""Where data comes from: a local folder, the Hugging Face Hub, or an embedded sample."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from dyadlib.lab import hub
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.presets import resolve_preset

T = TypeVar("T")

REAL_DATA_ADVICE = (
    "For real data, run where the Hugging Face Hub serves datasets, or set DYADLIB_DATA to a "
    "folder that holds a copy of each under its Hub id, such as FOLDER/ylecun/mnist."
)

# A DYADLIB_DATA that holds none of these is a mistake, and not a partial copy.
_KNOWN_DATA = (
    "ylecun/mnist",
    "nilq/babylm-10M",
    "nilq/babylm-100M",
    "nyu-mll/blimp",
    "babylm-2023-blimp",
    "babylm-2024-supplement",
    "zorro",
    "open-english-10M",
    "Salesforce/wikitext",
    "nyu-mll/glue",
    "aps/super_glue",
    "allenai/ai2_arc",
    "Rowan/hellaswag",
    "truthfulqa/truthful_qa",
    "cais/mmlu",
)


class DataUnavailable(OSError):
    """Real data is out of reach. Only this error lets `quick` fall back to a sample."""


@dataclass(frozen=True)
class DataSource:
    """What a result was computed from."""

    name: str
    rows: dict[str, int]  # by split
    fingerprint: str  # of the content, so that it is the same on every machine
    is_sample: bool = False  # a stand-in for the real data


def fingerprint(*parts: Any) -> str:
    """Hash content: bytes, arrays, CPU tensors, or anything that JSON can hold."""
    digest = hashlib.sha256()
    for part in parts:
        if hasattr(part, "numpy"):
            part = part.numpy()
        if isinstance(part, bytes):
            kind, content = "bytes", part
        elif hasattr(part, "tobytes") and not part.dtype.hasobject:
            kind, content = f"{part.dtype}{part.shape}", part.tobytes()
        else:
            kind, content = "json", json.dumps(part, sort_keys=True, default=_as_list).encode()
        digest.update(f"{kind}:{len(content)}:".encode())
        digest.update(content)
    return digest.hexdigest()[:16]


def _as_list(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else list(value)


def data_root(*also_known: str) -> Path | None:
    """Return the folder that DYADLIB_DATA names, or None if it is unset. A wrong one raises."""
    setting = os.environ.get("DYADLIB_DATA")
    if not setting:
        return None
    root = Path(setting).expanduser().resolve()
    if not root.is_dir():
        problem = "is not a folder"
    elif not set("[*?").isdisjoint(str(root)):
        problem = "has [, * or ? in its path, which the datasets library takes for a pattern"
    elif not any((root / name).is_dir() for name in (*_KNOWN_DATA, *also_known)):
        problem = f"holds none of {', '.join(_KNOWN_DATA)}"
    else:
        return root
    where = setting if setting == str(root) else f"{setting} ({root})"
    raise ValueError(f"DYADLIB_DATA={where} {problem}: correct it, or unset it to use the Hub")


def local_folder(name: str) -> Path | None:
    """Return DYADLIB_DATA/<name> if there is such a folder."""
    root = data_root(name)
    return root / name if root and (root / name).is_dir() else None


def load_dataset(hub_id: str, name: str | None = None, **kwargs: Any) -> Any:
    """Call `datasets.load_dataset` on the copy under DYADLIB_DATA, else on the Hub or its cache."""
    import datasets

    if folder := local_folder(hub_id):
        try:
            with hub.no_progress_bars():
                return datasets.load_dataset(str(folder), name, **kwargs)
        except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
            cause = error.__cause__ or error
            raise ValueError(f"cannot read {folder} (under DYADLIB_DATA): {cause}") from error

    refusal = hub.probe(hub_id, "dataset")
    if refusal is None:
        try:
            return datasets.load_dataset(hub_id, name, **kwargs)
        except hub.download_errors() as error:
            refusal = f"the download failed ({type(error).__name__})"
    try:
        with hub.cache_only():
            return datasets.load_dataset(hub_id, name, **kwargs)
    except (OSError, ValueError) as error:
        local = "DYADLIB_DATA has no copy" if data_root(hub_id) else "DYADLIB_DATA is not set"
        raise DataUnavailable(f"cannot load {hub_id}: {refusal}, and {local}") from error


def model_reachable(name: str) -> bool:
    """Say, within seconds, whether a model is in a folder, on the Hub or in the Hub's cache."""
    return Path(name).is_dir() or hub.probe(name, "model") is None or hub.model_is_cached(name)


def checked_model(model: Any) -> str:
    """The name to load, from a notebook's `model` parameter."""
    if not (isinstance(model, str | Path) and model):
        raise ParameterError(f"model must be a Hub id or a folder, not {model!r}")
    folder = Path(model).expanduser()
    name = str(folder if folder.is_dir() else model)
    if not model_reachable(name):
        raise DataUnavailable(
            f"the model {name} is no folder, and the Hub does not serve it "
            f"({hub.probe(name, 'model')}). {hub.DOWNLOAD_ADVICE}"
        )
    return name


def real_or_sample(preset: str, load_real: Callable[[], T], load_sample: Callable[[], T]) -> T:
    """Load the sample at `smoke`, and at `quick` when the real data is out of reach."""
    if resolve_preset(preset) == "smoke":
        return load_sample()
    try:
        return load_real()
    except DataUnavailable as error:
        if preset != "quick":
            raise DataUnavailable(
                f"{error}. The {preset} preset never uses a sample. {REAL_DATA_ADVICE}"
            ) from error
        print(f"Using a sample: {error}.\n{REAL_DATA_ADVICE}")
    return load_sample()
