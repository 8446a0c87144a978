"""From a name, a path or a torch data set to image sets."""

import math
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from .._util import progress, registry
from .._util.cache import Cache, Entry
from .._util.digests import digest
from .._util.errors import OodbenchError, blamed_on
from .._util.files import PathLike, replacing, slug
from .._util.plugin_source import source_digest
from .decoding import FEW_LEVELS, Decoding, nearly_constant
from .folders import walk
from .images import DecodedFile, ImageSet, StoredPixels, read_files
from .indexing import find_white, index, own_shape
from .names import listed, printable
from .own import OwnData, PathData, TorchData
from .source import NO_LABEL, SPLIT_NAMES, DataSource, Split, SplitName

DataLike = PathLike | Dataset[Any]

#: Raise it when the same files would give other pixels, hashes or labels.
VERSION = 4

_MOST_HELD_OUT = 2000
_IMAGES_LOOKED_AT = 64
_LEAST_TRAINING_IMAGES = 20


@dataclass(frozen=True, kw_only=True)
class Reading:
    #: The side to which the ID set's images are brought. None follows the set.
    side: int | None = None
    skip_unreadable: bool = False
    #: The share kept for testing, of an ID set that comes in one piece.
    test_share: float = 0.2
    #: Whether images of other proportions are stretched, not cut. A set with a `crop` of its own is always cut.
    stretch: bool = False


@dataclass(frozen=True)
class Data:
    """A data set that has been named but not yet read."""

    name: str
    source: DataSource
    data_dir: Path
    cache: Cache
    reading: Reading
    #: The ID set's crop, if this set stands beside one.
    crop: float | None = field(default=None, kw_only=True)
    # Finding and loading both go through all of a set's files, and a run asks for the same split several times.
    _found: dict[SplitName, Split | None] = field(default_factory=dict, init=False, repr=False, compare=False)
    _loaded: dict[object, ImageSet] = field(default_factory=dict, init=False, repr=False, compare=False)

    @classmethod
    def named(cls, given: DataLike, data_dir: Path, cache: Cache, reading: Reading = Reading()) -> "Data":
        return cls(*_name_and_source(given), data_dir, cache, reading)

    def beside(self, given: DataLike) -> "Data":
        """Another set, read in the same way."""
        return replace(self.with_source(*_name_and_source(given)), crop=self.crop or self.source.crop)

    def with_source(self, name: str, source: DataSource) -> "Data":
        """A set that a protocol makes. Its images may be cropped already, so it does not take over the crop."""
        return Data(name, source, self.data_dir, self.cache, self.reading)

    @property
    def origin(self) -> object:
        """Equal for two ways of naming one set."""
        return self.source.origin if isinstance(self.source, OwnData) else self.name

    @property
    def only_split(self) -> SplitName | None:
        """The split that is all there is of a set in one piece."""
        splits = [split for split in SPLIT_NAMES if split in self.source.sizes or self._look(split)]
        return splits[0] if len(splits) == 1 else None

    def load(self, split: SplitName, shape: tuple[int, ...] | None = None, *, like: Decoding | None = None) -> ImageSet:
        """The split, brought to `shape` or else to its own. A set in one piece is its own test split.

        `like` is the `decoding` of the images with which these will be compared.
        """
        if split == "test" and not self._look("test"):
            split = self.only_split or split
        crop = self.crop or self.source.crop
        wanted = split, shape and tuple(shape), like or Decoding(crop=crop, stretch=self.reading.stretch and crop == 1)
        if wanted not in self._loaded:
            images = self._load(*wanted)
            self._loaded[wanted] = self._loaded[split, images.shape, images.decoding] = images
        return self._loaded[wanted]

    def load_training(self, shape: tuple[int, ...] | None = None, *, like: Decoding | None = None) -> ImageSet:
        """The training split, or the test split if that alone is at hand."""
        return self.load("test" if self._look("test") and not self._look("train") else "train", shape, like=like)

    def cached(
        self, name: str, make: Callable[[], Mapping[str, Tensor]], *, code: type, inputs: Sequence[object]
    ) -> dict[str, Tensor]:
        """The tensors of some long work, made again only if the source of the class `code` or the `inputs` change.

        The inputs are plain values and image sets.
        """
        if (source := source_digest(code)) is None:  # in a notebook, an edit cannot be seen
            return dict(make())
        parts = [(each.digest, each.classes) if isinstance(each, ImageSet) else each for each in inputs]
        return self.cache.fetch(f"{slug(name)}/{digest(source, parts)}", lambda: Entry(dict(make()))).tensors

    def _load(self, split: SplitName, shape: tuple[int, ...] | None, like: Decoding) -> ImageSet:
        found, side, skip = self.find(split), self.reading.side or self.source.side, self.reading.skip_unreadable
        # An edit to a class with no file, as in a notebook, cannot be seen, so its images are never found again.
        code = VERSION, source_digest(type(self.source)) or uuid.uuid4().hex
        with blamed_on(f"Reading the {split} split of {self.name}"):
            stamps = digest(found.variant, list(_stamps(found.files)))
            key = f"data/{digest(self.name, split, shape or side, skip, asdict(like), stamps, code)}"
            file = self.cache.path(key).with_suffix(".pixels")

            def read() -> Entry:
                white = find_white(found, like.white, self.name) if isinstance(self.source, OwnData) else None
                wanted, decoding = shape or own_shape(found, side), replace(like, white=white)
                with replacing(file) as draft, draft.open("wb") as pixels:
                    return index(found.read(), f"{self.name} ({split})", wanted, pixels, skip=skip, decoding=decoding)

            if not _is_whole(entry := self.cache.fetch(key, read), file):
                self.cache.discard(key)
                entry = self.cache.fetch(key, read)
        images = self._image_set(entry, file, split, stamps)
        notes = (*found.notes, *entry.facts["notes"], *_oddities(images))
        for note in notes:
            progress.say(f"{self.name}: {note}")
        return replace(images, notes=notes)

    def _image_set(self, entry: Entry, file: Path, split: SplitName, stamps: str) -> ImageSet:
        tensors, decoding = entry.tensors, Decoding(**entry.facts["decoding"])
        read = partial(read_files, tensors["paths"], decoding) if "paths" in tensors else DecodedFile(file).read
        # Hashes of names do not change when a file is edited.
        variant = _variant(stamps if "paths" in tensors else "", decoding, is_stretched=entry.facts["is_stretched"])
        return ImageSet(
            name=self.name,
            _pixels=StoredPixels(read, tensors["rows"], tuple(entry.facts["shape"])),
            labels=tensors["labels"],
            hashes=tensors["hashes"],
            _sources=tensors["sources"],
            name_hashes=tensors.get("name_hashes"),
            _groups=tensors.get("groups"),
            classes=tuple(entry.facts["classes"]),
            mirror=self.source.mirror,
            available=len(tensors["rows"]),
            whole=self.source.sizes.get(split),
            variant=variant,
            decoding=decoding,
            label_fault=entry.facts["label_fault"],
            hashed_by_name="paths" in tensors,
        )

    def _look(self, split: SplitName) -> Split | None:
        if split not in self._found:
            with blamed_on(f"Looking for the {split} split of {self.name}"):
                self._found[split] = self.source.find(split, self.data_dir)
        return self._found[split]

    def find(self, split: SplitName) -> Split:
        """The split on disk, downloaded if need be."""
        if found := self._look(split):
            return found
        with self.cache.lock(f"download/{digest(self.name)}"), blamed_on(f"Downloading {self.name}"):
            self._found.clear()  # another run may have brought it meanwhile
            if not self._look(split):
                self.source.download(split, self.data_dir)
                self._found.clear()
        if found := self._look(split):
            return found
        raise OodbenchError(f"{self.name} has no {split} split.")


