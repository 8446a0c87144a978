"""The DHM detector: a classifier and a flow on its features, trained together."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Adam, Optimizer

from oodbench import Card, Reported, Task, require
from oodbench.training import Trainer

from ..shared.classifier import BENCHMARK, PLAIN_BUDGET, TrainedClassifier
from .flow import ResidualFlow, SpectralCap

_TRUNK_LIMIT, _FLOW_LIMIT = 3.0, 0.9
_FLOW_DECAY = 1.6e-3


class DHM(TrainedClassifier):
    """Minus the log-density of the features under a normalising flow, which is trained with the classifier.

    The flow has residual `blocks` of hidden `width`, and learns at `flow_rate`. Its loss has the given `weight`.
    """

    card = Card(
        paper="Cao and Zhang, CVPR 2022",
        needs=("labels",),
        offers="the size of the features",
        departures=(
            "No code was released. This follows the reproduction by Schlumbom and Frank (TMLR 2025), which scales "
            "features to a largest entry of 1 and adds the log of that scale to the density.",
            "Log-determinants are exact. The reproduction estimates them at random and cuts them out of the gradient.",
            "Spectral norms are capped by rescaling the weights after each step.",
            "The last layer has no bias, and no noise is added to the pixels.",
        ),
        reported=(Reported(0.897, "the reproduction"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        # In so few steps, the reproduction's weight hardly shapes the features, and OOD images come out likelier.
        BENCHMARK: PLAIN_BUDGET | {"weight": 0.006, "learning_rate": 0.05},
        "paper": {
            "network": "wrn-28-10",
            "steps": 39_000,
            "batch_size": 256,
            "learning_rate": 0.05,
            "blocks": 10,
            "width": 640,
            "flow_rate": 1e-4,
        },
    }

    def __init__(
        self,
        *,
        weight: float = 0.000375,
        blocks: int = 4,
        width: int = 32,
        flow_rate: float = 3e-3,
        steps: int = 800,
        **settings: Any,
    ) -> None:
        super().__init__(steps=steps, **settings)
        require(weight > 0 and flow_rate > 0, "weight and flow_rate must be above 0")
        require(blocks >= 1 and width >= 1, "blocks and width must be 1 or more")
        self.weight, self.blocks, self.width, self.flow_rate = weight, blocks, width, flow_rate

    def build(self, task: Task) -> None:
        super().build(task)
        # Without a bias, scaling the features changes no prediction, so the backbone remains the classifier.
        self.backbone.head.register_parameter("bias", None)
        self.flow = ResidualFlow(self.backbone.head.in_features, self.width, self.blocks)

    def prepare(self, trainer: Trainer) -> None:
        task = trainer.task
        with torch.no_grad():
            sizes = self.backbone.eval().features(task.train.images(slice(self.batch_size), task.device)).abs()
            # The logits of a trained backbone then keep their size when its features are scaled.
            self.backbone.head.weight.mul_(sizes.amax(dim=1).mean().clamp_min(1))
        caps = SpectralCap(self.backbone.trunk.modules(), _TRUNK_LIMIT), SpectralCap(self.flow.modules(), _FLOW_LIMIT)
        trainer.extras.caps = nn.ModuleList(caps)
        self.after_step(trainer)

    def optimisers(self, learner: nn.Module, trainer: Trainer) -> list[Optimizer]:
        flow = Adam(self.flow.parameters(), self.flow_rate, weight_decay=_FLOW_DECAY)
        return [*super().optimisers(self.backbone, trainer), flow]

    def loss(self, trainer: Trainer) -> Tensor:
        x, labels = trainer.batch()
        (features,) = trainer.features(x)
        logits = self.backbone.head(features / _scale(features))
        return cross_entropy(logits, labels) + self.weight * self._surprise(features).mean()

    def after_step(self, trainer: Trainer) -> None:
        for cap in trainer.extras.get_submodule("caps").children():
            cap()

    def score(self, x: Tensor) -> Tensor:
        return self._surprise(self.backbone.features(x))

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        return {"length": -_scale(self.backbone.features(x))[:, 0].log()}

    def _surprise(self, features: Tensor) -> Tensor:
        scale = _scale(features)
        return -self.flow.log_density(features / scale) - scale[:, 0].log()


def _scale(features: Tensor) -> Tensor:
    return features.abs().amax(dim=1, keepdim=True).clamp_min(1e-6)
