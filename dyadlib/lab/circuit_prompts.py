"""Prompts with their corrupted twins, as text and as tokens: generated, or from a reader's file."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import Tensor

from dyadlib.lab.data import DataSource, fingerprint
from dyadlib.lab.records import existing_file, read_records
from dyadlib.lab.text_blocks import adds_bos

LEAST_ROWS, MOST_ROWS, MOST_TOKENS = 4, 20_000, 256
_MOST_MISSES = 300  # in a row
_COLUMNS = {
    "clean": ("clean", "clean_prompt", "prompt"),
    "corrupted": ("corrupted", "corrupt", "corrupted_prompt"),
    "answer": ("answer", "right", "correct", "right_answer", "correct_answer"),
    "wrong": ("wrong", "incorrect", "wrong_answer", "incorrect_answer"),
}


class Misaligned(ValueError):
    """A prompt does not split into tokens as patching needs. The message quotes none of it."""


@dataclass(frozen=True)
class Prompt:
    """As text, or after an `encoder` as token ids."""

    clean: Any
    corrupted: Any
    right: tuple[Any, ...]  # each with its leading space, if it has one
    wrong: tuple[Any, ...]  # empty: every other token
    by_probability: bool = False
    changes: int | None = None  # how many tokens must differ between the twins

    def __len__(self) -> int:
        return len(self.clean)

    @property
    def changed(self) -> list[int]:
        return [at for at in range(len(self)) if self.clean[at] != self.corrupted[at]]

    def metric(self, logits: Tensor) -> Tensor:
        """The best right logit less the best wrong one, or the same with summed probabilities."""
        right, wrong = list(self.right), list(self.wrong)
        if self.by_probability:
            chances = logits.softmax(-1)
            return chances[..., right].sum(-1) - chances[..., wrong].sum(-1)
        others = logits.index_fill(-1, torch.tensor(right, device=logits.device), -torch.inf)
        return logits[..., right].amax(-1) - (others[..., wrong] if wrong else others).amax(-1)


@dataclass(frozen=True)
class Task:
    name: str
    scored: list[Prompt] = field(repr=False)  # on which the curves are measured
    ranking: list[Prompt] = field(repr=False)  # which give the edges' global ranking
    source: DataSource = field(init=False)

    def __post_init__(self) -> None:
        content = [list(map(asdict, part)) for part in (self.scored, self.ranking)]
        rows = {"scored": len(self.scored), "ranking": len(self.ranking)}
        object.__setattr__(self, "source", DataSource(self.name, rows, fingerprint(content)))

    @property
    def labels(self) -> dict[str, str]:
        return {"task": self.name, "prompt_set": self.source.fingerprint}


Encoder = Callable[[Prompt], Prompt]
Sizes = tuple[int, int, int]  # prompts to score, others to rank on, and the seed


def encoder(tokenizer: Any, positions: int = MOST_TOKENS) -> Encoder:
    """A function that tokenises a prompt, or raises Misaligned."""
    start, most = [tokenizer.bos_token_id] * adds_bos(tokenizer), min(positions, MOST_TOKENS)
    options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
    ids = cache(lambda text: tuple(tokenizer(text, **options).input_ids))

    def token(answer: str, after: str) -> int:
        found = ids(answer)  # alone, "32" follows " 17", even where " 1732" is a token of its own
        if len(found) != 1 and (joined := ids(after + answer))[:-1] == ids(after):
            found = joined[-1:]
        if len(found) != 1:
            raise Misaligned(f"an answer is {len(found)} tokens, and must be one")
        if found[0] == tokenizer.unk_token_id:
            raise Misaligned("an answer is not in the tokenizer's vocabulary")
        return found[0]

    def encode(text: Prompt) -> Prompt:
        clean, twin = (*start, *ids(text.clean)), (*start, *ids(text.corrupted))
        if len(clean) != len(twin):
            raise Misaligned(f"the clean prompt has {len(clean)} tokens, and its twin {len(twin)}")
        if len(clean) > most:
            raise Misaligned(f"the prompt has {len(clean):,} tokens, and the most is {most}")
        right, wrong = (tuple(token(x, text.clean) for x in xs) for xs in (text.right, text.wrong))
        if set(right) & set(wrong):
            raise Misaligned("the right and the wrong answer are the same token")
        prompt = Prompt(clean, twin, right, wrong, text.by_probability)
        if not (changes := len(prompt.changed)) or text.changes not in (None, changes):
            raise Misaligned(f"the twins differ in {changes} tokens, not {text.changes or 'some'}")
        return prompt

    return encode


def generate(
    name: str, draw: Callable[[Random], Prompt], encoders: Sequence[Encoder], sizes: Sizes
) -> Task:
    """Draw different prompts, passing over those that any of the encoders misaligns."""
    (scored, ranking, seed), found = sizes, dict[str, Prompt]()
    rng, misses, cause = Random(f"{name} {seed}"), 0, "its prompts repeat"
    while len(found) < scored + ranking:
        if (misses := misses + 1) > _MOST_MISSES:
            raise Misaligned(f"the tokenizer does not suit {name}: {cause}")
        prompt = draw(rng)
        try:
            is_new = found.keys().isdisjoint([prompt.clean, prompt.corrupted])
            if all(encode(prompt) for encode in encoders) and is_new:
                found[prompt.clean], misses = prompt, 0
        except Misaligned as error:
            cause = str(error)
    return Task(name, list(found.values())[:scored], list(found.values())[scored:])


def own_task(path: str | Path, encoders: Sequence[Encoder], sizes: Sizes) -> Task:
    """Score at most half of the clean prompts, and rank on others. Each keeps its first row."""
    file, found, has_wrong = existing_file(path, "task_file"), dict[str, Prompt](), {}
    for count, row in enumerate(read_records(file, _COLUMNS, ["clean", "corrupted", "answer"]), 1):
        clean, has_wrong["wrong" in row.cells] = row.cells["clean"], row.place
        answers = (_answers(row.cells.get(x, "").strip(), clean) for x in ("answer", "wrong"))
        prompt = Prompt(clean, row.cells["corrupted"], next(answers), next(answers))
        if count > MOST_ROWS:
            raise ValueError(f"{file} has more than {MOST_ROWS:,} rows: keep a sample of them")
        if len(has_wrong) == 2:
            raise ValueError(f"{has_wrong[False]}: give a wrong answer in every row, or in none")
        try:
            for encode in encoders:
                encode(prompt)
        except Misaligned as error:
            raise ValueError(f"{row.place}: {error}") from None
        found.setdefault(clean, prompt)
    if len(found) < LEAST_ROWS:
        raise ValueError(f"{file} needs at least {LEAST_ROWS} different clean prompts")
    if count > len(found):
        print(f"Left out {count - len(found)} rows of {file.name} that repeat a clean prompt.")
    rows, scored = [found[clean] for clean in sorted(found)], min(sizes[0], len(found) // 2)
    Random(sizes[2]).shuffle(rows)
    return Task(file.name, rows[:scored], rows[scored:][: sizes[1]])


def _answers(answer: str, prompt: str) -> tuple[str, ...]:
    is_joined = answer.startswith("##") or prompt.endswith("\n")
    return (answer.removeprefix("##") if is_joined else f" {answer}",) if answer else ()
