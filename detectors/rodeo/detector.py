"""The RODEO detector."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from oodbench import Card, OodbenchError, Reported, Task, require
from oodbench.training import Trainer

from ..shared.classifier import OutlierClass
from ..shared.pretrained import CLIP
from .generation import Generator


class RODEO(OutlierClass):
    """K + 1 classes, trained on attacked ID images and generated near outliers. The score is the last's log-odds.

    `generated` ID images are noised, and denoised in up to `sampling_steps` towards a word near their class's name.
    `clip` chooses the words and drops results that still show the class. It and `diffusion` are hub names or
    folders. With `ready_made=true` it needs neither, and takes outliers generated elsewhere from `--outliers FOLDER`.
    Classes that are only numbered need `class_names`, separated by commas.
    """

    card = Card(
        paper="Mirzaei et al., ICML 2024",
        needs=("labels", "pretrained model"),
        offers="the outlier logit less each class's",
        departures=(
            "Images come from a diffusers image-to-image pipeline with its own text guidance, not from GLIDE under "
            "CLIP's gradients. They start from 30% to 60% of the noise, as in the paper; the authors' code takes 95%.",
            "Near words come from CLIP's vocabulary, not Word2Vec's, and the prompts for damaged objects are ours.",
            "A word is dropped if it is as near to a class as any two classes are. An image is dropped unless it is "
            "further from its class's name than ID images are, on average, from other classes' names. The authors' "
            "code has neither filter.",
            "All images are shifted and mirrored at each step.",
            "It has been tested on tiny models with random weights only, and so has no leaderboard row.",
        ),
        reported=(Reported(0.756, "the AROS paper's table, unverified"),),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "paper": {"network": "wrn-40-4", "steps": 7800, "attack_steps": 10, "generated": 50_000, "sampling_steps": 100}
    }

    def __init__(
        self,
        *,
        clip: str = CLIP,
        diffusion: str = "stable-diffusion-v1-5/stable-diffusion-v1-5",
        class_names: str | None = None,
        generated: int = 2000,
        sampling_steps: int = 20,
        ready_made: bool = False,
        learning_rate: float = 1e-3,
        **settings: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **settings)
        require(generated >= 2 and sampling_steps >= 4, "generated must be 2 or more, and sampling_steps 4 or more")
        self.clip, self.diffusion, self.ready_made = clip, diffusion, ready_made
        self.class_names, self.generated, self.sampling_steps = class_names, generated, sampling_steps

    def prepare(self, trainer: Trainer) -> None:
        super().prepare(trainer)
        task = trainer.task
        if not self.ready_made:
            trainer.extras.outliers = nn.Buffer(
                task.cached("generated", lambda: self._generate(task)), persistent=False
            )
        elif task.outliers.train.name in entry_points(group="oodbench.datasets").names:
            raise OodbenchError(
                f"rodeo trains on generated outliers, which {task.outliers.train.name} is not. Name their folder "
                "with --outliers, or use outlier-at."
            )

    def optimisers(self, learner: nn.Module, trainer: Trainer) -> list[Optimizer]:
        return [Adam(learner.parameters(), self.learning_rate, weight_decay=self.weight_decay)]

    def outlier_batch(self, trainer: Trainer) -> Tensor:
        if self.ready_made:
            return trainer.outliers()
        outliers = trainer.extras.get_buffer("outliers")
        return trainer.augment(outliers[torch.randint(len(outliers), (self.outlier_batch_size,))] / 255)

    def _generate(self, task: Task) -> Tensor:
        generator = Generator(task, self.clip, self.diffusion, self.class_names)
        if task.rehearsal:
            return torch.zeros(2, *task.train.shape, dtype=torch.uint8)
        return generator.outliers(self.generated, self.sampling_steps)
