"""ALOE: adversarial learning with inlier and outlier exposure."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from oodbench import Card, Reported, require
from oodbench.training import Trainer

from .shared.classifier import ADVERSARIAL_BUDGET, BENCHMARK, AdversarialClassifier
from .shared.losses import UNIFORM, to_label_or_uniform, to_uniform


class ALOE(AdversarialClassifier):
    """Outlier Exposure with ID images and outliers both attacked in training. The score is MSP.

    `weight` is that of the outliers' loss.
    """

    card = Card(
        paper="Chen et al., arXiv 2003.09711",
        needs=("labels", "outliers"),
        offers="each class's log-odds, and the flatness of the logits",
        departures=(
            "It trains at the run's budget. The authors train at 1/255, and round perturbations to grey levels.",
            "The adversary sees the network in evaluation mode, and no clean pass feeds batch norm.",
            "The `paper` preset has a WRN-40-2 in place of a DenseNet.",
        ),
        reported=(Reported(0.788, "the AROS paper's table, unverified"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: ADVERSARIAL_BUDGET,
        "paper": {
            "network": "wrn-40-2",
            "steps": 78_000,
            "outlier_batch_size": 128,
            "learning_rate": 0.1,
            "weight_decay": 1e-4,
            "attack_steps": 10,
        },
    }

    def __init__(self, *, weight: float = 0.5, **settings: Any) -> None:
        super().__init__(**settings)
        require(weight >= 0, "weight must be 0 or more")
        self.weight = weight

    def loss(self, trainer: Trainer) -> Tensor:
        (x, labels), outliers = trainer.batch(), trainer.outliers()
        attacked = trainer.attack(
            torch.cat([x, outliers]),
            lambda features, targets: to_label_or_uniform(self.backbone.head(features), targets),
            torch.cat([labels, labels.new_full((len(outliers),), UNIFORM)]),
            steps=self.attack_steps,
        )
        of_id, of_outliers = trainer.logits(*attacked.split([len(x), len(outliers)]))
        return cross_entropy(of_id, labels) + self.weight * to_uniform(of_outliers).mean()
