import numpy as np
import pytest
import torch
from tiny_architectures import dyad_names, tiny_model, tiny_tokenizer

from dyadlib import convert
from dyadlib.lab import deadline, finetuning, precision
from dyadlib.lab.finetuning import (
    Classifier,
    Input,
    Labelled,
    Tuning,
    finetune,
    load_body,
    predict,
)

ROWS = [Input([5, 9, 7, 3, 8], [0, 0, 1, 1, 1]), Input([4, 6], [0, 1])]
TUNING = Tuning(learning_rate=5e-3, batch=16, epochs=3)
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def accuracy(labels, predictions):
    return float((labels == predictions).mean())


def first_token_task(count, seed):
    """The label is in the first token, and a decoder has to carry it to the last."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=count)
    rows = [[2 + int(y), *rng.integers(5, 9, size=rng.integers(4)).tolist(), 1] for y in labels]
    return Labelled([Input(ids, [0] * len(ids)) for ids in rows], labels)


def decoder():
    return tiny_model("gpt2", n_layer=1, pad_token_id=None, **NO_DROPOUT)


def test_a_decoder_is_read_as_its_stock_classifier_reads_it():
    stock = tiny_model("opt", "AutoModelForSequenceClassification", word_embed_proj_dim=16)
    ours = Classifier(stock, 2)
    expected = torch.cat([stock(torch.tensor([row.ids])).logits for row in ROWS])
    torch.testing.assert_close(stock.score(ours.features(ROWS)), expected)


@pytest.mark.parametrize(("kind", "auto"), [("bert", "MaskedLM"), ("t5", "Seq2SeqLM")])
def test_an_encoder_is_averaged_over_its_own_tokens(kind, auto):
    model = tiny_model(kind, f"AutoModelFor{auto}")
    expected = []
    for ids, segments in (map(torch.tensor, ([row.ids], [row.segments])) for row in ROWS):
        states = model.bert(ids, token_type_ids=segments) if kind == "bert" else model.encoder(ids)
        expected.append(states.last_hidden_state.mean(1))
    torch.testing.assert_close(Classifier(model, 2).features(ROWS), torch.cat(expected))


def test_a_converted_decoder_with_no_pad_token_learns_and_is_left_as_it_was():
    model = convert(decoder(), init="fresh")
    before = {name: weight.clone() for name, weight in model.base_model.state_dict().items()}
    train, held_out, test = (first_token_task(n, seed) for seed, n in enumerate((256, 32, 64)))
    tuned = finetune(model, 3, train, held_out, accuracy, TUNING, seed=0)
    assert accuracy(test.labels, predict(tuned.classifier, test.inputs, TUNING)) == 1
    torch.testing.assert_close(model.base_model.state_dict(), before, rtol=0, atol=0)
    name = f"{dyad_names(model.base_model)[0]}.weight"
    assert not torch.equal(tuned.classifier.body.get_parameter(name), before[name])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_regression_is_learnt_in_mixed_precision(monkeypatch, dtype):
    monkeypatch.setattr(finetuning, "product_type", lambda device, mixed: dtype)
    tuning = Tuning(5e-3, batch=16, epochs=4, mixed_precision=True)
    train, test = (first_token_task(count, seed) for seed, count in enumerate((256, 32)))
    train = train._replace(labels=2.5 * train.labels)
    held_out = Labelled(train.inputs[:16], train.labels[:16])
    tuned = finetune(decoder(), 1, train, held_out, lambda *_: 0.0, tuning, seed=0)
    assert predict(tuned.classifier, test.inputs, tuning) == pytest.approx(2.5 * test.labels, abs=1)


@pytest.mark.parametrize(
    ("mixed", "has_units", "dtype"),
    [(True, True, torch.bfloat16), (True, False, torch.float32), (False, True, torch.float32)],
)
def test_a_cpu_multiplies_in_bfloat16_only_if_asked_and_able(monkeypatch, mixed, has_units, dtype):
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: has_units)
    classifier, seen = Classifier(decoder(), 2), []
    for layer in (classifier.body.h[0].mlp, classifier.head):
        layer.register_forward_hook(lambda _, inputs, output: seen.append(output.dtype))
    predict(classifier, ROWS, Tuning(5e-3, batch=16, epochs=1, mixed_precision=mixed))
    assert seen == [dtype, torch.float32]


def test_the_best_epoch_comes_back_and_patience_ends_the_search():
    train, held_out = (first_token_task(16, seed) for seed in (0, 1))
    train, seen = train._replace(labels=1.0 * train.labels), []

    def judge(labels, predictions):
        assert labels is held_out.labels
        seen.append(predictions)
        return [1.0, 3.0, 2.0, 2.5, 9.0][len(seen) - 1]

    tuning = Tuning(5e-3, batch=8, epochs=5, patience=2)
    tuned = finetune(decoder(), 1, train, held_out, judge, tuning, seed=0)
    found = predict(tuned.classifier, held_out.inputs, tuning)
    assert (tuned.epoch, len(tuned.curve)) == (2, 4)
    assert [np.array_equal(found, epoch) for epoch in seen] == [False, True, False, False]


def test_the_seed_alone_decides_a_run():
    model, rows = tiny_model("gpt2", n_layer=1), first_token_task(16, 0)
    curves = []
    for seed in (0, 0, 1):
        torch.rand(1)
        curves.append(finetune(model, 3, rows, rows, accuracy, TUNING, seed).curve)
    assert curves[0] == curves[1] != curves[2]


def test_a_stopped_run_goes_on_from_its_last_epoch_to_the_same_end(tmp_path, monkeypatch):
    rows, judged = first_token_task(32, 0), []
    job = tiny_model("gpt2", n_layer=1), 3, rows, rows, lambda *_: judged.append(1) or 0.0, TUNING
    whole = finetune(*job, seed=0)
    monkeypatch.setattr(finetuning, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(deadline, "seconds_left", lambda: 0)
    for _ in range(2):
        with pytest.raises(deadline.OutOfTime):
            finetune(*job, seed=0, checkpoint=tmp_path / "job" / "epoch")
    resumed = finetune(*job, seed=0, checkpoint=tmp_path / "job" / "epoch")
    assert (resumed.epoch, resumed.curve, len(judged)) == (whole.epoch, whole.curve, 6)
    torch.testing.assert_close(resumed.classifier.state_dict(), whole.classifier.state_dict())


def test_a_checkpoint_that_was_cut_short_is_named_and_the_run_starts_again(tmp_path, capsys):
    rows = first_token_task(16, 0)
    job = tiny_model("gpt2", n_layer=1), 3, rows, rows, accuracy, TUNING
    torch.save(torch.ones(999), file := tmp_path / "epoch")
    file.write_bytes(file.read_bytes()[:2000])
    assert finetune(*job, seed=0, checkpoint=file).curve == finetune(*job, seed=0).curve
    assert "epoch is damaged" in capsys.readouterr().out


def test_divergence_is_an_error():
    rows = first_token_task(32, 0)
    with pytest.raises(FloatingPointError, match="tuning_rate below"):
        finetune(decoder(), 3, rows, rows, accuracy, Tuning(1e30, batch=8, epochs=2), seed=0)


def test_a_checkpoint_may_lack_its_pooler_and_nothing_else(tmp_path):
    model = convert(tiny_model("bert", "AutoModelForMaskedLM"), init="fresh")
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    body, _ = load_body(tmp_path)
    assert dyad_names(body) == dyad_names(model.bert) != []
    torch.testing.assert_close(*(Classifier(one, 2).features(ROWS) for one in (body, model)))
    torch.testing.assert_close(body.state_dict(), load_body(tmp_path)[0].state_dict())

    model.config.num_hidden_layers += 1
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not a whole trained model"):
        load_body(tmp_path)


@pytest.mark.parametrize(("kind", "auto"), [("gpt_neox", "CausalLM"), ("distilbert", "MaskedLM")])
def test_a_saved_model_is_tuned_as_the_one_in_memory(kind, auto, tmp_path):
    model = convert(tiny_model(kind, f"AutoModelFor{auto}"), init="fresh")
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    rows = first_token_task(16, 0)
    saved, held = (
        finetune(one, 3, rows, rows, accuracy, TUNING, seed=0).curve[-1]
        for one in (load_body(tmp_path)[0], model)
    )
    assert saved == pytest.approx(held)
