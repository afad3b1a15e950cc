import copy
import math
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoTokenizer

from dyadlib import DyadLinear
from dyadlib.lab import trainer, training
from dyadlib.lab.corpus import describe_words, grammar_corpus
from dyadlib.lab.run import Run
from dyadlib.lab.training_plans import plan

JOBS = {job.name: job for job in plan("smoke")}
FIRST = plan("smoke")[0]


@pytest.fixture(scope="module")
def text():
    return training.tokenize("smoke", FIRST.text, FIRST.recipe.length)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run("smoke", tmp_path_factory.mktemp("pretraining"))


@pytest.fixture(scope="module")
def models(run):
    return training.pretrained_models(run)


def next_token_loss(model, blocks):
    ids = torch.as_tensor(blocks, dtype=torch.long)
    return cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def refuse_to_train(*_):
    pytest.fail("trained again")


def test_saved_models_have_the_reported_loss(models, text):
    assert len(text.validation) % FIRST.recipe.batch, "a short last batch must be weighted rightly"
    assert [m.label for m in models] == ["OPT dense", "OPT IT-4", "Pythia dense", "Pythia IT-4"]
    for pretrained in models:
        model = AutoModelForCausalLM.from_pretrained(pretrained.folder)
        numbers = pretrained.result.numbers
        with torch.no_grad():
            loss = next_token_loss(model, text.validation).item()
        assert numbers["validation_loss"] == pytest.approx(loss, rel=1e-5)
        assert numbers["parameters"] == sum(p.numel() for p in model.parameters())
        layers = sum(isinstance(module, DyadLinear) for module in model.modules())
        assert (layers, bool(numbers["backends"])) == (
            (0, False) if pretrained.arm == "dense" else (2, True)
        )


def test_saved_tokenizer_is_the_one_trained_on(models, text):
    saved, line = AutoTokenizer.from_pretrained(models[0].folder), "The QUEENS waited, naïvely."
    assert saved(line)["input_ids"] == text.tokenizer(line)["input_ids"]
    assert saved.bos_token_id == text.train[0, 0]


def test_unigram_floor_counts_the_training_text(models, text):
    counts = Counter(text.train.ravel().tolist())
    total = text.train.size + len(text.tokenizer)
    predicted = [token for block in text.validation.tolist() for token in block[1:]]
    floor = sum(math.log(total / (counts[token] + 1)) for token in predicted) / len(predicted)
    assert models[0].result.numbers["unigram_loss"] == pytest.approx(floor)
    assert all(model.result.numbers["validation_loss"] < floor - 0.5 for model in models)


@pytest.mark.parametrize("name", ["OPT 10M IT-4", "Pythia 10M dense"])
def test_training_equals_a_plain_loop(tmp_path, text, name):
    job, steps, warmup = JOBS[name], 7, 2
    recipe = replace(job.recipe, steps=steps, warmup_steps=warmup, log_every=5, weight_decay=1.0)
    model = training.build_model(job.architecture, job.arm)
    twin = copy.deepcopy(model)
    numbers = trainer.train(model, text.train, text.validation, recipe, 3, tmp_path, name)

    groups = [
        {"params": [p for p in twin.parameters() if p.ndim > 1], "weight_decay": 1.0},
        {"params": [p for p in twin.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.9, recipe.beta2)), []
    order = np.random.default_rng(3).permutation(len(text.train))
    for step in range(steps):
        share = step / warmup if step < warmup else (steps - step) / (steps - warmup)
        for group in optimizer.param_groups:
            group["lr"] = share * recipe.learning_rate
        loss = next_token_loss(twin, text.train[order[step * recipe.batch :][: recipe.batch]])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())

    expected = [[5, np.mean(losses[:5])], [7, np.mean(losses[5:])]]
    np.testing.assert_allclose(numbers["train_curve"], expected, rtol=1e-5)
    final = [[7, next_token_loss(twin, text.validation).item()]]
    np.testing.assert_allclose(numbers["validation_curve"], final, rtol=1e-5)


def test_batches_depend_on_the_seed_alone(tmp_path, text):
    def batches(name, seed):
        job, seen = JOBS[name], []

        def record(module, inputs):
            if module.training:
                seen.append(inputs[0].tolist())

        model = training.build_model(replace(job.architecture, dropout=0.1), job.arm)
        model.get_input_embeddings().register_forward_pre_hook(record)
        recipe, folder = replace(job.recipe, steps=5), tmp_path / f"{name} {seed}"
        trainer.train(model, text.train[:20], text.validation[:2], recipe, seed, folder, name)
        return seen

    first, *others = (batches(name, 0) for name in JOBS)
    assert others == [first] * 3
    assert batches(FIRST.name, 1) != first
    rows = [row for batch in first for row in batch]
    assert sorted(rows[:20]) == sorted(rows[20:]) == sorted(text.train[:20].tolist())
    assert rows[:20] != rows[20:]


