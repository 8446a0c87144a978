from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset, Subset, TensorDataset

from data_files import pictures, write_parquet
from oodbench import OodbenchError

BYTES = np.stack(pictures(5, (6, 8, 3)))
FIRST = BYTES.transpose(0, 3, 1, 2)
LABELS = np.array([0, 1, 2, 1, 0])


@pytest.fixture
def reference(named):
    return named(write_parquet(Path("reference.parquet"), list(BYTES), LABELS.tolist())).load("test")


@pytest.mark.parametrize(
    "array",
    [BYTES, FIRST, BYTES / 255, (FIRST / 255).astype(np.float32), np.asfortranarray(BYTES), BYTES.astype(np.int64)],
)
def test_layouts_and_types_give_the_same_images(named, reference, array):
    np.save("set.npy", array)
    np.savez_compressed("set.npz", images=array, labels=LABELS)
    assert torch.equal(named("set.npy").load("test").images(), reference.images())
    assert named("set.npz").load("test").digest == reference.digest


def test_arrays_named_by_split(named):
    np.savez("set.npz", x_train=BYTES[:3, ..., 0], y_train=LABELS[:3], x_test=BYTES[3:, ..., 0], y_test=LABELS[3:])
    train, test = (named("set.npz").load(split) for split in ("train", "test"))
    assert (len(train), len(test), test.shape) == (3, 2, (1, 6, 8))


def test_rounding_passes(named):
    np.save("set.npy", np.array([[[-3e-8, 1 + 1e-7]]], np.float64))
    assert named("set.npy").load("test").images().flatten().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (BYTES / 64 - 2, "Undo any normalisation"),
        (BYTES.astype(np.float32), "Divide by 255"),
        (np.full((2, 8, 8), np.nan), "NaN"),
        (np.zeros((2, 3, 8, 3), np.uint8), "could come first or last"),
        (np.zeros((2, 8, 8, 7), np.uint8), r"\(8, 8, 7\)"),
        (BYTES[0], "a single image"),
        (BYTES.astype(np.int16) * 16, "as uint16"),
        (np.zeros((2, 64), np.uint8), r"\(2, 64\)"),
        (np.full((2, 8, 8), None), "pickled objects"),
    ],
)
def test_arrays_that_are_not_images_are_refused(named, array, message):
    np.save("set.npy", array)
    with pytest.raises(OodbenchError, match=message):
        named("set.npy").load("test")


def test_a_cut_off_file(named):
    np.save("set.npy", BYTES)
    Path("set.npy").write_bytes(Path("set.npy").read_bytes()[:-10])
    with pytest.raises(OodbenchError, match=r"set\.npy is cut off"):
        named("set.npy").load("test")


class Stream(IterableDataset):
    def __iter__(self):
        return ({"img": Image.fromarray(x), "label": label} for x, label in zip(BYTES, LABELS, strict=True))


@pytest.mark.parametrize("dataset", [TensorDataset(torch.tensor(FIRST / 255), torch.tensor(LABELS)), Stream()])
def test_torch_data_sets_give_the_same_set(named, reference, dataset):
    assert named(dataset).load("test").digest == reference.digest


def test_a_changed_torch_data_set_is_read_again(named):
    dataset = TensorDataset(torch.zeros(2, 1, 8, 8))
    assert named(dataset).load("test").images().max() == 0
    dataset.tensors[0][1] = 1
    assert named(dataset).load("test").images().max() == 1


def test_a_normalised_torch_data_set_is_refused(named):
    with pytest.raises(OodbenchError, match=r"Item 0 of TensorDataset.*backbone\.mean"):
        named(TensorDataset(torch.tensor(FIRST / 64 - 2))).load("test")


def test_a_missing_item_of_a_torch_data_set_is_an_error_and_not_its_end(named):
    with pytest.raises(OodbenchError, match="Item 2 of Subset holds a NoneType"):
        named(Subset([*BYTES[:2], None, *BYTES[2:]], range(6))).load("test")


def smooth(count, height, width):
    """Each image has a brightness and a slope of its own, so neighbouring pixels are alike."""
    level, slope = np.random.default_rng(0).uniform((0, 1), (150, 2), (count, 2)).T[..., None, None]
    return (level + slope * np.add.outer(np.arange(height), np.arange(width))).astype(np.uint8)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(
    "stack",
    [np.stack(pictures(20, (8, 8))), smooth(20, 8, 12), smooth(12, 12, 12), smooth(12, 12, 20), BYTES],
    ids=["square", "oblong", "cube", "as many as high", "colour"],
)
def test_the_last_axis_may_count_the_images(named, stack, order):
    np.save("first.npy", np.array(stack, order=order))
    np.save("last.npy", np.array(np.moveaxis(stack, 0, -1), order=order))
    first, last = (named(file).load("test") for file in ("first.npy", "last.npy"))
    assert len(first) == len(stack) and first.digest == last.digest
    assert not first.notes and "along the last axis" in last.notes[0]


def test_the_labels_tell_which_axis_counts_the_images(named):
    np.savez("set.npz", X=np.moveaxis(BYTES[..., 0], 0, -1), y=LABELS)
    assert named("set.npz").load("test").shape == (1, 6, 8)
