"""HALO: helper-based adversarial learning for OOD detection."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from oodbench import Card, require
from oodbench.training import Trainer

from .shared.classifier import ADVERSARIAL_BUDGET, BENCHMARK, AdversarialClassifier
from .shared.losses import divergence, to_uniform


class HALO(AdversarialClassifier):
    """Outlier Exposure with TRADES on ID images and outliers, and helper labels. The score is MSP.

    `weight` is that of the outliers, `robustness` that of the TRADES terms, and `helper_weight` that of the labels
    which an ordinary classifier gives. That is the backbone as `--training standard` trains it.
    """

    card = Card(
        paper="Keenan et al., arXiv 2502.19755",
        needs=("labels", "outliers"),
        offers="each class's log-odds, and the flatness of the logits",
        departures=(
            "The score and the weights of the loss are those of the authors' scripts. The paper scores by entropy.",
            "The adversary starts uniformly in the ball.",
            "A model of your own that is used as given is its own helper, even if it is robust.",
        ),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: ADVERSARIAL_BUDGET,
        "paper": {
            "network": "resnet18",
            "steps": 19_500,
            "batch_size": 128,
            "outlier_batch_size": 128,
            "learning_rate": 0.21,
            "attack_steps": 10,
        },
    }

    def __init__(
        self,
        *,
        weight: float = 2.0,
        robustness: float = 3.0,
        helper_weight: float = 0.5,
        steps: int = 400,
        batch_size: int = 32,
        outlier_batch_size: int = 32,
        learning_rate: float = 0.01,
        attack_steps: int = 2,
        **settings: Any,
    ) -> None:
        sizes = {"steps": steps, "batch_size": batch_size, "outlier_batch_size": outlier_batch_size}
        super().__init__(learning_rate=learning_rate, attack_steps=attack_steps, **sizes, **settings)
        require(min(weight, robustness, helper_weight) >= 0, "weight, robustness and helper_weight must be 0 or more")
        self.weight, self.robustness, self.helper_weight = weight, robustness, helper_weight

    def prepare(self, trainer: Trainer) -> None:
        super().prepare(trainer)
        # Trained now, if need be, since the loss asks for it under no_grad.
        trainer.task.plain_backbone.eval()

    def loss(self, trainer: Trainer) -> Tensor:
        (x, labels), head = trainer.batch(), self.backbone.head
        both, count = torch.cat([x, trainer.outliers()]), len(x)
        with torch.no_grad():
            start = head(trainer.frozen()(both))
            attacked = trainer.attack(both, lambda h, at: divergence(at, head(h)), start, steps=self.attack_steps)
            helper_labels = trainer.task.plain_backbone(attacked[:count]).argmax(dim=1)
        clean, moved, overshot = trainer.logits(both, attacked, 2 * attacked[:count] - x)
        drift = divergence(clean, moved)
        of_id = cross_entropy(clean[:count], labels) + self.robustness * drift[:count].mean()
        of_outliers = (to_uniform(clean[count:]) + self.robustness * drift[count:]).mean()
        return of_id + self.weight * of_outliers + self.helper_weight * cross_entropy(overshot, helper_labels)
