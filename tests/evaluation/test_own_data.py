"""Runs on users' own sets: how they are split, and what they share."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

import oodbench
from data_files import pictures, shades, write_images, write_parquet
from oodbench import OodbenchError, Result
from oodbench.data import indexing
from runs import MINE, quick_run, write


@pytest.fixture
def mine():
    return f"{write('mine.py', MINE)}:Mine"


def test_a_set_in_one_piece_is_cut_by_the_test_share(mine):
    write_images("inside", *shades(40))
    write_images("outside", pictures(4, (20, 30)))
    result = quick_run(mine, id="inside", ood="outside", samples="all", test_share=0.25, image_size=6)
    assert (len(result.id.images), result.train["images"] + result.train["held_out"]) == (10, 30)
    assert result.id.shape == result.ood[0].shape == [3, 6, 6]
    assert not result.id.shared and "10 of its 40 images" in str(result)


def test_torch_data_sets_for_every_role(mine):
    def dataset(count, seed):
        return TensorDataset(torch.rand(count, 1, 8, 8, generator=torch.Generator().manual_seed(seed)))

    result = quick_run(mine, id=dataset(5, 0), id_train=dataset(30, 1), ood=[dataset(4, 2), dataset(3, 3)])
    assert [len(test.images) for test in (result.id, *result.ood)] == [5, 4, 3]
    assert result.train["images"] == 27 and len({test.name for test in (result.id, *result.ood)}) == 3
    assert len(quick_run(mine, ood=dataset(4, 2)).ood) == 1


def test_copies_are_left_out_before_the_sample_is_taken_and_counted(mine):
    train, test, other = pictures(30), pictures(6, seed=1), pictures(6, seed=2)
    write_images("set/train", train)
    write_images("set/test", test + train[:3])
    write_images("leaky", other + test[:2])
    write_images("apart", other)
    quick_run(mine, id="set", ood=["leaky", "apart"], samples=6, out="board")
    result = Result.load(next(Path("board/results").iterdir()))
    assert [test.left_out for test in (result.id, *result.ood)] == [{"training": 3}, {"ID test": 2}, {}]
    assert result.ood[0].images == result.ood[1].images and len(result.id.images) == 6
    assert not any("shared-images" in row["flags"] for row in result.rows)
    for text in (str(result), Path("board/details.md").read_text()):
        assert "3 of its images" in text and "2 of its images" in text


def test_a_copy_is_left_out_before_a_protocol_changes_it(mine):
    class Mirrored(oodbench.Protocol):
        def tests(self, materials):
            clean = materials.id_test()
            pixels = (255 * clean.images()).round().byte().flip(3)
            return [clean.with_images(torch.arange(len(clean)), pixels).rehashed(), *materials.ood_tests()]

    write_images("set/train", train := pictures(30))
    write_images("set/test", pictures(6, seed=1) + train[:3])
    write_images("apart", pictures(6, seed=2))
    assert len(quick_run(mine, id="set", ood="apart", protocol=Mirrored).id.images) == 6


@pytest.mark.parametrize(("held_out", "flagged"), [(False, False), (True, True)])
def test_a_protocol_that_reads_the_training_split_itself_loses_it_or_is_flagged(mine, held_out, flagged):
    class Leaky(oodbench.Protocol):
        def tests(self, materials):
            # The first tenth is held out.
            leaked = materials.id.load("train").subset(slice(0, 4) if held_out else slice(-4, None))
            return [materials.id_test(), leaked] if held_out else [leaked, *materials.ood_tests()]

    if flagged:
        assert "shared-images" in quick_run(mine, protocol=Leaky).rows[-1]["flags"]
    else:
        with pytest.raises(oodbench.OodbenchError, match="same images as the training set"):
            quick_run(mine, protocol=Leaky)


def test_large_sets_whose_files_only_share_names_and_sizes_lose_nothing(mine, monkeypatch):
    monkeypatch.setattr(indexing, "LARGE_BYTES", 0)
    for folder, images in {
        "set/train": pictures(30),
        "set/test": pictures(6, seed=1),
        "other": pictures(6, seed=2),
    }.items():
        Path(folder).mkdir(parents=True)
        for number, image in enumerate(images):
            Image.fromarray(np.asarray(image)).save(f"{folder}/{number}.bmp")
    shutil.copy("set/train/5.bmp", "set/test")
    oodbench.fit(detector=mine, id="set").save("mine.safetensors")
    for load in (None, "mine.safetensors"):
        result = quick_run(mine, id="set", ood="other", load=load)
        assert (result.id.left_out, result.ood[0].left_out) == ({"training": 1}, {})


def test_a_copy_of_the_id_set_is_no_ood_set(mine):
    write_images("set/train", pictures(30))
    for folder in ("set/test", "copy"):
        write_images(folder, pictures(4, seed=1))
    with pytest.raises(OodbenchError, match="holds the same images as the ID set"):
        quick_run(mine, id="set", ood="copy")


class Hungry(oodbench.Detector):
    def fit(self, task):
        parts = task.outliers.train, task.outliers.validation
        self.seen = {part.classes[label]: 1.0 for part in parts for label in part.labels.tolist()}

    def score(self, x):
        return x.mean(dim=(1, 2, 3))

    def diagnostics(self):
        return self.seen


def test_overlapping_classes_leave_test_sets_and_outliers():
    springer, golf_ball, garbage_truck = classes = ["n02102040", "n03445777", "n03417042"]
    for split, seed in (("train", 0), ("test", 1)):
        write_parquet(Path(f"cifar10/{split}.parquet"), *shades(30, 2, seed=seed), classes=["dog", "truck"])
    write_parquet(Path("imagenette/test.parquet"), *shades(9, seed=2), classes=classes)
    write_parquet(Path("tinyimagenet/train.parquet"), *shades(90, seed=3), classes=classes)
    options = {"id": "cifar10", "ood": "imagenette", "data_dir": ".", "samples": "all"}
    result = quick_run(Hungry, **options)
    assert len(result.ood[0].images) == 3 and "2 of its classes, 6 of its images" in str(result)
    assert result.detector["diagnostics"].keys() == {golf_ball}
    kept = quick_run(Hungry, set={"protocol.keep_overlap": True}, **options)
    assert len(kept.ood[0].images) == 9 and not {springer, garbage_truck} & kept.detector["diagnostics"].keys()


def test_what_was_odd_in_any_set_reaches_the_result(mine):
    write_images("set/train", [100 + image // 32 for image in pictures(30)])
    write_images("set/test", pictures(4, seed=1))
    np.savez("scans.npz", images=np.zeros((4, 8, 8)), labels=np.ones((4, 14)))
    result = quick_run(mine, id="set", ood="scans.npz", attack=[])
    assert result.id.notes[0].startswith("Training images: Nearly constant: 30 of 30")
    assert "labels are not used" in str(result) and "Nearly constant: 4 of 4" in str(result)
