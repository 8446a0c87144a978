"""From a picture of any size and mode to bytes of one shape."""

import io
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError

from .._util.errors import OodbenchError, blamed_on
from .source import Encoded, Numbers, Picture

MOST_PIXELS = 80_000_000
FULL_WHITE = 65535
#: Images whose bytes span no more than this show next to nothing.
FEW_LEVELS = 16
Oddity = Literal["transparent", "broken EXIF"]

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_LIGHT_INK = 192
#: The bits of TIFF's NewSubfileType that mark a page as a preview or a transparency mask.
_AUXILIARY_PAGE = 0b101
_WORRYING_SHARE = 0.25


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """What is decided for a whole set, so that one more file can be decoded as its images were."""

    #: The value that is white in 16-bit pixels, or 1 for masks of 0 and 1. None is the top of each type's range.
    white: int | None = None
    #: The share of the shorter side that is kept, about the middle.
    crop: float = 1.0
    #: Whether transparent pixels show a plain ground, and not the colours beneath them.
    plain_ground: bool = True
    #: Whether an image of other proportions is stretched to the shape, and not cut about its middle.
    stretch: bool = False


USUAL_DECODING = Decoding()


def open_picture(
    picture: Picture, decoding: Decoding = USUAL_DECODING, report: Callable[[Oddity], None] = lambda oddity: None
) -> Image.Image:
    """The picture upright, as 8-bit grey or RGB. An error says where it came from."""
    with _naming(picture):
        image = _as_bytes(_as_stored(picture, report), decoding.white)
        channels = 1 if image.mode != "P" and Image.getmodebase(image.mode) == "L" else 3
        if image.has_transparency_data:
            image = image.convert("LA" if channels == 1 else "RGBA")
            if decoding.plain_ground and _needs_ground(image):
                report("transparent")
                image = _on_ground(image)
        plain = with_channels(image, channels)
        is_mask = decoding.white == 1 and np.asarray(plain).max() == 1
        return plain.point(lambda value: 255 * bool(value)) if is_mask else plain


def brightest(picture: Picture) -> tuple[float, str]:
    """The picture's highest colour value, and its kind of number: `uint8`, `uint16` or `float32`."""
    with _naming(picture):
        stored = _as_stored(picture, lambda oddity: None)
        values = stored[..., :3] if isinstance(stored, np.ndarray) else np.asarray(stored.convert("RGBA"))[..., :3]
        return float(values.max()), values.dtype.name


def holds_bytes(picture: Picture) -> bool:
    """Of a file, only the header is read."""
    if isinstance(picture, Numbers):
        return picture.values.dtype == np.uint8
    if isinstance(picture, Image.Image):
        return not picture.mode.startswith("I")
    with _naming(picture), warnings.catch_warnings(action="ignore"), _opened(picture) as opened:
        return holds_bytes(opened) and not _has_deep_colours(opened)


def conform(image: Image.Image, shape: tuple[int, ...], decoding: Decoding = USUAL_DECODING) -> np.ndarray:
    """Convert the channels, cut the middle to the right proportions, and scale with antialiasing."""
    image, size = with_channels(image, shape[0]), (shape[2], shape[1])
    if decoding.stretch:
        fitted = image.resize(size, Image.Resampling.BILINEAR)
    elif decoding.crop == 1:
        fitted = ImageOps.fit(image, size, Image.Resampling.BILINEAR)
    else:
        fitted = image.resize(size, Image.Resampling.BILINEAR, _middle(image.size, size, decoding.crop))
    return np.atleast_3d(np.asarray(fitted)).transpose(2, 0, 1).copy()


def with_channels(image: Image.Image, channels: int) -> Image.Image:
    return image.convert("L" if channels == 1 else "RGB")


def nearly_constant(sample: np.ndarray) -> str | None:
    """A note if many of these images, bytes (N, C, H, W), show next to nothing."""
    spans = sample.max(axis=(2, 3)) - sample.min(axis=(2, 3))
    count = int((spans.max(axis=1) <= FEW_LEVELS).sum())
    if not count or count < _WORRYING_SHARE * len(sample):
        return None
    return f"Nearly constant: {count} of {len(sample)} sampled images vary by {FEW_LEVELS} of 255 levels or less."


def _middle(size: tuple[int, int], wanted: tuple[int, int], crop: float) -> tuple[float, float, float, float]:
    """The box that torchvision's Resize and then CenterCrop would keep, with their rounding."""
    new, old = max(((int(w / crop), s) for w, s in zip(wanted, size, strict=True)), key=lambda pair: pair[0] / pair[1])
    resized = np.array(size) * new // old
    start = np.round((resized - wanted) / 2)
    left, top, right, bottom = (np.array([start, start + wanted]) * size / resized).flatten().tolist()
    return left, top, right, bottom


@contextmanager
def _naming(picture: Picture) -> Iterator[None]:
    """Any error within says where the picture came from."""
    place = picture.place if isinstance(picture, Encoded | Numbers) else picture
    work = f"Decoding {'an image' if isinstance(place, Image.Image) else place}"
    with blamed_on(work):
        try:
            yield
        except OodbenchError as error:
            raise OodbenchError(f"{work} failed: {error}") from None


