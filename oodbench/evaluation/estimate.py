"""How long cells would take on this machine with an empty cache, roughly. Nothing is trained or downloaded."""

from pathlib import Path

import torch

from .._util.devices import has_bfloat16
from .._util.errors import OodbenchError
from .._util.randomness import seeded
from ..api.attack import Attack
from ..api.detector import card_of
from ..api.recipe import AS_GIVEN, Recipe
from ..data.images import ImageSet
from ..data.loading import IdData
from ..data.source import SPLIT_NAMES
from ..fitting.setup import RunSetup
from ..models.backbone import Backbone
from ..models.networks import build_backbone
from ..training.backbone_training import pass_seconds, step_seconds

# Costs, in gradients of one image through the backbone.
_SCORING = 1
_OWN_TRAINING_STEP = 4
_AUDIT_OF_A_SET = 3000
# Stand-ins for a set that does not state its sizes, and for a user's model, which may need a download.
_SIDE, _TRAINING_IMAGES, _TEST_IMAGES, _MODEL = 32, 50_000, 10_000, "resnet18"


class Estimator:
    """Counts gradients and steps, and times the backbone's. Work that cells share is charged to the first."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._timings: dict[object, float] = {}
        self._charged: set[str] = set()

    def seconds(self, setup: RunSetup) -> float:
        config, own = setup.config, setup.detector.settings
        if config.checkpoint and not Path(config.checkpoint).expanduser().is_file():
            raise OodbenchError(f"The checkpoint {config.checkpoint} does not exist.")
        train, card = _training_images(setup.id_data), card_of(setup.detector.kind)
        recipe = setup.backbone.recipe.for_data(train, _MODEL if setup.backbone.is_supplied else None)
        backbone = [recipe, config.backbone, config.checkpoint, config.id, config.seed, config.protocol]
        backbone += [config.settings("protocol"), config.load]

        gradients = 0
        for name, images in _test_sizes(setup).items():
            of_a_set = images * (_SCORING + sum(attack.make().cost for attack in setup.attacks))
            of_a_set += _AUDIT_OF_A_SET if config.audit and setup.attacks else 0
            gradients += of_a_set * (config.eot if setup.detector.kind.random else 1)
            for attack in (each for each in setup.attacks if each.kind.shared_starts is not Attack.shared_starts):
                if self._is_first(backbone, name, images, attack.name, config.norm, config.eps):
                    gradients += images * attack.make().cost
        if not config.load and all(isinstance(own.get(key), int) for key in ("steps", "batch_size")):
            gradients += _OWN_TRAINING_STEP * own["steps"] * own["batch_size"]
        seconds = gradients * self._gradient_seconds(recipe, train.shape)

        is_loaded = config.load or setup.backbone.saved or recipe.training == AS_GIVEN
        if not is_loaded and (card is None or "labels" in card.needs) and self._is_first(backbone):
            seconds += (recipe.epochs or 0) * recipe.steps_per_epoch(train) * self._step_seconds(recipe, train.shape)
        return seconds

    def _is_first(self, *work: object) -> bool:
        is_new = repr(work) not in self._charged
        self._charged.add(repr(work))
        return is_new

    def _gradient_seconds(self, recipe: Recipe, shape: tuple[int, ...]) -> float:
        if (key := (recipe.architecture, shape)) not in self._timings:
            network, x = self._stand_ins(recipe, shape)
            self._timings[key] = pass_seconds(network, x, gradient=True, bfloat16=has_bfloat16(self._device))
        return self._timings[key]

    def _step_seconds(self, recipe: Recipe, shape: tuple[int, ...]) -> float:
        if (key := (recipe, shape)) not in self._timings:
            network, x = self._stand_ins(recipe, shape)
            self._timings[key] = step_seconds(network, recipe, x)
        return self._timings[key]

    def _stand_ins(self, recipe: Recipe, shape: tuple[int, ...]) -> tuple[Backbone, torch.Tensor]:
        with seeded(0):
            network = build_backbone(recipe.architecture, shape, 10)
            return network.to(self._device).eval(), torch.rand(8, *shape).to(self._device)


def _test_sizes(setup: RunSetup) -> dict[str, int]:
    names, most = [setup.id_data.name, *(data.name for data in setup.ood_data)], setup.config.sample_count
    names += [] if setup.ood_data else setup.default_ood
    if setup.benchmark:
        return {name: len(setup.benchmark.images(name)[:most]) for name in names}
    return dict.fromkeys(names, most or setup.id_data.source.sizes.get("test", _TEST_IMAGES))


def _training_images(id_data: IdData) -> ImageSet:
    """Or as many blank ones, if they are not on disk."""
    data = id_data.training or id_data
    if any(data.source.find(split, data.data_dir) for split in SPLIT_NAMES):
        return id_data.load("train")
    side = data.reading.side or data.source.side or _SIDE
    return ImageSet.blank(data.source.sizes.get("train", _TRAINING_IMAGES), (3, side, side))
