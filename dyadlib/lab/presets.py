"""The five sizes at which a study runs. Each study keeps its own settings for each."""

import os
from contextlib import suppress
from pathlib import Path

from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.quick_costs import quick_costs

PRESETS = ("smoke", "quick", "cpu", "gpu", "paper")

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BESIDE_THE_KERNEL = 400 * 2**20  # left for Jupyter's server, or for `dyadlib reproduce` itself


def resolve_preset(preset: str | None = None) -> str:
    """Return the given preset, else the one in DYADLIB_PRESET, else "quick"."""
    origin = ""
    if preset is None:
        preset, origin = os.environ.get("DYADLIB_PRESET") or "quick", " in DYADLIB_PRESET"
    if preset not in PRESETS:
        raise ParameterError(f"unknown preset {preset!r}{origin}: choose from {', '.join(PRESETS)}")
    return preset


def preset_that_fits(notebook: str) -> str:
    """The preset of a notebook that was given none. Says so if memory makes that "smoke"."""
    reason = why_quick_does_not_fit(notebook)
    if reason:
        print(f'{reason} To try quick anyway, set preset = "quick".')
    return "smoke" if reason else resolve_preset()


def why_quick_does_not_fit(notebook: str) -> str | None:
    """None if it fits, if its peak or the limit is unknown, or if DYADLIB_PRESET has chosen."""
    limit = memory_limit()
    if limit is None or os.environ.get("DYADLIB_PRESET"):
        return None
    costs = quick_costs()
    cost = costs.notebooks.get(notebook) if costs else None
    if cost is None or cost.peak_bytes + _BESIDE_THE_KERNEL <= limit:
        return None
    return (
        f"{notebook} runs at smoke here, with tiny models on samples: at quick it needs about "
        f"{(cost.peak_bytes + _BESIDE_THE_KERNEL) / 2**30:.1f} GiB of memory, "
        f"and the limit is {limit / 2**30:.1f} GiB."
    )


def memory_limit() -> int | None:
    """The bytes allowed by JupyterHub, and so by Binder, by our container, or by the machine."""
    stated = [os.environ.get("MEM_LIMIT", "")]
    with suppress(AttributeError, ValueError):  # Windows has no sysconf
        stated.append(str(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")))
    for path in _CGROUP_LIMITS:
        with suppress(OSError):
            stated.append(Path(path).read_text().strip())
    return min((int(text) for text in stated if text.isdecimal() and int(text)), default=None)
