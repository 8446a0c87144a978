import pytest
import torch
from torch import nn

from oodbench.api.recipe import Recipe
from oodbench.models import Backbone
from oodbench.models.networks import build_backbone
from oodbench.training import precision
from support import images


@pytest.fixture(autouse=True)
def with_bfloat16(monkeypatch):
    """Any CPU can emulate it."""
    monkeypatch.setattr(precision, "has_bfloat16", lambda device: True)
    torch.manual_seed(0)


def may_round(last, side):
    trunk = nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1), nn.AdaptiveAvgPool2d(side), last, nn.Flatten(), nn.LazyLinear(4)
    )
    (backbone := Backbone(trunk, nn.Linear(4, 3), 1))(images())
    return precision.training_dtype(Recipe(), backbone, images(16)) == torch.bfloat16


def test_a_sound_network_trains_in_bfloat16_unless_the_recipe_says_otherwise():
    backbone, state = build_backbone("small-cnn", (1, 32, 32), 6), torch.get_rng_state()
    assert precision.training_dtype(Recipe(), backbone, images(16, (1, 32, 32))) == torch.bfloat16
    assert precision.training_dtype(Recipe(precision="float32"), backbone, images(16, (1, 32, 32))) == torch.float32
    assert backbone.training and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("side", "is_allowed"), [(1, False), (2, False), (4, True)])
def test_a_convolution_with_weights_that_meet_only_padding_trains_in_float32(side, is_allowed):
    assert may_round(nn.Conv2d(4, 4, 3, stride=2, padding=1), side) == is_allowed


@pytest.mark.parametrize("rubbish", [float("nan"), 3.0])
def test_a_kernel_that_gives_other_gradients_in_bfloat16_trains_in_float32(rubbish):
    class Faulty(nn.Conv2d):
        def forward(self, x):
            weight = self.weight.clone()
            if torch.is_autocast_enabled("cpu"):
                weight.register_hook(lambda gradient: gradient + rubbish)
            return self._conv_forward(x, weight, self.bias)

    assert not may_round(Faulty(4, 4, 1), 4)
