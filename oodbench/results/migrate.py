"""Results of earlier formats, brought to today's when they are read. Nothing else knows that they exist."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from .._util import registry
from .._util.digests import digest
from .._util.errors import OodbenchError
from .._util.files import slug
from ..api.plugin import Plugin, parameters
from ..api.recipe import AS_GIVEN, Recipe
from ..api.threat import default_eps
from ..config.presets import PRESETS
from ..config.run_config import DEFAULT_EOT, RunConfig
from ..config.settings import with_prefixes
from ..config.stored import earlier_defaults, shareable, stored_config

_OF_A_MODEL = ("mean", "std", "side", "activation", "shortcut")
_NAME_WITH_DIGEST = re.compile(r"[a-z0-9-]+-[a-z0-9-]+-[0-9a-f]{12}")


def migrated(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of today's format, from the JSON of a file of any format."""
    if stored["format"] == 1:
        _refuse_unsealed_fields(stored)
    config, detector = _config_of_format_1(stored) if stored["format"] == 1 else stored["config"], stored["detector"]
    gained = {k: v for k, v in earlier_defaults(detector["name"]).items() if k not in detector["settings"]}
    detector = detector | {"settings": detector["settings"] | gained}
    if not config.get("load"):
        former = _former_defaults(detector, config["preset"]) if stored["format"] < 3 else {}
        config = config | {
            "set": config["set"] | {k: v for k, v in (former | gained).items() if k not in config["set"]}
        }
    train = stored["train"]
    return {key: part for key, part in stored.items() if key not in ("format", "seal")} | {
        "config": config | {"benchmark": config.get("benchmark")},
        "detector": detector,
        "backbone": stored["backbone"] and _completed_backbone(stored),
        "train": train | {"available": train.get("available") or train["images"] + train["held_out"]},
    }


def matches_seal(stored: Mapping[str, Any], path: Path, seal: str) -> bool:
    """`seal` is that of the file's content. Format 1 has only the digest in its name, unless it was renamed."""
    if stored["format"] > 1:
        return stored.get("seal") == seal
    return not _NAME_WITH_DIGEST.fullmatch(path.stem) or path.stem == _name_in_format_1(stored)


def lost_seal(path: Path) -> str | None:
    """A sentence if this readable result is of format 1, and has been renamed."""
    if _NAME_WITH_DIGEST.fullmatch(path.stem) or (stored := json.loads(path.read_bytes()))["format"] > 1:
        return None
    return f"{path} was renamed, and format 1 has its seal in its name. It should be {_name_in_format_1(stored)}.json."


def _name_in_format_1(stored: Mapping[str, Any]) -> str:
    detector, options = stored["detector"], stored["options"]
    scores = [
        (test["images"], {name: list(map(float, each["scores"])) for name, each in test["scores"].items()})
        for test in (stored["id"], *stored["ood"])
    ]
    ranked = options["audit"], options["eot"], [attack["version"] for attack in stored["attacks"].values()]
    code = digest(detector["source"], detector["weights"], stored["threat"], ranked, scores)[:12]
    return f"{slug(stored['id']['name'])}-{slug(detector['name'])}-{code}"


def _refuse_unsealed_fields(stored: Mapping[str, Any]) -> None:
    """The digest in the name of a file of format 1 would not show that they were added."""
    if "config" in stored or any(test.get("certified") for test in (stored["id"], *stored["ood"])):
        raise OodbenchError("Format 1 has neither a config nor certified bounds.")


def _former_defaults(detector: Mapping[str, Any], preset: str) -> dict[str, Any]:
    """The settings whose defaults have changed, which a command must now name to repeat the run."""
    usual, settings = _defaults(registry.DETECTORS, detector["name"], preset), detector["settings"]
    return {key: settings[key] for key in earlier_defaults(detector["name"]) if settings[key] != usual.get(key)}


def _completed_backbone(stored: Mapping[str, Any]) -> dict[str, Any]:
    """With the optimiser, which used to be SGD, and the counts of images that the accuracies were measured on."""
    backbone, held_out = {"optimiser": "sgd"} | stored["backbone"], stored["train"]["held_out"]
    if not (accuracy := backbone["accuracy"]):
        return backbone
    classified, attacked = (512, 64) if backbone.get("model") else (held_out, 512)
    counts = {"images": min(held_out, classified)}
    counts |= {} if accuracy["robust"] is None else {"attacked_images": min(held_out, attacked)}
    counts |= {"test_images": len(stored["id"]["images"])} if "test" in accuracy else {}
    return backbone | {"accuracy": counts | accuracy}


