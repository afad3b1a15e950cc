from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from smoke_training import smoke_plan, smoke_tokens, trained, value
from torch import nn
from transformers import AutoModelForCausalLM

from dyadlib import DyadLinear
from dyadlib.lab.architectures import FAMILIES, build_model
from dyadlib.lab.arms import parse_arm, parse_arms
from dyadlib.lab.pretraining_presets import plan
from dyadlib.lab.training import Learner, validation_loss

OPT = smoke_plan("OPT dense")


def built(arm, one=OPT):
    torch.manual_seed(0)
    return build_model(one.architecture.config(), parse_arm(arm))


@pytest.mark.parametrize("arms", ["it-4, DT-8", ["IT-4", "Dense", "dt 8", "IT4"], "[IT-4,DT-8]"])
def test_arms_may_be_listed_in_any_usual_way(arms):
    assert [arm.name for arm in parse_arms(arms)] == ["dense", "IT-4", "DT-8"]


@pytest.mark.parametrize(
    "arms", [{"Linear": nn.Linear}, [nn.Linear], "torch.nn:Linear", partial(nn.Linear, bias=False)]
)
def test_any_maker_of_layers_is_an_arm(arms):
    _, own = parse_arms(arms)
    assert (own.name, own.make(3, 5).weight.shape) == ("Linear", (5, 3))


@pytest.mark.parametrize(
    ("arms", "message"),
    [
        ("IT-0", "arms cannot have 'IT-0'"),
        ("nowhere:Layer", "cannot be imported"),
        ({"dense": "IT-4"}, "two different arms called 'dense'"),
        ([nn.Linear(2, 2)], "takes the class Linear, not a layer"),
    ],
)
def test_a_wrong_arm_is_named(arms, message):
    with pytest.raises(ValueError, match=message):
        parse_arms(arms)


@pytest.mark.parametrize(
    ("arm", "percent"),
    [("narrow", 100), ("low-rank", 94), ("Monarch", 102), ("block-diagonal", 100)],
)
def test_a_rival_has_about_the_weights_of_four_blocks(arm, percent):
    def weights(arm):
        parameters = built(arm, plan("cpu")[0]).named_parameters()
        return sum(x.numel() for name, x in parameters if ".fc" in name)

    assert round(100 * weights(arm) / weights("IT-4")) == percent


@pytest.mark.parametrize("arm", ["low-rank", "Monarch", "block-diagonal"])
def test_a_rival_is_also_saved_as_a_stock_model_of_the_same_function(arm, tmp_path):
    model = trained(tmp_path, smoke_plan(arm, arms=arm, steps=30))
    ours, stock = model.load(), AutoModelForCausalLM.from_pretrained(model.folder)
    assert ours.num_parameters() < stock.num_parameters()
    ids = torch.as_tensor(smoke_tokens().validation[:2], dtype=torch.long)
    torch.testing.assert_close(stock(ids).logits, ours(ids).logits, atol=1e-4, rtol=1e-4)


class Masked(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.mask = torch.tensor(np.random.rand(outputs, inputs) < 0.5)

    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.mask, self.bias)


def hooked(inputs, outputs):
    layer = DyadLinear(inputs, outputs, bias=False)
    layer.register_forward_hook(lambda layer, args, output: 3 * output)
    return layer


@pytest.mark.parametrize(
    "layer",
    [
        Masked,
        hooked,
        lambda inputs, outputs: DyadLinear(inputs, outputs, n_dyad=2),
        lambda inputs, outputs: (DyadLinear if inputs < outputs else Masked)(inputs, outputs),
    ],
    ids=["a mask from NumPy", "a hook", "a bias that the model lacks", "two kinds"],
)
def test_a_model_of_ones_own_layers_loads_as_it_was_trained(layer, tmp_path):
    one = smoke_plan("mine", arms={"mine": layer}, steps=30)
    model = trained(tmp_path, one)
    loss = validation_loss(Learner(model.load(), one.recipe), smoke_tokens().validation, 8)
    assert loss == pytest.approx(value(model, "validation loss"), abs=1e-4)
    assert not (model.folder / "model.safetensors").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_arms_start_alike_outside_the_feed_forward_layers(family):
    dense, dyad = (built(x, smoke_plan(f"{family} dense")).state_dict() for x in ("dense", "IT-4"))
    differ = {key.split(".")[-2] for key in dense if not torch.equal(dense[key], dyad[key])}
    assert differ in ({"fc1", "fc2"}, {"dense_h_to_4h", "dense_4h_to_h"})


def test_scaled_initialisation_changes_the_dyad_weights_alone():
    plain, scaled = built("IT-8"), built("IT-8+init")
    for old, new in zip(plain.parameters(), scaled.parameters(), strict=True):
        assert torch.equal(new, old * (2 if old.dim() == 3 else 1))


@pytest.mark.parametrize("optimiser", ["AdamW", "Muon"])
def test_scaled_rate_doubles_the_first_step_of_the_dyad_weights_alone(optimiser):
    recipe = replace(OPT.recipe, optimiser=optimiser, weight_decay=0.1)
    start, plain, scaled = built("IT-4"), built("IT-4"), built("IT-4+rate")
    for model, arm in ((plain, "IT-4"), (scaled, "IT-4+rate")):
        Learner(model, recipe, parse_arm(arm).rate).step(np.arange(256).reshape(8, 32), 1.0)
    shrink = 1 - recipe.learning_rate * recipe.weight_decay * (0.7 if optimiser == "Muon" else 1)
    for x, old, new in zip(*(m.parameters() for m in (start, plain, scaled)), strict=True):
        torch.testing.assert_close(new, 2 * old - shrink * x if x.dim() == 3 else old)


def test_an_arms_rate_reaches_a_layer_of_bare_parameters():
    class Bare(torch.nn.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            self.matrix = torch.nn.Parameter(torch.zeros(inputs, outputs))

    model = built(Bare)
    groups = [x for each in Learner(model, OPT.recipe, 3).optimisers for x in each.param_groups]
    (boosted,) = (x["params"] for x in groups if x["peak"] == 3 * OPT.recipe.learning_rate)
    assert set(boosted) == {part.matrix for part in model.modules() if isinstance(part, Bare)}
