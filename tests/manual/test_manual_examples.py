"""The manual's Python runs, on tiny models. Its commands are checked as far as before they run."""

import re
import shlex
from functools import partial

import pytest
import torch
from manual_pages import PAGES, ROOT, examples
from tiny_architectures import tiny_config

from dyadlib import DyadLinear
from dyadlib.cli import build_parser
from dyadlib.commands.reproduce import parse_value
from dyadlib.lab.arms import parse_arms
from dyadlib.lab.circuit_prompts import own_task
from dyadlib.lab.own_models import read_rows
from dyadlib.lab.pairs import read_pairs
from dyadlib.lab.request import checked_request, declared_parameters
from dyadlib.lab.toy_model import toy_gpt2


@pytest.fixture
def given(tmp_path, monkeypatch):
    """What the examples take the reader to have. A local folder comes before a Hub id."""
    monkeypatch.chdir(tmp_path)
    for part in toy_gpt2(positions=128):
        part.save_pretrained("gpt2")
    monkeypatch.setattr("transformers.OPTConfig", partial(tiny_config, "opt"))
    return {
        "model": toy_gpt2(positions=16)[0],
        "other": toy_gpt2(positions=16)[0],
        "token_blocks": torch.randint(2, 64, (32, 8)),
    }


def count(kind, model):
    return sum(isinstance(module, kind) for module in model.modules())


LEAVES = {
    "README.md": lambda names: count(DyadLinear, names["model"]) == 4 and names["loss"] < 1,
    "docs/layer.md": lambda names: names["block"].up.is_int8,
    "docs/conversion.md": lambda names: (
        len(names["losses"]) == len(names["batches"]) and names["other"].config.gates["relative"]
    ),
    "docs/notebooks.md": lambda names: len(parse_arms(names["arms"])) == 3,
    "docs/formats.md": lambda names: (
        len(names["accuracy"]) == 25 and len(names["glue"]) and len(names["open_llm"])
    ),
}


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_python_examples_run_in_order(page, given):
    for example in examples(page, "python"):
        exec(compile(example, page, "exec"), given)
    assert LEAVES[page](given)


def commands():
    for page in PAGES:
        for example in examples(page, "sh", ""):
            for line in example.replace("\\\n", " ").splitlines():
                if re.search(r"(^|\s)(dyadlib|make|papermill|python \S+\.py)\s", f"{line} "):
                    yield pytest.param(shlex.split(line, comments=True), id=f"{page}: {line[:60]}")


@pytest.mark.parametrize("words", list(commands()))
def test_commands_name_what_exists(words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if words[:2] == ["conda", "activate"]:
        assert f"\nname: {words[2]}\n" in (ROOT / "environment.yml").read_text()
    elif "dyadlib" in words:
        args = build_parser().parse_args(words[words.index("dyadlib") + 1 :])
        if args.command in ("reproduce", "pretrain"):
            parameters = {name: parse_value(text) for name, text in args.parameters}
            names = getattr(args, "names", ["pretraining"])
            assert checked_request(names, args.preset, parameters=parameters).notebooks
    elif "make" in words:
        assert f"\n{words[words.index('make') + 1]}:" in (ROOT / "Makefile").read_text()
    elif "papermill" in words:
        named = {words[at + 1] for at, word in enumerate(words) if word == "-p"}
        assert named <= declared_parameters(ROOT / words[words.index("papermill") + 1])
    elif "python" in words:
        source = (ROOT / words[words.index("python") + 1]).read_text()
        assert all(f'"{word}"' in source for word in words if word.startswith("--"))


def read_prompts(path):
    task = own_task(path, [], (99, 99, 0))
    return task.scored + task.ranking


def test_sample_files_are_read_whole(tmp_path):
    readers = read_pairs, read_rows, read_prompts
    for read, example in zip(readers, examples("docs/data.md", "csv"), strict=True):
        (path := tmp_path / "mine.csv").write_text(example)
        assert len(read(path)) == len(example.splitlines()) - 1
