import gzip
import json
import re
import unicodedata

import pytest
from saved_work import AWKWARD

from dyadlib.cli import main
from dyadlib.lab import grammar, load_results, own_corpus
from dyadlib.lab.parameters import ParameterError
from dyadlib.lab.pretraining import pretrained_models
from dyadlib.lab.pretraining_presets import plan
from dyadlib.lab.run import Run

LINES = [f"{line[:-1]}, café {n}." for n, line in enumerate(grammar.sentences(1000, seed=5))]
TEXT = "\n".join(LINES)


def read(path, words=10**6):
    return own_corpus.own_corpus(path, words)


def saved(path, content=TEXT):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_every_line_goes_to_one_split_and_a_tenth_at_most_is_held_out(tmp_path):
    corpus = read(saved(tmp_path / "BabyLM.txt"))
    assert sorted(corpus.train + corpus.validation) == sorted(LINES)
    assert len(corpus.validation) == pytest.approx(100, abs=10)
    assert LINES.index(corpus.validation[0]) < 333 < 667 < LINES.index(corpus.validation[-1])
    assert len(read(tmp_path / "BabyLM.txt", words=400).validation) < 80
    assert corpus.source.name.startswith("own corpus BabyLM.txt, ")


SAVED_OTHERWISE = {
    "windows.txt": "\r\n\r\n".join(LINES).encode("utf-8-sig"),
    "mac": unicodedata.normalize("NFD", TEXT),
    "packed.txt.gz": gzip.compress(TEXT.encode()),
    "rows.jsonl": "\n".join(json.dumps({"id": 1, "text": line}) for line in ["", *LINES]),
    "web.txt": TEXT.replace(" ", "\xa0"),
    "rows.csv": "Text;id\n" + "\n".join(f"{line};1" for line in LINES),
}


@pytest.mark.parametrize("name", SAVED_OTHERWISE)
def test_the_same_text_saved_otherwise_is_the_same_corpus(tmp_path, name):
    ours = read(saved(tmp_path / name, SAVED_OTHERWISE[name]))
    plain = read(saved(tmp_path / "plain.txt"))
    assert (ours.train, ours.validation) == (plain.train, plain.validation)


def test_a_folder_is_read_in_order_and_what_it_skips_is_named(tmp_path, capsys):
    folder = tmp_path / "books"
    saved(folder / "a.TXT", "\n".join(LINES[:400]))
    saved(folder / "b" / "c.md", "\n".join(LINES[400:]))
    for name, content in {
        "empty.txt": "",
        "README.md": "x",
        "d.pdf": "x",
        ".git/e.txt": "x",
    }.items():
        saved(folder / name, content)
    assert read(folder).train == read(saved(tmp_path / "plain.txt")).train
    assert "Left out of the corpus: 'README.md', 'd.pdf'." in capsys.readouterr().out


@pytest.mark.parametrize("out", ["runs/quick", "."])
def test_a_runs_outputs_inside_the_folder_do_not_change_the_corpus(tmp_path, out):
    before = read(saved(tmp_path / "tables.txt").parent)
    for name in ("results/a/0.json", "checkpoints/a/config.json", "tables/a.md"):
        saved(tmp_path / out / name, '{"format": 1}')
    assert read(tmp_path) == before


@pytest.mark.parametrize("space", [" ", ""])
def test_one_long_line_is_cut_and_loses_nothing(tmp_path, space):
    words = [f"w{number}" for number in range(40_000)]
    corpus = read(saved(tmp_path / "book.csv", f"text\n{space.join(words)}"))
    pieces = corpus.train + corpus.validation
    assert corpus.validation and max(map(len, pieces)) <= 10_000
    assert sorted("".join(pieces).replace(" ", "")) == sorted("".join(words))
    assert not space or sorted(" ".join(pieces).split()) == sorted(words)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "", "holds 0 characters of text, and a corpus needs 20,000"),
        ("a.txt", TEXT * 3, "more than 100,000 characters"),
        ("a.txt", TEXT.encode("latin-1"), "line 1: byte 0xe9 is not UTF-8"),
        ("a.jsonl", '{"body": "Hello"}', "line 1: needs the columns text"),
        ("a.jsonl", '{"text": null}', "empty in every row"),
        ("a.pdf", TEXT, r"holds no \.txt"),
    ],
    ids=range(6),
)
def test_an_unusable_corpus_is_refused_with_its_cause(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(own_corpus, "MOST_CHARACTERS", 100_000)
    with pytest.raises(ValueError, match=cause):
        read(saved(tmp_path / name, content).parent)


@pytest.mark.parametrize("corpus", ["", 3, "no such file.txt"])
def test_a_wrong_parameter_is_refused_at_once(corpus):
    with pytest.raises(ParameterError, match="corpus must name a text file"):
        plan("smoke", corpus=corpus)


def test_a_failure_on_a_small_corpus_names_overfitting(tmp_path, capsys):
    file, run = saved(tmp_path / "a.txt"), Run("smoke", tmp_path / "out")
    with pytest.raises(FloatingPointError, match="diverged"):
        pretrained_models(run, "OPT dense", corpus=file, steps=5000, learning_rate=1e6)
    assert re.search(r"by heart.*set steps to [\d,]+ or fewer", capsys.readouterr().out)


def test_the_papers_two_tracks_become_one(tmp_path):
    names = [job.name for job in plan("paper", corpus=tmp_path)]
    assert len(names) == len(set(names)) == len(plan("paper", "10M"))


def test_the_command_trains_on_it_and_notebooks_reuse_that_until_it_changes(tmp_path, capsys):
    file, run = saved(tmp_path / AWKWARD / "mon (texte).txt"), Run("smoke", tmp_path / "out")
    options = ["--preset", "smoke", "--out", str(run.out), "-p", "only", "OPT dense"]
    assert main(["pretrain", "--corpus", str(file), *options]) == 0
    printed = capsys.readouterr().out
    assert "OPT (own corpus mon (texte).txt) dense" in printed
    assert "BabyLM" not in printed and "SAMPLE" not in printed
    (key,) = load_results(run.out).key.unique()

    def trained():
        (model,) = pretrained_models(run, "OPT dense", corpus=file)
        return model.result.key

    assert trained() == key
    saved(file, TEXT + "\nOne more line.")
    assert trained() != key
