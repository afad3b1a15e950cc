"""A model's verdict on each pair, in the form in which results store it."""

import base64
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dyadlib.lab.pairs import Pair
from dyadlib.lab.scoring import PairScores


def pack_verdicts(
    whole: Sequence[Pair], sample: Sequence[Pair], scores: PairScores
) -> dict[str, dict[str, Any]]:
    """One entry for each paradigm. A bit a pair lets later intervals pair the models up."""
    sizes = Counter(pair.paradigm for pair in whole)
    members: dict[str, list[int]] = {}
    for index, pair in enumerate(sample):
        members.setdefault(pair.paradigm, []).append(index)
    right, tied = scores.right, scores.tied
    return {
        name: {
            "phenomenon": sample[indices[0]].phenomenon,
            "size": sizes[name],
            "scored": len(indices),
            "ties": int(tied[indices].sum()),
            "right": base64.b64encode(np.packbits(right[indices]).tobytes()).decode(),
        }
        for name, indices in sorted(members.items())
    }


def unpack_verdicts(entry: dict[str, Any]) -> np.ndarray:
    """1 for each pair of a paradigm that was right, else 0."""
    packed = np.frombuffer(base64.b64decode(entry["right"]), np.uint8)
    return np.unpackbits(packed, count=entry["scored"])
