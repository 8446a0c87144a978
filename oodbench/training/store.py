"""Backbones and their features, made on first use and cached."""

import copy
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._util import progress
from .._util.cache import Cache, Entry
from .._util.devices import Batcher, describe_device
from .._util.digests import derive_seed, digest, tensors_digest
from .._util.errors import OodbenchError
from .._util.plugin_source import source_digest
from .._util.randomness import seeded
from ..api.attack import Refinement
from ..api.recipe import AS_GIVEN, Recipe
from ..api.task import Task
from ..data.images import ImageSet
from ..models.backbone import Backbone
from ..models.folding import FoldedTrunk
from ..models.load.model import Model
from ..models.networks import build_backbone
from .accuracy import clean_accuracy, measure_accuracy, refuse_collapse
from .backbone_training import fit_head, pass_seconds, step_seconds, train_backbone, untrained_backbone
from .precision import CHECKED_IMAGES

#: Raise it when a change moves the weights or the features that the same options give.
VERSION = 1
_IMAGES_FOR_A_HEAD = 50_000
_REHEARSAL_IMAGES = 200
#: How many held-out images are classified, and how many attacked. A user's model may be a large one.
_MEASURED, _MEASURED_OF_A_MODEL = (None, 512), (512, 64)


def has_labels(train: ImageSet, validation: ImageSet) -> bool:
    """Whether every image has a label, and there are two classes or more."""
    labels = torch.cat([train.labels, validation.labels])
    return bool(labels.min() >= 0 and labels.max() < len(train.classes) and len(labels.unique()) >= 2)


@dataclass(frozen=True, kw_only=True)
class BackboneStore:
    """The one backbone that a recipe, a training set, a seed and perhaps a user's model determine."""

    recipe: Recipe
    train: ImageSet
    validation: ImageSet
    seed: int
    device: torch.device
    cache: Cache
    model: Model | None = None

    @cached_property
    def key(self) -> str:
        data = self.train.digest, self.validation.digest, self.train.mirror, len(self.train.classes)
        model = self.model and (self.model.key, self.model.needs_head, self.model.training)
        return f"backbones/{digest(asdict(self.recipe), data, self.seed, model, VERSION)}"

    @property
    def checkpoint_key(self) -> str:
        return f"{self.key}-unfinished"

    @cached_property
    def entry(self) -> Entry:
        entry = self.cache.fetch(self.key, self._make)
        self.cache.discard(self.checkpoint_key)
        if self.recipe.training != AS_GIVEN:
            refuse_collapse(entry.facts["accuracy"], self.recipe, self.validation)
        return entry

    @property
    def plain(self) -> "BackboneStore":
        """The same backbone without adversarial training. A user's model that keeps its weights has no other form."""
        if self.recipe.training in (AS_GIVEN, "standard"):
            return self
        model = None if self.model and self.model.training else self.model
        return replace(self, model=model, recipe=replace(self.recipe, training="standard"))

    def describe(self) -> dict[str, Any]:
        """The backbone as a result records it. Its accuracy under attack is at the recipe's `norm` and `eps`."""
        described: dict[str, Any] = asdict(self.recipe) | {"seed": self.seed} | self.entry.facts
        model = self.model
        if accuracy := described["accuracy"]:
            images, attacked = self._measured
            described["accuracy"] = accuracy | {"images": len(images), "attacked_images": min(attacked, len(images))}
        if model and not model.training:
            described["model"] = model.facts | {"new_head": model.needs_head}
        return described | ({"notes": list(model.notes)} if model else {})

    def load(self) -> Backbone:
        """A frozen backbone in evaluation mode, which is the caller's own."""
        backbone = self._blank()
        backbone.load_state_dict(self.entry.tensors)
        return backbone.to(self.device).eval().requires_grad_(False)

    def features(self, images: ImageSet) -> Tensor:
        entry = self.cache.fetch(
            self.features_key(images), lambda: Entry({"features": self._embed(self.load(), images)})
        )
        return entry.tensors["features"].to(self.device, copy=True)

    def features_key(self, images: ImageSet) -> str:
        return f"features/{digest(self.entry.facts['weights'], self.recipe.architecture, images.digest, VERSION)}"

    def seconds(self) -> float:
        """About how long it will take to make the backbone."""
        if self.key in self.cache or (self.model and self.model.training):
            return 0
        needs_head = self.model and self.model.needs_head
        head = min(len(self.train), _IMAGES_FOR_A_HEAD) * self._pass_seconds() if needs_head else 0
        if self.recipe.training == AS_GIVEN:
            return head
        unfinished = self.cache.load(self.checkpoint_key)
        epochs = (self.recipe.epochs or 0) - (len(unfinished.facts["losses"]) if unfinished else 0)
        step = self._timed("step", lambda x: step_seconds(self._blank(), self.recipe, x))
        return head + epochs * self.recipe.steps_per_epoch(self.train) * step

    def embedding_seconds(self) -> float:
        """About how long the features of the training images will take."""
        is_cached = self.key in self.cache and self.features_key(self.train) in self.cache
        return 0 if is_cached else len(self.train) * self._pass_seconds()

    def _pass_seconds(self) -> float:
        return self._timed("pass", lambda x: pass_seconds(self._blank(), x, gradient=False))

    def _timed(self, work: str, measure: Callable[[Tensor], float]) -> float:
        """Measured once for each network and kind of hardware."""
        network = asdict(replace(self.recipe, epochs=None)), self.train.shape, self.model and self.model.key
        x = self.train.images(slice(CHECKED_IMAGES), self.device)
        key = f"timings/{digest(work, network, describe_device(self.device))}"
        return self.cache.fetch(key, lambda: Entry(facts={"seconds": measure(x)})).facts["seconds"]

    @property
    def has_labels(self) -> bool:
        return has_labels(self.train, self.validation)

    def require_labels(self) -> None:
        if not self.has_labels:
            raise OodbenchError(f"Training needs labelled images of two or more classes; {self.train.name} has none.")

    def _blank(self) -> Backbone:
        if self.model:
            return copy.deepcopy(self.model.backbone)
        with seeded(0):
            return build_backbone(self.recipe.architecture, self.train.shape, len(self.train.classes))

    def _initial(self) -> Backbone:
        if not self.model or self.model.needs_head or self.recipe.training != AS_GIVEN:
            self.require_labels()
        return self._blank() if self.model else untrained_backbone(self.recipe, self.train, self.seed)

    def _make(self) -> Entry:
        backbone, model = self._initial(), self.model
        if model and model.training:
            return Entry(backbone.state_dict(), model.training | {"weights": model.key})
        if model and model.needs_head:
            images = self.train.subset(slice(_IMAGES_FOR_A_HEAD))
            fit_head(backbone.head, self._embed(self._initial().to(self.device), images), images.labels)
        if model and self.recipe.training == AS_GIVEN:
            return self._finish(backbone.to(self.device), {})
        backbone, facts = train_backbone(
            backbone,
            self.recipe,
            self.train,
            seed=self.seed,
            device=self.device,
            cache=self.cache,
            checkpoint=self.checkpoint_key,
        )
        return self._finish(backbone, facts)

    @property
    def _measured(self) -> tuple[ImageSet, int]:
        classified, attacked = _MEASURED_OF_A_MODEL if self.model and not self.model.training else _MEASURED
        return self.validation.subset(slice(classified)), attacked

    def _finish(self, backbone: Backbone, facts: dict[str, Any]) -> Entry:
        (images, attacked), weights = self._measured, backbone.state_dict()
        accuracy: Mapping[str, float | None] | None = None
        if self.has_labels and self._has_gradients(backbone):
            accuracy = measure_accuracy(backbone, self.recipe, images, self.device, attacked)
        elif self.has_labels:
            # PGD would go nowhere, and so make the model look robust.
            accuracy = {"clean": clean_accuracy(backbone, images, self.device), "one_step": None, "robust": None}
        # The same weights are another function in another network.
        identity = digest(tensors_digest(weights), self.model.key) if self.model else tensors_digest(weights)
        return Entry(weights, facts | {"accuracy": accuracy, "weights": identity})

    @torch.enable_grad()
    def _has_gradients(self, backbone: Backbone) -> bool:
        if not self.model:
            return True
        x = self.validation.images(slice(2), self.device).requires_grad_()
        with seeded(0):
            logits = backbone(x)
        return logits.requires_grad and torch.autograd.grad(logits.sum(), x, allow_unused=True)[0] is not None

    @torch.no_grad()
    def _embed(self, backbone: Backbone, images: ImageSet) -> Tensor:
        """It folds the trunk of `backbone`, which the caller must not use again."""
        backbone.trunk = FoldedTrunk(backbone.trunk, torch.float32)
        batcher, parts = Batcher(64 if self.device.type == "cpu" else 512), []
        with progress.bar(f"Embedding {images.name}", len(images)) as advance:
            for x, _ in images.batches(batcher.size, device=self.device):
                parts.append(batcher.map(lambda batch: (backbone.features(batch),), x)[0].cpu())
                advance(len(x))
        return torch.cat(parts)


