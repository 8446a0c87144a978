"""ATOM: adversarial training with informative outlier mining."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, softplus

from oodbench import Card, Reported, require
from oodbench.training import Trainer

from .shared.classifier import ADVERSARIAL_BUDGET, BENCHMARK, OutlierClass

_KEPT_SHARE = 0.25
_SCORING_BATCH = 128


class ATOM(OutlierClass):
    """K + 1 classes, trained on mined outliers, half of them attacked. The score is the last class's log-odds.

    Mining scores up to `pool` outliers, skips the hardest `quantile` of them, and keeps the next quarter until each
    has been used once. ID images are not defended.
    """

    card = Card(
        paper="Chen et al., arXiv 2006.15207",
        needs=("labels", "outliers"),
        offers="the outlier logit less each class's",
        departures=(
            "Mining is meant for millions of outliers. With fewer than `pool`, it sees the same ones each time.",
            "The adversary keeps its last point, not its best.",
            "The `paper` preset has the authors' second network, WRN-40-4, and not their DenseNet.",
        ),
        reported=(Reported(0.942, "the AROS paper's table, unverified"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: ADVERSARIAL_BUDGET,
        "paper": {
            "network": "wrn-40-4",
            "steps": 78_000,
            "outlier_batch_size": 128,
            "learning_rate": 0.1,
            "weight_decay": 1e-4,
            "attack_steps": 5,
        },
    }

    def __init__(self, *, pool: int = 400_000, quantile: float = 0.125, attack_steps: int = 2, **settings: Any) -> None:
        super().__init__(attack_steps=attack_steps, **settings)
        require(pool >= 8, "pool must be 8 or more")
        require(0 <= quantile <= 1 - _KEPT_SHARE, "quantile must lie between 0 and 0.75")
        self.pool, self.quantile = pool, quantile

    def prepare(self, trainer: Trainer) -> None:
        pool = min(self.pool, len(trainer.task.outliers.train))
        trainer.extras.mined = nn.Buffer(torch.zeros(max(int(_KEPT_SHARE * pool), 2), dtype=torch.long))

    def loss(self, trainer: Trainer) -> Tensor:
        (x, labels), (spared, chosen) = trainer.batch(), self.outlier_batch(trainer).chunk(2)
        attacked = trainer.attack(chosen, lambda h: softplus(-self.log_odds(h)), steps=self.attack_steps)
        of_id, of_outliers = trainer.features(x, torch.cat([spared, attacked]))
        return cross_entropy(self.all_logits(of_id), labels) + softplus(-self.log_odds(of_outliers)).mean()

    @torch.no_grad()
    def outlier_batch(self, trainer: Trainer) -> Tensor:
        outliers, device = trainer.task.outliers.train, trainer.task.device
        mined = trainer.extras.get_buffer("mined")
        size = min(self.outlier_batch_size, len(mined))
        place = trainer.step % (len(mined) // size)
        if place == 0:
            pool, features = torch.randperm(len(outliers))[: self.pool], trainer.frozen()
            scores = [self.log_odds(features(outliers.images(part, device))) for part in pool.split(_SCORING_BATCH)]
            kept = pool[informative(torch.cat(scores).cpu(), self.quantile, len(mined))]
            mined.copy_(kept[torch.randperm(len(kept))])
        return trainer.augment(outliers.images(mined[place * size : (place + 1) * size].cpu(), device))


def informative(scores: Tensor, quantile: float, count: int) -> Tensor:
    """The positions of `count` outliers, from the hardest up, past the hardest `quantile`."""
    return scores.argsort()[int(quantile * len(scores)) :][:count]
