"""The reader's own text to pretrain on: a file, or a folder of them."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from dyadlib.lab.corpus import PASSAGE_LINES, Corpus, corpus_of
from dyadlib.lab.own_files import prose_of
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.records import TABLES
from dyadlib.lab.run import OUTPUT_FOLDERS

LEAST_CHARACTERS, MOST_CHARACTERS = 20_000, 10**9
SUFFIXES = (".txt", ".text", ".md", ".train", *(each for each in TABLES if each != ".xlsx"))
NAME_START = "own corpus"

_LONGEST_LINE = 10_000  # a tokenizer needs about a hundred bytes for each character of a line
_PIECES = re.compile(rf"\S.{{0,{_LONGEST_LINE - 1}}}(?=\s|$)|\S{{1,{_LONGEST_LINE}}}")
CHARACTERS_A_WORD = 6  # sizes go by characters, since some languages put no space between words
_NOT_TEXT = re.compile(r"~|(readme|licen[cs]e)(\.\w+)?$", re.IGNORECASE)


def checked_corpus(corpus: object) -> Path:
    """The absolute path, from a notebook's `corpus` parameter."""
    if not (isinstance(corpus, str | Path) and corpus):
        raise ParameterError(f"corpus must name a text file or a folder of them, not {corpus!r}")
    # Not resolved, since a link's own name is the one that the reader knows.
    path = Path(os.path.abspath(Path(corpus).expanduser()))
    if not (path.is_file() or path.is_dir()):
        raise ParameterError(f"corpus must name a text file or a folder, and there is no {path}")
    return path


def corpus_name(path: Path) -> str:
    """No folders, which would reach the tables."""
    printable = "".join(sign if sign.isprintable() else "?" for sign in path.name)
    return f"{NAME_START} {unicodedata.normalize('NFC', printable)}"


def own_corpus(path: Path, validation_words: int) -> Corpus:
    """Read the text, and hold out about so many words of it, but no more than a tenth."""
    lines, size = [], 0
    for file in _text_files(path) if path.is_dir() else [path]:
        found = list(_lines(file))
        lines += found
        size += sum(map(len, found))
        if size > MOST_CHARACTERS:
            raise ValueError(
                f"{path} holds more than {MOST_CHARACTERS:,} characters: train on a part of it"
            )
    if size < LEAST_CHARACTERS:
        raise ValueError(
            f"{path} holds {size:,} characters of text, and a corpus needs {LEAST_CHARACTERS:,}"
        )
    wanted = max(LEAST_CHARACTERS // 10, min(size // 10, validation_words * CHARACTERS_A_WORD))
    return corpus_of(corpus_name(path), *_split(lines, wanted), is_sample=False)


def _text_files(folder: Path) -> list[Path]:
    """At any depth, in order of name. Hidden ones and what a run wrote go unmentioned."""
    files: list[Path] = []
    skipped: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=_raise):
        ours = OUTPUT_FOLDERS if {"results", "checkpoints"} <= set(folders) else ()
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in ours)
        skipped += [Path(parent, name) for name in folders if Path(parent, name).is_symlink()]
        for name in sorted(name for name in names if not name.startswith(".")):
            is_text = name.lower().removesuffix(".gz").endswith(SUFFIXES)
            (files if is_text and not _NOT_TEXT.match(name) else skipped).append(Path(parent, name))
    kinds = ", ".join(SUFFIXES)
    if not files:
        raise ValueError(f"{folder} holds no {kinds} file, gzipped or not")
    if skipped:
        shown = ", ".join(repr(str(path.relative_to(folder))) for path in skipped[:5])
        more = f" and {len(skipped) - 5:,} more" if skipped[5:] else ""
        print(f"Left out of the corpus: {shown}{more}. It takes {kinds} files, but no README.")
    return files


def _raise(error: OSError) -> None:
    raise error


def _lines(file: Path) -> Iterator[str]:
    for line in prose_of(file).split("\n"):
        if len(line := line.strip()) > _LONGEST_LINE:
            yield from map(str.rstrip, _PIECES.findall(line))
        elif line:
            yield line


def _split(lines: list[str], characters: int) -> tuple[list[str], list[str]]:
    """Hold out random runs of lines, the same for every seed, until they have these characters."""
    run = max(1, min(PASSAGE_LINES, len(lines) // 200))
    held_out = np.zeros(len(lines), bool)
    for start in np.random.default_rng(0).permutation(range(0, len(lines), run))[:-1]:
        held_out[start : start + run] = True
        if (characters := characters - sum(map(len, lines[start : start + run]))) <= 0:
            break
    train = [line for line, is_held in zip(lines, held_out.tolist(), strict=True) if not is_held]
    return train, [lines[index] for index in np.flatnonzero(held_out)]
