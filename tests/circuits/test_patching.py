"""Patching and attribution, against the model's own forward pass under hooks."""

from itertools import compress

import pytest
import torch
from notebook_code import run_notebook
from tiny_architectures import tiny_model
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from dyadlib import convert
from dyadlib.lab.circuit_graph import Anatomy, Graph
from dyadlib.lab.circuit_pairs import keeping_pairs, open_pairs, pair_scores
from dyadlib.lab.circuit_patching import (
    Twins,
    answers,
    edge_scores,
    keeping_edges,
    keeping_heads,
    metric_keeping,
)
from dyadlib.lab.circuit_prompts import Prompt
from dyadlib.lab.fast_layers import hasten
from dyadlib.models.gated_attention import gate_attention, watching_gates

PROMPT = Prompt((5, 9, 7, 30, 11, 4), (5, 9, 21, 30, 40, 4), (8,), (13,))
OTHERS = [
    Prompt((3, 4, 5, 6), (7, 4, 5, 6), (8, 9), (10, 11), by_probability=True),
    Prompt((6, 2, 17, 33, 12, 4), (6, 3, 17, 33, 12, 4), (20,), ()),
]
MODELS = {
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "neox": ("gpt_neox", {}),
    "neox, sequential": ("gpt_neox", {"use_parallel_residual": False}),
    "opt": ("opt", {"word_embed_proj_dim": 16}),
    "llama": ("llama", {"num_key_value_heads": 2}),
    "olmo": ("olmo", {"clip_qkv": 1.0}),
    "nanochat": ("nanochat", {"final_logit_softcapping": None}),
}


def build(name="gpt2", kind="dense"):
    """With weights large enough for every path to matter, and biases that are not zero."""
    family, options = MODELS[name]
    model = tiny_model(family, **options)
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    if kind == "gated":
        gate_attention(model, bias=0.0)
    elif kind == "dyad":
        convert(model, targets="all")
    return model.double()


@torch.no_grad()
def own_logits(model, ids):
    return model(torch.tensor([ids])).logits[0, -1]


def assert_close(ours, theirs):
    # Llama's and OLMo's norms work in float32.
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=0)


def test_the_graph_has_gpt2s_32491_edges_and_names_them():
    graph = Graph(12, 12, 12)
    assert graph.edges == 32_491
    assert graph.names()[::32_490] == [("embedding", "a0.0.q"), ("m11", "logits")]
    assert Graph(12, 12, 12, is_parallel=True).edges == 32_491 - 144
    assert Graph(1, 4, 2).targets[4:8] == ["a0.0-1.k", "a0.2-3.k", "a0.0-1.v", "a0.2-3.v"]


@pytest.mark.parametrize("kind", ["dense", "gated", "dyad"])
@pytest.mark.parametrize("name", MODELS)
def test_keeping_all_gives_the_clean_logits_and_none_the_corrupted(name, kind):
    model = build(name, kind)
    expected = torch.stack([own_logits(model, ids) for ids in (PROMPT.clean, PROMPT.corrupted)])
    assert (expected[0] - expected[1]).abs().max() > 0.01
    anatomy, shares = Anatomy(model), []
    twins, graph = Twins(anatomy, [PROMPT]), anatomy.graph
    for run, units in ((keeping_edges, graph.edges), (keeping_heads, 8)):
        kept = torch.tensor([[True], [False]]).repeat(1, units)
        with watching_gates(model, lambda layer, scores, gates: shares.append(gates.mean())):
            assert_close(run(anatomy, twins, kept), expected)
    assert (kind == "gated") == bool(shares and 0 < torch.stack(shares).mean() < 0.7)


