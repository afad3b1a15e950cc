"""From lines of text to blocks of token ids, and the unigram model of those."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, pairwise

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from dyadlib.lab.corpus import Corpus

_BOUNDARY, _PAD = "</s>", "<pad>"
_CHARACTERS_PER_CALL = 2**18  # bounds the memory that the tokenizer's encodings take
_TOKENIZER_LINES = 200_000  # more would hardly change a small vocabulary
# Much of BabyLM is written "did n't , the queen 's", and BLiMP is not.
_SPACE_BEFORE_SIGN = re.compile(r" (?=[.,!?;:](?: |$)|(?:n't|'s|'re|'ve|'ll|'d|'m)\b)")
_SENTENCE_END = re.compile(
    r"(?:(?<=[.!?])|(?<=[.!?][\"']))(?<!\b[A-Z]\.)(?<!\b[DMS][rst]\.)(?<!Mrs\.) +(?=[\"']?[A-Z])"
)


@dataclass(frozen=True)
class Tokens:
    """A corpus as blocks of token ids, of shape (blocks, length)."""

    tokenizer: PreTrainedTokenizerBase
    train: np.ndarray
    validation: np.ndarray

    @property
    def counts(self) -> np.ndarray:
        """Of each id in the training text."""
        return np.bincount(self.train.ravel(), minlength=len(self.tokenizer))


def tokenize(
    corpus: Corpus, tokenizer: int | PreTrainedTokenizerBase, length: int, by_sentence: bool
) -> Tokens:
    """Pack a corpus, under the tokenizer given or under a new one of that many tokens."""
    train, validation = corpus.train, corpus.validation
    if by_sentence:
        train, validation = shuffled_sentences(train), shuffled_sentences(validation)
    if isinstance(tokenizer, int):
        tokenizer = train_tokenizer(train[:: 1 + len(train) // _TOKENIZER_LINES], tokenizer)
    blocks = (pack(lines, tokenizer, length, by_sentence) for lines in (train, validation))
    return Tokens(tokenizer, *blocks)


def shuffled_sentences(lines: Sequence[str]) -> list[str]:
    """The text as BLiMP asks about it: single sentences, with ordinary punctuation."""
    joined = (_SPACE_BEFORE_SIGN.sub("", line) for line in lines)
    sentences = [sentence for line in joined for sentence in _SENTENCE_END.split(line)]
    return [sentences[index] for index in np.random.default_rng(0).permutation(len(sentences))]


def train_tokenizer(lines: Sequence[str], vocabulary: int) -> PreTrainedTokenizerBase:
    """Train a byte-level BPE of at most `vocabulary` tokens; the same lines give the same one.

    It folds case, since much of BabyLM is lower case and a small vocabulary has no room for
    each word twice. It puts a space before the first word, as BLiMP's scoring does.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary,
        special_tokens=[_BOUNDARY, _PAD],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=_BOUNDARY, eos_token=_BOUNDARY, pad_token=_PAD
    )


def pack(
    lines: Sequence[str], tokenizer: PreTrainedTokenizerBase, length: int, whole: bool = False
) -> np.ndarray:
    """The lines, each after a BOS, as an array of shape (blocks, length).

    They are joined and cut, or if `whole`, fitted together so that none that fits a block is cut.
    """
    start = [tokenizer.bos_token_id]
    pieces = [np.empty(0, np.int32)]
    for group in _groups(lines):
        encoded = tokenizer(
            group,
            add_special_tokens=False,
            split_special_tokens=True,  # a "</s>" in the text stays text
            return_attention_mask=False,
            verbose=False,
        )["input_ids"]
        pieces.append(np.fromiter(chain.from_iterable(start + ids for ids in encoded), np.int32))
    ids = np.concatenate(pieces)
    if len(ids) < length:
        raise ValueError(f"the text has {len(ids)} tokens, too few for one block of {length}")
    if whole:
        return _fitted_together(ids, np.flatnonzero(ids == start[0]), length)
    return ids[: len(ids) // length * length].reshape(-1, length)


def _fitted_together(ids: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
    """Each line goes into the fullest block that has room. The rest of a long one opens a block.

    The few gaps that are left take the opening of another line, so no block needs padding.
    """
    blocks: list[list[np.ndarray]] = []
    by_room: list[list[list[np.ndarray]]] = [[] for _ in range(length)]
    for start, end in pairwise([*starts.tolist(), len(ids)]):
        for at in range(start, end, length):
            size = min(length, end - at)
            rooms = range(size, length) if at == start else ()
            if (room := next((x for x in rooms if by_room[x]), length)) == length:
                blocks.append(block := [])
            else:
                block = by_room[room].pop()
            block.append(ids[at : at + size])
            by_room[room - size].append(block)
    packed = np.empty((len(blocks), length), ids.dtype)
    for row, block, spare in zip(packed, blocks, cycle(starts)):
        row[:] = np.concatenate([*block, ids.take(spare + np.arange(length), mode="wrap")])[:length]
    return packed


def _groups(lines: Sequence[str]) -> Iterator[list[str]]:
    group, size = [], 0
    for line in lines:
        group.append(line)
        if (size := size + len(line)) >= _CHARACTERS_PER_CALL:
            yield group
            group, size = [], 0
    if group:
        yield group


def unigram_loss(counts: np.ndarray, blocks: np.ndarray) -> float:
    """Return the nats per token of add-one token frequencies, on what a model would predict."""
    probabilities = (counts + 1) / (counts + 1).sum()
    return float(-np.log(probabilities[blocks[:, 1:]]).mean())
