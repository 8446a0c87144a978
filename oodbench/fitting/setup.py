"""A config with its names looked up. That is cheap and finds mistakes, so it comes before any loading or training."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from .._util import registry
from .._util.cache import Cache
from .._util.errors import OodbenchError, blamed_on
from .._util.files import cache_directory, data_directory
from .._util.plugin_source import source_file
from ..api.attack import Attack
from ..api.detector import Detector
from ..api.protocol import Materials
from ..api.threat import Threat, default_eps
from ..config.benchmarks import find_benchmark
from ..config.run_config import TEST_SHARE, RunConfig
from ..data.decoding import Decoding
from ..data.images import ImageSet
from ..data.loading import Data, DataLike, IdData, Reading
from ..models.load import is_own_network
from ..training.store import BackboneStore
from . import image_sets
from .backbones import BackboneChoice
from .exported_detector import any_detector_spec
from .fit import Fit, LoadedFit
from .fitted_detector import OwnCode, load
from .plugins import AttackLike, PluginSpec, attack_specs, named_protocol
from .saving import read_saved, restored

#: Settings under `attack.` that go to no attack.
_OF_THE_RUN = ("eot", "black_box")


class RunSetup:
    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.benchmark = find_benchmark(config.benchmark) if config.benchmark else None
        self.backbone = BackboneChoice(config)
        self.protocol_name, self.protocol = named_protocol(config.protocol, config.settings("protocol"), config.preset)

    @cached_property
    def cache(self) -> Cache:
        return Cache(cache_directory(self.config.cache_dir))

    @cached_property
    def detector(self) -> PluginSpec[Detector]:
        config = self.config
        if config.detector is None:
            raise OodbenchError("Name a detector with --detector. `oodbench list` shows them.")
        settings = config.settings("detector")
        task = f"protocol:{self.protocol_name}", f"benchmark:{config.benchmark}"
        return any_detector_spec(config.detector, settings, preset=config.preset, seed=config.seed, task=task)

    @cached_property
    def attacks(self) -> list[PluginSpec[Attack]]:
        return self.attacks_named(self.config.attack)

    def attacks_named(self, given: Iterable[AttackLike]) -> list[PluginSpec[Attack]]:
        settings = {key: value for key, value in self.config.settings("attack").items() if key not in _OF_THE_RUN}
        named = [each for each in given if each != "none"]
        return attack_specs(named, settings, preset=self.config.preset, seed=self.config.seed)

    @cached_property
    def id_data(self) -> IdData:
        config = self.config
        reading = Reading(side=config.image_size, skip_unreadable=config.skip_unreadable, test_share=config.test_share)
        reading = replace(reading, stretch=self._stretches())
        data = Data.named(config.id, data_directory(config.data_dir), self.cache, reading)
        training = None if config.id_train is None else data.beside(config.id_train)
        return IdData(data.name, data.source, data.data_dir, data.cache, data.reading, training)

    @cached_property
    def ood_data(self) -> list[Data]:
        """The sets that the config names, without the ID set's defaults."""
        return image_sets.name_ood_sets(self.id_data, self.config.ood)

    @property
    def default_ood(self) -> Sequence[str]:
        if self.benchmark:
            return self.benchmark.ood
        defaults = self.id_data.source.default_ood
        # `medium` tests the images that `small` does, so that the two share a table.
        return defaults.get(self.config.preset, defaults.get("small", ()) if self.config.preset == "medium" else ())

    @cached_property
    def outlier_data(self) -> Data | None:
        tested = self.ood_data or list(map(self.id_data.beside, self.default_ood))
        return image_sets.name_outliers(self.id_data, self.config.outliers, tested)

    def threat(self, shape: tuple[int, ...]) -> Threat:
        norm, eps = self.config.norm, self.config.eps
        return Threat(norm=norm, eps=default_eps(norm, shape) if eps is None else eps)

    def training_threat(self, shape: tuple[int, ...]) -> Threat:
        norm, eps = self.config.norm, self.config.train_eps
        if eps is None:
            return self.threat(shape)
        return Threat(norm=norm, eps=default_eps(norm, shape) if eps == "default" else eps)

    @cached_property
    def training_images(self) -> ImageSet:
        """As the protocol leaves them, with the part that is to be held out."""
        if self.config.test_share != TEST_SHARE and self.id_data.has_test_split():
            raise OodbenchError(f"{self.id_data.name} has test images of its own, so leave out --test-share.")
        return self.protocol.training_from(self.id_data)

    def store(self, device: torch.device) -> BackboneStore:
        # The checkpoint first, so that a bad one is named before any download.
        return self.backbone.store(self.backbone.read_checkpoint(), self.training_images, device, self.cache)

    def materials(self, train: ImageSet) -> Materials:
        return Materials(
            id=self.id_data,
            train=train,
            seen=self.seen_images(),
            ood=self.ood_data,
            default_ood=self.default_ood,
            samples=self.config.sample_count,
        )

    def test_sets(self, train: ImageSet) -> list[ImageSet]:
        """The protocol's whole test sets, the ID set's first."""
        with blamed_on(f"The protocol {self.protocol_name}", source_file(type(self.protocol))):
            return image_sets.checked_test_sets(self.protocol.tests(self.materials(train)), train)

    def sample(self, images: ImageSet) -> ImageSet:
        """The part of a whole test set that is tested."""
        if self.benchmark:
            images = image_sets.pinned(images, self.benchmark.images(images.name)[: self.config.sample_count])
        return images.subset(slice(self.config.sample_count))

    def other_images(self, given: DataLike, shape: tuple[int, ...], decoding: Decoding) -> ImageSet:
        """Any further set, read as the detector's images are."""
        reading = Reading(skip_unreadable=self.config.skip_unreadable)
        data = Data.named(given, data_directory(self.config.data_dir), self.cache, reading)
        return data.load("test", shape, like=decoding)

    def seen_images(self) -> list[ImageSet]:
        """None of these may be a test image."""
        return [self.training_images]

    def fit(self, store: BackboneStore, outliers: Data | None, test_sets: Sequence[ImageSet] = ()) -> Fit:
        loader = image_sets.outlier_loader(outliers, self.id_data, store.train.shape, test_sets)
        threat = self.training_threat(store.train.shape)
        return Fit(spec=self.detector, store=store, threat=threat, outliers=loader, own_code=self._own_code())

    def load(self, device: torch.device) -> tuple[Fit, list[ImageSet]]:
        """The fit, ready to run, and the whole test sets. The ID set is first."""
        # All at once, so that a set which cannot be had is named before the others are read.
        for name in (self.config.ood or self.benchmark.ood) if self.benchmark else ():
            data = self.id_data.beside(name)
            data.find(data.only_split or "test")
        store = self.store(device)
        whole = self.test_sets(store.train)
        return self.fit(store, self.outlier_data, whole), whole

    def _stretches(self) -> bool:
        return self.backbone.stretches()

    def _own_code(self) -> OwnCode:
        detector, network = self.config.detector, self.backbone.network
        is_from_a_hub = isinstance(network, str) and network.startswith(("timm:", "hf:"))
        return (
            None if detector in registry.DETECTORS.names() else detector,
            network if is_own_network(network) and not is_from_a_hub else None,
        )


