"""oodbench's own certified baseline: interval bounds on ID images and outliers alike."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from oodbench import Card, Task, Threat
from oodbench.training import Trainer

from .shared.intervals import IntervalDetector, linear_bounds
from .shared.losses import misordered
from .shared.views import varied


class OutlierIBP(IntervalDetector):
    """A classifier whose energy is trained so that ID images' upper bounds lie under outliers' lower bounds.

    The score is minus the log-sum-exp of the logits. The loss is the cross-entropy of clean ID images, plus the mean
    of softplus(upper - lower) over all pairs of an ID image and an outlier. That term is a smooth count of the pairs
    which the certified AUROC loses.
    """

    card = Card(paper="none; it is oodbench's own", needs=("labels", "outliers"), offers="minus each class's logit")
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": {"width": 128, "steps": 100_000, "batch_size": 128}}

    def build(self, task: Task) -> None:
        super().build(task)
        self.head = nn.Linear(self.trunk.out_features, len(task.classes))

    def fit(self, task: Task) -> None:
        def loss(trainer: Trainer, threat: Threat, share: float) -> Tensor:
            x, labels = trainer.batch()
            lower, upper = self.certified_bounds(torch.cat([x, varied(trainer.outliers())]), threat)
            pairs = misordered(upper[: len(x)], lower[len(x) :])
            return pairs + (1 - 0.9 * share) * cross_entropy(self.head(self.trunk(x)), labels)

        self.train_bounds(task, self.head, loss)

    def score(self, x: Tensor) -> Tensor:
        return -self.head(self.trunk(x)).logsumexp(dim=1)

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        return {"classes": -self.head(self.trunk(x))}

    def certified_bounds(self, x: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
        least, most = linear_bounds(self.trunk.bounds(x, threat), self.head.weight, self.head.bias)
        return -most.logsumexp(dim=1), -least.logsumexp(dim=1)
