"""From a stored result back to the config of its run.

A result may be a stranger's, so only installed names are taken from it. Paths and code must be named by the user.
"""

import re
from collections.abc import Mapping
from typing import Any

import torch

from .._util import registry
from .._util.errors import OodbenchError
from .._util.files import PathLike
from ..config.run_config import RunConfig, several
from ..config.settings import by_owner, with_prefixes
from ..config.stored import shareable
from ..fitting.fit import Fit
from ..fitting.setup import RunSetup
from ..models.networks import ARCHITECTURES
from ..results.result import Result
from .runner import ScoredSet

_OF_DATA = {
    "benchmark": registry.BENCHMARKS,
    "id": registry.DATASETS,
    "id_train": registry.DATASETS,
    "ood": registry.DATASETS,
    "protocol": registry.PROTOCOLS,
}
_OF_THE_FIT = {"detector": registry.DETECTORS, "outliers": registry.DATASETS}
_AS_STORED = ("preset", "samples", "image_size", "test_share", "skip_unreadable", "seed", "tune", "batch_size")
_OF_THE_MACHINE = ("device", "data_dir", "cache_dir")


def _test_config(result: Result, own: Mapping[str, Any]) -> RunConfig:
    """What decides the test images and their attack. The user's `own` options take the stored ones' place."""
    # The config holds only the class of a protocol that was given as an object.
    stored = result.config | ({"protocol": result.protocol["name"]} if result.config["protocol"][:1] == "<" else {})
    options = {key: own.get(key) or _installed(stored, key, names) for key, names in _OF_DATA.items()}
    options |= {key: result.config[key] for key in _AS_STORED} | {key: own.get(key) for key in _OF_THE_MACHINE}
    # A benchmark fixes the protocol's settings, as an object does.
    settings = result.protocol["settings"] if isinstance(options["protocol"], str) and not options["benchmark"] else {}
    return RunConfig.of(
        options
        | result.threat
        | {"set": with_prefixes({"protocol": settings, "attack": {"eot": result.options["eot"]}})}
    )


def fit_config(result: Result, own: Mapping[str, Any]) -> RunConfig:
    """And what decides the fit. `own` may also hold `detector`, `outliers`, `backbone`, `checkpoint` and `set`."""
    stored, config = result.config | {"detector": result.detector["name"]}, _test_config(result, own)
    stored |= {} if result.outliers else {"outliers": None}
    options = {key: own.get(key) or _installed(stored, key, names) for key, names in _OF_THE_FIT.items()}
    backbone = by_owner(stored["set"])["backbone"]
    network = backbone.pop("architecture", stored["backbone"])
    if stored["load"]:
        raise OodbenchError(f"The run attacked the saved detector {stored['load']}, which was not fitted here.")
    if stored["checkpoint"] and not own.get("checkpoint"):
        raise OodbenchError(f"The run used the checkpoint {stored['checkpoint']}. Name it with --checkpoint.")
    if network and not (own.get("backbone") or _is_installed_network(network)):
        raise OodbenchError(f"The run used the backbone {network}, which is not installed. Name it with --backbone.")
    detector = result.detector["settings"] if isinstance(options["detector"], str | type) else {}
    settings = with_prefixes({"detector": detector, "backbone": backbone}) | with_prefixes(by_owner(own.get("set", ())))
    return config.changed(
        **options,
        **{key: stored[key] for key in ("training", "train_eps")},
        backbone=own.get("backbone") or network,
        checkpoint=own.get("checkpoint"),
        set=config.set | settings,
    )


def saved_config(result: Result, weights: PathLike, own: Mapping[str, Any]) -> RunConfig:
    """With a saved detector in the place of the fit."""
    return _test_config(result, own).changed(load=weights, detector=own.get("detector"), backbone=own.get("backbone"))


def load_again(result: Result, setup: RunSetup, device: torch.device) -> tuple[Fit, list[ScoredSet]]:
    """The fit, ready to run, and the result's test images. They come from the data sets, never from the result."""
    fit, whole = setup.load(device)
    sides = ScoredSet.each_of(map(setup.sample, whole))
    if [side.images.hex_hashes for side in sides] != [test.images for test in (result.id, *result.ood)]:
        raise OodbenchError("This machine's copies of the sets do not give the result's test images.")
    return fit, sides


def is_detector_of(result: Result, described: Mapping[str, Any]) -> bool:
    return all(shareable(described[key]) == shareable(result.detector[key]) for key in ("name", "settings", "weights"))


def _is_installed_network(name: str) -> bool:
    """Not one from a file or a hub, for which timm has prefixes too."""
    return name in ARCHITECTURES or (bool(re.fullmatch(r"wrn-\d+-\d+|timm:[\w.-]+", name)) and ".py" not in name)


def _installed(stored: Mapping[str, Any], option: str, names: registry.Registry) -> Any:
    for name in several(stored[option]):
        if name not in names.names():
            flag = option.replace("_", "-")
            raise OodbenchError(f"The run used the {names.kind} {name}, which is not installed. Name it with --{flag}.")
    return stored[option]