def _name_and_source(given: DataLike) -> tuple[str, DataSource]:
    if not isinstance(given, str | os.PathLike):
        if not (isinstance(given, Dataset) or hasattr(given, "__getitem__")):
            raise OodbenchError(f"Data is a name, a path or a torch Dataset, not a {type(given).__name__}.")
        return type(given).__name__, TorchData(given)
    if given == "":  # as a path, this would be the working directory
        raise OodbenchError("The name of a data set is empty.")
    path = Path(given).expanduser()
    if given not in registry.DATASETS.names():
        if path.exists():
            return printable(path.resolve().name), PathData(path)
        if path.suffix or len(path.parts) > 1:
            raise OodbenchError(f"The data {path} does not exist.")
    with blamed_on(f"Loading the data set {given}"):
        return str(given), registry.DATASETS.load(str(given), DataSource)[0]()


def _stamps(paths: Sequence[Path]) -> Iterator[tuple[str, int, int]]:
    """What changes when a file does, for each file and each one in a folder."""
    for path in paths:
        for file in walk(path) if path.is_dir() else [path]:
            status = file.stat(follow_symlinks=file.exists())
            yield str(file.absolute()), status.st_size, status.st_ctime_ns


def _variant(stamps: str, decoding: Decoding, *, is_stretched: bool) -> str:
    """What decides the pixels besides the hashes, which are taken before any cut. Stored digests rest on it."""
    settings = {"white": decoding.white, "crop": decoding.crop, "drop_alpha": not decoding.plain_ground}
    is_decided = decoding.crop == 1 and (not stamps or (decoding.white is None and decoding.plain_ground))
    variant = stamps if is_decided else digest(stamps, settings)
    return digest(variant, "stretched") if is_stretched else variant


def _is_whole(entry: Entry, file: Path) -> bool:
    size = len(entry.tensors["rows"]) * math.prod(entry.facts["shape"])
    return "paths" in entry.tensors or (file.exists() and file.stat().st_size == size)


