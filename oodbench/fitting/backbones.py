"""The backbone that a config asks for: its recipe, a user's model if there is one, and its saved file."""

from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from .._util.cache import Cache, Entry
from .._util.digests import derive_seed, tensors_digest
from .._util.errors import OodbenchError, unknown_name
from .._util.files import writable_directory
from .._util.randomness import seeded
from ..api.detector import Detector
from ..api.recipe import AS_GIVEN, Recipe
from ..config.benchmarks import find_benchmark
from ..config.presets import PRESETS
from ..config.run_config import RunConfig
from ..config.settings import construct
from ..data.images import ImageSet
from ..data.loading import hold_out
from ..models.backbone import Backbone
from ..models.load import Exported, Model, ModelSettings, is_own_network, load_model
from ..models.load.checkpoints import Checkpoint
from ..models.load.heads import HiddenHead, hidden_features
from ..models.load.loading import wants_stretching
from ..models.load.saved_backbones import (
    BackboneRecord,
    Training,
    TrainingData,
    check_place,
    read_record,
    saved_backbone,
    write_backbone,
)
from ..models.networks import find_architecture
from ..training.readings import checked_model, is_untrained
from ..training.store import BackboneStore, has_labels

_MODEL_KEYS = {field.name for field in fields(ModelSettings)}
_TRAINING_KEYS = {"epochs", "batch_size", "learning_rate", "weight_decay", "shift", "precision", "optimiser"}
_FINE_TUNING = {"epochs": 5, "batch_size": 32, "learning_rate": 0.01}
_UNTRAINED = "Its weights are as PyTorch initialises them, so these are the figures of an untrained network."


class BackboneChoice:
    """Making one checks the backbone's options and settings. It reads no data and no weights."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config
        self._file = None if config.checkpoint is None else Path(config.checkpoint).expanduser()
        given = ({} if config.training is None else {"training": config.training}) | config.settings("backbone")
        known = _MODEL_KEYS | {field.name for field in fields(Recipe)}
        for key in given.keys() - known:
            raise unknown_name("setting of the backbone", key, known)
        #: A name or a module, as the user gave it.
        self.network = given.pop("architecture", config.backbone)
        if config.benchmark and self.network is None and not (config.checkpoint or config.load):
            self._file = find_benchmark(config.benchmark).checkpoint()
        of_model = {key: given.pop(key) for key in _MODEL_KEYS & given.keys()}
        self.settings, self._given = construct(ModelSettings, "the backbone", of_model), given
        #: What a file of `train --save` records, if the options ask for nothing but that backbone.
        self.saved, recipe = (None, None) if of_model else self._saved_as_asked()
        #: Whether it is a user's model. A saved backbone is not: it counts as trained here.
        self.is_supplied = not self.saved and (is_own_network(self.network) or self._file is not None)
        self.recipe = recipe or self._asked_recipe(self.is_supplied)
        if not self.is_supplied:
            find_architecture(self.recipe.architecture)
            for key in of_model:
                raise OodbenchError(f"backbone.{key} is for a model of your own: a checkpoint, timm, hf or a factory.")

    def read_checkpoint(self) -> Checkpoint | None:
        return Checkpoint.read(self._file) if self._file else None

    def saved_weights(self) -> str | None:
        """The digest by which a result knows a backbone of `train --save`."""
        if not (self.saved and (checkpoint := self.read_checkpoint())):
            return None
        return _as_trained_here(checkpoint, self.saved, is_training_asked=False).key

    def store(
        self, checkpoint: Checkpoint | None, images: ImageSet, device: torch.device, cache: Cache
    ) -> BackboneStore:
        """`images` are all the training images, of which some are held out."""
        (train, validation), seed = hold_out(images), self._config.seed
        recipe, model = self.recipe, None
        if checkpoint and self.saved and self.saved.data.digests == (train.digest, validation.digest):
            model = _as_trained_here(checkpoint, self.saved, is_training_asked=self._asks_training)
        elif self.saved and self._asks_training:
            raise OodbenchError(
                f"{self._file} was trained on other images ({self.saved.data.images:,} of {self.saved.data.name}). To "
                "use it as it is, leave out its training's settings. To fine-tune it, give other backbone.epochs."
            )
        elif self.saved or self.is_supplied:
            recipe = self._asked_recipe(is_supplied=True)
            model = self._model(checkpoint, train, validation, device, cache)
        recipe = recipe.for_data(train, model.name if model else None)
        return BackboneStore(
            recipe=recipe, model=model, train=train, validation=validation, seed=seed, device=device, cache=cache
        )

    def stretches(self) -> bool:
        """Whether images of other proportions are to be stretched when they are read, and not cut to their middle."""
        return wants_stretching(self.network, self.settings, has_weights=self._file is not None)

    def _model(
        self, checkpoint: Checkpoint | None, train: ImageSet, validation: ImageSet, device: torch.device, cache: Cache
    ) -> Model:
        """The user's model, under the reading that the labelled images support."""

        def read(settings: ModelSettings) -> Model:
            with seeded(derive_seed(self._config.seed, "initial weights")):
                crop = train.decoding.crop
                return load_model(self.network, checkpoint, settings, train.shape, train.classes, cropped=crop)

        model, is_trained_later = read(self.settings), self._asks_training
        has_no_weights = self._config.load or (self.settings.pretrained is False and not checkpoint)
        if has_no_weights or model.needs_head or not (self.settings.check and has_labels(train, validation)):
            return model
        if is_trained_later and is_untrained(model.backbone):
            return model
        if isinstance(self.network, nn.Module) and not checkpoint and is_untrained(self.network):
            return replace(model, notes=(_UNTRAINED, *model.notes))
        source = tensors_digest(checkpoint.weights) if checkpoint and "weights" in model.alternatives else ""
        sets, must_work = (validation, train), not is_trained_later
        return checked_model(
            read, model, self.settings, sets, source=source, device=device, cache=cache, must_work=must_work
        )

    @property
    def _asks_training(self) -> bool:
        return self._given.get("training", AS_GIVEN) != AS_GIVEN

    def _saved_as_asked(self) -> tuple[BackboneRecord | None, Recipe | None]:
        record = self._file and read_record(self._file)
        if not record or self.network not in (None, record.architecture):
            return None, None
        recipe = construct(Recipe, f"the backbone in {self._file}", record.recipe)
        if recipe.training == AS_GIVEN or None in (recipe.epochs, recipe.eps):
            raise OodbenchError(f"The saved backbone {self._file} is damaged: its recipe is not whole.")
        stated = {key: value for key, value in self._given.items() if (key, value) != ("training", AS_GIVEN)}
        return (record, recipe) if construct(Recipe, "the backbone", record.recipe | stated) == recipe else (None, None)

    def _asked_recipe(self, is_supplied: bool) -> Recipe:
        is_new = not is_supplied or (self.settings.pretrained is False and not self._file)
        defaults = {**PRESETS[self._config.preset].backbone} if is_new else {"training": AS_GIVEN, **_FINE_TUNING}
        if not is_supplied and self.network is not None:
            defaults["architecture"] = self.network
        recipe = construct(Recipe, "the backbone", defaults | self._given)
        if recipe.training == AS_GIVEN:
            if is_new:
                raise OodbenchError(f"--training {AS_GIVEN} needs trained weights, such as a --checkpoint.")
            for key in _TRAINING_KEYS & self._given.keys():
                raise OodbenchError(f"backbone.{key} does nothing, since the model is used as it is. Add --training.")
        return recipe


