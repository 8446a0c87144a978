"""Reading a checkpoint without running anything in it, and finding the part of it that fills a network."""

import argparse
import json
import os
import pickle
import re
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..._util.errors import OodbenchError, blamed_on, unknown_name
from ...data.names import listed
from .model import Network, Normalisation

Weights = dict[str, Tensor]

#: The name of the first set of weights that is no average.
RAW = "raw"
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?|shadow)(?![a-z])", re.IGNORECASE)
#: RobustBench takes `last` before `best`.
_USUAL_NAMES = ("state_dict", "model_state_dict", "model", "net", "last", "best")
_STATISTIC = re.compile(r"(.*\.)?(?:(?P<mean>mu|mean|new_mean)|sigma|std|new_std)")
_DEEPEST = 8
# Training scripts often store their arguments and a NumPy accuracy beside the weights.
_SCALAR = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    *(argparse.Namespace, np.dtype, _SCALAR, (_SCALAR, "numpy.core.multiarray.scalar")),
    *(type(np.dtype(kind)) for kind in np.typecodes["All"]),
]


@dataclass(frozen=True)
class Checkpoint:
    file: Path
    #: Every tensor in the file, by its path through the dicts and lists, as in `state_dict.net.fc.weight`.
    weights: Weights

    @classmethod
    def read(cls, file: Path) -> "Checkpoint":
        if not file.is_file():
            raise OodbenchError(f"The checkpoint {file} {'is a folder' if file.exists() else 'does not exist'}.")
        with blamed_on(f"Reading the checkpoint {file}"):
            contents = _contents(file)
            weights = dict(_tensors(contents))
        if not isinstance(contents, Mapping | list | tuple):
            raise OodbenchError(f"The checkpoint {file} holds a {type(contents).__name__}, not a state dict.")
        if not weights:
            raise OodbenchError(f"The checkpoint {file} has no weights: only {listed(contents)}.")
        return cls(file, weights)

    def parts(self, prefixes: Iterable[str]) -> dict[str, Weights]:
        """The weights under each prefix, by name. Averaged ones come first, as in timm, and may lack their buffers."""
        found: dict[str, Weights] = {prefix: {} for prefix in sorted(prefixes, key=_preference)}
        for key, weight in self.weights.items():
            if owners := [prefix for prefix in found if key.startswith(prefix)]:
                found[prefix := max(owners, key=len)][key.removeprefix(prefix)] = weight
        raw = next((part for prefix, part in found.items() if not _AVERAGED.search(prefix)), {})
        named: dict[str, Weights] = {}
        for prefix, part in found.items():
            if _AVERAGED.search(prefix) and all(key in part for key in raw if key.endswith("weight")):
                part = raw | part
            if not any(_are_equal(part, other) for other in named.values()):
                named[f".{prefix}".removesuffix(".module.").strip(".") or RAW] = part
        return named

    def choose(self, parts: dict[str, Weights], wanted: str | None) -> str:
        """The part that `backbone.weights` names, or else the first."""
        if wanted is None or wanted in parts:
            return wanted or next(iter(parts))
        within = [name for name in parts if wanted == RAW or name.startswith(f"{wanted}.")]
        if not within:
            raise unknown_name("entry of the checkpoint in backbone.weights", wanted, parts)
        return min(within, key=lambda name: bool(_AVERAGED.search(name)))

    def describe(self, network: Network, parts: dict[str, Weights], name: str, wanted: str | None) -> None:
        """Record which part was taken, and any normalisation that the file holds outside the network."""
        network.taken |= {"checkpoint": self.file.name, "weights": name}
        others = [other for other in parts if other != name]
        unread = [key.partition(".")[0] for key in self.weights if _AVERAGED.search(key.partition(".")[0])]
        if others and not wanted:
            network.alternatives["weights"] = others
            note = f"The weights are the checkpoint's {name}. For {' or '.join(others)}, set backbone.weights."
            network.notes.insert(0, note)
        elif unread and not (wanted or _AVERAGED.search(name)):
            network.notes.insert(
                0, f"The weights are the checkpoint's {name}: its {unread[0]} does not name the same ones."
            )
        own = tuple(f".{key}" for key in network.module.state_dict() if is_statistic(key))
        stored = {
            bool(found["mean"]): tuple(weight.flatten().tolist())
            for key, weight in self.weights.items()
            if (found := _STATISTIC.fullmatch(key)) and weight.numel() in (1, 3) and not f".{key}".endswith(own)
        }
        if len(stored) == 2 and not network.knows_normalisation and 0 < min(stored[False]) <= max(stored[False]) <= 1:
            network.normalisation, network.normalised_as = (
                Normalisation(stored[True], stored[False]),
                "that in the file",
            )

    def fill(self, network: Network, wanted: str | None) -> None:
        """Load the part of the file that has the network's keys, whatever prefix they have on either side."""
        needed = network.module.state_dict(keep_vars=True)
        own = "" if self._matches(needed) else _wrapper_prefix(needed)
        needed = {key.removeprefix(own): weight for key, weight in needed.items()}
        if not (matches := self._matches(needed)):
            raise OodbenchError(
                f"No key of {self.file} matches {network.name}: it has {listed(self.weights)}, not {listed(needed)}."
            )
        most = max(matches.values())
        found = self.parts(prefix for prefix, count in matches.items() if count == most or _AVERAGED.search(prefix))
        faults = {name: self._fault(part, needed, network.name) for name, part in found.items()}
        if not (parts := {name: part for name, part in found.items() if not faults[name]}):
            raise OodbenchError(faults[self.choose(found, RAW)])
        part = parts[name := self.choose(parts, wanted)]
        network.module.load_state_dict({own + key: part[key] for key in needed if key in part}, strict=False)
        self.describe(network, parts, name, wanted)
        if unused := [key for key in part if key not in needed and not is_needless(key) and not is_statistic(key)]:
            network.notes.append(f"It has no place for the checkpoint's {listed(unused)}, which it does not use.")

    def _matches(self, needed: Weights) -> Counter[str]:
        """For each prefix, how many of the needed keys the file has under it."""
        cuts = ((key, dot.end()) for key in self.weights for dot in re.finditer(r"^|\.", key))
        return Counter(key[:at] for key, at in cuts if key[at:] in needed)

    def _fault(self, part: Weights, needed: Weights, name: str) -> str | None:
        # A tensor with two names needs only one of them.
        filled = {id(weight) for key, weight in needed.items() if key in part}
        if missing := [key for key, weight in needed.items() if id(weight) not in filled and not is_needless(key)]:
            return f"{self.file} lacks weights that {name} needs: {listed(missing)}."
        for key in (key for key in needed if key in part and not nn.parameter.is_lazy(needed[key])):
            if (held := tuple(part[key].shape)) != (shape := tuple(needed[key].shape)):
                return f"{key} has the shape {held} in {self.file}, but {shape} in {name}. Check the number of classes."
        # A loss or a metric may keep numbers beside the network. A further layer makes it another network.
        layers = {key.partition(".")[0] for key in needed}
        unused = [
            key
            for key, weight in part.items()
            if key not in needed and not is_needless(key) and not is_statistic(key)
            if key.partition(".")[0] in layers or key.endswith(".bias") or (key.endswith("weight") and weight.ndim > 1)
        ]
        return f"{self.file} has weights that {name} has no place for: {listed(unused)}." if unused else None


