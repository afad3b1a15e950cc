"""One look for every figure. An arm keeps its colour and marker in all the notebooks."""

import zlib

import matplotlib as mpl
from cycler import cycler

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = {
    "dense": "#000000",
    "IT-4": "#0072B2",
    "OT-4": "#E69F00",
    "DT-4": "#009E73",
    "IT-8": "#CC79A7",
}
# Other names for an arm. A form of one, such as "IT-4 cat", also has that arm's look.
_SAME = {"fastest dense": "dense", "F.linear": "dense", "original": "dense", "DYAD": "IT-4"}
_SAME |= {"low rank": "low-rank"}
_SPARE_COLOURS = ("#D55E00", "#56B4E9", "#777777")
# The palette has too few colours for these, so their markers tell them apart.
_ALTERNATIVES = {
    "pruned": ("#D55E00", "P"),
    "int8": ("#777777", "X"),
    "narrow": ("#777777", "o"),
    "low-rank": ("#777777", "X"),
    "Monarch": ("#D55E00", "*"),
    "block-diagonal": ("#D55E00", "h"),
    "IT-4+init": ("#56B4E9", "<"),
    "IT-4+rate": ("#56B4E9", ">"),
    "control": ("#777777", "X"),
    "sparse": ("#D55E00", "^"),
    "sparser": ("#CC79A7", "v"),
    "DYAD+tasks": ("#56B4E9", "D"),
    "unigram": ("#999999", "X"),
    "landmark": ("#D55E00", "P"),
}
_MARKERS = {"dense": "o", "IT-4": "s", "OT-4": "^", "DT-4": "D", "IT-8": "v"}


def colour(arm: str) -> str:
    """Return the arm's colour. Other labels get a spare one, always the same."""
    arm = _plain(arm)
    if arm in _ALTERNATIVES:
        return _ALTERNATIVES[arm][0]
    return COLOURS.get(arm) or _SPARE_COLOURS[zlib.crc32(arm.encode()) % len(_SPARE_COLOURS)]


def marker(arm: str) -> str:
    """Return the arm's marker, which tells arms apart where colour cannot."""
    arm = _plain(arm)
    return _ALTERNATIVES[arm][1] if arm in _ALTERNATIVES else _MARKERS.get(arm, "P")


def _plain(arm: str) -> str:
    return _SAME.get(arm) or arm.partition(" ")[0]


def use_style() -> None:
    """Make this the style of all later matplotlib figures."""
    dense, *others = COLOURS.values()
    mpl.rcParams.update(
        {
            "axes.prop_cycle": cycler(color=[*others, *_SPARE_COLOURS, dense]),
            "axes.axisbelow": True,
            "axes.grid": True,
            "axes.spines.right": False,
            "axes.spines.top": False,
            "axes.titlesize": 10,
            "figure.constrained_layout.use": True,
            "figure.facecolor": "white",
            "figure.figsize": (8, 3.6),
            "figure.titlesize": 11,
            "figure.titleweight": "bold",
            "font.size": 9.5,
            "grid.color": "#E6E6E6",
            "image.cmap": "cividis",
            "legend.frameon": False,
            "lines.linewidth": 1.5,
            "lines.markersize": 4.5,
            "pdf.fonttype": 42,  # TrueType, since journals refuse Type 3 fonts
        }
    )
