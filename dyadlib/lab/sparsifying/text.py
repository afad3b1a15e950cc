"""The text to train, validate and test on, as blocks of token ids."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from dyadlib.lab import grammar
from dyadlib.lab.data import DataSource, fingerprint, load_dataset
from dyadlib.lab.progress import progress_bar
from dyadlib.lab.sparsifying.recipes import Recipe
from dyadlib.lab.text_blocks import token_blocks, unseen_passages

_SAMPLED_ROWS = 64
# The real text holds no code, which a model would otherwise be free to forget.
_OPENINGS = ("", "", "", "def")


@dataclass(frozen=True)
class Text:
    name: str
    fit: Tensor
    validation: Tensor
    test: Tensor
    is_sample: bool = False

    def source(self, *splits: str) -> DataSource:
        blocks = {split: getattr(self, split) for split in splits}
        rows = {split: len(ids) for split, ids in blocks.items()}
        return DataSource(self.name, rows, fingerprint(*blocks.values()), self.is_sample)


def real_text(tokenizer: Any, recipe: Recipe) -> Text:
    """WikiText-2's validation split, topped up with BoolQ's passages, and its test split.

    The last tenth of the former validates. No passage shares a run of words with what is held out.
    """
    splits = load_dataset("Salesforce/wikitext", "wikitext-2-raw-v1")
    lines, test = list(splits["validation"]["text"]), "".join(splits["test"]["text"])
    cut = len(lines) * 9 // 10
    validation = "".join(lines[cut:])
    name, fit = "WikiText-2", _blocks("".join(lines[:cut]), tokenizer, recipe)
    wanted = recipe.text_blocks - sampled_blocks(recipe)
    if len(fit) < wanted:
        unseen = unseen_passages(validation + test)
        name, fit = "WikiText-2 and BoolQ", torch.cat([fit, _blocks(unseen, tokenizer, recipe)])
    return Text(
        name,
        fit[:wanted],
        _blocks(validation, tokenizer, recipe)[: recipe.validation_blocks],
        _blocks(test, tokenizer, recipe),
    )


def sample_text(tokenizer: Any, recipe: Recipe) -> Text:
    fit, validation, test = (
        _blocks(" ".join(grammar.sentences(1000, seed)), tokenizer, recipe) for seed in range(3)
    )
    fit = fit[: recipe.text_blocks - sampled_blocks(recipe)]
    return Text("toy grammar", fit, validation[: recipe.validation_blocks], test, is_sample=True)


def sampled_blocks(recipe: Recipe) -> int:
    return int(recipe.text_blocks * recipe.sampled_share)


@torch.no_grad()
def written_by(model: Any, tokenizer: Any, recipe: Recipe) -> Tensor:
    """Blocks drawn from the model's own distribution, which stand in for its training corpus."""
    generator = torch.Generator(model.device).manual_seed(recipe.seed)
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    openings = [tokenizer(text, add_special_tokens=False).input_ids[:1] for text in _OPENINGS]
    second = torch.tensor([ids[0] if ids else -1 for ids in openings], device=model.device)
    blocks = torch.full((sampled_blocks(recipe), recipe.length), start, device=model.device)
    if not len(blocks):
        return blocks.cpu()
    batches = blocks.split(_SAMPLED_ROWS)
    with progress_bar("sampled text", len(batches) * (recipe.length - 1)) as bar:
        for ids in batches:
            cache = DynamicCache(config=model.config)
            forced = second.repeat(len(ids))[: len(ids)]
            for at in range(1, recipe.length):
                output = model(ids[:, at - 1 : at], cache=cache, use_cache=True)
                totals = output.logits[:, -1].softmax(-1).cumsum(-1)
                # torch.multinomial would draw a number for every token of the vocabulary.
                draws = torch.rand(len(ids), 1, generator=generator, device=model.device)
                drawn = torch.searchsorted(totals, draws * totals[:, -1:])[:, 0]
                ids[:, at] = torch.where(forced >= 0, forced, drawn) if at == 1 else drawn
                bar.update()
    return blocks.cpu()


def batch_at(step: int, blocks: int, recipe: Recipe) -> Tensor:
    """The rows that a step trains on. Each pass over the text has its own order."""
    epoch, index = divmod(step, max(1, blocks // recipe.rows))
    order = torch.randperm(
        blocks, generator=torch.Generator().manual_seed(recipe.seed + 7919 * epoch)
    )
    return order[index * recipe.rows :][: recipe.rows]


def _blocks(text: str, tokenizer: Any, recipe: Recipe) -> Tensor:
    """In a fixed random order."""
    blocks = token_blocks(text, tokenizer, recipe.length)
    return blocks[torch.randperm(len(blocks), generator=torch.Generator().manual_seed(0))]
