"""Dense against DYAD feed-forward blocks in language models pretrained on BabyLM."""

from dyadlib.studies.pretraining.figures import loss_curves
from dyadlib.studies.pretraining.report import answer, by_seed, perplexity_table, published_blimp
from dyadlib.studies.pretraining.sizes import paper_sizes, plan_table

__all__ = [
    "answer",
    "by_seed",
    "loss_curves",
    "paper_sizes",
    "perplexity_table",
    "plan_table",
    "published_blimp",
]