def require_features(detector: Detector, name: str, x: Tensor) -> None:
    """Stop if the score reads the features of a backbone that shows none, and so would get its logits instead."""
    for backbone in detector.modules():
        if isinstance(backbone, Backbone) and isinstance(backbone.head, HiddenHead):
            passes: list[nn.Module] = []
            with (
                backbone.register_forward_hook(lambda layer, *_: passes.append(layer)),  # noqa: B023
                backbone.trunk.register_forward_hook(lambda layer, *_: passes.append(layer)),  # noqa: B023
                seeded(0),
                torch.no_grad(),
            ):
                detector.score(x.clone())
            if passes.count(backbone.trunk) > passes.count(backbone):
                raise hidden_features("the backbone", name)


def require_gradients(detector: Detector, x: Tensor) -> None:
    """Stop if an ONNX file in the detector fails to give a gradient, since attacks would then be weaker."""
    for model in (each for each in detector.modules() if isinstance(each, Exported) and each.kind == "ONNX"):
        with seeded(0), torch.enable_grad(), suppress(RuntimeError):
            detector.score(x.clone().requires_grad_().clone())
        if fault := model.gradient_fault(x.device):
            raise OodbenchError(
                f"{model.name} gives no gradients, since it cannot be translated to PyTorch: {fault}. Export it with "
                "torch.export as a .pt2 file, or attack it without gradients by giving --set attack.black_box=true."
            )


def refuse_unsavable(store: BackboneStore, file: Path) -> None:
    """Stop before the training is paid for, if its result could not be saved."""
    check_place(file)
    writable_directory(file.parent, "folder of the backbone")
    if store.model and not store.model.training:
        raise OodbenchError(
            f"--save is for a built-in architecture that oodbench trains from scratch, not for {store.model.name} as "
            "it was given. `oodbench fit` saves a detector together with any backbone."
        )


def save_backbone(store: BackboneStore, file: Path, entry: Entry | None = None) -> None:
    refuse_unsavable(store, file)
    entry, train = entry or store.entry, store.train
    digests = train.digest, store.validation.digest
    data = TrainingData(name=train.name, images=len(train), digests=digests, shape=train.shape, classes=train.classes)  # type: ignore[arg-type]
    training = Training.model_validate({"seed": store.seed} | entry.facts)
    write_backbone(file, entry.tensors, BackboneRecord(recipe=asdict(store.recipe), data=data, training=training))


def _as_trained_here(checkpoint: Checkpoint, record: BackboneRecord, *, is_training_asked: bool) -> Model:
    """A saved backbone in a run on its own images, where its weights and figures take the place of the training."""
    backbone, name = saved_backbone(checkpoint, record), checkpoint.file.name
    note = f"{name} has had that training, so it is not trained again. To fine-tune it, give other backbone.epochs."
    return Model(
        name=record.architecture,
        backbone=backbone,
        key=tensors_digest(backbone.state_dict()),
        facts={},
        notes=(note,) if is_training_asked else (),
        training=record.training.model_dump() | {"file": name},
    )
