"""Token sequences packed so that a prefix which they share is computed once.

The twins of a minimal pair agree up to one word, and a paradigm's sentences begin alike. A row
lays a tree of such sequences out flat. Each slot keeps the position that its token has in its own
sentence and attends only to its ancestors, so it yields the logits that it would yield alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

Tokens = tuple[int, ...]


@dataclass
class Row:
    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # For each sequence, the slots that predict its second, third, ... token.
    paths: dict[Tokens, list[int]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.tokens)


def pack(sequences: Iterable[Tokens], width: int) -> list[Row]:
    """Rows of at most `width` slots, widest first. A longer sequence gets a row to itself."""
    rows: list[Row] = []
    previous: Tokens = ()
    path: list[int] = []
    for sequence in sorted(sequences):  # sorted order walks the tree depth first
        inputs = sequence[:-1]  # nothing is predicted from the last token
        shared = _shared_length(previous, inputs)
        if not rows or len(rows[-1]) + len(inputs) - shared > width:
            rows.append(Row())
            shared = 0
        row = rows[-1]
        path = [*path[:shared], *range(len(row), len(row) + len(inputs) - shared)]
        row.tokens += inputs[shared:]
        row.positions += range(shared, len(inputs))
        row.paths[sequence] = path
        previous = inputs
    return sorted(rows, key=len, reverse=True)


def batches(
    rows: Sequence[Row], slots: int, size: int | None, padded: bool
) -> Iterator[Sequence[Row]]:
    """Runs of `size` rows, or else of as many as fit in `slots`. Unless `padded`, of one width."""
    start = 0
    while start < len(rows):
        count = size or max(1, slots // len(rows[start]))
        batch = rows[start : start + count]
        if not padded:
            batch = [row for row in batch if len(row) == len(batch[0])]
        yield batch
        start += len(batch)


def ancestor_mask(positions: torch.Tensor) -> torch.Tensor:
    """(rows, query, key): whether the key's slot is the query's own or one of its ancestors."""
    slots = torch.arange(positions.shape[1], device=positions.device)
    later = slots[:, None] > slots  # (query, key)
    # Depth first, a slot's subtree runs on until the next slot that is no deeper than it.
    closes_subtree = later & (positions[:, :, None] <= positions[:, None, :])
    return (slots[:, None] >= slots) & (closes_subtree.cumsum(1, dtype=torch.int32) == 0)


def _shared_length(first: Tokens, second: Tokens) -> int:
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))
