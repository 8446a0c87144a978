"""Fitting a detector. Its `fit` runs every time; the backbone, the features and its trainings are cached beneath it."""

import time
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._util import progress
from .._util.cache import Entry
from .._util.digests import derive_seed, digest
from .._util.errors import OodbenchError
from .._util.randomness import seeded
from .._util.state import move, set_training, state_digest
from ..api.detector import Detector, card_of
from ..api.task import Outliers, Task
from ..api.threat import Threat
from ..data.images import ImageSet
from ..training.store import BackboneStore, RehearsalStore
from .backbones import require_features
from .fitted_detector import BATCH, FittedDetector, OwnCode, own_backbone
from .plugins import PluginSpec, version_of
from .scoring import raw_scores

_REHEARSAL_IMAGES = 200


@dataclass(frozen=True)
class Rehearsal:
    """What a fit asks of its task, and the seconds that each of its trainings takes."""

    needs: set[str]
    embeds: bool
    reads_held_out: bool
    trainings: list[tuple[str, float]]


@dataclass(frozen=True, kw_only=True)
class Fit:
    """A detector and all that it may be fitted on."""

    spec: PluginSpec[Detector]
    store: BackboneStore
    threat: Threat
    outliers: Callable[[], Outliers] | None
    own_code: OwnCode = (None, None)

    def run(self, batch_size: int = BATCH) -> FittedDetector:
        started, task = time.monotonic(), self.task(cached=True)
        with self.store.cache.lock(self.key), self.spec.blamed():
            detector = self._fit(task)
            require_features(detector, self.spec.name, self.store.train.images(slice(2), task.device))
            described: dict[str, Any] = {
                "settings": _settings_used(self.spec, detector),
                "weights": state_digest(detector),
                "diagnostics": {name: float(value) for name, value in detector.diagnostics().items()},
            }
        times = {"seconds": round(time.monotonic() - started, 1), "stages": task.stages}
        fitted = FittedDetector(spec=self.spec, detector=detector, device=task.device, own_code=self.own_code)
        # Before the record is made, since a detector that keeps its task may ask for the backbone only when it scores.
        fitted = fitted.observed(self.store.validation, self.store.cache, batch_size)
        described |= self._first_times(task, described["weights"], times)
        described |= {"random": fitted.traits.random, "threshold": fitted.traits.threshold}
        backbone = own_backbone(detector) or (task.backbone if "backbone" in task.used else None)
        return replace(fitted, backbone=backbone, facts=self._facts(task, described))

    def again(self, make: Callable[[], Detector]) -> Detector:
        """Another detector like that of `run`, from what `make` constructs."""
        return replace(self, spec=replace(self.spec, make=make))._fit(self.task(cached=True))

    def task(self, *, cached: bool = False) -> Task:
        key = self._key_with if cached and self.spec.has_source else None
        return Task(self.store, threat=self.threat, outliers=self.outliers, fit_key=key)

    @cached_property
    def rehearsal(self) -> Rehearsal:
        """A fit on a few images and an untrained backbone, which finds a broken score before any training."""
        card = card_of(self.spec.kind)
        # A user's model may have been trained on labels that are not at hand.
        if card and "labels" in card.needs and not (self.store.has_labels or self.store.model):
            self.store.require_labels()
        task = self._rehearse()
        return Rehearsal(task.used, task.embeds, task.read_validation, task.foreseen)

    @property
    def stores(self) -> list[BackboneStore]:
        """Of the backbones that the fit asks for."""
        offered = {"backbone": self.store, "plain_backbone": self.store.plain}
        return [store for need, store in offered.items() if need in self.rehearsal.needs]

    @cached_property
    def key(self) -> str:
        """The cache keys of all the fit's slow pieces begin with this."""
        data = self.store.train.digest, self.store.validation.digest, self.store.train.classes, self.store.train.mirror
        # A detector that trains a network of its own takes these two from the recipe.
        training = self.store.recipe.shift, self.store.recipe.precision
        return f"fits/{digest(self.spec.key, data, training, self.store.seed)}"

    def is_cached(self) -> bool:
        """Whether this fit has run before, and left its slow pieces in the cache."""
        cache, can_be = self.store.cache, self.spec.has_source or not self.rehearsal.trainings
        has_backbones = all(store.key in cache for store in self.stores)
        return can_be and has_backbones and self._key_with(self.rehearsal.needs) in cache

    def _key_with(self, needs: Collection[str]) -> str:
        identities = {
            "backbone": lambda: self.store.entry.facts["weights"],
            "plain_backbone": lambda: self.store.plain.entry.facts["weights"],
            "threat": lambda: asdict(self.threat),
            "outliers": lambda: self.outliers and self.outliers().train.digest,
        }
        return f"{self.key}-{digest({need: identities[need]() for need in needs})}"

    def _built(self, task: Task) -> Detector:
        task.detector = detector = self.spec.make()
        with seeded(derive_seed(task.seed, "build")):
            detector.build(task)
        move(detector, task.device)
        return detector

    def _fit(self, task: Task) -> Detector:
        detector = self._built(task)
        with seeded(derive_seed(task.seed, "fit")):
            detector.fit(task)
        return _ready(detector, task)

    def _rehearse(self) -> Task:
        few: dict[str, Any] = {"train": _few(self.store.train), "validation": _few(self.store.validation)}
        store = RehearsalStore(**{f.name: getattr(self.store, f.name) for f in fields(BackboneStore)} | few)
        outliers, size = self.outliers and self._few_outliers, len(self.store.train)
        task = Task(store, threat=self.threat, outliers=outliers, rehearsal=True, train_size=size)
        with self.spec.blamed(), progress.muted(), seeded(0):
            detector = self._built(task)
            try:
                detector.fit(task)
            except (OodbenchError, AttributeError, ImportError, NameError, TypeError):
                raise
            except Exception:
                # A sound fit may fail on so little data. A broken one will fail again, in earnest.
                return task
            # Three images, since a wrong axis would pass unseen in a batch as long as some other dimension.
            for count in (3, 1):
                raw_scores(_ready(detector, task), self.spec.name, store.train.images(slice(count), task.device))
        return task

    def _few_outliers(self) -> Outliers:
        assert self.outliers is not None
        with progress.muted(False):
            return Outliers(_few(self.outliers().train), _few(self.outliers().validation))

    def _first_times(self, task: Task, weights: str, times: dict[str, Any]) -> dict[str, Any]:
        """How long the fit took when its trainings were not yet cached. The entry also marks it as having run."""
        key = self._key_with(task.used)
        if (earlier := self.store.cache.load(key)) and earlier.facts["weights"] == weights:
            return earlier.facts["times"]
        self.store.cache.save(key, Entry(facts={"weights": weights, "times": times}))
        return times

    def _facts(self, task: Task, described: dict[str, Any]) -> dict[str, Any]:
        spec, store, train = self.spec, self.store, self.store.train
        named = {"name": spec.name, "source": spec.source} | version_of(spec.kind)
        return {
            "detector": named | described,
            "backbone": store.describe() if "backbone" in task.used else None,
            "outliers": describe_images(task.outliers.train) if "outliers" in task.used else None,
            "layout": store.model and store.model.layout,
            "saw_held_out": task.read_validation,
            "task": {
                "name": train.name,
                "shape": train.shape,
                "classes": train.classes,
                "seed": store.seed,
                "digest": train.digest,
                "labels": train.labels.unique().tolist(),
                "threat": asdict(self.threat),
                "decoding": asdict(train.decoding),
            },
        }


