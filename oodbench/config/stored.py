"""A config as a result stores it, and the command that it stands for."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePosixPath, PureWindowsPath
from typing import Any

from .._util import registry
from .._util.errors import OodbenchError
from .run_config import RunConfig, Stage
from .settings import as_text

STORED = Stage.BACKBONE | Stage.FIT | Stage.TEST


def stored_config(config: RunConfig) -> dict[str, Any]:
    """The options that decide the figures, as JSON holds them and with no private path."""
    return {name: shareable(getattr(config, name)) for name in RunConfig.options(STORED)}


def shareable(value: Any) -> Any:
    """A path that leaves the working directory is cut to its last part, and an object is given as `<Class>`."""
    if isinstance(value, list | tuple):
        return [shareable(item) for item in value]
    if isinstance(value, dict):
        return {str(key): shareable(item) for key, item in value.items()}
    if isinstance(value, str | os.PathLike):
        text = _without_folders(os.fsencode(value).decode(errors="replace"))
        # A user's folder must not pass for the built-in set of the same name.
        return f"./{text}" if text != value and text in registry.DATASETS.names() else text
    if isinstance(value, bool | int | float | None):
        return value
    if hasattr(value, "tolist") and not isinstance(value, type):
        return shareable(value.tolist())
    kind = value if isinstance(value, type) else type(value)
    names = (each.name_of(kind) for each in (registry.DETECTORS, registry.ATTACKS, registry.PROTOCOLS) if value is kind)
    return next((name for name in names if name and not name.endswith(("N", ":NAME"))), f"<{kind.__name__}>")


def command_line(stored: Mapping[str, Any]) -> str:
    """The shell command for a stored config. Options at their defaults are left out."""
    return shlex.join(["oodbench", "run", *_words(stored)])


def _words(stored: Mapping[str, Any]) -> Iterator[str]:
    defaults = stored_config(RunConfig())
    # A result may name a benchmark that is not installed here.
    with suppress(OodbenchError):
        defaults = stored_config(RunConfig.of({"benchmark": stored.get("benchmark")})) | {"benchmark": None}
    for name in (name for name in defaults if stored.get(name) not in (None, defaults[name])):
        flag, value = name.replace("_", "-"), stored[name]
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
            continue
        if name == "set":
            value = [f"{key}={as_text(each)}" for key, each in value.items()]
        elif name in ("eps", "train_eps") and value != "default":
            levels = round(255 * value)
            value = f"{levels}/255" if 0 < levels < 255 and levels / 255 == value else value
        for each in (value or ["none"]) if isinstance(value, list) else [value]:
            yield from (f"--{flag}", str(each))


def _without_folders(text: str) -> str:
    # A setting from the command line may be a whole list as text.
    if text.startswith(("[", "(", "{")):
        return re.sub(r"""(?<=["'])[^"',]+(?=["'])""", lambda found: _without_folders(found[0]), text)
    if found := re.fullmatch(r"(hf:|timm:|local-dir:|file:)(.+)", text):
        return found[1] + _without_folders(found[2])
    path = PureWindowsPath(text) if re.match(r"[A-Za-z]:[\\/]|\\\\", text) else PurePosixPath(text)
    is_outside = path.is_absolute() or ".." in path.parts or (text.startswith("~") and "/" in text)
    return path.name or text if is_outside else text


def earlier_defaults(detector: str) -> dict[str, Any]:
    """The values that keep a stored detector what it was. A stored name never opens a file of code."""
    from ..api.detector import Detector  # which imports torch

    try:
        return dict(registry.DETECTORS.installed(detector, Detector)[0].earlier_defaults)
    except OodbenchError:
        return {}
