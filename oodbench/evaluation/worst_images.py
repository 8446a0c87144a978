"""The worst images of a run, kept so that anyone can check its figures."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from .._util.files import as_cell, file_part, path_cell, replacing, write_text
from ..api.threat import Threat, per_image
from .evaluate import Evaluation


def save_worst_images(folder: Path, evaluation: Evaluation) -> None:
    """For each test set, the exact images as one `.npz` file, and rounded to bytes as PNG files with a manifest."""
    result, runner, rows = evaluation.result, evaluation.runner, []
    for side, record in zip(evaluation.sides, [result.id, *result.ood], strict=True):
        winners, clean = np.array(record.worst_attacks(side.sign)), side.images.images()
        worst, file = clean.clone(), folder / images_name(record.name, side.sign)
        for attack in side.keys:
            won = torch.from_numpy(winners == attack)
            worst[won] = runner.attacked_images(side, attack)[won]
        arrays = {"clean": clean.numpy(), "worst": worst.numpy(), "scores": record.worst(side.sign), "attack": winners}
        write_images(file, **arrays, hashes=record.images)

        pixels = bytes_within_budget(worst, clean, runner.threat)
        names = [f"{file.stem}/{number:05}.png" for number in range(len(pixels))]
        for name, image in zip(names, pixels, strict=True):
            with replacing(folder / name) as draft:
                Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(draft, "PNG")
        classes = dict(enumerate(side.images.classes))
        columns = {
            "file": names,
            "source": [*map(path_cell, side.images.sources())],
            "set": as_cell(record.name),
            "label": [as_cell(classes.get(label, "")) for label in side.images.labels.tolist()],
            "clean_score": side.scores["clean"].scores,
            "score": runner.score_images(side, pixels / 255, "rounding to bytes").scores,
        }
        rows.append(pd.DataFrame(columns))
    write_text(folder / "manifest.csv", pd.concat(rows).to_csv(index=False, lineterminator="\n"))


def bytes_within_budget(x: Tensor, clean: Tensor, threat: Threat) -> Tensor:
    """Each image rounded to the nearest bytes or, where that would leave the budget, towards the clean image."""
    start, levels = (255 * clean).round(), 255 * threat.eps + 1e-4
    offset = 255 * x - start
    if threat.norm == "linf":
        return (start + offset.round().clamp(-int(levels), int(levels))).to(torch.uint8)
    fits = per_image(offset.round().flatten(1).norm(dim=1) <= levels, x)
    return (start + offset.round().where(fits, offset.trunc())).to(torch.uint8)


def images_name(test_set: str, sign: int) -> str:
    return f"{'id' if sign > 0 else 'ood'}-{file_part(test_set)}.npz"


def write_images(file: Path, **arrays: Any) -> None:
    with replacing(file) as draft, draft.open("wb") as opened:
        np.savez(opened, **arrays)
