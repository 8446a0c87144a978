"""Outlier Exposure."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import cross_entropy

from oodbench import Card, Reported, require
from oodbench.training import Trainer

from .shared.classifier import BENCHMARK, EXPOSED_BUDGET, ExposedClassifier
from .shared.losses import to_uniform


class OE(ExposedClassifier):
    """MSP of a classifier that is trained to be uniform on outliers.

    `weight` is that of the outliers' loss.
    """

    card = Card(
        paper="Hendrycks et al., arXiv 1812.04606",
        needs=("labels", "outliers"),
        offers="each class's log-odds, and the flatness of the logits",
        reported=(Reported(0.924, "Bitterwolf et al., arXiv 2007.08473"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: EXPOSED_BUDGET,
        "paper": {
            "network": "wrn-40-2",
            "steps": 39_000,
            "batch_size": 128,
            "outlier_batch_size": 256,
            "learning_rate": 0.1,
        },
    }

    def __init__(self, *, weight: float = 0.5, **settings: Any) -> None:
        super().__init__(**settings)
        require(weight >= 0, "weight must be 0 or more")
        self.weight = weight

    def loss(self, trainer: Trainer) -> Tensor:
        x, labels = trainer.batch()
        of_id, of_outliers = trainer.logits(x, trainer.outliers())
        return cross_entropy(of_id, labels) + self.weight * to_uniform(of_outliers).mean()
