"""Which stored results are what a cell asks for. Configs are compared; no data is read and no file is run to tell."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .._util import registry
from .._util.errors import OodbenchError
from .._util.plugin_source import is_built_in
from ..api.plugin import settings_of
from ..api.threat import default_eps
from ..config.run_config import RunConfig
from ..config.stored import shareable
from ..config.suites import Cell
from ..data.images import ImageSet
from ..data.own import OwnData
from ..fitting.backbones import BackboneChoice
from ..fitting.setup import RunSetup
from ..results.result import Result, TestSet

#: Options that are equal only if they are written alike. The others have defaults that can be spelled out.
_AS_WRITTEN = (
    "benchmark",
    "id",
    "id_train",
    "preset",
    "seed",
    "norm",
    "test_share",
    "image_size",
    "skip_unreadable",
    "load",
)
_OF_THE_FIT = ("load", "image_size", "backbone", "checkpoint", "training")


@dataclass(frozen=True)
class Match:
    """A cell and a result that meets it. The result may hold more attacks and OOD sets than these, the cell's."""

    cell: Cell
    result: Result
    attacks: list[str]
    ood: list[TestSet]

    @property
    def asked(self) -> Result:
        """The result with nothing but what the cell asks for."""
        return self.result.changed(ood=self.ood).under(self.attacks)


def matches(cells: Iterable[Cell], results: Sequence[Result]) -> list[list[Match]]:
    """The newest result of each cell that has any, grouped over seeds."""
    # Neither folder is read, and what is found must not depend on the user's.
    found, places = [], dict.fromkeys(("data_dir", "cache_dir"), tempfile.gettempdir())
    for cell in cells:
        names = registry.display_name(str(cell.config.detector)), cell.config.id, cell.config.seed
        if near := [
            each for each in results if (each.detector["name"], each.config["id"], each.config["seed"]) == names
        ]:
            with suppress(OodbenchError):
                found.append(next(meeting(cell, RunSetup(cell.config.changed(**places)), near), None))
    return over_seeds(filter(None, found))


def over_seeds(found: Iterable[Match]) -> list[list[Match]]:
    groups: dict[str, list[Match]] = {}
    for match in found:
        groups.setdefault(match.cell.key(apart_from=["seed"]), []).append(match)
    return list(groups.values())


def meeting(cell: Cell, setup: RunSetup, results: Sequence[Result]) -> Iterator[Match]:
    """The results that meet the cell, newest first. Whether the code has changed since is not asked."""
    ours = {key: shareable(getattr(setup.config, key)) for key in _AS_WRITTEN}
    configs = ((each, each.config if ours["load"] else _as_fitted(each, results)) for each in results)
    # The cheap checks come first, since every run rebuilds the reproduction page.
    near = [(each, config) for each, config in configs if ours.items() <= config.items() and _is_same_run(setup, each)]
    for result, config in sorted(near, key=lambda pair: pair[0].provenance["started"], reverse=True):
        try:
            theirs = RunConfig.of(config)
            ood = _ood_sets(setup, theirs, result)
            is_met = ood and _backbone(theirs, result) == _backbone(setup.config, result)
        except OodbenchError:
            # Its config has an option or a value that this version does not know.
            continue
        if is_met:
            yield Match(cell, result, [attack.name for attack in setup.attacks], ood)


def has_current_versions(result: Result, setup: RunSetup) -> bool:
    """Whether a result that meets the config is what a run would give now. Only an all built-in one can show that."""
    config, theirs = setup.config, result.config
    # An object, a file or a path may have changed since, under the same name.
    names = [config.detector, config.protocol, *config.attack]
    sets = [setup.id_data, setup.id_data.training, *setup.ood_data, result.outliers and setup.outlier_data]
    sources = [data.source for data in sets if data]
    plugins = [(setup.detector.kind, result.detector), (type(setup.protocol), result.protocol)]
    plugins += [(attack.kind, result.attacks[attack.name]) for attack in setup.attacks]
    values = [*setup.detector.settings.values(), *(v for each in setup.attacks for v in each.settings.values())]
    return (
        all(isinstance(name, str) for name in names)
        and not any(str(name).startswith("<") for name in (theirs["detector"], theirs["protocol"], *theirs["attack"]))
        and all(name in registry.DATASETS.names() for name in (*(theirs["ood"] or ()), theirs["outliers"]) if name)
        and all(is_built_in(type(each).__module__) and not isinstance(each, OwnData) for each in sources)
        and all(is_built_in(kind.__module__) and kind.version == stored.get("version", 1) for kind, stored in plugins)
        and not (config.load or setup.backbone.is_supplied)
        and not (config.checkpoint and result.backbone and result.backbone["weights"] != setup.backbone.saved_weights())
        and not any(isinstance(value, str) and os.path.exists(value) for value in values)  # noqa: PTH110
    )