@dataclass(frozen=True, kw_only=True)
class LoadedFit(Fit):
    """A saved detector in the place of a fit, so that it can be attacked under any threat."""

    saved: FittedDetector
    reopen: Callable[[Callable[[], Detector]], Detector]

    def run(self, batch_size: int = BATCH) -> FittedDetector:
        move(self.saved.detector, self.store.device)
        facts = self.saved.facts | {"detector": self.saved.facts["detector"] | {"source": self.spec.source}}
        fitted = replace(self.saved, device=self.store.device, facts=facts)
        return fitted.observed(self.store.validation, self.store.cache, batch_size)

    def again(self, make: Callable[[], Detector]) -> Detector:
        return self.reopen(make)


def describe_images(images: ImageSet) -> dict[str, Any]:
    return {"name": images.name, "images": len(images), "digest": images.digest}


def _settings_used(spec: PluginSpec[Detector], detector: Detector) -> dict[str, Any]:
    """A setting left as None is the fit's to choose. It keeps its choice in the attribute of that name."""
    chosen = {name: getattr(detector, name, None) for name, value in spec.settings.items() if value is None}
    return spec.settings | {name: value for name, value in chosen.items() if type(value) in (bool, int, float)}


def _ready(detector: Detector, task: Task) -> Detector:
    task.detector = None
    set_training(detector, False)
    move(detector, task.device)
    detector.zero_grad()
    return detector


def _few(images: ImageSet) -> ImageSet:
    """About 200 images, with every class among them."""
    labels = images.labels.unique()
    each = max(_REHEARSAL_IMAGES // len(labels), 2)
    index: Tensor = torch.cat([(images.labels == label).nonzero()[:each, 0] for label in labels])
    return images.subset(index.sort().values)
