"""ACET: adversarial confidence-enhanced training."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from oodbench import Card, Reported
from oodbench.training import Trainer

from .shared.classifier import ADVERSARIAL_BUDGET, BENCHMARK, AdversarialClassifier
from .shared.losses import to_uniform


class ACET(AdversarialClassifier):
    """MSP of a classifier that is trained to be uniform on attacked outliers. ID images are not defended."""

    card = Card(
        paper="Hein et al., arXiv 1812.05720",
        needs=("labels", "outliers"),
        offers="each class's log-odds, and the flatness of the logits",
        departures=(
            "This is the version in ATOM's code: real outliers, half of them attacked at the run's budget, and the "
            "cross-entropy to the uniform label. The paper has noise images, a budget of 0.3 and the top confidence.",
            "The `paper` preset has a WRN-40-4 in place of a DenseNet.",
        ),
        reported=(Reported(0.907, "Bitterwolf et al., arXiv 2007.08473"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: ADVERSARIAL_BUDGET,
        "paper": {
            "network": "wrn-40-4",
            "steps": 39_000,
            "batch_size": 128,
            "outlier_batch_size": 128,
            "learning_rate": 0.1,
            "attack_steps": 5,
        },
    }

    def __init__(self, *, attack_steps: int = 2, **settings: Any) -> None:
        super().__init__(attack_steps=attack_steps, **settings)

    def loss(self, trainer: Trainer) -> Tensor:
        (x, labels), (spared, chosen) = trainer.batch(), trainer.outliers().chunk(2)
        attacked = trainer.attack(chosen, lambda h: to_uniform(self.backbone.head(h)), steps=self.attack_steps)
        of_id, of_outliers = trainer.logits(x, torch.cat([spared, attacked]))
        return cross_entropy(of_id, labels) + to_uniform(of_outliers).mean()
