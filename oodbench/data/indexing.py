"""Going through a split once, a picture at a time, to hash and order its images and to store their pixels."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from .._util import progress
from .._util.cache import Entry
from .._util.errors import OodbenchError
from .decoding import (
    FEW_LEVELS,
    FULL_WHITE,
    USUAL_DECODING,
    Decoding,
    Oddity,
    brightest,
    conform,
    holds_bytes,
    open_picture,
    with_channels,
)
from .images import packed
from .labels import numbered, plain_label
from .names import listed
from .source import Contents, Split

USUAL_SIDE = 224
LARGEST_SIDE_KEPT = 512
#: Image files that weigh more than this together are ordered by name and decoded on demand.
LARGE_BYTES = 2**28
_DECODED_OF_A_LARGE_SET = 32
#: The tops of the depths that cameras and scanners store in 16 bits.
_WHITES = (255, 1023, 4095, 16383, FULL_WHITE)
_NOTES = {
    "unreadable": "Skipped as unreadable: {}.",
    "transparent": "Partly transparent, and laid on white, or on black if all that shows is light: {}. To choose "
    "another ground, save them without transparency.",
    "broken EXIF": "With damaged EXIF tags, which were passed over: {}.",
}


def own_shape(split: Split, side: int | None) -> tuple[int, ...]:
    """Grey only if every picture is. The size is `side`, or else the pictures' own if they agree on a modest one."""
    size, channels, sizes = (side, side) if side else None, 1, set()
    for picture, _ in split.read().records:
        with suppress(OodbenchError):  # indexing will name or count it
            image = open_picture(picture)
            channels = max(channels, len(image.getbands()))
            sizes.add((image.height, image.width))
            if size is None and (len(sizes) > 1 or max(image.size) > LARGEST_SIDE_KEPT):
                size = USUAL_SIDE, USUAL_SIDE
        if size and channels == 3:
            break
    return (channels, *(size or next(iter(sizes), (USUAL_SIDE, USUAL_SIDE))))


def find_white(split: Split, of_training: int | None, name: str) -> int | None:
    """The value that is white in a user's set, or None for ordinary bytes and floats.

    It is one for the whole set, and that of any deep training images, so that a dark image stays dark.
    """
    peaks: dict[str, float] = {}
    for picture, _ in split.read().records:
        with suppress(OodbenchError):  # indexing will name or count it
            # Once bytes are known to be no mask, further ones can change nothing, and need not be decoded.
            if peaks.get("uint8", 0) <= 1 or not holds_bytes(picture):
                peak, kind = brightest(picture)
                peaks[kind] = max(peak, peaks.get(kind, 0))
        if peaks.get("uint16", 0) > _WHITES[-2]:
            break
    if 0 < 255 * peaks.get("float32", 0) <= FEW_LEVELS:
        raise OodbenchError(
            f"The floats of {name} reach only {peaks['float32']:.2g} of the range from 0 to 1, so its images would be "
            "black. Do not divide them by 255 twice. If they really are so dark, save them as uint8."
        )
    if "uint16" in peaks and of_training and of_training > _WHITES[0]:
        return of_training
    if "float32" not in peaks and max(peaks.values(), default=0) == 1:
        return 1
    return next(white for white in _WHITES if peaks["uint16"] <= white) if "uint16" in peaks else None


