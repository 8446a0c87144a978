"""The CSI detector, in its unlabelled form."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from oodbench import Card, Detector, OodbenchError, Reported, Task, progress, require
from oodbench.models import find_architecture
from oodbench.training import Trainer, new_network

from ..shared.classifier import BENCHMARK, PLAIN_BUDGET, check_training
from ..shared.views import sometimes
from .contrast import LARS, nt_xent, view

_TURNS = 4
_PROJECTION = 128
_TRAINING_AREAS, _SCORING_AREAS = (0.08, 1.0), (0.54, 0.54)
_BATCH = 32


class CSI(Detector):
    """Contrastive features, in which an image's four rotations count as different images.

    The score adds, over the rotations, the similarity to the nearest of `bank` training images and the logit of the
    right rotation. Each is averaged over random `views`, so one score takes four times that many passes. With
    `views=0` the images are scored as they are. It trains from scratch, without labels, and needs square images.
    """

    card = Card(
        paper="Tack et al., arXiv 2007.08176",
        offers="the similarity term alone",
        departures=(
            "This is the unlabelled variant.",
            "Each image draws its own views. The authors' code reseeds for every batch, so its scores depend on that.",
            "Views are mirrored in training only, and only if that keeps an image's class. The authors mirror half "
            "of the images before rotating them, in scoring too.",
            "Hue and saturation change in YIQ space, which is differentiable, and in a fixed order.",
        ),
        reported=(Reported(0.893, "its authors' code"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: PLAIN_BUDGET | {"network": "resnet18", "batch_size": 16},
        "paper": {
            "network": "resnet18",
            "views": 10,
            "bank": 50_000,
            "steps": 390_000,
            "batch_size": 128,
            "learning_rate": 1.0,
        },
    }

    def __init__(
        self,
        *,
        network: str = "small-cnn",
        views: int = 1,
        bank: int = 2000,
        steps: int = 1000,
        batch_size: int = 16,
        learning_rate: float = 4.0,
    ) -> None:
        super().__init__()
        check_training(steps, batch_size, learning_rate)
        find_architecture(network)
        require(views >= 0 and bank >= 1, "views must be 0 or more, and bank 1 or more")
        self.network, self.views, self.bank, self.random = network, views, bank, views > 0
        self.steps, self.batch_size, self.learning_rate = steps, batch_size, learning_rate

    def build(self, task: Task) -> None:
        if task.train.shape[1] != task.train.shape[2]:
            raise OodbenchError("csi rotates images, so they must be square. Give --image-size.")
        self.encoder = new_network(task, self.network, classes=_TURNS)
        width = self.encoder.head.in_features
        self.projection = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, _PROJECTION))

    def fit(self, task: Task) -> None:
        trainer = Trainer(task, self.encoder, steps=self.steps, batch_size=self.batch_size)
        trainer.run(self, self._loss, LARS(self.parameters(), self.learning_rate))
        parts = torch.arange(min(2 if task.rehearsal else self.bank, len(task.train))).split(_BATCH)
        found = [self._embed(task.train.images(part, task.device)) for part in progress.track(parts, "Embedding")]
        projections, logits = (torch.cat(column, dim=1) for column in zip(*found, strict=True))
        self.directions, self.usual_lengths = normalize(projections, dim=2), projections.norm(dim=2).mean(dim=1)
        # A mean under 0 means that the rotation was not learnt, and must not reverse the term's sign.
        self.usual_logits = logits.mean(dim=1).abs().clamp_min(1e-6)

    def score(self, x: Tensor) -> Tensor:
        similarity, rotation = self._terms(x)
        return -similarity - rotation

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        return {"similarity": -self._terms(x)[0]}

    def _terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        projections, logits = self._embed(x)
        nearest = (projections @ self.directions.mT).max(dim=2).values
        return (nearest / self.usual_lengths[:, None]).mean(dim=0), (logits / self.usual_logits[:, None]).mean(dim=0)

    def _embed(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For each rotation, the projections (4, B, D) and that rotation's own logit (4, B)."""
        means = []
        for turned in _rotations(x):
            views = [view(turned, *_SCORING_AREAS) for _ in range(self.views)] or [turned]
            features = torch.stack([self.encoder.features(each) for each in views])
            means.append((self.projection(features).mean(dim=0), self.encoder.head(features).mean(dim=0)))
        projections, logits = (torch.stack(column) for column in zip(*means, strict=True))
        return projections, logits.diagonal(dim1=0, dim2=2).T

    def _loss(self, trainer: Trainer) -> Tensor:
        x, _ = trainer.batch(augment=False)
        sources = [sometimes(0.5, x.flip(3), x) if trainer.task.train.mirror else x for _ in range(2)]
        (features,) = trainer.features(
            view(torch.cat([*_rotations(sources[0]), *_rotations(sources[1])]), *_TRAINING_AREAS)
        )
        turns = torch.arange(_TURNS, device=x.device).repeat_interleave(len(x)).repeat(2)
        return nt_xent(self.projection(features)) + cross_entropy(self.encoder.head(features), turns)


def _rotations(x: Tensor) -> list[Tensor]:
    return [x.rot90(turn, (2, 3)) for turn in range(_TURNS)]
