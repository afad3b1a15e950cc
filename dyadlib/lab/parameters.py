"""Checking a notebook's parameters, so that a wrong one gets a short message with its name."""

import difflib
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any

MOST_SEEDS = 100


class ParameterError(ValueError):
    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the traceback."""
        return [str(self)]


@contextmanager
def blaming(parameter: str) -> Iterator[None]:
    """Whatever goes wrong with the file or model that it names gets one line, under its name."""
    try:
        yield
    except ParameterError:
        raise
    except (OSError, ValueError) as error:
        raise ParameterError(f"{parameter}: {error}") from error


def whole(name: str, value: Any, most: int, least: int = 1) -> int:
    is_whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not (is_whole and least <= value <= most):
        raise ParameterError(
            f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}"
        )
    return int(value)


def whole_or_all(name: str, value: Any) -> int | None:
    """None stands for "all"."""
    if isinstance(value, str) and value.strip().lower() == "all":
        return None
    try:
        return whole(name, value, 10**9)
    except ParameterError:
        raise ParameterError(f'{name} must be a count from 1 up, or "all", not {value!r}') from None


def number(name: str, value: Any, most: float = math.inf, may_be_zero: bool = False) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
    if not (is_number and value <= most and (value > 0 or (may_be_zero and value == 0))):
        limits = "from 0 up" if may_be_zero else "above 0"
        limits += f", and at most {most:g}" if most < math.inf else ""
        raise ParameterError(f"{name} must be a number {limits}, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):  # "no" would count as true
        raise ParameterError(f"{name} must be True or False, not {value!r}")
    return value


def listed(value: Any) -> list[Any]:
    """A list as it is, or the parts of a text such as "IT-4, Monarch" or "[1, 2]"."""
    if isinstance(value, str):
        parts = (part.strip(" '\"") for part in value.strip().strip("[]()").split(","))
        return list(filter(None, parts))
    return list(value) if isinstance(value, list | tuple | range) else [value]


def one_of(name: str, value: Any, known: Iterable[str]) -> str:
    """The known name that `value` spells, in any letter case."""
    spellings = {choice.lower(): choice for choice in known}
    if (given := str(value).strip().lower()) in spellings:
        return spellings[given]
    close = difflib.get_close_matches(given, spellings, n=1)
    hint = f" (did you mean {spellings[close[0]]!r}?)" if close else ""
    raise ParameterError(
        f"{name} cannot be {value!r}{hint}: choose from {', '.join(spellings.values())}"
    )


def some_of(name: str, value: Any, known: Iterable[str]) -> list[str]:
    known = list(known)
    return list(dict.fromkeys(one_of(name, part, known) for part in listed(value) or [value]))


def seed_list(seeds: Any) -> list[int]:
    """3 means the seeds 0, 1 and 2, and a list such as [7] means those in it."""
    if not isinstance(seeds, list | tuple | range | str):
        return list(range(whole("seeds", seeds, MOST_SEEDS)))
    if isinstance(seeds, str) and seeds.strip().isdecimal():
        return seed_list(int(seeds))
    parts = [int(x) if isinstance(x, str) and x.isdecimal() else x for x in listed(seeds)]
    if not 1 <= len(parts) <= MOST_SEEDS:
        raise ParameterError(f"seeds must list from 1 to {MOST_SEEDS} seeds, not {len(parts)}")
    return list(dict.fromkeys(whole("each of seeds", part, 2**32 - 1, least=0) for part in parts))
