"""Short names for an entry and for what it was trained with."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ...api.threat import Threat
from ...results.ranks import Entry
from ...results.result import Result

_SHOWN_OF_A_HASH = 6


def entry_names(entries: Sequence[Entry]) -> dict[Entry, str]:
    """Each detector's name, with what tells it from its namesakes unless a column does."""
    namesakes: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        namesakes[entry.result.detector["name"]].append(entry)
    names = {}
    for name, group in namesakes.items():
        traits = {entry: _traits(entry.result) for entry in group}
        # A setting that a detector gained after a result was stored says nothing against that result.
        keys = {key for own in traits.values() for key in own}
        varying = {key for key in keys if len({repr(own[key]) for own in traits.values() if key in own}) > 1}
        varying.add("train_eps")
        twins: dict[tuple[str, ...], list[Entry]] = defaultdict(list)
        for entry, own in traits.items():
            marks = [f"{key}={value}" for key, value in own.items() if key in varying]
            twins[short_backbone(entry.result), short_outliers(entry.result), *marks].append(entry)
        for (_, _, *marks), same in twins.items():
            for entry in same:
                told = [*marks, *_hashes(entry, same)]
                names[entry] = f"{name} ({', '.join(told)})" if told else name
    return names


def network(result: Result) -> str:
    return str(
        result.backbone["architecture"] if result.backbone else result.detector["settings"].get("network", "none")
    )


def short_backbone(result: Result) -> str:
    """The network, how it was trained, and for how many steps the detector trained on."""
    name, backbone, settings = network(result), result.backbone, result.detector["settings"]
    if backbone and backbone["epochs"]:
        threat = Threat(norm=backbone.get("norm", "linf"), eps=backbone.get("eps") or Threat.eps)
        is_usual = backbone["training"] == "standard" or threat == Threat(**result.threat)
        name += f" ({backbone['training']}{'' if is_usual else f', {threat}'})"
    if not isinstance(settings.get("steps"), int) or settings.get("model"):
        return name
    steps = f"{settings['steps']:,} steps"
    return f"{name} + {steps}" if backbone else f"own{'' if name == 'none' else f' {name}'}, {steps}"


def short_outliers(result: Result) -> str:
    """With their number, since a copy of a set may hold only a part of it."""
    return f"{result.outliers['name']} ({result.outliers['images']:,})" if result.outliers else "none"


def _traits(result: Result) -> Mapping[str, object]:
    budget = result.config.get("train_eps")
    is_other = isinstance(budget, float) and budget != result.threat["eps"]
    return {**result.detector["settings"], **({"train_eps": f"{budget:.3g}"} if is_other else {})}


def _hashes(entry: Entry, twins: Sequence[Entry]) -> list[str]:
    own, marks = entry.result.detector, []
    others = [twin.result.detector for twin in twins if twin is not entry]
    for key, word in (("weights", ""), ("source", "code ")):
        if others:
            marks.append(word + own[key][:_SHOWN_OF_A_HASH])
            others = [other for other in others if other[key] == own[key]]
    return marks