def index(
    contents: Contents,
    name: str,
    shape: tuple[int, ...],
    pixels: BinaryIO,
    *,
    skip: bool,
    decoding: Decoding = USUAL_DECODING,
) -> Entry:
    """Labels, hashes and rows, in the order of the hashes. A row is a place in `pixels`, or else in `paths`."""
    files = _files(contents)
    large = sum(file.stat().st_size for file in files if file.exists()) > LARGE_BYTES
    given, hashes, paths, kept, is_oblong = [], [], [], [], large
    odd: dict[str, list[str]] = defaultdict(list)
    records = progress.track(contents.records, f"Reading {name}", max(contents.count, 1))
    for number, (picture, label) in enumerate(records):
        met: set[Oddity] = set()
        short_name = f"{picture.parent.name}/{picture.name}" if isinstance(picture, Path) else f"image {number}"
        try:
            if large and isinstance(picture, Path):
                if skip or number < _DECODED_OF_A_LARGE_SET or not picture.exists():
                    open_picture(picture, decoding, met.add)
                hashes.append(_name_hash(picture))
                paths.append(str(picture.absolute()))
            else:
                image = with_channels(open_picture(picture, decoding, met.add), shape[0])
                pixels.write(conform(image, shape, decoding).data)
                is_oblong |= image.width * shape[1] != image.height * shape[2]
                # Hashed before resizing, so that the same images are chosen at any size.
                hashes.append(_hash(image.tobytes()))
            given.append(plain_label(label))
            kept.append(number)
        except OodbenchError as error:
            if not skip:
                raise OodbenchError(f"{str(error).rstrip('.')}. --skip-unreadable leaves such images out.") from error
            progress.say(f"Skipped: {error}")
            odd["unreadable"].append(short_name)
        for oddity in met:
            odd[oddity].append(short_name)
    if not given:
        raise OodbenchError(f"{name} holds no {'readable ' if odd else ''}images.")
    labels, classes, fault = numbered(given, contents.classes)
    notes = [*contents.notes, *_white_notes(decoding.white), *_notes(odd, is_sample=large and not skip)]
    if fault:
        notes.append(f"Its labels are not used: {fault}.")
    elif not contents.classes and any(isinstance(label, str) for label in given):
        notes.append("Its labels are names, which are numbered in alphabetical order. Save numbers for another order.")
    facts = {
        "shape": shape,
        "classes": classes,
        "label_fault": fault,
        "notes": notes,
        "decoding": asdict(decoding),
        "is_stretched": decoding.stretch and is_oblong,
    }
    sources = contents.sources or _usual_sources(files, kept[-1] + 1)
    columns = {"labels": torch.tensor(labels), "hashes": torch.tensor(hashes)}
    if contents.groups:
        columns["groups"] = torch.tensor([_hash(contents.groups[number].encode()) for number in kept])
    order = torch.from_numpy(np.lexsort([column.numpy() for column in columns.values()]))
    columns["sources"] = packed([sources[number] for number in kept])
    if files:
        columns["name_hashes"] = torch.tensor([_name_hash(files[number]) for number in kept])
    tensors = {"rows": order} | {name: column[order] for name, column in columns.items()}
    return Entry(tensors | ({"paths": packed(paths)} if large else {}), facts)


def _usual_sources(files: Sequence[Path], count: int) -> list[str]:
    if not files:
        return [str(number) for number in range(count)]
    top = os.path.commonpath({file.parent.absolute() for file in files})
    return [file.absolute().relative_to(top).as_posix() for file in files]


def _white_notes(white: int | None) -> list[str]:
    if white == 1:
        return ["Its pixels are all 0 or 1, so 1 is taken as white. To choose otherwise, save them as floats."]
    if white in (None, FULL_WHITE):
        return []
    return [f"Its 16-bit pixels stay within {white:,}, which is taken as white. To choose otherwise, save 8 bits."]


def _notes(odd: Mapping[str, Sequence[str]], *, is_sample: bool) -> Iterator[str]:
    for oddity, names in sorted(odd.items()):
        yield _NOTES[oddity].format(f"{'at least ' * is_sample}{len(names):,} of its images ({listed(names)})")


def _files(contents: Contents) -> list[Path]:
    """The records' files, if they are a list of nothing else."""
    pictures = [picture for picture, _ in contents.records] if isinstance(contents.records, Sequence) else []
    files = [picture for picture in pictures if isinstance(picture, Path)]
    return files if len(files) == contents.count else []


def _name_hash(file: Path) -> int:
    """The size tells apart the many files that are called 0001.jpg."""
    return _hash(os.fsencode(f"{file.name} {file.stat().st_size}"))


def _hash(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8]) >> 1