def _sample(images: ImageSet) -> np.ndarray:
    """The bytes of some images. They are spread out, since equal images have equal hashes and so stand together."""
    spread = torch.linspace(0, len(images) - 1, min(len(images), _IMAGES_LOOKED_AT)).round().long()
    return (255 * images.images(spread)).round().byte().numpy()


def _oddities(images: ImageSet) -> Iterator[str]:
    if note := nearly_constant(_sample(images)):
        yield note
    if images.whole is not None and len(images) > images.whole:
        yield f"This copy has {len(images):,} images, where the published split has {images.whole:,}."


def hold_out(images: ImageSet) -> tuple[ImageSet, ImageSet]:
    """Training and validation parts: a tenth is held out, but 2,000 images at most."""
    if len(images) < _LEAST_TRAINING_IMAGES:
        raise OodbenchError(f"{images.name} has {len(images)} training images; {_LEAST_TRAINING_IMAGES} are needed.")
    held_out, train = images.split(min(len(images) // 10, _MOST_HELD_OUT))
    if not len(train):
        raise OodbenchError(f"{images.name} has too few groups of training images, such as patients, to hold one out.")
    return train, held_out


@dataclass(frozen=True)
class IdData(Data):
    """The ID set, which needs both splits. Its training images may come from another set, or be cut from its own."""

    training: Data | None = None

    def load(self, split: SplitName, shape: tuple[int, ...] | None = None, *, like: Decoding | None = None) -> ImageSet:
        images = self._part(split, shape, like)
        if images.label_fault:
            raise OodbenchError(f"The labels of the ID set {images.name} cannot be used: {images.label_fault}.")
        is_own = isinstance((self.training or self).source, OwnData)
        if split == "train" and is_own and len(images) and (peak := _sample(images).max()) <= FEW_LEVELS:
            raise OodbenchError(
                f"The training images of {images.name} are nearly black: a sample of them reaches only {peak} of 255. "
                "Scale the pixels of every set to the range 0 to 255."
            )
        if split == "train" or not (self.training or self._look("train")):
            return images
        train = self._part("train", None, None)
        images = _with_labels_of(train, images)
        if self.has_test_split() and isinstance(self.source, OwnData):
            return _of_trained_classes(images, train)
        return images

    def has_test_split(self) -> bool:
        """Whether its test images come apart from its training images, and are not cut from one piece."""
        return bool(self.training) or self.only_split is None

    def _part(self, split: SplitName, shape: tuple[int, ...] | None, like: Decoding | None) -> ImageSet:
        if self.training and split == "train":
            return self.training.load_training(shape, like=like)
        if self.training or (only := self.only_split) is None:
            return super().load(split, shape, like=like)
        images = super().load(only, shape, like=like)
        test, train = images.split(round(self.reading.test_share * len(images)))
        note = f"It comes in one piece, so {len(test):,} of its {len(images):,} images are kept for testing."
        return train if split == "train" else test.noted(note)


def _with_labels_of(train: ImageSet, test: ImageSet) -> ImageSet:
    """The test images, with labels that mean what those of the training images do."""
    if not train.classes:
        return test
    # Bare numbers are positions among the other split's classes.
    is_by_position = _is_numbered(test) or (_is_numbered(train) and len(test.classes) == len(train.classes))
    if is_by_position and not set(train.classes) & set(test.classes):
        return replace(test, classes=(*train.classes, *test.classes[len(train.classes) :]))
    if all(ours == theirs for ours, theirs in zip(train.classes, test.classes, strict=False)):
        return test
    position = {name: number for number, name in enumerate(dict.fromkeys([*train.classes, *test.classes]))}
    labels = torch.tensor([*(position[name] for name in test.classes), NO_LABEL])[test.labels]
    return replace(test, labels=labels, classes=tuple(position))


def _is_numbered(images: ImageSet) -> bool:
    return images.classes == tuple(map(str, range(len(images.classes))))


def _of_trained_classes(test: ImageSet, train: ImageSet) -> ImageSet:
    """A class that no training image has is not ID. MVTec AD, for one, keeps its defects in the test split."""
    is_new = (test.labels != NO_LABEL) & ~torch.isin(test.labels, train.labels)
    new = [test.classes[label] for label in test.labels[is_new].unique().tolist()]
    is_labelled = bool((train.labels != NO_LABEL).any())
    if len(new) <= (0 if is_labelled else 1):
        return test
    if is_new.all() or not is_labelled:
        raise OodbenchError(
            f"The test images of {test.name} have the classes {listed(new)}, which no training image has, so it is "
            "unclear which are ID. Label both splits alike, or name the ID test images alone as --id, with --id-train."
        )
    note = f"Left out for a class that no training image has ({listed(new)}): {int(is_new.sum()):,} of its images."
    return replace(test.subset(~is_new), classes=train.classes).noted(note)
