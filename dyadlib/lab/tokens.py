"""From lines of text to blocks of token ids, and the unigram model of those."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

_BOUNDARY, _PAD = "</s>", "<pad>"
_CHARACTERS_PER_CALL = 2**18  # bounds the memory that the tokenizer's encodings take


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


def pack(lines: Sequence[str], tokenizer: PreTrainedTokenizerBase, length: int) -> np.ndarray:
    """Join the lines, each after a BOS, and cut them into an array of shape (blocks, length)."""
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
    return ids[: len(ids) // length * length].reshape(-1, length)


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