def _as_stored(picture: Picture, report: Callable[[Oddity], None]) -> Image.Image | np.ndarray:
    """Upright, with the values that it holds. Those of more than 8 bits are an array (H, W, C)."""
    if isinstance(picture, Numbers):
        return picture.values
    # Pillow warns of vast images, which are refused here, and of damaged metadata, which is reported.
    with warnings.catch_warnings(record=True, action="always") as warned:
        stored = _upright(picture) if isinstance(picture, Image.Image) else _from_file(picture)
    if any("EXIF" in str(warning.message) for warning in warned):
        report("broken EXIF")
    return stored


def _from_file(picture: Path | Encoded) -> Image.Image | np.ndarray:
    with _opened(picture) as opened:
        if (pages := _pages(opened)) > 1:
            raise OodbenchError(
                f"it has {pages:,} pages or frames, which could be images or channels. "
                "Save each image as a file of its own, with its channels on one page."
            )
        if not _has_deep_colours(opened):
            return _upright(opened)
    high, low = (_colour_bytes(picture, high=high) for high in (True, False))
    return high << 8 | low


def _pages(image: ImageFile.ImageFile) -> int:
    """Previews do not count, and those are what cameras put after a JPEG."""
    if image.format != "TIFF":
        return 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
    kinds = [page.getexif().get(ExifTags.Base.NewSubfileType, 0) for page in ImageSequence.Iterator(image)]
    image.seek(0)
    return 1 + sum(not kind & _AUXILIARY_PAGE for kind in kinds[1:])


def _has_deep_colours(image: ImageFile.ImageFile) -> bool:
    if len(image.getbands()) == 1:
        return False
    if image.format == "TIFF":
        return 16 in image.getexif().get(ExifTags.Base.BitsPerSample, ())
    return any(re.search(f";16B|{FULL_WHITE}", str(tile.args)) for tile in image.tile)


def _colour_bytes(picture: Path | Encoded, *, high: bool) -> np.ndarray:
    """Pillow keeps only the high byte of a 16-bit colour. Told that the byte order is the other, it keeps the low."""
    with _opened(picture) as opened:
        for at, tile in enumerate(opened.tile):
            layout, *rest = (tile.args,) if isinstance(tile.args, str) else tile.args or ("",)
            if tile.codec_name == "ppm":
                tile, layout, rest = tile._replace(codec_name="raw"), "RGB;16B", []
            is_planar = opened.format == "TIFF" and opened.getexif().get(ExifTags.Base.PlanarConfiguration) == 2
            if is_planar or not re.fullmatch("RGB[AX]?;16[BLN]", layout):
                raise OodbenchError("16-bit colours must be interleaved RGB or RGBA.")
            is_big_endian = layout[-1] == "B" or (layout[-1] == "N" and sys.byteorder == "big")
            opened.tile[at] = tile._replace(args=(layout[:-1] + ("B" if is_big_endian == high else "L"), *rest))
        return np.asarray(_upright(opened), np.uint16)


def _opened(picture: Path | Encoded) -> ImageFile.ImageFile:
    """Only the header is read, so a small file that claims to be vast costs nothing."""
    file = picture if isinstance(picture, Path) else io.BytesIO(picture.contents)
    too_large = OodbenchError(f"it has over {MOST_PIXELS:,} pixels, which is the limit.")
    try:
        opened = Image.open(file, formats=_FORMATS)
    except UnidentifiedImageError:
        raise OodbenchError(f"it is not an image in {', '.join(_FORMATS)} format.") from None
    except Image.DecompressionBombError:
        raise too_large from None
    if opened.width * opened.height > MOST_PIXELS:
        opened.close()
        raise too_large
    return opened


def _upright(image: Image.Image) -> Image.Image | np.ndarray:
    # Pillow widens a 16-bit PGM file to 32 bits, and its own conversion clips 16-bit values at 255.
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    if not is_16_bit and image.mode in ("I", "F"):
        raise OodbenchError("its 32-bit pixels have no known range. Use 8 or 16 bits.")
    image = image.copy()
    try:
        # In place, so that it has turned the image before it can fail on writing a damaged tag back.
        ImageOps.exif_transpose(image, in_place=True)
    except Exception:  # Pillow's parser raises errors of many kinds
        warnings.warn("Damaged EXIF tags.", stacklevel=1)
    return np.asarray(image).astype(np.uint16)[..., None] if is_16_bit else image


def _as_bytes(stored: Image.Image | np.ndarray, white: int | None) -> Image.Image:
    if isinstance(stored, Image.Image):
        return stored
    top = (white or FULL_WHITE) if stored.dtype == np.uint16 else 255 if stored.dtype == np.uint8 else 1
    if top == white and (peak := stored[..., :3].max()) > top:
        raise OodbenchError(
            f"it holds the value {peak:,}, but white is {top:,} in the training images. Save all sets at one depth."
        )
    # Alpha may use all 16 bits where the colours do not.
    pixels = np.round(stored.astype(np.float32) * (255 / top)).clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _needs_ground(image: Image.Image) -> bool:
    """Some programs leave alpha at 0 throughout a picture that is meant to be seen."""
    pixels = np.asarray(image)
    colours, alpha = pixels[..., :-1], pixels[..., -1]
    return bool(alpha.min() < 255 and (alpha.any() or (colours == colours[0, 0]).all()))


def _on_ground(image: Image.Image) -> Image.Image:
    """On white, as on paper, unless all that is visible is so light that it would vanish."""
    visible = np.asarray(image.convert("L"))[np.asarray(image.getchannel("A")) > 0]
    ground = Image.new("RGBA", image.size, "black" if visible.size and visible.min() >= _LIGHT_INK else "white")
    return Image.alpha_composite(ground, image.convert("RGBA"))
