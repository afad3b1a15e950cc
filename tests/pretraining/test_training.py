import copy
import math
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from smoke_training import (
    assert_same,
    next_token_loss,
    smoke_plan,
    smoke_tokens,
    trained,
    value,
    watching,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from dyadlib import DyadLinear
from dyadlib.lab import pretraining
from dyadlib.lab.architectures import FAMILIES, build_model
from dyadlib.lab.corpus import describe_words, grammar_corpus
from dyadlib.lab.long_context import with_long_context
from dyadlib.lab.pretraining import pretrain_all, pretrained_models
from dyadlib.lab.pretraining_presets import plan
from dyadlib.lab.run import Run
from dyadlib.lab.team import ALONE
from dyadlib.lab.tokens import pack
from dyadlib.lab.training import Learner, train


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run("smoke", tmp_path_factory.mktemp("pretraining"))


@pytest.fixture(scope="module")
def models(run):
    return [model for family in FAMILIES for model in pretrained_models(run, family)]


def test_saved_models_have_the_reported_loss(models):
    validation = smoke_tokens().validation
    assert len(validation) % models[0].recipe.batch, "a short last batch must be weighted rightly"
    assert [model.arm.name for model in models] == ["dense", "IT-4"] * 3
    for pretrained in models:
        model = AutoModelForCausalLM.from_pretrained(pretrained.folder)
        with torch.no_grad():
            loss = next_token_loss(model, validation).item()
        assert value(pretrained, "validation loss") == pytest.approx(loss, rel=1e-5)
        assert value(pretrained, "parameters") == sum(p.numel() for p in model.parameters())
        layers = sum(isinstance(module, DyadLinear) for module in model.modules())
        expected = (0, False) if pretrained.arm.name == "dense" else (2, True)
        assert (layers, bool(pretrained.rows.backends[0])) == expected


def test_the_long_context_stage_goes_on_from_each_model_and_keeps_its_columns(run, models):
    for start, longer in zip(models[:4], with_long_context(run, models[:4]), strict=True):
        assert (longer.recipe.length, longer.recipe.by_sentence) == (128, False)
        assert longer.labels == start.labels and longer.result.builds_on == (start.result.key,)
        ids = torch.as_tensor(pack(start.corpus.validation, start.tokenizer(), 128)).long()
        for metric, one in {"loss before": start, "loss after": longer}.items():
            loss = one.load()(ids, labels=ids).loss.item()
            assert value(longer, metric) == pytest.approx(loss, rel=1e-4)
        assert value(longer, "loss after") < value(longer, "loss before")
    assert with_long_context(run, [longer]) == [longer]


def test_saved_tokenizer_is_the_one_trained_on(models):
    saved, line = AutoTokenizer.from_pretrained(models[0].folder), "The QUEENS waited, naïvely."
    assert saved(line)["input_ids"] == smoke_tokens().tokenizer(line)["input_ids"]
    assert saved.bos_token_id == smoke_tokens().train[0, 0]


def test_unigram_floor_counts_the_training_text(models):
    text = smoke_tokens()
    counts, total = Counter(text.train.ravel().tolist()), text.train.size + len(text.tokenizer)
    predicted = [token for block in text.validation.tolist() for token in block[1:]]
    floor = sum(math.log(total / (counts[token] + 1)) for token in predicted) / len(predicted)
    assert value(models[0], "unigram loss") == pytest.approx(floor)
    assert all(value(model, "validation loss") < floor - 0.5 for model in models)


@pytest.mark.parametrize(
    ("only", "optimiser"), [("OPT IT-4", "AdamW"), ("Pythia dense", "AdamW"), ("dense", "Muon")]
)
def test_training_equals_a_plain_loop_on_torchs_optimisers(tmp_path, only, optimiser):
    one, text = smoke_plan(only, optimiser=optimiser), smoke_tokens()
    recipe = replace(one.recipe, steps=20, evaluate_every=100, weight_decay=1.0, decay_share=0.25)
    model = build_model(one.architecture.config(), one.arm)
    model.config.bos_token_id = text.tokenizer.bos_token_id
    twin = copy.deepcopy(model)
    log = train(Learner(model, recipe), text, recipe, 3, tmp_path, only, ALONE)

    def adamw(weights, decay):
        return torch.optim.AdamW(weights, betas=(0.9, recipe.beta2), weight_decay=decay)

    if optimiser == "Muon":
        inner = torch.optim.Muon(twin.model.layers.parameters(), weight_decay=1.0)
        rate = recipe.learning_rate
        peaks = {inner: rate, adamw([twin.lm_head.weight], 1.0): recipe.embedding_share * rate}
    else:
        matrices, rest = ([p for p in twin.parameters() if (p.ndim > 1) == x] for x in (1, 0))
        peaks = dict.fromkeys([adamw(matrices, 1.0), adamw(rest, 0.0)], recipe.learning_rate)
    order, losses = np.random.default_rng(3).permutation(len(text.train)), []
    for step, share in enumerate([0.5, *[1.0] * 15, 0.8, 0.6, 0.4, 0.2]):
        loss = next_token_loss(twin, text.train[order[step * recipe.batch :][: recipe.batch]])
        twin.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        for each, peak in peaks.items():
            each.param_groups[0]["lr"] = share * peak
            each.step()
        losses.append(loss.item())

    tolerance = 2e-3 if optimiser == "Muon" else 1e-4  # torch's Muon works in bfloat16
    expected = [[10, np.mean(losses[:10])], [20, np.mean(losses[10:])]]
    np.testing.assert_allclose(log["training"], expected, rtol=tolerance)
    final = [[20, next_token_loss(twin, text.validation).item()]]
    np.testing.assert_allclose(log["validation"], final, rtol=tolerance)


def test_batches_depend_on_the_seed_alone(tmp_path):
    text = replace(smoke_tokens(), train=smoke_tokens().train[:20])

    def batches(only, seed):
        one = smoke_plan(only, dropout=0.1, steps=5)
        learner = Learner(build_model(one.architecture.config(), one.arm), one.recipe)
        with watching() as seen:
            train(learner, text, one.recipe, seed, tmp_path / f"{only} {seed}", only, ALONE)
        return [row for batch in seen["batches"] for row in batch]

    rows = batches("OPT dense", 0)
    assert rows == batches("Pythia IT-4", 0) != batches("OPT dense", 1)
    assert sorted(rows[:20]) == sorted(rows[20:]) == sorted(text.train.tolist())
    assert rows[:20] != rows[20:]


def test_lost_weights_are_trained_again_only_when_needed(run, models, tmp_path):
    shutil.copytree(run.out / "results", tmp_path / "results")
    with watching() as seen:
        kept = trained(tmp_path, smoke_plan("IT-4"))
    assert not seen["batches"] and not kept.folder.exists()
    assert_same(kept, models[1])


def test_another_recipe_tokenizer_or_config_is_trained_anew(run, models):
    one = smoke_plan("dense")
    changed = [
        replace(one, recipe=replace(one.recipe, steps=65)),
        replace(one, text=replace(one.text, tokenizer=400)),
        replace(one, architecture=replace(one.architecture, heads=2)),
    ]
    losses = {value(model, "validation loss") for model in pretrain_all(run, [one, *changed])}
    assert len(losses) == 4 and value(models[0], "validation loss") in losses


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 1e30}, "diverged: its loss is nan"),
        ({"learning_rate": 10}, r"diverged: its loss is [\d.e+]+ at step 20"),
        ({"steps": 2}, "diverged, overfitted or stopped too soon"),
    ],
)
def test_diverged_run_is_an_error_every_time(tmp_path, changes, message):
    for _ in range(2):
        with pytest.raises(FloatingPointError, match=f"OPT IT-4, seed 0 {message}"):
            pretrained_models(Run("smoke", tmp_path), "OPT IT-4", **changes)
    assert not list(tmp_path.glob("results/*/*.json"))
    assert not list(tmp_path.glob("checkpoints/*/*/model"))


