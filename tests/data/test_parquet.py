import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from data_files import encoded, pictures, write_images, write_parquet
from oodbench._util.errors import OodbenchError


def refusal(data):
    with pytest.raises(OodbenchError) as caught:
        data.load("test")
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_each_image_keeps_its_pixels_and_label(tmp_path, named):
    images = pictures(5, (4, 6, 3))
    loaded = named(write_parquet(tmp_path / "set.parquet", images, range(5), classes=list("abcde"))).load("test")
    assert (loaded.shape, loaded.classes, len(loaded)) == ((3, 4, 6), tuple("abcde"), 5)
    for x, label in loaded:
        assert torch.equal(x, torch.from_numpy(images[label]).permute(2, 0, 1) / 255)


def test_other_column_and_split_names_and_several_shards_give_the_same_set(tmp_path, named):
    images, labels = pictures(6), [0, 1, 2, 2, 1, 0]
    write_parquet(tmp_path / "plain/test.parquet", images, labels)
    for number in range(3):
        shard = tmp_path / f"hub/config/validation-0000{number}-of-00003-70d52db3.parquet"
        write_parquet(shard, images[number::3], labels[number::3], image="img", label="fine_label", coarse_label=[9, 9])
    write_parquet(tmp_path / "hub/config/train-00000-of-00001.parquet", pictures(2, seed=1))
    assert named("hub").load("test").digest == named("plain").load("test").digest
    assert named("hub").load("test").classes == ("0", "1", "2")
    assert len(named("hub").load("train")) == 2


@pytest.mark.parametrize(("labels", "expected"), [(None, [-1, -1]), ([None, 1], [-1, 1])])
def test_absent_labels(tmp_path, named, labels, expected):
    loaded = named(write_parquet(tmp_path / "set.parquet", pictures(2), labels)).load("test")
    assert sorted(loaded.labels.tolist()) == expected


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:4] + b"\xff" * 64 + data[68:]],
    ids=["empty", "cut off", "overwritten"],
)
def test_a_damaged_shard_is_named(tmp_path, named, damage):
    shards = [write_parquet(tmp_path / f"set/test-0000{n}-of-00002.parquet", pictures(3, seed=n)) for n in range(2)]
    shards[1].write_bytes(damage(shards[1].read_bytes()))
    assert shards[1].name in refusal(named("set"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["test-00000-of-00003", "test-00002-of-00003"], "test-00000-of-00003.parquet is one of 3 shards"),
        (["test-00000-of-00002", "test-00000-of-00002 (1)"], "mixes copies"),
        (["test-00000-of-00002", "test-00001-of-00003"], "mixes copies"),
        (["test-00000-of-00001", "test"], "mixes copies"),
        (["cropped/test", "full/test"], "Name one of these folders"),
    ],
)
def test_shards_that_do_not_make_one_split(tmp_path, named, files, message):
    for file in files:
        write_parquet(tmp_path / f"set/{file}.parquet", pictures(1))
    assert message in refusal(named("set"))


@pytest.mark.parametrize("cell", [None, b"<html>", encoded(pictures(1)[0])[:100]], ids=["none", "text", "cut off"])
def test_a_bad_image_is_named_by_its_row(tmp_path, named, cell):
    file = write_parquet(tmp_path / "set.parquet", [*pictures(2), cell])
    assert f"ow 2 of {file}" in refusal(named(file))


@pytest.mark.parametrize(
    ("columns", "message"), [({"photo": [1]}, "only photo"), ({"image": ["a.png"]}, "not structs with a field")]
)
def test_a_table_without_images(tmp_path, named, columns, message):
    pq.write_table(pa.table(columns), tmp_path / "set.parquet")
    assert message in refusal(named("set.parquet"))


def test_an_empty_table(tmp_path, named):
    assert "holds no images" in refusal(named(write_parquet(tmp_path / "set.parquet", [])))


def test_a_broken_link_is_named(tmp_path, named):
    (tmp_path / "set").mkdir()
    (tmp_path / "set/test.parquet").symlink_to(tmp_path / "gone")
    assert "test.parquet" in refusal(named("set"))


@pytest.mark.parametrize("table", ["metadata.parquet", "train.parquet", "a/labels.parquet"])
def test_a_table_beside_image_files_is_passed_over(tmp_path, named, table):
    write_images("set", pictures(2), "ab")
    pq.write_table(pa.table({"file_name": ["a/000.png"]}), tmp_path / "set" / table)
    loaded = named("set").load("test")
    assert (len(loaded), loaded.classes) == (2, ("a", "b")) and f"1 of its files ({table})" in loaded.notes[0]


def test_shards_of_no_split_are_named(tmp_path, named):
    for name in ("train", "test", "extra"):
        write_parquet(tmp_path / f"set/{name}.parquet", pictures(2))
    assert "1 of its tables (extra.parquet)" in named("set").load("test").notes[0]


@pytest.mark.parametrize(
    ("train", "test"),
    [("pets_train", "pets_test"), ("Train/0", "Test/0"), ("train_val", "val"), ("eval/train-0", "eval/test-0")],
)
def test_a_split_is_known_by_a_word_in_its_name(tmp_path, named, train, test):
    write_parquet(tmp_path / f"set/{train}.parquet", pictures(3))
    write_parquet(tmp_path / f"set/{test}.parquet", pictures(2, seed=1))
    assert [len(named("set").load(split)) for split in ("train", "test")] == [3, 2]