class LoadedSetup(RunSetup):
    """For `--load`. The ID set and the size of its images default to those that the detector was fitted on."""

    def __init__(self, config: RunConfig) -> None:
        assert config.load is not None
        of_fitting = [key for key in config.set if not key.startswith(("attack.", "protocol."))]
        refuse_with_load(config, ("checkpoint", "training", "train_eps", "outliers", "save_weights"), of_fitting)
        self._file, device = Path(config.load).expanduser(), "cpu" if config.ray else config.device
        self.saved = load(self._file, detector=config.detector, backbone=config.backbone, device=device)
        self.detector = self.saved.spec
        name, (_, height, width) = self.saved.facts["task"]["name"], self.saved.shape
        if "id" not in config.model_fields_set:
            if name not in registry.DATASETS.names():
                raise OodbenchError(f"{config.load} was fitted on your own set {name}. Name the ID set with --id.")
            config = config.changed(id=name)
        super().__init__(config)
        if not (config.image_size or config.benchmark) and height == width and self.id_data.source.side != height:
            super().__init__(config.changed(image_size=height))
            del self.id_data

    def store(self, device: torch.device) -> BackboneStore:
        store, task = super().store(device), self.saved.facts["task"]
        train, as_fitted = store.train, "Give the --id, --id-train, --test-share and --protocol of its fit."
        if train.shape != self.saved.shape:
            shapes = f"of shape {self.saved.shape}, but those of {train.name} are {train.shape}"
            raise OodbenchError(f"{self._file} takes images {shapes}.")
        if set(train.classes) > (lacking := set(train.classes) - set(task["classes"])) and lacking:
            raise OodbenchError(f"{self._file} was fitted without the ID class {min(lacking)}. {as_fitted}")
        if not len(self.saved.fitted_on) and task["digest"] not in (None, train.digest):
            raise OodbenchError(
                f"{self._file} was fitted on other images, and does not say which, so it may have seen the test "
                f"images. {as_fitted}"
            )
        return store

    def seen_images(self) -> list[ImageSet]:
        # Those at hand are compared by their pixels, since in a large set two images can share a hash.
        hashes = self.saved.fitted_on[~torch.isin(self.saved.fitted_on, self.training_images.hashes)]
        fitted_on = replace(ImageSet.blank(len(hashes), self.saved.shape), name=f"of {self._file.name}", hashes=hashes)
        return [self.training_images, fitted_on]

    def fit(self, store: BackboneStore, outliers: Data | None, test_sets: Sequence[ImageSet] = ()) -> Fit:
        return LoadedFit(**vars(super().fit(store, outliers, test_sets)), saved=self.saved, reopen=self._reopen)

    def _stretches(self) -> bool:
        return Decoding(**self.saved.facts["task"]["decoding"]).stretch

    def _reopen(self, make: Callable[[], Detector]) -> Detector:
        spec = replace(self.detector, make=make)
        return restored(read_saved(self._file), spec, self.config.backbone, self._file, self.saved.device)


def set_up(config: RunConfig) -> RunSetup:
    """With all that a whole run names looked up."""
    setup = LoadedSetup(config) if config.load else RunSetup(config)
    _ = config.eot, config.black_box, setup.detector, setup.outlier_data, setup.attacks
    return setup


def refuse_with_load(config: RunConfig, options: Iterable[str], settings: Iterable[str]) -> None:
    given = [name for name in options if name in config.model_fields_set and getattr(config, name) is not None]
    for flag in [*(f"--{name.replace('_', '-')}" for name in given), *(f"--set {key}" for key in settings)]:
        raise OodbenchError(f"{flag} bears on fitting, but --load opens a finished fit.")