@pytest.mark.parametrize("name", ["OPT 10M dense", "Pythia 10M dense"])
def test_arms_start_alike_outside_the_feed_forward_layers(name):
    def weights(arm):
        torch.manual_seed(5)
        return training.build_model(JOBS[name].architecture, arm).state_dict()

    dense, dyad = weights("dense"), weights("IT-4")
    differ = {key.split(".")[-2] for key in dense if not torch.equal(dense[key], dyad[key])}
    assert differ in ({"fc1", "fc2"}, {"dense_h_to_4h", "dense_4h_to_h"})


def test_finished_models_are_reused(run, models, monkeypatch):
    monkeypatch.setattr(training, "train", refuse_to_train)
    assert training.pretrained_models(run) == models
    assert training.pretrained_models(run, only="pythia") == models[2:]


def test_lost_weights_are_trained_again_only_when_needed(run, models, tmp_path, monkeypatch):
    shutil.copytree(run.out / "results", tmp_path / "results")
    moved = Run("smoke", tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(training, "train", refuse_to_train)
        (kept,) = training.pretrained_models(moved, "OPT IT-4", need_weights=False)
    assert not kept.folder.exists()
    (again,) = training.pretrained_models(moved, "OPT IT-4")
    assert kept.result.numbers == again.result.numbers == models[1].result.numbers
    assert (again.folder / "model.safetensors").is_file()


def test_changed_recipe_does_not_reuse_a_result(run, models):
    (longer,) = training.pretrained_models(run, "OPT dense", steps=65)
    assert [step for step, _ in longer.result.numbers["validation_curve"]] == [20, 40, 60, 65]
    assert longer.folder != models[0].folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"learning_rate": 1e6}, "diverged: its loss is nan"),
        ({"learning_rate": 10}, r"diverged: its loss is [\d.e+]+ at step 20"),
        ({"steps": 2}, "diverged or stopped too soon"),
    ],
)
def test_diverged_run_is_an_error_every_time(tmp_path, changes, message):
    for _ in range(2):
        with pytest.raises(FloatingPointError, match=f"OPT IT-4, seed 0 {message}"):
            training.pretrained_models(Run("smoke", tmp_path), "OPT IT-4", **changes)
    assert not list(tmp_path.glob("results/*/*.json"))
    assert not list(tmp_path.glob("checkpoints/*/*/model"))


@pytest.mark.parametrize("preset", ["gpu", "paper"])
def test_gpu_presets_refuse_a_cpu_before_loading_text(tmp_path, monkeypatch, preset):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(training, "tokenize", refuse_to_train)
    with pytest.raises(RuntimeError, match=f"the {preset} preset needs a CUDA GPU"):
        training.pretrained_models(Run(preset, tmp_path))


def test_paper_jobs_train_and_are_named_by_the_words_read(tmp_path, monkeypatch):
    """The paper's plan, shrunk: epochs, a constant rate, OPT-350m's layout and two corpora."""

    def shrunk(job):
        sizes = {"layers": 1, "width": 32, "heads": 1, "vocabulary": 400, "embedding_width": 16}
        recipe = {"length": 16, "epochs": 2, "warmup_steps": 2, "learning_rate": 1e-2}
        return replace(
            job,
            architecture=replace(job.architecture, **sizes),
            text=replace(job.text, tokenizer=400),
            recipe=replace(job.recipe, use_gpu=False, **recipe),
        )

    sentences = {"10M": 1000, "100M": 1500}
    monkeypatch.setattr(training, "plan", lambda *args: [shrunk(job) for job in plan(*args)])
    monkeypatch.setattr(training, "babylm", lambda track, _: grammar_corpus(sentences[track]))
    trained = training.pretrained_models(Run("paper", tmp_path), "OPT-350m IT-4")
    for model, count in zip(trained, sentences.values(), strict=True):
        words, numbers = describe_words(grammar_corpus(count).words), model.result.numbers
        assert model.label == f"OPT-350m ({words}) IT-4"
        assert 0 <= numbers["tokens_seen"] - 2 * numbers["train_tokens"] < 32 * 16
