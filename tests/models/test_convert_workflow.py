"""What users do next with a converted model, each against its dense twin."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from tiny_architectures import VOCABULARY, inputs_for, output_of, tiny_model, tiny_tokenizer
from torch.testing import assert_close

import dyadlib
from dyadlib import convert, densify


def model_and_twin(model_type, variant="it", **overrides):
    model = convert(tiny_model(model_type, **overrides), 4, variant, "all", init="fresh")
    return model, densify(copy.deepcopy(model))


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@pytest.mark.parametrize("model_type", ["opt", "gpt2", "gpt_neox", "llama"])
def test_generate_with_a_cache_and_beams(model_type):
    options = {"max_new_tokens": 5, "num_beams": 2}
    ours, theirs = (m.generate(**inputs_for(m), **options) for m in model_and_twin(model_type))
    assert ours.shape[1] > 6 and torch.equal(ours, theirs)


def test_a_pipeline_loads_the_folder(tmp_path):
    texts = []
    for name, model in zip(("dyad", "dense"), model_and_twin("gpt_neox"), strict=True):
        model.save_pretrained(tmp_path / name)
        tiny_tokenizer().save_pretrained(tmp_path / name)
        pipeline = transformers.pipeline("text-generation", str(tmp_path / name), device="cpu")
        texts.append(pipeline("w5 w9", max_new_tokens=4, do_sample=False)[0]["generated_text"])
    assert len(texts[0].split()) > 2 and texts[0] == texts[1]


def test_the_attention_implementation_can_be_chosen(tmp_path):
    model, twin = model_and_twin("llama")
    model.set_attn_implementation("eager")
    assert model.model.layers[0].self_attn.config._attn_implementation == "eager"
    assert_close(output_of(model), output_of(twin))
    assert len(model(**inputs_for(model), output_attentions=True).attentions) == 2


def test_trainer_learns_and_resumes_to_the_same_weights(tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2, VOCABULARY, (4, 8))]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        learning_rate=1e-2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
    )
    (unbroken, _), (resumed, _) = model_and_twin("gpt_neox"), model_and_twin("gpt_neox")
    trainer = transformers.Trainer(unbroken, arguments, train_dataset=rows)
    trainer.train()
    assert trainer.state.log_history[5]["loss"] < trainer.state.log_history[0]["loss"] - 0.5

    transformers.Trainer(resumed, arguments, train_dataset=rows).train(
        str(tmp_path / "checkpoint-3")
    )
    assert_close(resumed.state_dict(), unbroken.state_dict())
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-6")
    assert_close(loaded.state_dict(), unbroken.state_dict())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_recomputes_and_gives_the_same_gradients(reentrant):
    plain = model_and_twin("llama")[0].train()
    frugal, calls = copy.deepcopy(plain), []
    frugal.gradient_checkpointing_enable({"use_reentrant": reentrant})
    frugal.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda *_: calls.append(1))
    for model in (plain, frugal):
        output_of(model).square().mean().backward()
    assert len(calls) == 2
    assert_close([p.grad for p in frugal.parameters()], [p.grad for p in plain.parameters()])


def test_torch_compile_takes_the_whole_graph():
    model, twin = model_and_twin("llama", num_hidden_layers=1)
    tokens = inputs_for(model)["input_ids"]
    compiled = torch.compile(Logits(model), fullgraph=True, backend="aot_eager")
    ours, theirs = compiled(tokens), Logits(twin)(tokens)
    assert_close(ours, theirs)
    (ours.square().mean() + theirs.square().mean()).backward()
    assert_close(model.model.embed_tokens.weight.grad, twin.model.embed_tokens.weight.grad)


def test_an_export_runs_at_other_sizes_in_torch_and_in_onnx_runtime(tmp_path):
    model, twin = model_and_twin("gpt_neox", "dt", num_hidden_layers=1)
    example, other = inputs_for(model)["input_ids"], torch.randint(2, VOCABULARY, (3, 9))
    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(Logits(model).eval(), (example,), dynamic_shapes=sizes)
    assert_close(program.module()(other), Logits(twin)(other))

    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = runtime.InferenceSession(tmp_path / "model.onnx", providers=["CPUExecutionProvider"])
    (logits,) = session.run(None, {"tokens": other.numpy()})
    assert_close(torch.from_numpy(logits), Logits(twin)(other))


def test_the_stock_lm_eval_command_scores_the_folder(tmp_path):
    model, twin = model_and_twin("opt")
    model.save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"context": "w5 w9", "word": " w7"}))
    task = {
        "task": "next_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "context",
        "doc_to_target": "word",
        "metric_list": [{"metric": "perplexity"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    command = (
        "-m lm_eval --model hf --model_args pretrained=model,trust_remote_code=True "
        "--tasks task.yaml --device cpu --output_path out"
    )
    paths = [str(Path(dyadlib.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    settings = {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, *command.split()],
        cwd=tmp_path,
        env=os.environ | settings | {"HF_HOME": str(tmp_path / "cache")},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    (report,) = (tmp_path / "out").rglob("results*.json")
    perplexity = json.loads(report.read_text())["results"]["next_word"]["perplexity,none"]
    probability = twin(torch.tensor([[5, 9]])).logits[0, -1].softmax(-1)[7].item()
    assert perplexity == pytest.approx(1 / probability, rel=1e-4)
