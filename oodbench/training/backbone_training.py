"""Training a backbone an epoch at a time, and estimating how long that takes."""

import copy
import math
import time
from collections.abc import Callable
from itertools import chain, count, islice

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.optim import Optimizer

from .._util.cache import Cache, Entry
from .._util.devices import synchronise
from .._util.digests import derive_seed
from .._util.randomness import seeded
from ..api.recipe import Recipe
from ..data.images import ImageSet
from ..models.backbone import Backbone
from ..models.folding import FoldedTrunk, quickest_layout
from ..models.networks import build_backbone
from .adversary import ATTACK_STEPS, Adversary
from .augmentation import augment
from .loop import Loop
from .muon import Muon
from .precision import CHECKED_IMAGES, autocast, training_dtype

#: The share of the steps over which the learning rate rises.
_WARM_UP = {"sgd": 0.3, "muon": 0.05}
#: Muon's rate for each unit of the recipe's.
_MUON_RATE = 0.2
_IMAGES_FOR_STATISTICS = 2000
_PIXELS_FOR_STATISTICS = 2**25
#: A batch that takes this long is mostly arithmetic, so a larger one takes longer in proportion.
_LONG_ENOUGH = 0.2
_FIRST_BATCH = 8


class BackboneLoss:
    """The cross-entropy of a backbone against the recipe's adversary, and the optimisers that lower it.

    `x` is a few training images, on the device to train on.
    """

    def __init__(self, backbone: Backbone, recipe: Recipe, x: Tensor) -> None:
        self._layout = quickest_layout(backbone.trunk)
        self._backbone = backbone.to(x.device, memory_format=self._layout).train().requires_grad_()  # type: ignore[call-overload]
        self.dtype = training_dtype(recipe, backbone, x)
        self._recipe, self._adversary = recipe, Adversary(backbone, self.dtype)
        weights, rate = list[Tensor](backbone.parameters()), recipe.learning_rate
        filters, rest = Muon.split(weights) if recipe.optimiser == "muon" else ([], weights)
        self.optimisers: list[Optimizer] = [
            torch.optim.SGD(rest, rate, momentum=0.9, weight_decay=recipe.weight_decay, nesterov=True)
        ]
        if filters:
            self.optimisers.append(Muon(filters, _MUON_RATE * rate, self.dtype))

    def __call__(self, x: Tensor, labels: Tensor) -> Tensor:
        if self._recipe.training != "standard":
            x = self._adversary.attack_labels(x, self._recipe.threat, labels, steps=ATTACK_STEPS[self._recipe.training])
        with autocast(x.device, self.dtype):
            return cross_entropy(self._backbone(x.contiguous(memory_format=self._layout)), labels)


def untrained_backbone(recipe: Recipe, images: ImageSet, seed: int) -> Backbone:
    with seeded(derive_seed(seed, "initial weights")):
        backbone = build_backbone(recipe.architecture, images.shape, len(images.classes))
    sample = images.images(slice(min(_IMAGES_FOR_STATISTICS, _PIXELS_FOR_STATISTICS // math.prod(images.shape))))
    backbone.mean.copy_(sample.mean(dim=(0, 2, 3)).view(-1, 1, 1))
    backbone.std.copy_(sample.std(dim=(0, 2, 3)).clamp_min(1e-3).view(-1, 1, 1))
    return backbone


def train_backbone(
    start: Backbone, recipe: Recipe, images: ImageSet, *, seed: int, device: torch.device, cache: Cache, checkpoint: str
) -> tuple[Backbone, dict[str, object]]:
    """Train from the epoch stored under `checkpoint`."""
    assert recipe.epochs is not None
    loss = BackboneLoss(start, recipe, images.images(slice(CHECKED_IMAGES), device))
    steps = recipe.steps_per_epoch(images)
    # Lazy, so that each epoch is shuffled under its own seed.
    epochs = (islice(images.batches(recipe.batch_size, shuffle=True, device=device), steps) for _ in count())
    batches, warm_up = chain.from_iterable(epochs), _WARM_UP[recipe.optimiser]

    def next_loss(step: int) -> Tensor:
        x, labels = next(batches)
        return loss(augment(x, shift=recipe.shift, mirror=images.mirror), labels)

    def schedule(step: int) -> float:
        done = (step + 0.5) / loop.steps
        return min(done / warm_up, (1 - done) / (1 - warm_up))

    loop = Loop(
        loss=next_loss,
        optimisers=loss.optimisers,
        label=recipe.architecture,
        steps=recipe.epochs * steps,
        steps_per_epoch=steps,
        schedule=schedule,
        seed=seed,
    )
    if saved := cache.load(checkpoint):
        start.load_state_dict({name: saved.tensors[name] for name in start.state_dict()})
        loop.resume(saved)
    facts = loop.finish(lambda state: cache.save(checkpoint, Entry(state.tensors | start.state_dict(), state.facts)))
    return start.eval(), facts | {"bfloat16": loss.dtype == torch.bfloat16}


def fit_head(head: nn.Linear, features: Tensor, labels: Tensor) -> None:
    """Logistic regression, with a standard normal prior on the weights."""
    weight, bias = (torch.zeros_like(tensor, device="cpu").requires_grad_() for tensor in (head.weight, head.bias))
    optimiser = torch.optim.LBFGS([weight, bias], max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = cross_entropy(linear(features, weight, bias), labels) + weight.square().sum() / (2 * len(labels))
        value.backward()
        return value

    optimiser.step(loss)
    head.load_state_dict({"weight": weight, "bias": bias})


def step_seconds(backbone: Backbone, recipe: Recipe, x: Tensor) -> float:
    """The time of one step of training on images like `x`."""
    with seeded(0), torch.enable_grad():
        loss = BackboneLoss(copy.deepcopy(backbone), recipe, x[:CHECKED_IMAGES])

        def differentiate(batch: Tensor) -> None:
            loss(batch, batch.new_zeros(len(batch), dtype=torch.long)).backward()

        seconds = batch_seconds(differentiate, x, recipe.batch_size)
        return seconds + _quickest(lambda: [each.step() for each in loss.optimisers], x.device)


def pass_seconds(backbone: Backbone, x: Tensor, *, gradient: bool, bfloat16: bool = False) -> float:
    """The time of one image's pass through the folded trunk."""
    trunk = FoldedTrunk(backbone.trunk, torch.bfloat16 if bfloat16 else torch.float32).to(x.device)

    def run(batch: Tensor) -> None:
        features = trunk(((batch - backbone.mean.to(batch)) / backbone.std.to(batch)).requires_grad_(gradient))
        if features.requires_grad:
            features.sum().backward()

    size = 64 if x.device.type == "cpu" else 256
    with seeded(0), torch.enable_grad():
        return batch_seconds(run, x, size) / size


def batch_seconds(work: Callable[[Tensor], object], x: Tensor, size: int) -> float:
    """The time of `work` on `size` images like `x`, from the smallest batch that is slow enough to tell."""
    count = min(_FIRST_BATCH, size)
    while True:
        batch = x[torch.arange(count) % len(x)]
        seconds = _quickest(lambda: work(batch), x.device)  # noqa: B023
        if count == size or seconds >= _LONG_ENOUGH:
            return seconds * size / count
        count = min(4 * count, size)


def _quickest(work: Callable[[], object], device: torch.device) -> float:
    """The shorter of two tries, since the first also prepares the kernels."""
    times = []
    for _ in range(2):
        started = time.perf_counter()
        work()
        synchronise(device)
        times.append(time.perf_counter() - started)
    return min(times)
