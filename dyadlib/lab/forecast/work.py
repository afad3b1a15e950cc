"""The work that a notebook has before it. A study's `forecast(notebook)` fills it in."""

import json
from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dyadlib.lab import machine
from dyadlib.lab.results import Result, read_result

ANY: Any = object()


@dataclass(frozen=True)
class Work:
    """Adding two, or multiplying by a count, means doing them one after another."""

    flops: float = 0  # of matrix products
    memory: float = 0  # bytes of tensors at the peak
    overhead: float = 0  # seconds that no faster device would save

    def __add__(self, other: "Work") -> "Work":
        memory = max(self.memory, other.memory)
        return Work(self.flops + other.flops, memory, self.overhead + other.overhead)

    def __mul__(self, count: float) -> "Work":
        if not count:
            return Work()
        return replace(self, flops=self.flops * count, overhead=self.overhead * count)


@dataclass(frozen=True)
class Step:
    """Work that ends in a stored result."""

    work: Work
    device: str | None
    mixed: bool
    done: bool
    shared_as: Hashable


@dataclass
class Notebook:
    """What a notebook was asked for, and the steps that this will take."""

    name: str  # without its number
    preset: str
    parameters: Mapping[str, Any]  # those that were given
    results: Path
    steps: list[Step] = field(default_factory=list)
    left_out: set[str] = field(default_factory=set)  # models whose size is unknown
    _stored: dict[str, list[Result]] = field(default_factory=dict)

    def given(self, *names: str) -> dict[str, Any]:
        return {name: self.parameters[name] for name in names if name in self.parameters}

    def add(
        self,
        work: Work,
        *,
        done: object = False,
        device: str | None = None,
        mixed: bool = False,
        shared_as: Hashable = None,
    ) -> None:
        """No `device` means a GPU if there is one, and `mixed` its `product_type`.

        Work that several notebooks add under one `shared_as` counts only for the first.
        """
        self.steps.append(Step(work, device, mixed, bool(done), shared_as))

    def find(
        self,
        study: str,
        settings: Mapping[str, Any],
        *,
        seed: int | None = ANY,
        parent: Result | None = ANY,
        timed: bool = False,
    ) -> list[Result]:
        """The stored results that have these settings, among others.

        Their keys would need the data, so one that was made from other data passes too. A
        `parent` of None, which is a result that is yet to be made, matches nothing.
        """
        if study not in self._stored:
            self._stored[study] = []
            for path in sorted((self.results / study).glob("*.json")):
                with suppress(OSError, ValueError):  # the run itself deals with a damaged one
                    self._stored[study].append(read_result(path))
        wanted = json.loads(json.dumps(settings, default=asdict))
        return [
            result
            for result in self._stored[study]
            if wanted.items() <= result.settings.items()
            and seed in (ANY, result.seed)
            and (parent is ANY or (parent is not None and parent.key in result.builds_on))
            and (not timed or result.hardware == machine.hardware())
        ]
