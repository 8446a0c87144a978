"""Where files go, and writing them whole or not at all."""

import errno
import functools
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from .errors import OodbenchError

PathLike = str | os.PathLike[str]

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_SECONDS_A_DRAFT_IS_KEPT = 24 * 3600
_FORMATS = r"\.(safetensors|onnx|pt2?|pth|ckpt|pkl|pickle|joblib|h5|np[yz]|json|[ct]sv|xlsx?|parquet|html)"


def data_directory(given: PathLike | None) -> Path:
    default = platformdirs.user_data_path("oodbench")
    directory = Path(given or os.environ.get("OODBENCH_DATA") or default).expanduser()
    # A mistyped path would otherwise start a download of data that the user already has.
    # The default, named or not, is made by the first download.
    if directory != default and not directory.is_dir():
        raise OodbenchError(f"The data directory {directory} is not a folder that exists. Correct it or create it.")
    return directory


def cache_directory(given: PathLike | None) -> Path:
    chosen = given or os.environ.get("OODBENCH_CACHE") or platformdirs.user_cache_path("oodbench")
    return writable_directory(chosen, "cache directory")


def writable_directory(path: PathLike, role: str) -> Path:
    directory = Path(path).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OodbenchError(f"Cannot use {directory} as the {role}: {error.strerror}.") from error
    if not os.access(directory, os.W_OK):
        raise OodbenchError(f"Cannot use {directory} as the {role}: it is read-only.")
    return directory


def refuse_other_file(path: Path, kind: str, is_one: Callable[[Path], object] = lambda path: False) -> None:
    """The one guard against overwriting: only an empty file, or an earlier `kind` of ours, may be replaced."""
    with suppress(OodbenchError, OSError, UnicodeError):
        if not path.exists() or (path.is_file() and (not path.stat().st_size or is_one(path))):
            return
    raise OodbenchError(f"{path} is not {kind}, and would be overwritten. Choose another.")


def refuse_other_format(path: Path, suffix: str, advice: str = "") -> None:
    """A file's name must not promise another format than it has."""
    if path.suffix.lower() != suffix and re.fullmatch(_FORMATS, path.suffix.lower()):
        raise OodbenchError(f"{path.name} would be a {suffix} file, so give it that ending. {advice}".strip())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that takes the place of `path` if the block ends well."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _clear_old_drafts(path.parent)
        try:
            draft.touch()
            # safetensors puts a file that only its owner can read in the draft's place.
            mode = draft.stat().st_mode
            yield draft
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            if draft.stat().st_mode != mode:
                draft.chmod(mode)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make a full disk one line with the path."""
    try:
        yield
    except Exception as error:
        # Libraries written in Rust give the system's number only in their message.
        found = re.search(r"os error (\d+)", str(error))
        number = error.errno if isinstance(error, OSError) else found and int(found[1])
        if number not in _NO_ROOM:
            raise
        cause = OSError(number, os.strerror(number))
        raise OodbenchError(f"Cannot write {path}: {cause.strerror}.") from cause


@functools.cache
def _clear_old_drafts(folder: Path) -> None:
    """A killed run leaves its draft behind."""
    for draft in folder.glob(f".{'[0-9a-f]' * 32}.tmp"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _SECONDS_A_DRAFT_IS_KEPT:
                draft.unlink()


def slug(name: str) -> str:
    """A part of a file's name, from any text."""
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")[:40] or "unnamed"


def file_part(name: str) -> str:
    """The text with `_` for each character that a file's name should not hold. Unlike `slug`, it keeps the rest."""
    return re.sub(r"[^\w.-]", "_", name)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")


def as_cell(text: str) -> str:
    """For a CSV file. A spreadsheet would run =1+1 as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def path_cell(path: str) -> str:
    """The same for a path, which with ./ in front is text, and still the path."""
    path = path.encode(errors="backslashreplace").decode()
    return path if path[:1].isalnum() or path[:1] in "./" else f"./{path}"
