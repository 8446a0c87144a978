"""oodbench's own baseline: adversarial training with an outlier class."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer

from oodbench import Card, require
from oodbench.training import Muon, Trainer

from .shared.classifier import OutlierClass
from .shared.losses import misordered
from .shared.views import varied


class OutlierAT(OutlierClass):
    """K + 1 classes, trained with ID images and outliers both attacked. The score is the last class's log-odds.

    Each image's loss is the cross-entropy over all classes, plus `odds_weight` times the binary cross-entropy of that
    log-odds, and the adversary ascends it. `pair_weight` weighs a smooth count of the pairs of an attacked ID image and
    an attacked outlier that the score puts in the wrong order. A `muon_rate` above 0 trains the convolutions with Muon.
    With `vary_outliers`, outliers are cropped, recoloured and turned at random, which a small set of them needs.
    """

    card = Card(
        paper="none; it is oodbench's own",
        needs=("labels", "outliers"),
        offers="the outlier logit less each class's",
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        # Against one step of attack, the ResNet-18 overfits catastrophically.
        "medium": {
            "odds_weight": 0.0,
            "pair_weight": 2.0,
            "muon_rate": 0.004,
            "vary_outliers": False,
            "steps": 300,
            "attack_steps": 2,
        },
        "paper": {"steps": 20_000, "batch_size": 128, "outlier_batch_size": 128, "attack_steps": 10},
    }

    def __init__(
        self,
        *,
        odds_weight: float = 2.0,
        pair_weight: float = 0.0,
        muon_rate: float = 0.0,
        vary_outliers: bool = True,
        steps: int = 2500,
        learning_rate: float = 0.04,
        **settings: Any,
    ) -> None:
        super().__init__(steps=steps, learning_rate=learning_rate, **settings)
        require(odds_weight >= 0, "odds_weight must be 0 or more")
        require(pair_weight >= 0, "pair_weight must be 0 or more")
        require(muon_rate >= 0, "muon_rate must be 0 or more")
        self.odds_weight, self.pair_weight = odds_weight, pair_weight
        self.muon_rate, self.vary_outliers = muon_rate, vary_outliers

    def optimisers(self, learner: nn.Module) -> list[Optimizer]:
        filters, rest = Muon.split(learner.parameters())
        if not (self.muon_rate and filters):
            return super().optimisers(learner)
        return [*super().optimisers(nn.ParameterList(rest)), Muon(filters, self.muon_rate)]

    def loss(self, trainer: Trainer) -> Tensor:
        features, labels = self.attacked_batch(trainer)
        odds, is_id = self.log_odds(features), labels < self.backbone.head.out_features
        return self._losses(features, labels).mean() + self.pair_weight * misordered(odds[is_id], odds[~is_id])

    def outlier_batch(self, trainer: Trainer) -> Tensor:
        return varied(trainer.outliers()) if self.vary_outliers else trainer.outliers()

    def _losses(self, features: Tensor, labels: Tensor) -> Tensor:
        odds = self.log_odds(features)
        wrong_way = odds.where(labels < self.backbone.head.out_features, -odds)
        return super()._losses(features, labels) + self.odds_weight * softplus(wrong_way)