class RehearsalStore(BackboneStore):
    """The initial weights, for rehearsing a fit before any training is paid for."""

    @cached_property
    def entry(self) -> Entry:
        return Entry(self._initial().state_dict())

    def features(self, images: ImageSet) -> Tensor:
        """Kept, since every detector on this backbone rehearses on the same images."""
        key = f"rehearsals/{digest(self.key, images.digest)}"
        entry = self.cache.fetch(key, lambda: Entry({"features": self._embed(self.load(), images)}))
        return entry.tensors["features"].to(self.device, copy=True)


@dataclass(frozen=True, kw_only=True)
class RefinedStore(BackboneStore):
    """The backbone of `base` after an attack's further training."""

    base: BackboneStore
    refinement: Refinement

    @cached_property
    def key(self) -> str:
        # Without a source, nothing shows that an earlier refinement was this one.
        code = source_digest(type(self.refinement)) or uuid.uuid4().hex
        return f"backbones/{digest(self.base.key, repr(self.refinement), code)}"

    def seconds(self) -> float:
        """The refinement is rehearsed on a few images and an untrained backbone."""
        if self.key in self.cache:
            return 0
        few = replace(self.base, train=self.train.subset(slice(_REHEARSAL_IMAGES)))
        task = Task(few, threat=self.recipe.threat, rehearsal=True, train_size=len(self.train))
        with seeded(0), progress.muted():
            self.refinement(self._blank().to(self.device).eval(), task)
        return self.base.seconds() + sum(seconds for _, seconds in task.foreseen)

    def _make(self) -> Entry:
        backbone = self.base.load().requires_grad_(True)
        with seeded(derive_seed(self.seed, "refinement")):
            self.refinement(backbone, Task(self.base, threat=self.recipe.threat))
        return self._finish(backbone.eval(), {"refinement": repr(self.refinement)})
