"""Pixels as users store them give the same images as clean bytes, or a note."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image
from torchvision.transforms import v2

from data_files import pictures, write_images
from oodbench import OodbenchError
from oodbench.data import indexing
from oodbench.data.decoding import Decoding, conform, open_picture

GREY = np.stack(pictures(5, (8, 8)))


def saved(images, form, name="set"):
    if form == "array":
        np.save(f"{name}.npy", images)
        return f"{name}.npy"
    write_images(name, images, suffix=form)
    return name


def as_set(images):
    return {image.numpy().tobytes() for image in (255 * images.images()).round().byte()}


@pytest.mark.parametrize("form", ["array", ".png", ".tiff"])
@pytest.mark.parametrize("white", [255, 1023, 4095, 16383, 65535])
def test_sixteen_bits_are_scaled_by_the_depth_that_the_whole_set_uses(named, form, white):
    clean = np.concatenate([GREY, GREY[:1] // 8])  # the last is dark, and must stay so
    loaded = named(saved(np.round(clean / 255 * white).astype(np.uint16), form)).load("test")
    assert loaded.digest == named(saved(clean, "array", "clean")).load("test").digest
    assert (f"{white:,}, which is taken as white" in "".join(loaded.notes)) == (white < 65535)


@pytest.mark.parametrize("deep", ["a", "c"])
def test_the_depth_of_a_mixed_set_does_not_depend_on_the_order_of_its_files(named, deep):
    ordinary = pictures(40, (8, 8), seed=1)
    saved(ordinary, ".png", "set/b"), saved(np.round(GREY / 255 * 4095).astype(np.uint16), ".png", f"set/{deep}")
    assert as_set(named("set").load("test")) == {image.tobytes() for image in (*ordinary, *GREY)}


def test_a_large_set_is_decoded_with_its_depth(named, monkeypatch):
    monkeypatch.setattr(indexing, "LARGE_BYTES", 0)
    loaded = named(saved(np.round(GREY / 255 * 4095).astype(np.uint16), ".png")).load("test")
    assert as_set(loaded) == {image.tobytes() for image in GREY}


@pytest.mark.parametrize(("value", "byte"), [(819, 51), (241, 15)])
def test_a_darker_set_keeps_the_white_of_the_training_images(named, value, byte):
    dark = named(saved(np.full((2, 4, 4), value, np.uint16), "array")).load("test", like=Decoding(white=4095))
    assert (255 * dark.images()).round().unique().tolist() == [byte]


def test_a_value_above_white_is_refused_and_not_clipped():
    with pytest.raises(OodbenchError, match="5,000, but white is 4,095"):
        open_picture(Image.fromarray(np.full((2, 2), 5000, np.uint16)), Decoding(white=4095))


@pytest.mark.parametrize(
    ("form", "dtype"), [("array", np.uint8), ("array", np.int64), ("array", np.uint16), (".png", np.uint8)]
)
def test_masks_of_zero_and_one_are_black_and_white(named, form, dtype):
    loaded = named(saved((GREY > 127).astype(dtype), form)).load("test")
    assert as_set(loaded) == {(255 * (image > 127)).astype(np.uint8).tobytes() for image in GREY}
    assert "1 is taken as white" in loaded.notes[0]


@pytest.mark.parametrize(
    ("images", "is_told"),
    [
        (GREY, False),
        (GREY // 16, True),
        (np.concatenate([GREY, np.full_like(GREY[:3], 200)]), True),
        (np.concatenate([GREY, np.zeros_like(GREY[:1])]), False),
    ],
    ids=["ordinary", "four bits", "many blank", "one blank"],
)
def test_nearly_constant_images_are_told_of(named, images, is_told):
    assert ("Nearly constant" in "".join(named(saved(images, "array")).load("test").notes)) == is_told


def test_floats_that_would_be_black_are_refused(named):
    with pytest.raises(OodbenchError, match="255 twice"):
        named(saved(GREY / 255 / 255, "array")).load("test")


def test_dark_bytes_may_be_tested_but_not_trained_on(named, as_id):
    file = saved(GREY // 16, "array")
    assert len(named(file).load("test")) == 5
    with pytest.raises(OodbenchError, match="nearly black"):
        as_id(file).load("train")


def deep_png(pixels):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = b"IHDR" + struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("suffix", "save"),
    [
        ("png", lambda file, x: file.write_bytes(deep_png(x))),
        ("ppm", lambda file, x: file.write_bytes(b"P6 8 8 65535\n" + x.astype(">u2").tobytes())),
        ("tif", lambda file, x: tifffile.imwrite(file, x)),
        ("tif", lambda file, x: tifffile.imwrite(file, x, byteorder=">", rowsperstrip=2)),
        ("tif", lambda file, x: tifffile.imwrite(file, x, compression="zlib", predictor=True)),
    ],
)
def test_sixteen_bit_colours_keep_both_bytes(named, suffix, save):
    Path("set").mkdir()
    for number, image in enumerate(colours := pictures(3)):
        save(Path(f"set/{number}.{suffix}"), np.round(image / 255 * 4095).astype(np.uint16))
    assert named("set").load("test").digest == named(saved(colours, "array", "clean")).load("test").digest


def test_sixteen_bit_colours_in_planes_are_refused():
    tifffile.imwrite("planes.tif", GREY[:3].astype(np.uint16), photometric="rgb", planarconfig="separate")
    with pytest.raises(OodbenchError, match="16-bit"):
        open_picture(Path("planes.tif"))


@pytest.mark.parametrize("suffix", ["tif", "gif", "png", "webp"])
def test_a_file_of_several_pages_is_not_cut_to_its_first(suffix):
    first, *rest = map(Image.fromarray, GREY)
    first.save(file := Path(f"stack.{suffix}"), save_all=True, append_images=rest)
    with pytest.raises(OodbenchError, match="5 pages"):
        open_picture(file)


def test_a_preview_is_no_page():
    tifffile.imwrite("scan.tif", GREY[0])
    tifffile.imwrite("scan.tif", GREY[1, :2, :2], append=True, subfiletype=1)
    assert np.array_equal(open_picture(Path("scan.tif")), GREY[0])


def test_a_stretched_set_is_pillows_resize_and_differs_only_if_it_is_oblong(named):
    wide = pictures(1, (8, 24))
    cut, stretched = (named(saved(wide, ".png"), side=8, stretch=each).load("test") for each in (False, True))
    assert as_set(stretched) == {Image.fromarray(wide[0]).resize((8, 8), Image.Resampling.BILINEAR).tobytes()}
    assert cut.digest != stretched.digest
    assert len({named(saved(GREY, "array"), side=4, stretch=each).load("test").digest for each in (False, True)}) == 1


@pytest.mark.parametrize("form", ["array", ".png"])
@pytest.mark.parametrize("ink", [0, 255])
def test_ink_on_a_transparent_ground_stays_visible(named, form, ink):
    drawings = np.stack([np.full_like(GREY, ink)] * 3 + [GREY], axis=3)
    loaded = named(saved(drawings, form)).load("test", (1, 8, 8))
    assert as_set(loaded) == {image.tobytes() for image in (GREY if ink else 255 - GREY)}
    assert "transparent" in loaded.notes[0] and "5 of its images" in loaded.notes[0]


def test_a_transparent_entry_of_a_palette_is_the_ground():
    image = Image.fromarray(np.uint8([[0, 1]]))
    image.putpalette([0, 0, 0, 200, 0, 0])
    image.save("icon.gif", transparency=0)
    assert np.asarray(open_picture(Path("icon.gif"))).tolist() == [[[255, 255, 255], [200, 0, 0]]]
    assert np.asarray(open_picture(Path("icon.gif"), Decoding(plain_ground=False))).tolist() == [
        [[0, 0, 0], [200, 0, 0]]
    ]


def test_alpha_that_was_never_set_hides_nothing():
    (colours,) = pictures(1)
    assert np.array_equal(open_picture(Image.fromarray(np.dstack([colours, 0 * GREY[0]]))), colours)


@pytest.mark.parametrize("suffix", ["png", "jpg", "webp"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12"], ids=["junk", "cut off"])
def test_broken_exif_does_not_stop_a_photo(named, suffix, exif):
    (clean,) = write_images("clean", pictures(1), suffix=f".{suffix}")
    Path("broken").mkdir()
    Image.fromarray(pictures(1)[0]).save(Path("broken", clean.name), exif=exif)
    loaded = named("broken").load("test")
    assert loaded.digest == named("clean").load("test").digest
    assert f"(broken/000.{suffix})" in "".join(loaded.notes) or (suffix, exif[6:]) == (
        "jpg",
        b"nonsense",
    )  # Pillow hides it


def test_a_damaged_tag_leaves_the_orientation_usable(named):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 4, b"abc")
    Image.fromarray(np.rot90(GREY[0])).save("photo.png", exif=b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4))
    assert np.array_equal(open_picture(Path("photo.png")), GREY[0])


@pytest.mark.parametrize("size", [(375, 500), (500, 333), (32, 32)])
def test_the_crop_is_torchvisions_resize_and_centre_crop(size):
    image = Image.fromarray(pictures(1, (*size, 3))[0])
    theirs = v2.Compose([v2.Resize(256), v2.CenterCrop(224), v2.PILToTensor()])(image)
    ours = torch.from_numpy(conform(image, (3, 224, 224), Decoding(crop=0.875)))
    assert (ours.int() - theirs.int()).abs().max() <= 1
