"""Detectors that train a classifier by a loss of their own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, Optimizer

from oodbench import Task, require
from oodbench.models import find_architecture
from oodbench.training import Trainer, new_network

from ..msp import MSP

#: The `network` that fine-tunes the run's backbone. Any other is an architecture to train from scratch.
BACKBONE = "backbone"
#: On the benchmark, all train for a like time. Steps with neither outliers nor an attack are cheaper, so they are more.
BENCHMARK = "benchmark:cifar10"
PLAIN_BUDGET = {"steps": 1200, "batch_size": 64}
EXPOSED_BUDGET = {"steps": 300, "batch_size": 64, "outlier_batch_size": 64}
ADVERSARIAL_BUDGET = EXPOSED_BUDGET | {"attack_steps": 2}


def check_training(steps: int, batch_size: int, learning_rate: float) -> None:
    require(steps >= 1, "steps must be 1 or more")
    require(batch_size >= 2, "batch_size must be 2 or more")
    require(learning_rate > 0, "learning_rate must be above 0")


class TrainedClassifier(MSP):
    """A subclass brings `loss`. Its score is MSP unless it brings that too."""

    def __init__(
        self,
        *,
        network: str = BACKBONE,
        steps: int = 600,
        batch_size: int = 64,
        learning_rate: float = 0.02,
        weight_decay: float = 5e-4,
    ) -> None:
        super().__init__()
        check_training(steps, batch_size, learning_rate)
        require(weight_decay >= 0, "weight_decay must be 0 or more")
        if network != BACKBONE:
            find_architecture(network)
        self.network, self.steps, self.batch_size = network, steps, batch_size
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def build(self, task: Task) -> None:
        self.backbone = (
            task.backbone if self.network == BACKBONE else new_network(task, self.network, len(task.classes))
        )

    def fit(self, task: Task) -> None:
        task.require_labels()
        trainer = Trainer(task, self.backbone, steps=self.steps, batch_size=self.batch_size)
        self.prepare(trainer)
        optimisers = self.optimisers(nn.ModuleList([self, trainer.extras]), trainer)
        trainer.run(self, self.loss, *optimisers, after_step=self.after_step)
        self.figures = {"accuracy": trainer.accuracy()}

    def prepare(self, trainer: Trainer) -> None:
        """For what only training needs, which belongs in `trainer.extras`."""

    def optimisers(self, learner: nn.Module, trainer: Trainer) -> list[Optimizer]:
        return [SGD(learner.parameters(), self.learning_rate, 0.9, weight_decay=self.weight_decay, nesterov=True)]

    def loss(self, trainer: Trainer) -> Tensor:
        raise NotImplementedError

    def after_step(self, trainer: Trainer) -> None:
        """For constraints on the weights."""

    def diagnostics(self) -> dict[str, float]:
        return dict(self.figures)


class ExposedClassifier(TrainedClassifier):
    """One that also learns from the task's outliers."""

    def __init__(self, *, outlier_batch_size: int = 64, **settings: Any) -> None:
        super().__init__(**settings)
        require(outlier_batch_size >= 2, "outlier_batch_size must be 2 or more")
        self.outlier_batch_size = outlier_batch_size

    def prepare(self, trainer: Trainer) -> None:
        trainer.outlier_batch_size = self.outlier_batch_size


class AdversarialClassifier(ExposedClassifier):
    """One that attacks images in training, by `attack_steps` of PGD at the run's budget."""

    def __init__(self, *, attack_steps: int = 1, **settings: Any) -> None:
        super().__init__(**settings)
        require(attack_steps >= 1, "attack_steps must be 1 or more")
        self.attack_steps = attack_steps


class OutlierClass(AdversarialClassifier):
    """K + 1 classes, of which the last means "outlier". The score is its log-odds.

    The loss is that of attacked ID images and attacked outliers, and the adversary ascends it too.
    """

    def build(self, task: Task) -> None:
        super().build(task)
        self.outlier_head = nn.Linear(self.backbone.head.in_features, 1)

    def loss(self, trainer: Trainer) -> Tensor:
        return self._losses(*self.attacked_batch(trainer)).mean()

    def attacked_batch(self, trainer: Trainer) -> tuple[Tensor, Tensor]:
        """The features and labels of the next ID images and outliers, after the adversary's attack."""
        (x, labels), outliers = trainer.batch(), self.outlier_batch(trainer)
        labels = self.with_outliers(labels, len(outliers))
        attacked = trainer.attack(torch.cat([x, outliers]), self._losses, labels, steps=self.attack_steps)
        return trainer.features(attacked)[0], labels

    def outlier_batch(self, trainer: Trainer) -> Tensor:
        return trainer.outliers()

    def _losses(self, features: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(self.all_logits(features), labels, reduction="none")

    def all_logits(self, features: Tensor) -> Tensor:
        return torch.cat([self.backbone.head(features), self.outlier_head(features)], dim=1)

    def with_outliers(self, labels: Tensor, outliers: int) -> Tensor:
        return torch.cat([labels, labels.new_full((outliers,), self.backbone.head.out_features)])

    def log_odds(self, features: Tensor) -> Tensor:
        return self.outlier_head(features)[:, 0] - self.backbone.head(features).logsumexp(dim=1)

    def score(self, x: Tensor) -> Tensor:
        return self.log_odds(self.backbone.features(x))

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        features = self.backbone.features(x)
        return {"classes": self.outlier_head(features) - self.backbone.head(features)}