@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_gpu_presets_refuse_a_cpu_before_loading_text(tmp_path, monkeypatch, preset):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(pretraining, "load_text", None)
    with pytest.raises(RuntimeError, match="needs a CUDA GPU"):
        pretrained_models(Run(preset, tmp_path))


def test_paper_jobs_train_and_are_named_by_the_words_read(tmp_path, monkeypatch):
    """The paper's plan, shrunk: epochs, a constant rate, OPT-350m's layout and two corpora."""
    sizes = {"depth": 1, "width": 32, "ff_width": 64, "heads": 1, "vocabulary": 400}
    recipe = {"length": 16, "epochs": 2, "warmup_steps": 2, "learning_rate": 1e-2}
    plans = [
        replace(
            one,
            architecture=replace(one.architecture, embedding_width=16, **sizes),
            text=replace(one.text, tokenizer=400),
            recipe=replace(one.recipe, use_gpu=False, **recipe),
        )
        for one in plan("paper", "OPT-350m IT-4")
    ]
    sentences = {"10M": 1000, "100M": 1500}
    monkeypatch.setattr(pretraining, "babylm", lambda track, *_: grammar_corpus(sentences[track]))
    models = pretrain_all(Run("paper", tmp_path), plans)
    for model, count in zip(models, sentences.values(), strict=True):
        words = describe_words(grammar_corpus(count).words)
        assert model.labels["model"] == f"OPT-350m ({words}, own tokenizer)"
        assert 0 <= value(model, "tokens read") - 2 * value(model, "corpus tokens") < 32 * 16