def is_needless(key: str) -> bool:
    """Some WideResNets carry a sub_block1 that they never run."""
    return key.endswith(("num_batches_tracked", "n_averaged")) or "sub_block1" in key.split(".")


def is_statistic(key: str) -> bool:
    """Whether this is a usual name for the mean or the deviation of the images."""
    return bool(_STATISTIC.fullmatch(key))


def refuse_failed_download(file: Path, role: str) -> None:
    with file.open("rb") as opened:
        start = opened.read(512)
    if not start:
        raise OodbenchError(f"The {role} {file} is empty.")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)", start, re.IGNORECASE):
        raise OodbenchError(f"The {role} {file} is a web page, as a failed download leaves. Fetch it again.")
    if start.startswith(b"version https://git-lfs"):
        raise OodbenchError(f"The {role} {file} is a Git LFS pointer. Run `git lfs pull`.")


def _contents(file: Path) -> Any:
    refuse_failed_download(file, "checkpoint")
    suffix = file.suffix.lower()
    if suffix in (".onnx", ".pt2"):
        raise OodbenchError(f"The checkpoint {file} is a whole exported model. Give it as --backbone.")
    if suffix == ".safetensors":
        return load_file(file)
    if suffix == ".json":
        if not (shards := set(json.loads(file.read_bytes()).get("weight_map", {}).values())):
            raise OodbenchError(f"The checkpoint {file} is neither weights nor an index of shards.")
        files = [file.with_name(shard) for shard in sorted(shards) if not shard.lower().endswith(".json")]
        return {key: weight for shard in files for key, weight in Checkpoint.read(shard).weights.items()}
    try:
        return _unpickled(file)
    except pickle.UnpicklingError:
        raise OodbenchError(
            f"The checkpoint {file} is not plain weights. A pickled object could run code, so it is not opened: "
            "save the model's state_dict() instead."
        ) from None
    except (RuntimeError, EOFError, OSError, LookupError, ValueError) as error:
        if "torchscript" in str(error).lower():
            raise OodbenchError(f"The checkpoint {file} is TorchScript. Give it as --backbone.") from None
        raise OodbenchError(f"The checkpoint {file} is cut off, damaged or not a PyTorch file.") from error


class _Skipped:
    """Stands in for any class or function that a pickle names, so that nothing is imported or run."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _AnyDict:
    """Stands in for a dict of another class, since it may hold the weights."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _unpickled(file: Path) -> Any:
    """Objects beside the weights, such as Lightning's hyperparameters, are skipped."""
    with torch.serialization.safe_globals(_HARMLESS):
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipfile.is_zipfile(file) else []
        stand_ins: list[Any] = [(_AnyDict if name.lower().endswith("dict") else _Skipped, name) for name in names]
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            contents = torch.load(file, map_location="cpu", weights_only=True)
    if names and not any(_tensors(contents)):
        raise pickle.UnpicklingError
    return contents


def _tensors(contents: object, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Tensor]]:
    """An optimiser's state has numbers for keys, so it is passed over."""
    if isinstance(contents, Tensor):
        yield re.sub(r"(^|(?<=\.))_orig_mod\.", "", ".".join(path)), contents
    elif isinstance(contents, Mapping | list | tuple) and len(path) < _DEEPEST:
        items = contents.items() if isinstance(contents, Mapping) else ((str(n), v) for n, v in enumerate(contents))
        for key, value in items:
            if isinstance(key, str):
                yield from _tensors(value, (*path, key))


def _wrapper_prefix(keys: Iterable[str]) -> str:
    """The path of the one sub-module that holds all of a network's layers."""
    shared = os.path.commonprefix([key.split(".")[:-2] for key in keys])  # noqa: RUF071
    return "".join(f"{name}." for name in shared)


def _preference(prefix: str) -> tuple[bool, int]:
    first = prefix.partition(".")[0]
    return not _AVERAGED.search(prefix), (*_USUAL_NAMES, first).index(first)


def _are_equal(one: Weights, other: Weights) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)
