"""Likely slips of typing in a user's pairs. They may be meant, so they are named and not mended."""

import re
import unicodedata
from collections.abc import Sequence

from dyadlib.lab.pairs import Pair

_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"


def likely_slips(pairs: Sequence[Pair]) -> list[str]:
    """At most one message of each kind."""
    slips = []
    if uneven := [pair for pair in pairs if _unusual(pair.good) != _unusual(pair.bad)]:
        first = uneven[0]
        character = min(_unusual(first.good) ^ _unusual(first.bad))
        slips.append(
            f"in {len(uneven)} pair(s) only one twin has a curly quote or an invisible character, "
            f"which is scored as typed and may decide the pair: {character!a} in "
            f"{first.good if character in first.good else first.bad!r:.80}"
        )
    elif hidden := [pair.good for pair in pairs if not pair.good.isprintable()]:
        character = next(letter for letter in hidden[0] if not letter.isprintable())
        slips.append(
            f"in {len(hidden)} pair(s) both twins have an invisible character, which is scored as "
            f"typed: {character!a} in {hidden[0]!r:.80}"
        )
    for column, field in (("UID", "paradigm"), ("linguistics_term", "phenomenon")):
        spellings: dict[str, str] = {}
        for name in dict.fromkeys(getattr(pair, field) for pair in pairs):
            plain = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold())
            if (other := spellings.setdefault(plain.rstrip("."), name)) != name:
                slips.append(f"the {column} values {other!r} and {name!r} count as two groups")
                break
    return slips


def _unusual(sentence: str) -> set[str]:
    return {letter for letter in sentence if letter in _CURLY_QUOTES or not letter.isprintable()}
