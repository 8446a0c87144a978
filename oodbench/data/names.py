"""What the names of folders, files, columns and arrays say, and how they are quoted in notes."""

import os
import re
from collections.abc import Callable, Iterable, Sequence

from .source import SPLIT_NAMES, SplitName

# The last three cannot be decoded. They are listed so that they get an error and are not passed over in silence.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm"),
    *(".avif", ".heic", ".heif"),
)
SPLIT_WORDS = (*SPLIT_NAMES["train"], *SPLIT_NAMES["test"])
_SPLIT_WORD = re.compile(rf"({'|'.join(SPLIT_WORDS)})(set|data|images)?")
_MASK_WORD = re.compile(r"(mask|seg|segmentation|gt|truth|groundtruth|label|annotation|trimap)s?")
_NAMES_SHOWN = 3


def printable(name: str) -> str:
    """Bytes that are not UTF-8 could not be written into a result or a page."""
    return os.fsencode(name).decode(errors="replace")


def listed(names: Iterable[object]) -> str:
    found = list(map(str, names))
    shown, rest = ", ".join(map(printable, found[:_NAMES_SHOWN])), len(found) - _NAMES_SHOWN
    return f"{shown} and {rest:,} more" if rest > 0 else shown or "nothing"


def words(name: str) -> list[str]:
    """As in `x_train`, `TrainData` and `train2017`."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def mask_words(name: str) -> list[str]:
    return [word for word in words(name) if _MASK_WORD.fullmatch(word)]


def split_words(name: str) -> list[str]:
    return [found[1] for word in words(name) if (found := _SPLIT_WORD.fullmatch(word))]


def named_for(split: SplitName, names: Iterable[str]) -> list[str]:
    """The names that have a word for the split, the likeliest first."""
    ordered = sorted(names, key=len)
    return list(dict.fromkeys(name for wanted in SPLIT_NAMES[split] for name in ordered if wanted in split_words(name)))


def choose_test(names: Sequence[str], is_labelled: Callable[[str], bool]) -> tuple[str, list[str]]:
    """The first of these splits that has labels, or else the first, and a note if there was a choice."""
    if len(names) == 1:
        return names[0], []
    chosen = next(filter(is_labelled, names), names[0])
    skipped = names[: names.index(chosen)]
    why = f"since {listed(skipped)} has no labels" if skipped else f"not {listed(names[1:])}"
    how = "To test on another, name it by itself, with the training split as --id-train."
    return chosen, [f"Its test split is {printable(chosen)}, {why}. {how}"]
