"""Choosing a run's test sets and outliers, and finding what they share with each other and with the training set."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

import torch

from .._util import progress
from .._util.errors import OodbenchError
from .._util.files import file_part
from ..api.task import MissingNeed, Outliers
from ..config.run_config import LEAST_SAMPLES
from ..data.images import ImageSet
from ..data.loading import Data, DataLike, IdData, hold_out
from ..data.overlap import is_among, without_copies, without_overlap
from ..training.store import BackboneStore


def name_ood_sets(id_data: Data, given: Sequence[DataLike]) -> list[Data]:
    sets: list[Data] = []
    for data in map(id_data.beside, given):
        if data.origin == id_data.origin:
            raise OodbenchError(f"{data.name} is named both as the ID set and as an OOD set.")
        if all(data.origin != other.origin for other in sets):
            sets.append(_renamed(data, {other.name for other in (id_data, *sets)}))
    return sets


def name_outliers(id_data: Data, given: DataLike | None, ood_sets: Sequence[Data]) -> Data | None:
    """The auxiliary outliers. A default that is also a test set is dropped; a named one is refused."""
    name = id_data.source.default_outliers if given is None else given
    if name is None:
        return None
    data = id_data.beside(name)
    if data.origin not in (test.origin for test in (id_data, *ood_sets)):
        return data
    if given is not None:
        raise OodbenchError(f"{data.name} is named both as the auxiliary outliers and as a test set.")
    return None


def checked_test_sets(given: Iterable[ImageSet], train: ImageSet) -> list[ImageSet]:
    """What a protocol gave, the ID set first. One that reads sets itself may have let copies in."""
    id_images, *ood_images = (without_copies(images, train, "training") for images in given)
    if not ood_images or len({images.name for images in ood_images}) < len(ood_images):
        raise ValueError("it must give one or more OOD sets, each with a name of its own")
    loaded = [id_images, *(without_copies(images, id_images, "ID test") for images in ood_images)]
    for images in loaded:
        if len(images) < LEAST_SAMPLES:
            raise OodbenchError(f"{images.name} has {len(images)} test images; {LEAST_SAMPLES} are needed.")
    return loaded


def pinned(images: ImageSet, hashes: Sequence[str]) -> ImageSet:
    """The images with these hashes. A copy that lacks some gives its first ones, which share no stored row's table."""
    position = {code: at for at, code in enumerate(images.hex_hashes)}
    if not (lacking := sum(code not in position for code in hashes)):
        return images.subset(torch.tensor([position[code] for code in hashes]))
    note = (
        f"This copy lacks {lacking:,} of the benchmark's {len(hashes):,} images, so its own first ones are tested. "
        "Its figures stand beside none of the benchmark's stored rows."
    )
    progress.say(f"{images.name}: {note}")
    return images.subset(slice(len(hashes))).noted(note)


def shared_images(sets: Sequence[ImageSet], store: BackboneStore) -> list[dict[str, int]]:
    """For each test set, how many of its images a fit may have read: held-out ones, which a protocol chose to test."""
    counts = (int(is_among(images, store.validation).sum()) for images in sets)
    return [{"training": count} if count else {} for count in counts]


def outlier_loader(
    data: Data | None, id_data: IdData, shape: tuple[int, ...], test_sets: Sequence[ImageSet]
) -> Callable[[], Outliers] | None:
    """Outliers are read, or downloaded, only if a detector asks."""
    if data is None:
        return None

    @functools.cache
    def load() -> Outliers:
        # Every class of the ID set, so that an open set's unknown classes stay unknown.
        whole = id_data.load("train")
        images = without_overlap(data.load_training(shape, like=whole.decoding), data, id_data, whole.classes)
        for test in test_sets:
            if is_among(test, images).sum() > min(len(test), len(images)) / 2:
                raise MissingNeed(f"The outliers {images.name} hold the same images as the test set {test.name}.")
        return Outliers(*hold_out(images.subset(~is_among(images, whole, *test_sets))))

    return load


def _renamed(data: Data, taken: Collection[str]) -> Data:
    """Files in different folders often share a name, such as test.parquet. Names must differ as parts of files too."""
    if file_part(data.name).casefold() not in (file_part(name).casefold() for name in taken):
        return data
    return _renamed(replace(data, name=f"{data.name}-{len(taken) + 1}"), taken)