@torch.no_grad()
def gpt2_by_definition(model, graph, kept):
    """Each input sums its sources' outputs: this run's on kept edges, else the corrupted run's.

    Every input gets a whole call of the model's own modules, on the whole prompt.
    """
    body, kept = model.transformer, set(compress(graph.names(), kept))

    def run(ids, corrupted):
        outputs = {"embedding": body.wte(torch.tensor([ids])) + body.wpe.weight[: len(ids)]}
        biases = 0

        def into(target):
            chosen = (
                output if corrupted is None or (source, target) in kept else corrupted[source]
                for source, output in outputs.items()
            )
            return sum(chosen) + biases

        for layer, block in enumerate(body.h):
            heads = {}
            for head in range(4):
                query, key, value = (
                    block.attn.c_attn(block.ln_1(into(f"a{layer}.{head}.{part}")))
                    .chunk(3, -1)[index]
                    .chunk(4, -1)[head]
                    for index, part in enumerate("qkv")
                )
                result = torch.nn.functional.scaled_dot_product_attention(
                    query, key, value, is_causal=True, scale=8**-0.5 / (layer + 1)
                )
                heads[f"a{layer}.{head}"] = result @ block.attn.c_proj.weight.chunk(4)[head]
            outputs |= heads
            biases = biases + block.attn.c_proj.bias
            outputs[f"m{layer}"] = block.mlp(block.ln_2(into(f"m{layer}")))
        return outputs, model.lm_head(body.ln_f(into("logits")))[0, -1]

    return run(PROMPT.clean, run(PROMPT.corrupted, None)[0])[1]


def test_any_set_of_edges_gives_the_logits_of_the_definition():
    model = build()
    anatomy = Anatomy(model)
    kept = torch.rand(6, anatomy.graph.edges) < torch.tensor([[0.1, 0.2, 0.3, 0.5, 0.7, 0.9]]).T
    expected = torch.stack([gpt2_by_definition(model, anatomy.graph, row) for row in kept])
    assert_close(keeping_edges(anatomy, Twins(anatomy, [PROMPT]), kept), expected)


def hooked_head_logits(model, kept):
    ends = ("attn.c_proj", "attention.dense", "out_proj", "o_proj")
    outputs = [module for name, module in model.named_modules() if name.endswith(ends)]
    seen = []
    hooks = [each.register_forward_pre_hook(lambda _, x: seen.append(x[0])) for each in outputs]
    own_logits(model, PROMPT.corrupted)
    for module, mask, corrupted in zip(outputs, kept.view(2, 4), list(seen), strict=True):
        keep = mask.repeat_interleave(8)
        patch = lambda _, x, keep=keep, other=corrupted: x[0].where(keep, other)  # noqa: E731
        hooks.append(module.register_forward_pre_hook(patch))
    logits = own_logits(model, PROMPT.clean)
    for hook in hooks:
        hook.remove()
    return logits


@pytest.mark.parametrize("name", MODELS)
def test_patched_heads_match_hooks_on_the_models_own_pass(name):
    model = build(name, "gated")
    anatomy = Anatomy(model)
    twins = Twins(anatomy, [PROMPT])
    kept = torch.rand(4, 8) < 0.6
    kept[0, :4] = kept[2] = True  # rows that join late, out of order
    expected = torch.stack([hooked_head_logits(model, row) for row in kept])
    assert_close(keeping_heads(anatomy, twins, kept), expected)


@pytest.mark.parametrize("kind", ["dense", "gated", "dyad"])
@pytest.mark.parametrize("name", ["gpt2", "neox", "llama"])
def test_scores_agree_with_patching_each_edge_where_the_change_is_small(name, kind):
    model = build(name, kind)
    table = model.get_input_embeddings().weight.data
    for ours, theirs in zip(PROMPT.clean, PROMPT.corrupted, strict=True):
        table[theirs] = table[ours].lerp(table[theirs], 0.003)
    anatomy = Anatomy(model)
    all_but_one = torch.eye(anatomy.graph.edges) == 0
    patched = metric_keeping("edges", anatomy, PROMPT, all_but_one)
    exact = PROMPT.metric(own_logits(model, PROMPT.clean)) - patched
    scores = edge_scores(anatomy, [PROMPT])
    assert (scores - exact).norm() < 0.03 * exact.norm()


