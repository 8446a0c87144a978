"""What a detector trains with: batches, the backbone in training mode, an adversary and the loop."""

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._util.digests import derive_seed
from .._util.errors import OodbenchError, require
from .._util.randomness import seeded
from .._util.state import object_digest, set_training
from ..api.recipe import Recipe
from ..api.task import REHEARSAL_STEPS, Task
from ..data.images import ImageSet
from ..models.backbone import Backbone
from ..models.folding import quickest_layout
from .accuracy import clean_accuracy
from .adversary import Adversary
from .augmentation import augment
from .backbone_training import untrained_backbone
from .checkpoint import TrainingCheckpoint
from .loop import Loop
from .precision import CHECKED_IMAGES, autocast, training_dtype

_WARM_UP = 0.05
#: Catastrophic overfitting: PGD of so many steps raises the loss by over 2, and ten times as far as training's attack.
_CHECK_STEPS, _LEAST_GAIN, _TIMES_FURTHER = 10, 2, 10


class Trainer:
    """Minimises a detector's loss. `backbone` is the network that `features` runs and that `attack` attacks."""

    def __init__(
        self,
        task: Task,
        backbone: Backbone | None = None,
        *,
        steps: int,
        batch_size: int = 64,
        outlier_batch_size: int | None = None,
    ) -> None:
        self.batch_size, self.outlier_batch_size = batch_size, outlier_batch_size or batch_size
        require(min(steps, batch_size, self.outlier_batch_size) >= 1, "steps and batch sizes must be 1 or more")
        self.task, self.step, self.steps = task, 0, min(steps, REHEARSAL_STEPS) if task.rehearsal else steps
        #: Layers and buffers that only training needs. They are checkpointed, but are no part of the detector.
        self.extras = nn.Module()
        #: The precision of the passes through the backbone, which serves Muon too.
        self.dtype = torch.float32
        self._backbone, self._whole_length = backbone, steps
        self._step_began = time.perf_counter()
        self._orders: dict[str, tuple[int, Tensor]] = {}
        if backbone is not None:
            backbone.to(memory_format=quickest_layout(backbone.trunk))
            x = task.train.images(slice(CHECKED_IMAGES), task.device)
            self.dtype = training_dtype(task.store.recipe, backbone, x)

    def run(
        self,
        module: nn.Module,
        loss: Callable[[Self], Tensor],
        *optimisers: Optimizer,
        after_step: Callable[[Self], None] = lambda trainer: None,
        label: str | None = None,
        schedule: Callable[[int], float] | None = None,
        clip: float | None = None,
    ) -> None:
        """Unfreeze `module`, minimise `loss(trainer)` in training mode, and freeze it again.

        Each learning rate is the optimiser's own times `schedule(step)`, which by default rises briefly to 1 and then
        falls along a cosine. `clip` limits the length of the gradient. Steps that an earlier run took are not repeated.
        """
        learner = nn.ModuleList([module, self.extras]).to(self.task.device).requires_grad_()
        set_training(learner, True)
        weights = {weight for each in optimisers for group in each.param_groups for weight in group["params"]}
        if not weights or not weights <= set(learner.parameters()):
            raise OodbenchError("Trainer.run needs an optimiser, whose weights are all in the module or in extras.")

        def loss_at(step: int) -> Tensor:
            self.step, self._step_began = step, time.perf_counter()
            return loss(self)

        loop = Loop(
            loss=loss_at,
            optimisers=optimisers,
            label=label or type(module).__name__,
            steps=self.steps,
            schedule=schedule or (lambda step: rate_share((step + 0.5) / self.steps)),
            seed=self.task.seed,
            clip=clip,
            after_step=lambda: after_step(self),
        )
        self.task.trainings += 1
        if self.task.fit_key:
            self._run_cached(loop, learner, (loss, after_step), schedule and [*map(schedule, range(self.steps))])
        else:
            loop.finish(lambda state: None)
        self.task.foresee(f"Training {loop.label}", self._whole_length, self._step_began)
        set_training(learner.requires_grad_(False), False)
        learner.zero_grad()

    def _run_cached(self, loop: Loop, learner: nn.Module, callbacks: object, rates: object) -> None:
        """The first step is always taken. Its loss shows a change that no setting does, such as another file's data."""
        modules = nn.ModuleList([learner, self._backbone, self.task.detector])  # type: ignore[list-item]
        checkpoint = TrainingCheckpoint(self.task, modules, callbacks, [self, *loop.optimisers], loop.label)
        groups = [(type(each).__name__, each.state_dict()["param_groups"]) for each in loop.optimisers]
        sizes = self.task.trainings, self.steps, self.batch_size, self.outlier_batch_size
        if saved := checkpoint.open(object_digest([sizes, groups, rates, loop.clip]), float(loop.advance())):
            loop.resume(saved)
        loop.finish(checkpoint.save)
        self.step = self.steps - 1

    def batch(self, *, augment: bool = True) -> tuple[Tensor, Tensor]:
        """This step's ID images and their labels."""
        images, device = self.task.train, self.task.device
        index = self.positions(images, self.batch_size)
        x = images.images(index, device)
        return self.augment(x) if augment else x, images.labels[index].to(device)

    def outliers(self) -> Tensor:
        """This step's outliers, augmented."""
        images = self.task.outliers.train
        return self.augment(images.images(self.positions(images, self.outlier_batch_size), self.task.device))

    def positions(self, images: ImageSet | int, size: int) -> Tensor:
        """Where this step's batch lies in any set, or among so many things. Every pass has an order of its own."""
        count, name = (images, str(images)) if isinstance(images, int) else (len(images), images.digest)
        size = min(size, count)
        number, place = divmod(self.step, count // size)
        if self._orders.get(name, (None,))[0] != number:
            generator = torch.Generator().manual_seed(derive_seed(self.task.seed, name, number))
            self._orders[name] = number, torch.randperm(count, generator=generator)
        return self._orders[name][1][place * size : (place + 1) * size]

    def augment(self, x: Tensor) -> Tensor:
        """Shift and mirror images at random, as in the backbone's training."""
        return augment(x, shift=self.task.shift, mirror=self.task.train.mirror)

    def features(self, *batches: Tensor) -> tuple[Tensor, ...]:
        """Of all the batches in one pass, or batch norm could tell ID images from outliers."""
        x = torch.cat(batches).contiguous(memory_format=quickest_layout(self.backbone.trunk))
        with autocast(x.device, self.dtype):
            features = self.backbone.features(x)
        return features.float().split([len(batch) for batch in batches])

    def logits(self, *batches: Tensor) -> list[Tensor]:
        return [self.backbone.head(features) for features in self.features(*batches)]

    def frozen(self) -> Callable[[Tensor], Tensor]:
        """A function from images to the features that the present weights give in evaluation mode."""
        return self._adversary.frozen()

    def attack(self, x: Tensor, loss: Callable[..., Tensor], *targets: Tensor, steps: int = 1) -> Tensor:
        """PGD within the task's threat on `loss(features, *targets)`, which gives one value an image."""
        require(steps >= 1, "an attack's steps must be 1 or more")
        attacked = self._adversary.attack(x, self.task.threat, loss, *targets, steps=steps)
        if self.step == self._whole_length - 1 and steps < _CHECK_STEPS and not self.task.rehearsal:
            self._refuse_overfitting(x, attacked, loss, targets, steps)
        return attacked

    def accuracy(self) -> float:
        """Of the backbone on the held-out images. It is for after `run`."""
        with self.task.diagnosing():
            return clean_accuracy(self.backbone, self.task.validation, self.task.device)

    @property
    def backbone(self) -> Backbone:
        if self._backbone is None:
            raise OodbenchError("This Trainer has no network to run or attack. Make it as Trainer(task, backbone).")
        return self._backbone

    def _refuse_overfitting(
        self, x: Tensor, attacked: Tensor, loss: Callable[..., Tensor], targets: tuple[Tensor, ...], steps: int
    ) -> None:
        """A network can learn to blunt an attack of few steps, and stay as open as ever to a longer one."""
        with seeded(0), torch.no_grad():
            longer = self._adversary.attack(x, self.task.threat, loss, *targets, steps=_CHECK_STEPS)
            features = self.frozen()
            clean, few, many = (loss(features(images), *targets).mean().item() for images in (x, attacked, longer))
        if many - clean > max(_LEAST_GAIN, _TIMES_FURTHER * (few - clean)):
            raise OodbenchError(
                f"The training collapsed by catastrophic overfitting: its last loss is {few:.2f} under its own attack "
                f"of {steps} step{'s' * (steps > 1)}, but {many:.2f} under PGD-{_CHECK_STEPS}. Give the attack more "
                "steps, as with --set attack_steps=5, or train for fewer."
            )

    @cached_property
    def _adversary(self) -> Adversary:
        return Adversary(self.backbone, self.dtype)


def rate_share(done: float) -> float:
    return min(done / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2


def new_network(task: Task, architecture: str, classes: int) -> Backbone:
    """An untrained backbone for the task's images, with this many outputs."""
    images = replace(task.train, classes=tuple(map(str, range(classes))))
    return untrained_backbone(Recipe(architecture=architecture), images, task.seed)
