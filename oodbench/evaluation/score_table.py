"""Scores and verdicts for image files, as CSV."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

from .._util import progress
from .._util.errors import OodbenchError
from .._util.files import path_cell
from ..data.decoding import nearly_constant
from ..data.folders import image_files, passed_over
from ..fitting.fitted_detector import BATCH, FittedDetector

_HEADER = ("file", "score", "threshold", "verdict")


def named_images(paths: Sequence[Path]) -> dict[Path, str]:
    """These files and the images in these folders, each with its name in the table."""
    named: dict[Path, str] = {}
    for path in paths:
        if not path.exists():
            raise OodbenchError(f"There is no file or folder {path}.")
        if not (files := image_files(path) if path.is_dir() else [path]):
            raise OodbenchError(f"{path} holds no images.")
        is_only_folder = path.is_dir() and len(paths) == 1
        named |= {file: (file.relative_to(path) if is_only_folder else file).as_posix() for file in files}
        for sentence in passed_over(path) if path.is_dir() else ():
            progress.say(f"{path}: {sentence}")
    return named


def score_files(fitted: FittedDetector, files: Sequence[Path], *, skip_unreadable: bool) -> dict[Path, float | None]:
    """A file that was skipped has no score."""
    scores: dict[Path, float | None] = dict.fromkeys(files)
    remarks = set()
    for start in progress.track(range(0, len(files), BATCH), "Scoring"):
        if images := _decoded(fitted, files[start : start + BATCH], skip_unreadable=skip_unreadable):
            pixels = np.stack(list(images.values()))
            scores |= zip(images, fitted.score(torch.from_numpy(pixels) / 255).tolist(), strict=True)
            remarks.add(nearly_constant(pixels))
    if all(score is None for score in scores.values()):
        raise OodbenchError(f"None of the {len(files)} images is readable.")
    for remark in sorted(filter(None, remarks))[:1]:
        progress.say(remark)
    return scores


def _decoded(fitted: FittedDetector, files: Sequence[Path], *, skip_unreadable: bool) -> dict[Path, np.ndarray]:
    images = {}
    for file in files:
        try:
            images[file] = fitted.pixels(file)
        except OodbenchError as error:
            if not skip_unreadable:
                raise OodbenchError(f"{str(error).rstrip('.')}. --skip-unreadable goes on past it.") from error
            progress.say(f"Skipped: {error}")
    return images


def verdict(score: float | None, threshold: float) -> str:
    return "unreadable" if score is None else "ood" if score > threshold else "id"


def as_csv(scores: Mapping[Path, float | None], names: Mapping[Path, str], threshold: float) -> str:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(_HEADER)
    for file, score in scores.items():
        writer.writerow([path_cell(names[file]), score, threshold, verdict(score, threshold)])
    return text.getvalue()


def is_table(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace", newline="") as opened:
        return opened.readline().replace('"', "").strip() == ",".join(_HEADER)
