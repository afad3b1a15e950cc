"""GPT-2's known circuits: Wang et al., arXiv:2211.00593, and Hanna et al., arXiv:2305.00586."""

import pytest

from dyadlib.lab import load_results
from dyadlib.lab.circuit_curves import Curves
from dyadlib.lab.circuit_graph import Anatomy
from dyadlib.lab.circuit_patching import answers, edge_scores
from dyadlib.lab.circuit_prompts import encoder, generate
from dyadlib.lab.language_model import language_model_class
from dyadlib.lab.loading import load_model

pytestmark = pytest.mark.hub_model


@pytest.fixture(scope="module")
def gpt2():
    model, tokenizer = load_model("openai-community/gpt2", language_model_class, device="cpu")
    return Anatomy(model), tokenizer


def strongest_sources(gpt2, name, draw, prompts):
    """A function from some targets to the sources that help most through them."""
    anatomy, encode, graph = gpt2[0], encoder(gpt2[1]), gpt2[0].graph
    texts = generate(name, draw, [encode], (prompts, 0, 0)).scored
    scores = graph.matrix(edge_scores(anatomy, list(map(encode, texts))))

    def into(targets, count):
        totals = scores[[graph.targets.index(target) for target in targets]].sum(0)
        return {graph.sources[index] for index in totals.topk(count).indices}

    return into


def test_ioi_finds_the_name_movers_and_the_s_inhibition_heads(gpt2, tasks):
    into, movers = strongest_sources(gpt2, "IOI", tasks["IOI"], 8), {"a9.9", "a9.6", "a10.0"}
    assert movers <= into(["logits"], 5)
    assert {"a7.3", "a7.9", "a8.6", "a8.10"} <= into([f"{head}.q" for head in movers], 5)


def test_greater_than_finds_mlps_8_to_11(gpt2, tasks):
    into = strongest_sources(gpt2, "Greater-Than", tasks["Greater-Than"], 4)
    assert {"m8", "m9", "m10", "m11"} <= into(["m9", "m10", "m11", "logits"], 5)


@pytest.mark.parametrize("name", ["Greater-Than", "IOI"])
def test_the_notebook_draws_the_records_prompts_and_gets_its_metrics(gpt2, tasks, name):
    encode, rows = encoder(gpt2[1]), load_results(study="circuits")
    rows = rows[(rows.task == name) & (rows.arm == "original")]
    task = generate(name, tasks[name], [encode], (48, 64, 0))
    assert set(rows.prompt_set) == {task.labels["prompt_set"]}
    clean, *_ = answers(gpt2[0], list(map(encode, task.scored[:2])))
    assert clean.tolist() == pytest.approx(Curves.read(rows).clean[:2], abs=2e-3)


def test_gpt2s_tokenizer_suits_every_task(gpt2, tasks):
    tokenizer, encode = gpt2[1], encoder(gpt2[1])
    for name, draw in tasks.items():
        for text in generate(name, draw, [encode], (8, 0, 0)).scored:
            prompt = encode(text)
            assert tokenizer.decode(prompt.clean) == text.clean
            assert tuple(tokenizer.decode([token]) for token in prompt.right) == text.right
            if name == "Greater-Than":  # the year's own token is the last of the wrong ones
                assert prompt.clean[prompt.changed[0]] == prompt.wrong[-1]
