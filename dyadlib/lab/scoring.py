"""Sentence log-probabilities under a language model, and the verdicts that they give on pairs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from dyadlib.lab.pairs import Pair
from dyadlib.lab.prefix_tree import Row, Tokens, ancestor_mask, batches, pack
from dyadlib.models.fitting.state import evaluating

ROW_SLOTS = 128  # wider rows share little more, and attention grows with the square of the width
BATCH_SLOTS = 2048
BATCH_LOGITS = 2**25  # 128 MiB in float32
CACHED_LOGITS = 2**18  # normalised at a time, so that the temporaries stay in cache
TOLERANCE = 1e-4  # on a token's log-probability: above float32's rounding, below any real change


@dataclass(frozen=True)
class PairScores:
    """The score of each pair's two sentences. A tie is wrong."""

    good: np.ndarray
    bad: np.ndarray

    @property
    def right(self) -> np.ndarray:
        return self.good > self.bad

    @property
    def tied(self) -> np.ndarray:
        return self.good == self.bad


def score_pairs(pairs: Sequence[Pair], score: Callable[[list[str]], np.ndarray]) -> PairScores:
    scores = score([pair.good for pair in pairs] + [pair.bad for pair in pairs])
    return PairScores(scores[: len(pairs)], scores[len(pairs) :])


def log_probabilities(
    model: Any,
    tokenizer: Any,
    sentences: Sequence[str],
    *,
    batch_size: int | None = None,
    progress: bool = False,
) -> np.ndarray:
    """log P(" " + sentence | BOS, else EOS) under a causal model, as lm-eval defines it.

    `batch_size` counts rows; by default a batch is as large as BATCH_LOGITS allows.
    """
    if model.config.is_encoder_decoder:
        raise ValueError("an encoder-decoder gives no probability to a sentence on its own")
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    if start is None:
        raise ValueError("the tokenizer has neither a BOS nor an EOS token to begin sentences with")
    if not sentences:
        return np.empty(0)
    sequences = [
        tokens if tokens[:1] == (start,) else (start, *tokens)
        for tokens in _continuations(tokenizer, sentences)
    ]
    context = context_length(model, tokenizer)
    _check_fit(model, sentences, [sequence[1:] for sequence in sequences], context)

    distinct = set(sequences)  # which also makes equal sentences tie exactly
    totals: dict[Tokens, float] = {}
    with evaluating(model), torch.no_grad():
        _check_causal(model, max(distinct, key=lambda sequence: (len(sequence), sequence)))
        rows = pack(distinct, min(ROW_SLOTS, context))
        as_trees = _reads_trees(model, rows)
        if not as_trees:
            rows = pack(distinct, width=0)
        with tqdm(total=len(distinct), unit=" sentences", disable=not progress, leave=False) as bar:
            # A model that failed the trial may feel padding too, as ProphetNet does.
            for batch in batches(rows, _batch_slots(model), batch_size, padded=as_trees):
                scored = _token_log_probabilities(model, batch, as_trees)
                totals |= {sequence: math.fsum(values) for sequence, values in scored.items()}
                _check_numbers({key: totals[key] for key in scored}, sequences, sentences)
                bar.update(len(scored))
    return np.array([totals[sequence] for sequence in sequences])