def _config_of_format_1(stored: Mapping[str, Any]) -> dict[str, Any]:
    """It stored none. Only the settings that differ from the defaults are named."""
    options, asked, tests = stored["options"], stored["provenance"].get("asked", {}), [stored["id"], *stored["ood"]]
    protocol, trained_on = stored.get("protocol", {"name": "standard", "settings": {}}), stored["train"]["name"]
    preset, reading, threat = options.get("preset", "small"), asked.get("reading", {}), stored["threat"]

    def is_named(name: str) -> bool:
        """A set that a protocol makes is called after the ID set, as cifar10-badnets is."""
        return protocol["name"] == "standard" or not name.startswith(f"{trained_on}-")

    def changed(names: registry.Registry, name: str, plugin: Mapping[str, Any]) -> dict[str, Any]:
        usual = _defaults(names, name, preset, f"protocol:{protocol['name']}")
        return {key: value for key, value in plugin.get("settings", {}).items() if usual.get(key, ...) != value}

    attack = {"eot": options["eot"]} if options["eot"] != DEFAULT_EOT else {}
    for name, described in stored["attacks"].items():
        attack |= changed(registry.ATTACKS, name, described)
    backbone = _backbone(stored, preset)
    tested = stored["id"]["name"] if is_named(stored["id"]["name"]) else trained_on
    samples = asked.get("samples", max(len(test["images"]) for test in tests))
    config = {
        "detector": stored["detector"]["name"],
        "id": tested,
        "id_train": None if tested == trained_on else trained_on,
        "ood": [n for test in stored["ood"] if is_named(n := test["name"]) or n in registry.DATASETS.names()],
        "attack": list(stored["attacks"]) or ["none"],
        "protocol": protocol["name"],
        "outliers": stored["outliers"] and stored["outliers"]["name"],
        "samples": None if samples == PRESETS[preset].samples else samples or "all",
        "image_size": reading.get("side"),
        "norm": threat["norm"],
        "eps": None if threat["eps"] == default_eps(threat["norm"], tuple(stored["id"]["shape"])) else threat["eps"],
        "backbone": backbone.pop("architecture", None),
        "checkpoint": backbone.pop("checkpoint", None),
        "training": backbone.pop("training", None),
        **{key: reading[key] for key in ("test_share", "skip_unreadable") if key in reading},
        **{key: options[key] for key in ("preset", "seed", "audit", "tune", "batch_size") if key in options},
    }
    settings = {
        "detector": changed(registry.DETECTORS, stored["detector"]["name"], stored["detector"]),
        "backbone": backbone,
        "attack": attack,
        "protocol": changed(registry.PROTOCOLS, protocol["name"], protocol),
    }
    return stored_config(RunConfig()) | shareable(config | {"set": with_prefixes(settings)})


def _backbone(stored: Mapping[str, Any], preset: str) -> dict[str, Any]:
    described = stored["backbone"] or stored["provenance"].get("asked", {}).get("recipe") or {}
    usual = asdict(Recipe(**PRESETS[preset].backbone))
    steps = max(stored["train"]["images"] // described.get("batch_size", usual["batch_size"]), 1)
    usual["epochs"] = usual["epochs"] or max(12, math.ceil(400 / steps))
    usual["eps"] = default_eps(described.get("norm", "linf"), tuple(stored["id"]["shape"]))
    changed = {key: described[key] for key in usual if described.get(key, usual[key]) != usual[key]}
    if not (model := described.get("model")):
        return changed
    name, is_as_given = described["architecture"], described["training"] == AS_GIVEN
    recipe: dict[str, Any] = {key: changed[key] for key in ("norm", "eps") if key in changed}
    recipe |= {} if is_as_given else {key: described[key] for key in usual if key != "architecture"}
    # A checkpoint names its own architecture, and timm replaces the last layer of its own weights unasked.
    is_recognised, is_timm = "activation" in model, name.startswith("timm:")
    # Later defaults read a model in other ways.
    recipe |= {"weights": "raw"} if model.get("checkpoint") else {}
    recipe |= {"crop": 1, "interpolation": "bilinear"} if is_timm else {}
    kept = (*_OF_A_MODEL, "checkpoint", *(["new_head"] if model.get("checkpoint") or not is_timm else []))
    return (
        recipe | {key: model[key] for key in kept if model.get(key)} | ({} if is_recognised else {"architecture": name})
    )


def _defaults(names: registry.Registry, name: str, *presets: str) -> dict[str, Any]:
    """Of an installed plugin. A result must not be able to name a file to run."""
    try:
        kind, variable = names.installed(name, Plugin)
    except OodbenchError:
        return {}
    found = {key: each.default for key, each in parameters(kind).items()}
    for preset in presets:
        found |= kind.presets.get(preset, {})
    if variable and (setting := getattr(kind, "named_setting", None)):
        found[setting] = int(variable) if variable.isdecimal() else variable
    return shareable(found)
