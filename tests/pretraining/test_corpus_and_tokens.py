from collections import Counter

import numpy as np
import pandas as pd
import pytest
from transformers import AutoTokenizer

from dyadlib.lab import corpus, grammar, tokens
from dyadlib.lab.data import DataUnavailable
from dyadlib.lab.pretraining import load_text
from dyadlib.lab.pretraining_presets import Text

LINES = grammar.sentences(300, seed=0)


def tokenized(preset, text, length):
    return tokens.tokenize(*load_text(preset, text), length, by_sentence=False)


@pytest.fixture(scope="module")
def tokenizer():
    return tokens.train_tokenizer(LINES, 400)


@pytest.fixture
def write_babylm(tmp_path, monkeypatch):
    monkeypatch.setenv("DYADLIB_DATA", str(tmp_path))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "nilq" / "babylm-10M" / "data"
    folder.mkdir(parents=True)

    def write(column="text", **splits):
        for split, lines in splits.items():
            pd.DataFrame({column: lines}).to_parquet(folder / f"{split}-00000-of-00001.parquet")

    return write


def test_blank_and_missing_rows_are_dropped_and_words_counted(write_babylm):
    write_babylm(train=["one two\r\n", "", None, "  ", " three"], validation=["four"])
    loaded = corpus.babylm("10M", validation_words=100)
    assert (loaded.train, loaded.validation) == (["one two", "three"], ["four"])
    assert (loaded.source.name, loaded.source.is_sample) == ("BabyLM, 3 words", False)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train": ["a"]}, "no 'validation' split"),
        ({"column": "sentence", "train": ["a"], "validation": ["b"]}, "'text' column"),
        ({"train": ["a"], "validation": [" "]}, "'validation' split .* has no text"),
        ({"train": ["a"], "validation": ["b"]}, "too few for one block of 64"),
    ],
)
def test_unusable_corpus_is_named_and_never_replaced_by_a_sample(write_babylm, files, message):
    write_babylm(**files)
    with pytest.raises(ValueError, match=message):
        tokenized("quick", Text("10M", 100, tokenizer=300), 64)


def test_tokenizer_never_sees_the_validation_text(write_babylm):
    write_babylm(train=LINES, validation=["xqzxqz"] * 5000)
    text = tokenized("quick", Text("10M", 5000, tokenizer=400), 16)
    assert not any("xq" in token or "qz" in token for token in text.tokenizer.get_vocab())


def test_only_quick_falls_back_to_the_grammar(monkeypatch):
    def unreachable(hub_id):
        raise DataUnavailable(f"cannot load {hub_id}")

    monkeypatch.setattr(corpus, "load_dataset", unreachable)
    monkeypatch.delenv("DYADLIB_DATA", raising=False)
    text = Text("10M", 100, tokenizer=300, sample_sentences=50)
    assert load_text("quick", text)[0].source.is_sample
    with pytest.raises(DataUnavailable, match="babylm-10M"):
        load_text("cpu", text)


def test_validation_sample_spans_the_sorted_sources():
    lines = [f"{source} {number}" for source in "abcd" for number in range(3200)]
    kept = corpus.sample_passages(lines, words=2560)
    assert len(kept) == 1280
    assert {line[0] for line in kept} == set("abcd")
    assert kept == sorted(kept, key=lambda line: (line[0], int(line[2:])))


@pytest.mark.parametrize(
    ("count", "words"), [(12, "12"), (8_449, "8.45k"), (999_700, "1M"), (1_468_000, "1.47M")]
)
def test_word_counts_are_rounded(count, words):
    assert corpus.describe_words(count) == f"{words} words"


def test_same_lines_give_the_same_tokenizer(tokenizer):
    assert tokens.train_tokenizer(LINES, 400).get_vocab() == tokenizer.get_vocab()
    assert len(tokenizer) == 400


def test_packing_keeps_every_line_and_character(tokenizer, monkeypatch):
    monkeypatch.setattr(tokens, "_CHARACTERS_PER_CALL", 20)
    lines = ["The dog waits.", "naïve 猫", "a </s> b <pad>"]
    ids = tokens.pack(lines, tokenizer, length=1).ravel()
    pieces = np.split(ids, np.flatnonzero(ids == tokenizer.bos_token_id))[1:]
    assert [tokenizer.decode(piece[1:]) for piece in pieces] == [f" {x.lower()}" for x in lines]
    blocks = tokens.pack(lines, tokenizer, length=7)
    assert blocks.ravel().tolist() == ids[: len(ids) - len(ids) % 7].tolist()


@pytest.mark.parametrize("length", [5, 16, 64])
def test_whole_packing_cuts_only_what_cannot_fit_and_loses_nothing(tokenizer, length):
    start, blocks = tokenizer.bos_token_id, tokens.pack(LINES, tokenizer, length, whole=True)
    lines = [(start, *ids) for ids in tokenizer(LINES, add_special_tokens=False).input_ids]
    wanted = Counter(x[at : at + length] for x in lines for at in range(0, len(x), length))
    found = Counter(
        tuple(piece)
        for row in blocks
        for piece in np.split(row, np.flatnonzero(row == start))
        if len(piece)
    )
    assert not wanted - found
    for filler in found - wanted:
        assert any(line[: len(filler)] == filler for line in lines)
    assert length < 64 or blocks.size < 1.1 * sum(map(len, lines))


def test_lines_are_cut_into_sentences_with_their_punctuation_joined_up():
    lines = ["i did n't see the queen 's dog , sir .", 'Mr. J. Smith left. "Why?" She knew 3 .5 x.']
    assert set(tokens.shuffled_sentences(lines)) == {
        "i didn't see the queen's dog, sir.",
        "Mr. J. Smith left.",
        '"Why?"',
        "She knew 3 .5 x.",
    }


def test_grammar_pairs_differ_in_one_word_and_no_bad_sentence_is_trained_on():
    pairs, trained_on = grammar.minimal_pairs(100, seed=0), set(grammar.sentences(20_000, seed=0))
    for pair in pairs:
        good, bad = pair["sentence_good"], pair["sentence_bad"]
        assert sum(a != b for a, b in zip(good.split(), bad.split(), strict=True)) == 1
        assert bad not in trained_on


@pytest.mark.hub_model
def test_hub_tokenizer_packs_lines_after_its_own_bos():
    name = "openai-community/gpt2"
    text = tokenized("smoke", Text("10M", 0, tokenizer=name, sample_sentences=300), 32)
    first = AutoTokenizer.from_pretrained(name)(f"<|endoftext|>{LINES[0]}<|endoftext|>").input_ids
    assert text.train[0, : len(first)].tolist() == first


@pytest.mark.real_data
def test_real_babylm_gives_disjoint_splits_of_the_asked_size():
    loaded = corpus.babylm("10M", validation_words=20_000)
    assert loaded.words > 1_000_000
    assert 20_000 <= len(" ".join(loaded.validation).split()) < 25_000
    long_lines = {line for line in loaded.validation if len(line.split()) > 20}
    assert len(long_lines & set(loaded.train)) < 0.05 * len(long_lines)