def pseudo_log_likelihoods(
    model: Any,
    tokenizer: Any,
    sentences: Sequence[str],
    *,
    batch_size: int | None = None,
    progress: bool = False,
) -> np.ndarray:
    """The sum over a sentence's tokens of log P(token | all the others), under a masked model."""
    if tokenizer.mask_token_id is None:
        raise ValueError("a masked language model needs a tokenizer with a mask token")
    if not sentences:
        return np.empty(0)
    encoded = tokenizer(list(sentences), return_special_tokens_mask=True, verbose=False)
    sequences = [tuple(tokens) for tokens in encoded["input_ids"]]
    _check_known(tokenizer, sentences, sequences)
    words = {
        sequence: [index for index, special in enumerate(specials) if not special]
        for sequence, specials in zip(sequences, encoded["special_tokens_mask"], strict=True)
    }
    # RoBERTa numbers its positions from after the padding id, so its table overstates its reach.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    context = context_length(model, tokenizer) - (0 if padding is None else padding + 1)
    _check_fit(model, sentences, [tokens if words[tokens] else () for tokens in sequences], context)

    by_length: dict[int, list[tuple[Tokens, int]]] = {}  # equal lengths need no padding
    for sequence, indices in words.items():
        by_length.setdefault(len(sequence), []).extend((sequence, index) for index in indices)
    totals = dict.fromkeys(words, 0.0)
    count = sum(map(len, by_length.values()))
    with (
        evaluating(model),
        torch.no_grad(),
        tqdm(total=count, unit=" tokens", disable=not progress, leave=False) as bar,
    ):
        for length, blanks in by_length.items():
            size = batch_size or max(1, _batch_slots(model) // length)
            for first in range(0, len(blanks), size):
                batch = blanks[first : first + size]
                inputs = torch.tensor([sequence for sequence, _ in batch], device=model.device)
                masked = (list(range(len(batch))), [index for _, index in batch])
                targets = inputs[masked]
                inputs[masked] = tokenizer.mask_token_id
                logits = model(input_ids=inputs, attention_mask=torch.ones_like(inputs)).logits
                values = logits[masked].float().log_softmax(-1).gather(1, targets[:, None])
                for (sequence, _), value in zip(batch, values[:, 0].tolist(), strict=True):
                    totals[sequence] += value
                _check_numbers({key: totals[key] for key, _ in batch}, sequences, sentences)
                bar.update(len(batch))
    return np.array([totals[sequence] for sequence in sequences])


def unigram_log_probabilities(counts: Any, tokenizer: Any, sentences: Sequence[str]) -> np.ndarray:
    """Scores from each token id's training count alone, plus one. Reordered tokens tie exactly."""
    smoothed = np.asarray(counts, dtype=np.float64) + 1
    table = np.log(smoothed / smoothed.sum()).tolist()
    sequences = _continuations(tokenizer, sentences)
    return np.array([math.fsum(table[token] for token in tokens) for tokens in sequences])


def _continuations(tokenizer: Any, sentences: Sequence[str]) -> list[Tokens]:
    sequences: list[Tokens] = []
    # In parts, because a fast tokenizer's encodings take a kilobyte or more a sentence.
    for first in range(0, len(sentences), 4096):
        texts = [" " + sentence for sentence in sentences[first : first + 4096]]
        encoded = tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )
        sequences += map(tuple, encoded["input_ids"])
    _check_known(tokenizer, sentences, sequences)
    return sequences


def _check_known(tokenizer: Any, sentences: Sequence[str], sequences: list[Tokens]) -> None:
    """Refuse text that the model would not see: its score would only measure its length."""
    unknown = tokenizer.unk_token_id
    lost = [text for text, tokens in zip(sentences, sequences, strict=True) if unknown in tokens]
    fate = f"turns words into the unknown token {tokenizer.unk_token}"
    if not lost:  # a tokenizer with no such token leaves out what it lacks
        dropped = {
            letter
            for letter in filter(str.isalnum, set().union(*sentences))
            if not tokenizer.decode(tokenizer.encode(letter, add_special_tokens=False)).strip()
        }
        lost = [text for text in sentences if not dropped.isdisjoint(text)] if dropped else []
        fate = f"drops unknown letters, such as {min(dropped, default='')!r},"
    if lost:
        raise ValueError(
            f"the tokenizer {fate} in {len(lost)} of {len(sentences)} sentences, so they cannot be "
            f"scored; remove their pairs, or use a model of their language: "
            + ", ".join(map(_quoted, lost[:5]))
        )


