"""Hugging Face's parquet layout. `oodbench list` looks for shards, so pyarrow is imported only to read them."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from .._util.errors import OodbenchError, blamed_on
from .labels import Unusable, label_column, plain_label
from .names import SPLIT_WORDS, choose_test, listed, mask_words, split_words
from .source import NO_LABEL, SPLIT_NAMES, Contents, Encoded, Split, SplitName

_IMAGE_COLUMNS = ("image", "img")
_ROWS_AT_ONCE = 64
_NUMBERED = re.compile(r"-(\d+)-of-(\d+)")


class _Header(NamedTuple):
    image: str
    label: str | None
    classes: list[str]
    rows: int
    notes: list[str]


def parquet_files(folder: Path) -> list[Path]:
    """In the folder or one level down. The hub's `metadata.parquet` describes image files and holds none."""
    found = (sorted(folder.glob(pattern)) for pattern in ("[!.]*.parquet", "[!.]*/[!.]*.parquet"))
    return next(filter(None, ([file for file in files if file.stem != "metadata"] for files in found)), [])


def find_parquet(folder: Path, split: SplitName) -> Split | None:
    """Shards such as `test-00000-of-00002.parquet` or `test/0000.parquet`. A test split with labels is preferred."""
    return _find_among(parquet_files(folder), folder, split)


def find_own_shards(folder: Path, shards: Sequence[Path], split: SplitName) -> Split | None:
    """In a user's folder, shards that are not named by split are one test split."""
    if used := {shard for name in SPLIT_WORDS for shard in _shards_named(name, shards, folder)}:
        found = _find_among(shards, folder, split)
    else:
        found, used = parquet_split(shards) if split == "test" else None, set(shards)
    if found and (others := [file.name for file in parquet_files(folder) if file not in used]):
        note = f"Passed over as no part of its splits: {len(others):,} of its tables ({listed(others)})."
        return replace(found, notes=[note])
    return found


def parquet_split(shards: Sequence[Path]) -> Split:
    return Split(files=shards, read=lambda: _read_shards(shards))


def holds_no_images(shard: Path) -> bool:
    """As a table of labels does. A damaged file may hold some, and gets its error when it is read."""
    with suppress(OodbenchError), _opened(shard) as file:
        return not _image_columns(file)
    return False


def _find_among(files: Sequence[Path], folder: Path, split: SplitName) -> Split | None:
    found = {name: shards for name in SPLIT_NAMES[split] if (shards := _shards_named(name, files, folder))}
    if not found:
        return None
    names = list(found) if split == "test" else list(found)[:1]
    if len(names) == 1:  # no file need be opened to choose, so a missing shard can be named at once
        _check_shards(found[names[0]])

    def read() -> Contents:
        name, notes = choose_test(names, lambda name: _is_labelled(found[name][0]))
        _check_shards(found[name])
        contents = _read_shards(found[name])
        return replace(contents, notes=[*notes, *contents.notes])

    return Split(files=[shard for name in names for shard in found[name]], read=read)


def _shards_named(name: str, files: Sequence[Path], folder: Path) -> list[Path]:
    """The first word for a split decides, in a shard's own name or else in its folder's."""
    return [file for file in files if split_words(" ".join(file.relative_to(folder).parts[::-1]))[:1] == [name]]


def _check_shards(shards: Sequence[Path]) -> None:
    folders = sorted({str(shard.parent) for shard in shards})
    if len(folders) > 1:
        raise OodbenchError(f"The same split is in {' and '.join(folders)}. Name one of these folders as the data.")
    places = [(int(found[1]), int(found[2])) for shard in shards if (found := _NUMBERED.search(shard.name))]
    if not places:
        return
    total = places[0][1]
    if len(set(places)) < len(shards) or any(of != total for _, of in places):
        raise OodbenchError(f"{folders[0]} mixes copies of one split: {', '.join(shard.name for shard in shards)}.")
    if len(shards) != total:
        raise OodbenchError(f"{shards[0]} is one of {total} shards, but its folder holds {len(shards)}.")


@contextmanager
def _opened(shard: Path) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    # Buffered, or a whole row group would be read at once.
    with blamed_on(f"Reading {shard} as parquet"), ParquetFile(shard, buffer_size=2**20, pre_buffer=False) as file:
        yield file


def _read_shards(shards: Sequence[Path]) -> Contents:
    headers = [_header(shard) for shard in shards]
    first = headers[0]
    records = (record for shard, header in zip(shards, headers, strict=True) for record in _records(shard, header))
    for shard, header in zip(shards, headers, strict=True):
        if (header.classes, header.label is None) != (first.classes, first.label is None):
            fault = Unusable(f"{shard.name} and {shards[0].name} differ in their classes")
            records = ((picture, fault) for picture, _ in records)
            break
    count = sum(header.rows for header in headers)
    return Contents(classes=first.classes, count=count, records=records, notes=first.notes)


def _is_labelled(shard: Path) -> bool:
    label = _header(shard).label
    with _opened(shard) as file:
        return label is not None and any(plain_label(cell) != NO_LABEL for cell in _cells(file, label))


def _image_columns(file: Any) -> list[str]:
    from pyarrow.types import is_struct

    return [each.name for each in file.schema_arrow if is_struct(each.type) and each.type.get_field_index("bytes") >= 0]


def _image_column(file: Any, shard: Path) -> str:
    schema, columns = file.schema_arrow, _image_columns(file)
    if not columns:
        for name in set(_IMAGE_COLUMNS) & set(schema.names):
            cell = schema.field(name).type
            raise OodbenchError(f"The column {name} of {shard} holds {cell}, not structs with a field named bytes.")
        raise OodbenchError(f"{shard} has no column of images, only {', '.join(schema.names)}.")
    usual = [name for name in _IMAGE_COLUMNS if name in columns][:1]
    if len(likely := usual or [name for name in columns if not mask_words(name)] or columns) > 1:
        raise OodbenchError(f"{shard} has images in the columns {listed(likely)}. Give one of them the name image.")
    return likely[0]


def _header(shard: Path) -> _Header:
    with _opened(shard) as file:
        schema, image = file.schema_arrow, _image_column(file, shard)
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        names = {name: each["names"] for name, each in features.items() if isinstance(each, dict) and each.get("names")}
        plain = [each.name for each in schema if not each.type.num_fields or each.name == "label"]
        label, notes = label_column(plain, lambda column: _cells(file, column), marked=names)
        return _Header(image, label, names.get(label, []), file.metadata.num_rows, notes)


def _cells(file: Any, column: str) -> list[Any]:
    return file.read([column]).column(0).to_pylist()


def _records(shard: Path, header: _Header) -> Iterator[tuple[Encoded, Any]]:
    image, label = header.image, header.label
    with _opened(shard) as file:
        batches = file.iter_batches(_ROWS_AT_ONCE, columns=[image, label] if label else [image])
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            if not (row[image] and row[image]["bytes"]):
                raise OodbenchError(f"Row {number} of {shard} holds no image bytes. Paths are not followed.")
            yield Encoded(row[image]["bytes"], f"row {number} of {shard}"), row.get(label)