def _as_fitted(result: Result, others: Sequence[Result]) -> dict[str, Any]:
    """Its config. A run on a saved detector takes the options of the run that fitted those weights, if any."""
    own = result.config
    if not own["load"]:
        return own
    for fit in (each.config for each in others if each.detector["weights"] == result.detector["weights"]):
        if not fit["load"] and fit["benchmark"] == own["benchmark"]:
            return own | {key: fit[key] for key in _OF_THE_FIT} | {"set": fit["set"] | own["set"]}
    return own


def _training_eps(result: Result) -> float:
    if (eps := result.config.get("train_eps")) is None:
        return result.threat["eps"]
    return default_eps(result.threat["norm"], tuple(result.id.shape)) if eps == "default" else eps


def _is_same_run(setup: RunSetup, result: Result) -> bool:
    ours, shape = setup.config, tuple(result.id.shape)

    left_to_the_fit = [key for key, value in setup.detector.settings.items() if value is None]

    def agree(owner: str, settings: Mapping[str, Any], stored: Mapping[str, Any] | None) -> bool:
        return stored is not None and _agree(settings, stored.get("settings", {}), ours.settings(owner))

    return (
        setup.protocol_name == result.protocol["name"]
        and asdict(setup.threat(shape)) == result.threat
        and setup.training_threat(shape).eps == _training_eps(result)
        and ours.audit <= result.options["audit"]
        and all(agree("attack", each.settings, result.attacks.get(each.name)) for each in setup.attacks)
        and setup.detector.name == result.detector["name"]
        and agree("detector", setup.detector.settings, result.detector)
        and all(key not in result.config["set"] or result.config["set"][key] is None for key in left_to_the_fit)
        and agree("protocol", settings_of(setup.protocol), result.protocol)
        and ours.eot == result.options["eot"]
        and (result.outliers is None or result.outliers["name"] == (setup.outlier_data and setup.outlier_data.name))
    )


def _agree(ours: Mapping[str, Any], theirs: Mapping[str, Any], named: Mapping[str, Any]) -> bool:
    """Settings with their defaults filled in. One that the plugin has gained since counts only if the cell names it."""
    # One left as None is the fit's to choose, so the configs are compared for it instead.
    compared = [key for key in ours if key in named or (key in theirs and ours[key] is not None)]
    return all(shareable(ours[key]) == theirs.get(key, ...) for key in compared)


def _backbone(config: RunConfig, result: Result) -> Any:
    if config.checkpoint:
        return shareable([Path(config.checkpoint).name, config.backbone, config.training, config.settings("backbone")])
    choice = BackboneChoice(config)
    recipe = choice.recipe.for_data(ImageSet.blank(result.train["images"], result.id.shape))
    return recipe, choice.settings, choice.is_supplied and shareable(choice.network)


def _ood_sets(setup: RunSetup, theirs: RunConfig, result: Result) -> list[TestSet]:
    """The result's OOD sets that the cell asks for; none if one is missing, or has another number of images."""
    if setup.protocol_name == "standard":
        stored = {test.name: test for test in result.ood}
        names = dict.fromkeys([data.name for data in setup.ood_data] or setup.default_ood)
        sets = [stored[name] for name in names] if names.keys() <= stored.keys() else []
    else:
        # Such a protocol makes and names its own sets.
        asked = [shareable(config.ood or setup.default_ood) for config in (setup.config, theirs)]
        sets = result.ood if asked[0] == asked[1] else []
    counts = {config.sample_count or math.inf for config in (setup.config, theirs)}
    are_whole = all(len(test.images) < min(counts) for test in (result.id, *sets))
    return sets if len(counts) == 1 or are_whole else []