def _token_log_probabilities(
    model: Any, rows: Sequence[Row], as_trees: bool
) -> dict[Tokens, list[float]]:
    """One pass through the model's own forward, so that its scaling or capping of logits holds."""
    width = max(map(len, rows))

    def tensor(values: list[Any]) -> torch.Tensor:
        return torch.from_numpy(np.array(values, dtype=np.int64)).to(model.device)

    # Padding follows the real slots, none of which looks ahead.
    inputs = {
        "input_ids": tensor([row.tokens + row.tokens[:1] * (width - len(row)) for row in rows])
    }
    if as_trees:
        positions = tensor([row.positions + [0] * (width - len(row)) for row in rows])
        hidden = ~ancestor_mask(positions)[:, None]  # (rows, 1, query, key)
        inputs["attention_mask"] = hidden.to(model.dtype) * torch.finfo(model.dtype).min
        inputs["position_ids"] = positions
    # A model with a learned prompt returns logits for that too, in front.
    logits = model(**inputs, use_cache=False).logits[:, -width:].flatten(0, 1)
    parts = logits.split(max(1, CACHED_LOGITS // logits.shape[1]) if logits.is_cpu else len(logits))
    normalisers = torch.cat([part.float().logsumexp(-1) for part in parts])

    slots = tensor(
        [
            number * width + slot
            for number, row in enumerate(rows)
            for path in row.paths.values()
            for slot in path
        ]
    )
    sequences = [sequence for row in rows for sequence in row.paths]
    targets = tensor([token for sequence in sequences for token in sequence[1:]])
    values = iter((logits[slots, targets].float() - normalisers[slots]).tolist())
    return {sequence: list(islice(values, len(sequence) - 1)) for sequence in sequences}


def _reads_trees(model: Any, rows: Sequence[Row]) -> bool:
    """Whether packed rows give this model's plain results, on the rows likeliest not to.

    Recurrent and convolutional layers, ALiBi and windows shorter than a sentence all ignore or
    contradict the mask and positions that we pass. Trying it covers models that no list would.
    """
    branched = [row for row in rows if row.positions[-1] != len(row) - 1]
    if not branched:
        return False
    trial = [branched[0], max(reversed(rows), key=lambda row: max(row.positions))]
    try:
        packed = _token_log_probabilities(model, trial, as_trees=True)
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return False  # a fault that is not about the mask comes back on the plain path
    # The sequence in the last slot lies furthest from its prefix; the longest meets any window.
    paths = [(sequence, path, len(row)) for row in trial for sequence, path in row.paths.items()]
    probes = {sequence for sequence, path, width in paths if path[-1] == width - 1}
    probes.add(max(packed, key=len))
    for row in pack(probes, width=0):
        ((sequence, plain),) = _token_log_probabilities(model, [row], as_trees=False).items()
        if not np.allclose(packed[sequence], plain, rtol=0, atol=TOLERANCE):
            return False
    return True


def _check_causal(model: Any, sequence: Tokens) -> None:
    """Refuse a model that looks ahead: BERT loads as a "causal" model without complaint."""
    start, token = sequence[:2]
    other = (token + 1) % _vocabulary_size(model)
    first, second = (
        model(input_ids=torch.tensor([[start, following]], device=model.device), use_cache=False)
        .logits[0, -2]
        .float()
        for following in (token, other)
    )
    # Not exactly equal: a mixture of experts groups tokens, and so rounds, by their content.
    rounding = 16 * torch.finfo(model.dtype).eps * first.nan_to_num(0, 0, 0).abs().max()
    if ((first - second).abs() > rounding).any():
        raise ValueError(
            f"{type(model).__name__} is not causal: its predictions depend on later tokens, "
            "so they do not make a sentence's probability"
        )


def _check_fit(model: Any, sentences: Sequence[str], encoded: list[Tokens], context: int) -> None:
    vocabulary = _vocabulary_size(model)
    too_long = {}
    for sentence, tokens in zip(sentences, encoded, strict=True):
        if not tokens:
            raise ValueError(f"the tokenizer gives no tokens for {_quoted(sentence)}")
        if max(tokens) >= vocabulary:
            raise ValueError(
                f"the tokenizer does not match the model: {_quoted(sentence)} has token "
                f"{max(tokens)}, but the model knows only {vocabulary} tokens"
            )
        if len(tokens) > context:
            too_long[sentence] = f"{_quoted(sentence)} ({len(tokens)} tokens)"
    if too_long:
        raise ValueError(
            f"{len(too_long)} sentence(s) exceed the model's context of {context} tokens; "
            f"shorten or remove them: {', '.join(islice(too_long.values(), 5))}"
            + (", ..." if len(too_long) > 5 else "")
        )


def _check_numbers(
    totals: Mapping[Tokens, float], sequences: list[Tokens], sentences: Sequence[str]
) -> None:
    for sequence, total in totals.items():
        if math.isnan(total):
            raise FloatingPointError(
                f"the model gives NaN for {_quoted(sentences[sequences.index(sequence)])}: "
                "its weights have diverged, or it overflows in this precision"
            )


def _quoted(sentence: str) -> str:
    return repr(sentence if len(sentence) <= 80 else sentence[:77] + "...")


def context_length(model: Any, tokenizer: Any) -> int:
    config = model.config.get_text_config()
    for name in ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len"):
        if (getattr(config, name, None) or 0) > 0:
            return int(getattr(config, name))
    return int(tokenizer.model_max_length)


def _vocabulary_size(model: Any) -> int:
    return int(model.config.get_text_config().vocab_size)


def _batch_slots(model: Any) -> int:
    return min(BATCH_SLOTS, BATCH_LOGITS // _vocabulary_size(model))
