"""The reader's own task: a file of clean prompts, corrupted prompts and answers."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from random import Random
from typing import Any

from dyadlib.lab.records import SURROGATE, field_of, read_records
from dyadlib.lab.user_text import read_text
from dyadlib.studies.circuits.prompts import Misaligned, TextPrompt, encoder
from dyadlib.studies.circuits.tasks import Task

LEAST_ROWS, MOST_ROWS, MOST_TOKENS = 4, 20_000, 256
_NEEDED = ("clean", "corrupted", "answer")
# Column names, reduced to lower-case letters and digits.
_FIELDS = {
    **dict.fromkeys(("clean", "cleanprompt", "prompt"), "clean"),
    **dict.fromkeys(("corrupted", "corrupt", "corruptedprompt"), "corrupted"),
    **dict.fromkeys(("answer", "right", "correct", "rightanswer", "correctanswer"), "answer"),
    **dict.fromkeys(("wrong", "incorrect", "wronganswer", "incorrectanswer"), "wrong"),
}
_JOINED = "##"  # before an answer that takes no space


def read_prompts(path: str | Path) -> dict[TextPrompt, str]:
    """Each different row, with its place for messages."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise FileNotFoundError(f"task_file must name a file, and {file} is none")
    text = read_text(file)
    if not text.strip():
        raise ValueError(f"{file} is empty")
    prompts: dict[TextPrompt, str] = {}
    for line, items in read_records(file, text, _FIELDS, _NEEDED):
        place = f"{file}, line {line}"
        prompts.setdefault(_prompt(place, items), place)
        if len(prompts) > MOST_ROWS:
            raise ValueError(f"{file} has more than {MOST_ROWS:,} rows: keep a sample of them")
    if len({prompt.clean for prompt in prompts}) < LEAST_ROWS:
        raise ValueError(f"{file} needs at least {LEAST_ROWS} different clean prompts")
    places = {bool(prompt.wrong): place for prompt, place in reversed(prompts.items())}
    if len(places) == 2:
        raise ValueError(f"{places[False]}: give a wrong answer in every row, or in none")
    for prompt, place in prompts.items():
        typed = prompt.clean + prompt.corrupted
        if hidden := [sign for sign in typed if not sign.isprintable() and sign not in "\n\t"]:
            print(f"{place} has the invisible character {hidden[0]!a}, which is taken as typed.")
            break
    return prompts


def own_task(
    path: str | Path,
    prompts: dict[TextPrompt, str],
    tokenizers: Sequence[Any],
    scored: int,
    ranking: int,
    seed: int,
) -> Task:
    """Score at most half of the clean prompts, and rank on others. Each keeps its first row."""
    for encode in map(encoder, tokenizers):
        for prompt, place in prompts.items():
            try:
                length = len(encode(prompt).clean)
            except Misaligned as error:
                raise ValueError(f"{place}: {error}") from None
            if length > MOST_TOKENS:
                raise ValueError(f"{place}: {length:,} tokens, and the most is {MOST_TOKENS}")
    first_rows = {prompt.clean: prompt for prompt in reversed(prompts)}
    if repeats := len(prompts) - len(first_rows):
        print(f"Left out {repeats} rows of {Path(path).name} that repeat a clean prompt.")
    rows = [first_rows[clean] for clean in sorted(first_rows)]
    Random(seed).shuffle(rows)
    scored = min(scored, len(rows) // 2)
    return Task(Path(path).name, rows[:scored], rows[scored : scored + ranking])


def _prompt(place: str, items: Iterable[tuple[str, Any]]) -> TextPrompt:
    values: dict[str, str] = {}
    for column, value in items:
        if field := field_of(column, _FIELDS):
            if field in values:
                raise ValueError(f"{place}: two columns give {field!r}; remove {column!r}")
            if type(value) not in (str, int, type(None)) or SURROGATE.search(str(value)):
                raise ValueError(f"{place}: {column} is {value!a:.60}, and must be whole text")
            values[field] = "" if value is None else str(value).strip(" \t\u00a0")
    for field in _NEEDED:
        if not values.get(field, "").strip():
            raise ValueError(f"{place}: {field} is missing or empty")

    def answers(field: str) -> tuple[str, ...]:
        if not (answer := values.get(field, "").strip()):
            return ()
        if answer.startswith(_JOINED) or values["clean"].endswith("\n"):
            return (answer.removeprefix(_JOINED),)
        return (f" {answer}",)

    return TextPrompt(values["clean"], values["corrupted"], answers("answer"), answers("wrong"))