def test_integrated_scores_out_of_the_embedding_add_up_to_the_whole_effect():
    model = build()
    anatomy = Anatomy(model)
    clean, corrupted = (own_logits(model, ids) for ids in (PROMPT.clean, PROMPT.corrupted))
    effect = float(PROMPT.metric(clean) - PROMPT.metric(corrupted))
    plain, integrated = (
        float(anatomy.graph.matrix(edge_scores(anatomy, [PROMPT], steps))[:, 0].sum())
        for steps in (0, 24)
    )
    assert integrated == pytest.approx(effect, rel=0.01) and plain != pytest.approx(effect, rel=0.1)


@torch.no_grad()
def test_held_gates_match_the_models_own_pass_on_the_twin_under_the_clean_gates():
    model, clean = build("llama", "gated"), []
    with watching_gates(model, lambda layer, scores, gates: clean.append(gates)):
        whole = PROMPT.metric(own_logits(model, PROMPT.clean))
    with watching_gates(model, lambda layer, scores, gates: clean[layer]):
        expected = PROMPT.metric(own_logits(model, PROMPT.corrupted))
    corrupted = PROMPT.metric(own_logits(model, PROMPT.corrupted))
    anatomy = Anatomy(model)
    kept = torch.tensor([[source != "embedding" for source, _ in anatomy.graph.names()]])
    assert abs(expected - corrupted) > 0.01
    assert_close(metric_keeping("edges", anatomy, PROMPT, kept, is_held=True)[0], expected)
    assert_close(metric_keeping("edges", anatomy, PROMPT, kept)[0], corrupted)
    # Held gates cannot jump, so the scores add up to the whole way from there.
    scores = anatomy.graph.matrix(edge_scores(anatomy, [PROMPT], 40, is_held=True))
    assert float(scores[:, 0].sum()) == pytest.approx(float(whole - expected), rel=0.01)


@pytest.mark.parametrize("kind", ["dense", "gated"])
def test_closed_pairs_match_zeroed_weights_in_stock_attention(kind, monkeypatch):
    anatomy, stock = Anatomy(build("gpt2", kind)), build("gpt2")
    stock.load_state_dict(anatomy.model.state_dict(), strict=False)
    stock.set_attn_implementation("eager")
    kept, causal, opened = torch.rand(2, 4, 21) < 0.6, torch.ones(6, 6).tril().bool(), []

    def attention(module, query, key, value, mask, scaling, **_):
        scores = (query @ key.mT * scaling).masked_fill(~causal, -torch.inf)
        gates = scores > 0 if kind == "gated" else causal.expand_as(scores).clone()
        opened.append(gates[..., causal])
        gates[..., causal] &= masks[module.layer_idx]
        return (scores.softmax(-1) * gates @ value).transpose(1, 2), None

    monkeypatch.setattr("transformers.models.gpt2.modeling_gpt2.eager_attention_forward", attention)
    rows, expected = [torch.ones_like(kept), kept], []
    for masks in rows:  # noqa: B007
        expected.append(PROMPT.metric(own_logits(stock, PROMPT.clean)))
    assert_close(
        keeping_pairs(anatomy, PROMPT, torch.stack(rows).flatten(1)), torch.stack(expected)
    )
    assert torch.equal(open_pairs(anatomy, PROMPT), torch.cat(opened[:2]))


def test_integrated_scores_of_pairs_add_up_to_the_effect_of_all_attention():
    anatomy = Anatomy(build("nanochat"))
    scores = pair_scores(anatomy, PROMPT, 200)
    everything, nothing = keeping_pairs(anatomy, PROMPT, torch.tensor([[1], [0]]).repeat(1, 168))
    assert float(scores.sum()) == pytest.approx(float(everything - nothing), rel=0.01)


def test_a_prompts_scores_do_not_depend_on_its_batch():
    anatomy, prompts = Anatomy(build("llama")), [PROMPT, *OTHERS]
    singly = torch.stack([edge_scores(anatomy, [prompt], 2) for prompt in prompts])
    assert_close(edge_scores(anatomy, prompts, 2), singly.mean(0))


