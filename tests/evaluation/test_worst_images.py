import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from data_files import pictures, write_images
from oodbench import Threat
from runs import quick_run
from support import Linear


def pixels(file):
    return torch.from_numpy(np.array(Image.open(file).convert("RGB"))).permute(2, 0, 1)[None] / 255


@pytest.mark.parametrize("threat", [Threat(eps=8 / 255), Threat(eps=0.03), Threat(norm="l2", eps=0.1)], ids=str)
def test_each_png_is_within_the_budget_of_its_source_and_has_the_manifests_score(threat):
    write_images("photos", pictures(60), ["=cat", "dog"] * 30), write_images("strangers", pictures(8, seed=1))
    detector = Linear((3, 8, 8))
    quick_run(detector, id="photos", ood="strangers", out="board", save_images=True, **vars(threat))
    (manifest,) = Path("board/images").glob("*/manifest.csv")
    rows = list(csv.DictReader(manifest.read_text().splitlines()))
    assert list(rows[0]) == ["file", "source", "set", "label", "clean_score", "score"] and len(rows) == 16
    assert {row["label"] for row in rows} == {"'=cat", "dog", ""} and not any(row["source"][0] == "=" for row in rows)
    for row in rows:
        attacked, clean = pixels(manifest.parent / row["file"]), pixels(Path(row["set"], row["source"]))
        assert 0.5 * threat.eps < threat.distance(attacked, clean) <= threat.eps + 1e-6
        assert float(row["score"]) == pytest.approx(detector(attacked).item(), abs=1e-4)
        assert float(row["clean_score"]) == pytest.approx(detector(clean).item(), abs=1e-4)


def test_sets_with_like_names_keep_their_own_images():
    for seed, name in enumerate(names := ("a b", "a_b")):
        write_images(name, pictures(2, (8, 8), seed=seed))
    result = quick_run(ood=names, out="board", save_images=True)
    saved = [np.load(file)["hashes"].tolist() for file in Path("board/images").glob("*/ood-*.npz")]
    assert sorted(saved) == sorted(test.images for test in result.ood)
