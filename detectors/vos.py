"""VOS: virtual outlier synthesis."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from scipy.stats import chi2
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from oodbench import Card, Reported, require
from oodbench.training import Trainer

from .shared.classifier import BENCHMARK, PLAIN_BUDGET, TrainedClassifier

_RIDGE = 1e-4


class VOS(TrainedClassifier):
    """Energy of a classifier that is trained to tell its features from unlikely Gaussian ones.

    A Gaussian is fitted to the latest `queue` features of each class. After the share `start` of the training, each
    step takes the least likely of `draws` samples a class, and their loss has the given `weight`.
    """

    card = Card(
        paper="Du et al., arXiv 2202.01197",
        needs=("labels",),
        offers="each class's logit",
        departures=(
            "The least likely sample is drawn directly: a uniform direction, at the largest of `draws` chi-square "
            "radii. That is the same distribution.",
            "The score is the plain energy, as in the authors' CIFAR code, and not the learnt binary head.",
        ),
        reported=(Reported(0.879, "the AROS paper's table, unverified"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: PLAIN_BUDGET,
        "paper": {"network": "wrn-40-2", "steps": 39_000, "batch_size": 128, "learning_rate": 0.1, "queue": 1000},
    }

    def __init__(
        self,
        *,
        weight: float = 0.1,
        queue: int = 300,
        draws: int = 10_000,
        start: float = 0.4,
        steps: int = 1000,
        **settings: Any,
    ) -> None:
        super().__init__(steps=steps, **settings)
        require(weight >= 0, "weight must be 0 or more")
        require(queue >= 2 and draws >= 1, "queue must be 2 or more, and draws 1 or more")
        require(0 <= start <= 1, "start must lie between 0 and 1")
        self.weight, self.queue, self.draws, self.start = weight, queue, draws, start

    def prepare(self, trainer: Trainer) -> None:
        head = self.backbone.head
        trainer.extras.queues = _Queues(head.out_features, self.queue, head.in_features)
        trainer.extras.judge = _EnergyJudge(head.out_features)

    def loss(self, trainer: Trainer) -> Tensor:
        x, labels = trainer.batch()
        (features,), queues = trainer.features(x), trainer.extras.get_submodule("queues")
        assert isinstance(queues, _Queues)
        queues.add(features.detach(), labels)
        loss = cross_entropy(self.backbone.head(features), labels)
        if trainer.step < self.start * trainer.steps:
            return loss
        virtual = least_likely(*queues.gaussians(), self.draws).to(features)
        verdicts = trainer.extras.get_submodule("judge")(self.backbone.head(torch.cat([features, virtual])))
        is_real = torch.arange(len(verdicts), device=x.device) < len(x)
        return loss + self.weight * cross_entropy(verdicts, is_real.long())

    def score(self, x: Tensor) -> Tensor:
        return -self.backbone(x).logsumexp(dim=1)

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        return {"classes": -self.backbone(x)}


def least_likely(means: Tensor, covariance: Tensor, draws: int) -> Tensor:
    """For each mean, a point distributed as the least likely of `draws` from its Gaussian."""
    beyond = -torch.expm1(torch.rand(len(means), 1, dtype=torch.float64).log() / draws)
    radii = means.new_tensor(chi2.isf(beyond.numpy(), means.shape[1])).sqrt()
    return means + radii * normalize(torch.randn_like(means)) @ torch.linalg.cholesky(covariance).T


class _Queues(nn.Module):
    def __init__(self, classes: int, length: int, width: int) -> None:
        super().__init__()
        self.features = nn.Buffer(torch.zeros(classes, length, width))
        self.seen = nn.Buffer(torch.zeros(classes, dtype=torch.long))

    def add(self, features: Tensor, labels: Tensor) -> None:
        earlier_of_its_class = (labels[:, None] == labels).tril(-1).sum(dim=1)
        self.features[labels, (self.seen[labels] + earlier_of_its_class) % self.features.shape[1]] = features
        self.seen.add_(labels.bincount(minlength=len(self.seen)))

    def gaussians(self) -> tuple[Tensor, Tensor]:
        """The means of the classes seen so far, and their shared covariance."""
        filled = torch.arange(self.features.shape[1], device=self.seen.device) < self.seen[:, None]
        means = self.features.sum(dim=1) / filled.sum(dim=1, keepdim=True).clamp_min(1)
        centred = (self.features - means[:, None])[filled].double()
        ridge = _RIDGE * torch.eye(means.shape[1], device=means.device)
        return means[self.seen > 0].double(), centred.T @ centred / len(centred) + ridge


class _EnergyJudge(nn.Module):
    """Two logits, virtual and real, from an energy in which each class has a learnt weight."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.weights, self.verdict = nn.Parameter(torch.rand(classes)), nn.Linear(1, 2)

    def forward(self, logits: Tensor) -> Tensor:
        return self.verdict((logits + self.weights.clamp_min(1e-12).log()).logsumexp(dim=1, keepdim=True))