def test_the_notebooks_curves_are_exact_patches_under_rankings_from_the_right_prompts(tmp_path):
    names = run_notebook("circuits", tmp_path, until="def circuit(")
    model, scored, ranking = build(), [PROMPT, OTHERS[0]], OTHERS[1:]
    names["encoder"] = lambda tokenizer: lambda prompt: prompt
    version = names["Version"]({"arm": "original"}, "", 64, lambda: None, lambda: model)
    rows = names["circuit"](version, names["Task"]("own", scored, ranking), 0, 2, 0)
    curves, anatomy = names["Curves"].read(rows), Anatomy(model)

    def top(scores, count):
        return scores.abs() >= scores.abs().topk(count).values[-1]

    for name, prompts in (("per prompt", [PROMPT]), ("global", ranking)):
        kept = top(edge_scores(anatomy, prompts), 32)
        expected = PROMPT.metric(gpt2_by_definition(model, anatomy.graph, kept))
        assert curves.patched["edges", name][32][0] == pytest.approx(float(expected), abs=1e-5)

    singly = torch.stack([hooked_head_logits(model, row) for row in torch.eye(8) == 0])
    falls = PROMPT.metric(own_logits(model, PROMPT.clean)) - PROMPT.metric(singly)
    assert_close(names["head_scores"](anatomy, PROMPT), falls)
    for name, scores in (
        ("per prompt", falls),
        ("global", names["head_scores"](anatomy, scored[1])),
    ):
        expected = PROMPT.metric(hooked_head_logits(model, top(scores, 3)))
        assert curves.patched["heads", name][3][0] == pytest.approx(float(expected), abs=1e-5)
    sizes = edge_scores(anatomy, [PROMPT]).abs()
    share = float(sizes.topk(10).values.sum() / sizes.sum())
    assert curves.patched["attributed edges", "per prompt"][10][0] == pytest.approx(share, abs=1e-5)
    expected = keeping_pairs(anatomy, PROMPT, top(pair_scores(anatomy, PROMPT), 32)[None])
    assert curves.patched["pairs", "per prompt"][32][0] == pytest.approx(float(expected), abs=1e-5)
    assert list(curves.patched["edges", "global"]) == [1, 3, 10, 32, 100, 110]


@pytest.mark.parametrize("kind", [Conv1D, torch.nn.Linear])
def test_faster_layers_keep_the_function_and_its_gradients(kind):
    stock = torch.nn.Sequential(kind(256, 256), NewGELUActivation())
    stock[0].bias.data.normal_()
    x, results = torch.randn(2, 3, 256, requires_grad=True), []
    for prepare in (lambda model: model, hasten):
        output = prepare(stock)(x)
        results.append(
            (output, *torch.autograd.grad(output.square().sum(), [x, *stock.parameters()]))
        )
    assert type(stock[0]) is not kind
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_models_without_such_a_graph_are_refused():
    with pytest.raises(ValueError, match="mistral has no edge graph here, but gpt2"):
        Anatomy(tiny_model("mistral"))
    with pytest.raises(ValueError, match="no sum of outputs"):
        Anatomy(tiny_model("opt", do_layer_norm_before=False))
    with pytest.raises(ValueError, match="caps its logits"):
        Anatomy(tiny_model("nanochat", final_logit_softcapping=15.0))
    model = build()
    answers(Anatomy(model), [PROMPT])
    model.transformer.h[0].attn.register_forward_hook(lambda _, x, out: (2 * out[0], out[1]))
    with pytest.raises(ValueError, match="differs from the stock gpt2"):
        answers(Anatomy(model), [PROMPT])
    model.transformer.h[0].attn.c_attn = torch.nn.Sequential(model.transformer.h[0].attn.c_attn)
    with pytest.raises(ValueError, match="merge any adapters"):
        Anatomy(model)
