"""oodbench's own baseline: adversarial training with an outlier class."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.optim import Optimizer

from oodbench import Card, require
from oodbench.training import Muon, Trainer

from .shared.classifier import ADVERSARIAL_BUDGET, BENCHMARK, OutlierClass
from .shared.losses import misordered
from .shared.views import varied

#: Between the sizes on which the two groups of settings were chosen, which are 3,938 and 85,500.
_MANY_OUTLIERS = 20_000
_FOR_FEW = {"odds_weight": 2.0, "pair_weight": 0.0, "muon_rate": 0.0, "vary_outliers": True}
_FOR_MANY = {"odds_weight": 0.0, "pair_weight": 2.0, "muon_rate": 0.015, "vary_outliers": False}


class OutlierAT(OutlierClass):
    """K + 1 classes, trained with ID images and outliers both attacked. The score is the last class's log-odds.

    Each image's loss is the cross-entropy over all classes, plus `odds_weight` times the binary cross-entropy of that
    log-odds, and the adversary ascends it. `pair_weight` weighs a smooth count of the pairs of an attacked ID image and
    an attacked outlier that the score puts in the wrong order. A `muon_rate` above 0 trains the convolutions with Muon.
    With `vary_outliers`, outliers are cropped, recoloured and turned at random, which a small set of them needs.

    These four follow the number of outliers unless you set them. From 20,000 on, as with Tiny ImageNet, they are 0, 2,
    0.015 and off. With fewer they are 2, 0, 0 and on. `half_precision` rounds the final weights to 16 bits, which
    halves the saved file.
    """

    version = 2
    card = Card(
        paper="none; it is oodbench's own",
        needs=("labels", "outliers"),
        offers="the outlier logit less each class's",
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: ADVERSARIAL_BUDGET,
        # Against one step of attack, the ResNet-18 overfits catastrophically.
        "medium": _FOR_MANY | {"muon_rate": 0.004, "steps": 300, "attack_steps": 2},
        "paper": {"muon_rate": 0.0, "steps": 20_000, "batch_size": 128, "outlier_batch_size": 128, "attack_steps": 10},
    }
    earlier_defaults: ClassVar[Mapping[str, Any]] = _FOR_FEW

    def __init__(
        self,
        *,
        odds_weight: float | None = None,
        pair_weight: float | None = None,
        muon_rate: float | None = None,
        vary_outliers: bool | None = None,
        half_precision: bool = False,
        steps: int = 2500,
        learning_rate: float = 0.04,
        **settings: Any,
    ) -> None:
        super().__init__(steps=steps, learning_rate=learning_rate, **settings)
        require((odds_weight or 0) >= 0, "odds_weight must be 0 or more")
        require((pair_weight or 0) >= 0, "pair_weight must be 0 or more")
        require((muon_rate or 0) >= 0, "muon_rate must be 0 or more")
        self.odds_weight: Any = odds_weight
        self.pair_weight: Any = pair_weight
        self.muon_rate: Any = muon_rate
        self.vary_outliers, self.half_precision = vary_outliers, half_precision

    def prepare(self, trainer: Trainer) -> None:
        super().prepare(trainer)
        usual = _FOR_MANY if len(trainer.task.outliers.train) >= _MANY_OUTLIERS else _FOR_FEW
        for name, value in usual.items():
            if getattr(self, name) is None:
                setattr(self, name, value)

    def optimisers(self, learner: nn.Module, trainer: Trainer) -> list[Optimizer]:
        filters, rest = Muon.split(learner.parameters())
        if not (self.muon_rate and filters):
            return super().optimisers(learner, trainer)
        return [*super().optimisers(nn.ParameterList(rest), trainer), Muon(filters, self.muon_rate, trainer.dtype)]

    def loss(self, trainer: Trainer) -> Tensor:
        features, labels = self.attacked_batch(trainer)
        odds, is_id = self.log_odds(features), labels < self.backbone.head.out_features
        return self._losses(features, labels).mean() + self.pair_weight * misordered(odds[is_id], odds[~is_id])

    def after_step(self, trainer: Trainer) -> None:
        if self.half_precision and trainer.step == trainer.steps - 1:
            for tensor in filter(Tensor.is_floating_point, self.state_dict().values()):
                tensor.copy_(tensor.half())

    def outlier_batch(self, trainer: Trainer) -> Tensor:
        return varied(trainer.outliers()) if self.vary_outliers else trainer.outliers()

    def _losses(self, features: Tensor, labels: Tensor) -> Tensor:
        odds = self.log_odds(features)
        wrong_way = odds.where(labels < self.backbone.head.out_features, -odds)
        return super()._losses(features, labels) + self.odds_weight * softplus(wrong_way)
