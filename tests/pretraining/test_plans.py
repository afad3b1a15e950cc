import pytest
import torch

from dyadlib import DyadLinear
from dyadlib.lab.architectures import build_model
from dyadlib.lab.presets import PRESETS
from dyadlib.lab.pretraining_presets import plan

# Dense parameters of the released checkpoints, then layers and width.
RELEASED = {
    "OPT-125m": (125_239_296, 12, 768),
    "OPT-350m": (331_196_416, 24, 1024),
    "Pythia-160m": (162_322_944, 12, 768),
}


@pytest.mark.parametrize("preset", PRESETS)
def test_every_model_builds_and_fits_its_text(preset):
    jobs = plan(preset)
    assert len({(job.name, job.seed) for job in jobs}) == len(jobs)
    for job in {(job.model, job.arm.name): job for job in jobs}.values():
        with torch.device("meta"):
            model = build_model(job.architecture.config(), job.arm)
        arms = [
            f"{layer.variant.upper()}-{layer.n_dyad}"
            for layer in model.modules()
            if isinstance(layer, DyadLinear)
        ]
        is_dyad = job.arm.name[:3] in ("IT-", "OT-", "DT-")
        assert arms == [job.arm.name] * 2 * job.architecture.depth * is_dyad
        assert job.recipe.length <= model.config.max_position_embeddings
        if preset in ("gpu", "paper"):
            dense, layers, width = RELEASED[job.model]
            kept = 1 if job.arm.name == "dense" else 2 / int(job.arm.name[-1])
            assert model.num_parameters() == dense - (1 - kept) * layers * 8 * width**2
        else:
            assert job.text.tokenizer == model.config.vocab_size


@pytest.mark.parametrize("preset", PRESETS)
def test_every_arm_has_a_dense_twin(preset):
    jobs = plan(preset)
    twins = {(j.architecture, j.text, j.recipe, j.seed) for j in jobs if j.arm.name == "dense"}
    assert {(j.architecture, j.text, j.recipe, j.seed) for j in jobs} == twins


def test_paper_preset_has_the_papers_settings():
    jobs = plan("paper")
    wanted = {f"{m} {t} {a}" for m in RELEASED for t in ("10M", "100M") for a in ("dense", "IT-4")}
    assert wanted <= {job.name for job in jobs}
    (recipe,) = {job.recipe for job in jobs}
    assert (recipe.length, recipe.batch, recipe.epochs) == (128, 32, 20)
    assert (recipe.learning_rate, recipe.weight_decay) == (1e-4, 0.1)
    assert [recipe.share_of_rate(x - 1, 10**5) for x in (2500, 5000, 10**5)] == [0.5, 1, 1]
    assert recipe.optimiser == "AdamW"
    assert recipe.total_steps(blocks=100) == 63


def test_only_matches_whole_words_in_any_case():
    names = [job.name for job in plan("paper", "10m  opt-350M")]
    assert names == ["OPT-350m 10M dense", "OPT-350m 10M IT-4"]
    with pytest.raises(ValueError, match=r"'GPT' matches no model.*Pythia 10M IT-4"):
        plan("quick", "GPT")


def test_changes_replace_the_presets_values():
    assert [job.seed for job in plan("cpu", "Pythia dense", seeds=2)] == [0, 1]
    assert [job.seed for job in plan("quick", "Pythia dense", seeds=3)] == [0, 1, 2]
    recipe = plan("paper", steps=300, learning_rate=1e-3)[0].recipe
    assert (recipe.total_steps(10**6), recipe.learning_rate) == (300, 1e-3)
    assert recipe.share_of_rate(14, 300) == 0.5  # the warm-up is a tenth at most


def test_a_model_takes_any_shape_optimiser_length_and_seed():
    shape = {"depth": 3, "width": 48, "ff_width": 80}
    (one,) = plan("quick", "dense", seeds=[7], optimiser="adamw", tokens=5000, **shape)
    layers = build_model(one.architecture.config(), one.arm).model.layers
    assert [layer.mlp.fc1.weight.shape for layer in layers] == [(80, 48)] * 3
    assert (one.seed, one.recipe.optimiser, one.recipe.steps) == (7, "AdamW", 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("steps", value) for value in (0, -5, 2.5, True, "many", 10**9)],
        *[("seeds", value) for value in (0, [-1], 101)],
        *[("width", value) for value in (0, 40)],
        *[("learning_rate", value) for value in (0, -1e-3, float("nan"), float("inf"), "fast")],
    ],
)
def test_bad_change_is_named(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        plan("smoke", **{name: value})


def test_a_variation_of_an_arm_starts_from_that_arms_searched_rate():
    _, plain, init, rate = (
        x.arm.rate for x in plan("cpu", arms="IT-4,IT-4+init,IT-4+rate", seeds=1)
    )
    assert (init, rate) == (plain, 2 * plain) and plain != 1
