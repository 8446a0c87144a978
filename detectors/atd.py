"""ATD: an adversarially trained discriminator."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import softplus
from torch.optim import Adam

from oodbench import Card, Detector, Reported, Task, require
from oodbench.training import Trainer

from .shared.classifier import ADVERSARIAL_BUDGET, BENCHMARK, check_training
from .shared.views import varied

_NOISE = 100
_BETAS = (0.5, 0.999)


class ATD(Detector):
    """A discriminator on the frozen backbone, trained against attacked images and generated features.

    The score is its log-odds of "not ID". `outlier_share` weighs the outliers against the generated features.
    With `generator_learns=false` the generator's weights never change, as in the authors' code.
    """

    card = Card(
        paper="Azizmalayeri et al., arXiv 2209.15246",
        needs=("labels", "outliers"),
        departures=(
            "The backbone is the run's. The authors take a robust ResNet-18 from RobustBench, which "
            "`--checkpoint` reads.",
            "The last weights are kept. The authors choose an epoch on SVHN's test images.",
            "The generator and the discriminator step together, on one draw of noise, and not in turn.",
            "Outside the attack, both normalise by the batch, and the generator is judged in a batch with the real "
            "features. The authors put each in evaluation mode while the other one steps.",
            "ID images are shifted and mirrored. Outliers are also cropped, recoloured and turned, in place of "
            "AutoAugment, and their channels are not swapped.",
        ),
        reported=(Reported(0.820, "the AROS paper's table, unverified"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        BENCHMARK: {key: ADVERSARIAL_BUDGET[key] for key in ("steps", "batch_size", "attack_steps")},
        "paper": {"steps": 7000, "batch_size": 128, "learning_rate": 1e-4, "attack_steps": 10},
    }

    def __init__(
        self,
        *,
        outlier_share: float = 0.5,
        generator_learns: bool = True,
        steps: int = 600,
        batch_size: int = 64,
        learning_rate: float = 1e-3,
        attack_steps: int = 1,
    ) -> None:
        super().__init__()
        check_training(steps, batch_size, learning_rate)
        require(0 <= outlier_share <= 1, "outlier_share must lie between 0 and 1")
        require(attack_steps >= 1, "attack_steps must be 1 or more")
        self.outlier_share, self.generator_learns, self.attack_steps = outlier_share, generator_learns, attack_steps
        self.steps, self.batch_size, self.learning_rate = steps, batch_size, learning_rate

    def build(self, task: Task) -> None:
        self.backbone = task.backbone
        width = self.backbone.head.in_features
        self.discriminator = _perceptron((width, 512, 256, 128, 64, 1), partial(nn.LeakyReLU, 0.2), norms_from=1)
        self.generator = _perceptron((_NOISE, 512, 256, 128, 256, width), nn.ReLU, norms_from=0)

    def fit(self, task: Task) -> None:
        optimisers = [Adam(self.discriminator.parameters(), self.learning_rate / 1.5, _BETAS)]
        if self.generator_learns:
            optimisers.append(Adam(self.generator.parameters(), self.learning_rate, _BETAS))
        trainer = Trainer(task, self.backbone, steps=self.steps, batch_size=self.batch_size)
        trainer.run(nn.ModuleList([self.discriminator, self.generator]), self._loss, *optimisers, label="ATD")

    def score(self, x: Tensor) -> Tensor:
        return self._odds(self.backbone.features(x))

    def _odds(self, features: Tensor) -> Tensor:
        return -self.discriminator(features)[:, 0]

    def _loss(self, trainer: Trainer) -> Tensor:
        x, outliers = trainer.batch()[0], varied(trainer.outliers())
        signs = torch.cat([x.new_ones(len(x)), -x.new_ones(len(outliers))])
        self.discriminator.eval()
        attacked = trainer.attack(
            torch.cat([x, outliers]), lambda h, sign: sign * self._odds(h), signs, steps=self.attack_steps
        )
        self.discriminator.train()
        real, fake = trainer.frozen()(attacked), self.generator(torch.randn(len(x), _NOISE, device=x.device))
        of_id, of_outliers, of_fakes = self._odds(torch.cat([real, fake.detach()])).split(
            [len(x), len(outliers), len(fake)]
        )
        loss = softplus(of_id).mean() + self.outlier_share * softplus(-of_outliers).mean()
        loss = loss + (1 - self.outlier_share) * softplus(-of_fakes).mean()
        # On a copy, so that the generator's loss neither trains the discriminator nor counts twice in its batch norm.
        held = {name: tensor.clone() for name, tensor in self.discriminator.state_dict().items()}
        believed = functional_call(self.discriminator, held, torch.cat([real, fake]))[len(real) :]
        return loss + softplus(-believed).mean()


def _perceptron(widths: Sequence[int], activation: Callable[[], nn.Module], *, norms_from: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for number, (inputs, outputs) in enumerate(pairwise(widths)):
        layers.append(linear := nn.Linear(inputs, outputs, bias=False))
        nn.init.normal_(linear.weight, 0, 0.02)
        if number < len(widths) - 2:
            if number >= norms_from:
                layers.append(norm := nn.BatchNorm1d(outputs))
                nn.init.normal_(norm.weight, 1, 0.02)
            layers.append(activation())
    return nn.Sequential(*layers)
