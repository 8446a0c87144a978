"""Users' own data: a path in any of the formats, or a torch data set."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sized
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset, Subset

from .._util.digests import derive_seed, digest
from .._util.errors import OodbenchError, blamed_on
from .._util.randomness import seeded
from .arrays import array_picture
from .folders import find_in_folder, has_images
from .labels import plain_label
from .lists import find_in_list
from .notes import listed
from .numpy_files import find_in_numpy
from .parquet import find_among, parquet_files, parquet_split, shards_named
from .source import NO_LABEL, SPLIT_NAMES, Contents, DataSource, Numbers, Split, SplitName

_LABEL_KEYS = ("label", "fine_label", "labels", "target", "class", "y")
_END = object()


class OwnData(DataSource):
    #: Equal for two ways of naming one set.
    origin: object


class PathData(OwnData):
    def __init__(self, path: Path) -> None:
        self.path, self.origin = path, path.resolve()

    def find(self, split: SplitName, data_dir: Path) -> Split | None:
        path, suffix = self.path, self.path.suffix.lower()
        if path.is_dir():
            return self._find_in_shards(split) if self._shards else find_in_folder(path, split)
        if suffix in (".npy", ".npz"):
            return find_in_numpy(path, split)
        if suffix == ".txt":
            return find_in_list(path, split, data_dir)
        if suffix == ".parquet":
            return parquet_split([path]) if split == "test" else None
        raise OodbenchError(f"{path} is not a folder, or a .parquet, .npy, .npz or .txt file. Unpack any archive.")

    @cached_property
    def _shards(self) -> list[Path]:
        """A table without images may stand beside image files, or beside the real shards."""
        if not (files := parquet_files(self.path)):
            return []
        from .parquet_rows import holds_no_images

        return [file for file in files if not holds_no_images(file)] or ([] if has_images(self.path) else files)

    def _find_in_shards(self, split: SplitName) -> Split | None:
        """Shards that are not named by split are one test split."""
        names = [name for names in SPLIT_NAMES.values() for name in names]
        used = {shard for name in names for shard in shards_named(name, self._shards, self.path)}
        if used:
            found = find_among(self._shards, self.path, split)
        else:
            found, used = parquet_split(self._shards) if split == "test" else None, set(self._shards)
        if found and (others := [file.name for file in parquet_files(self.path) if file not in used]):
            note = f"Passed over as no part of its splits: {len(others):,} of its tables ({listed(others)})."
            return replace(found, notes=[note])
        return found


class TorchData(OwnData):
    """Items are an image, `(image, label, ...)`, or a dict with `image` or `img` and `label`."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset, self.origin, self.name = dataset, id(dataset), type(dataset).__name__

    def find(self, split: SplitName, data_dir: Path) -> Split | None:
        return Split(files=[], read=self._read, variant=self._fingerprint) if split == "test" else None

    @cached_property
    def _fingerprint(self) -> str:
        """No file tells whether the images have changed, so they are all looked at."""
        contents, total = self._read(), hashlib.sha256()
        for picture, label in self._records():
            if isinstance(picture, Numbers):
                form, pixels = f"{picture.values.dtype} {picture.values.shape}", picture.values.tobytes()
            else:
                form = f"{picture.mode} {picture.size} {picture.getpalette()} {picture.info.get('transparency')!r}"
                pixels = picture.tobytes()
            total.update(f"{form} {label}".encode() + pixels)
        return digest(total.hexdigest(), contents.classes)

    def _read(self) -> Contents:
        whole = self.dataset
        while isinstance(whole, Subset):
            whole = whole.dataset
        classes = [str(name) for name in getattr(whole, "classes", ())]
        count = len(self.dataset) if isinstance(self.dataset, Sized) else 0
        return Contents(classes=classes, count=count, records=self._records())

    def _records(self) -> Iterator[tuple[Image.Image | Numbers, Any]]:
        dataset = self.dataset
        is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
        with blamed_on(f"Reading the data set {self.name}"):
            items = map(dataset.__getitem__, range(len(dataset))) if is_indexed else iter(dataset)  # type: ignore[arg-type]
            for number in itertools.count():
                # A random transform must give the same image each time that the set is gone through.
                with seeded(derive_seed("item", number)):
                    item = next(items, _END)
                if item is _END:
                    return
                yield _record(item, f"Item {number} of {self.name}")


def _record(item: Any, place: str) -> tuple[Image.Image | Numbers, Any]:
    if isinstance(item, Mapping):
        item = item.get("image", item.get("img")), next((item[key] for key in _LABEL_KEYS if key in item), None)
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    if isinstance(image, Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, Image.Image | np.ndarray):
        raise OodbenchError(f"{place} holds a {type(image).__name__}, not a tensor, an array or a PIL image.")
    picture = image if isinstance(image, Image.Image) else array_picture(image, place)
    label = plain_label(label)
    return picture, max(label, NO_LABEL) if isinstance(label, int) else label
