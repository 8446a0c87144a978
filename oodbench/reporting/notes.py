"""Short names for entries, and the facts that a reader of their table needs, each said once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from .._util.digests import digest
from ..api.threat import Threat
from ..config.settings import as_text
from ..config.stored import earlier_defaults
from ..results.merging import MergedRun
from ..results.result import Result
from ..results.scores import TestSet
from ..results.table import Entry, recipe_of
from ..results.wording import (
    accuracies,
    backbone_threat,
    counted,
    duration,
    listed,
    own_training,
    partial_copy,
    training_length,
)

_MOST_NAMED, _SHOWN_OF_A_HASH = 6, 6
_TRAININGS = {"fast": "fast adversarial training", "pgd": "PGD training", "standard": "ordinary training"}


def distinctions(results: Sequence[Result], *, hashes: bool) -> list[list[str]]:
    """For each result, a few words that tell it from its namesakes, with `hashes` as the last resort."""
    traits, found = [_traits(result, hashes) for result in results], [list[str]() for _ in results]

    def split(group: Sequence[int], key: str | None) -> None:
        parts: dict[str, list[int]] = defaultdict(list)
        for at in group:
            parts[traits[at].get(key, "") if key else results[at].detector["name"]].append(at)
        for word, part in parts.items():
            for at in part if key and word else ():
                found[at].append(word)
            # A setting that a detector gained after a result was stored says nothing against that result.
            keys = dict.fromkeys(key for at in part for key in traits[at])
            varying = (key for key in keys if len({traits[at][key] for at in part if key in traits[at]}) > 1)
            if first := next(varying, None):
                split(part, first)

    split(range(len(results)), None)
    return [list(dict.fromkeys([*_as_it_was(result), *words])) for result, words in zip(results, found, strict=True)]


def _as_it_was(result: Result) -> list[str]:
    """The first setting that it has at a former default, since its bare name now stands for another method."""
    earlier, given = earlier_defaults(result.detector["name"]), result.config["set"]
    kept = (key for key in earlier if as_text(given.get(key)) == as_text(earlier[key]))
    return [f"{key}={as_text(earlier[key])}" for key in kept][:1]


def network(result: Result) -> str:
    settings = result.detector["settings"]
    own = settings.get("model") or settings.get("network", "none")
    return str(result.backbone["architecture"] if result.backbone else own)


def short_backbone(result: Result) -> str:
    """The network, how it was trained, and for how long the detector trained on."""
    name, backbone, settings = network(result), result.backbone, result.detector["settings"]
    if backbone and backbone["epochs"]:
        threat = backbone_threat(backbone)
        is_usual = backbone["training"] == "standard" or threat == Threat(**result.threat)
        name += f" ({backbone['training']}{'' if is_usual else f', {threat}'})"
    if not (steps := training_length(settings)):
        return name
    return f"{name} + {steps}" if backbone else f"own{'' if name == 'none' else f' {name}'}, {steps}"


def short_outliers(result: Result) -> str:
    """With their number, since a copy of a set may hold only a part of it."""
    return f"{result.outliers['name']} ({result.outliers['images']:,})" if result.outliers else "none"


def about_set_up(results: Mapping[str, Result]) -> Iterator[str]:
    """For a table with no columns for them: who used which backbone and which outliers."""
    for kind, describe in (("Backbone", short_backbone), ("Outliers", short_outliers)):
        users: dict[str, list[str]] = defaultdict(list)
        for name, result in results.items():
            users[describe(result)].append(name)
        usual = max(users, key=lambda value: len(users[value]))
        for value in sorted(users.keys() - {"none"}, key=lambda value: (value == usual, value)):
            is_the_rest = value == usual and len(users[value]) > 3 and "none" not in users
            who = "the others" if is_the_rest else ", ".join(users[value])
            yield f"{kind}{'' if len(users) == 1 else f' of {who}'}: {value}."


def about_backbones(results: Iterable[Result]) -> list[str]:
    """A sentence for each recipe, with the range of its seeds' accuracies."""
    recipes: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.backbone:
            recipes[digest(result.train["name"], recipe_of(result))].append(result)
    return list(map(_about_backbone, recipes.values()))


def about_retraining(results: Iterable[Result]) -> list[str]:
    """A sentence if rows that name one backbone do not stand on the same weights."""
    weights: dict[str, set[str]] = defaultdict(set)
    for result in results:
        if backbone := result.backbone:
            weights[digest(recipe_of(result), backbone.get("seed"))].add(backbone.get("weights", ""))
    sentence = (
        "Some entries name the same backbone but have separate trainings of it, as machines differ in their rounding. "
        "That alone can move a figure as much as another seed does."
    )
    return [sentence] if any(len(each) > 1 for each in weights.values()) else []


def about_data(results: Iterable[Result], sets: Iterable[TestSet]) -> list[str]:
    """Which sets are partial copies, and the sets' own notes, such as on classes that were left out."""
    found = [
        f"Training had a partial copy of {result.train['name']}: {part} images."
        for result in results
        if (part := partial_copy(result.train))
    ]
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for test in sets:
        if test.partial_copy:
            found.append(f"The test images of {test.name} are from a partial copy: {test.partial_copy}.")
        for note in test.notes:
            names[note][test.name] = None
    return [*dict.fromkeys(found), *(f"In {listed(of, _MOST_NAMED)}: {note}" for note, of in names.items())]


def about_training(entry: Entry) -> list[str]:
    result = entry.result
    backbone, detector = result.backbone or {}, result.detector
    found = about_backbones(run.result for run in entry.runs) + backbone.get("warnings", [])
    if (own := own_training(detector, result.train)) != "none":
        found.append(f"The detector's own training: {own}.")
    if outliers := result.outliers:
        found.append(f"It learns from {outliers['images']:,} outliers of {outliers['name']}.")
    return [*found, *backbone.get("notes", ()), *(detector.get("notes") or ())]


def about_images(entries: Sequence[Entry]) -> list[str]:
    sets = [entries[0].runs[0].id, *(entry.runs[0].ood for entry in entries)]
    return [*about_data(entries[0].results, sets), *(sentence for test in sets for sentence in test.overlaps)]


def about_parts(runs: Iterable[MergedRun]) -> list[str]:
    """Why a worst case may lie under that of the attacks in its table."""
    attacks: dict[str, dict[str, None]] = defaultdict(dict)
    for part in (part for run in runs for part in run.parts):
        where = f"the first {len(part.id.images):,} + {len(part.ood.images):,} images against {part.ood.name}"
        attacks[where] |= dict.fromkeys(part.attacks)
    return [f"The worst case also counts {listed(names)} on {where}." for where, names in attacks.items()]


def about_cost(entries: Sequence[Entry]) -> str:
    """Of one entry against each of its OOD sets."""
    runs = entries[0].runs
    fit = fmean(run.result.detector.get("seconds", 0) for run in runs)
    sets = [[run.id for run in runs], *([run.ood for run in entry.runs] for entry in entries)]
    spent = sum(fmean(sum(each.seconds for each in test.scores.values()) for test in seeds) for seeds in sets)
    devices = listed(dict.fromkeys(run.result.provenance.get("device") or "an unknown device" for run in runs))
    each = f" These are means over {len(runs)} seeds." if len(runs) > 1 else ""
    attacks = f" and the attacks {duration(spent)}" if entries[0].attacks else ""
    return f"The fit took {duration(fit)}{attacks}, on {devices}.{each}"


def _about_backbone(results: Sequence[Result]) -> str:
    backbones = [result.backbone or {} for result in results]
    first, model = backbones[0], backbones[0].get("model", {})
    sentence = f"The backbone for {results[0].train['name']} is {first['architecture']}"
    sentence += f" from {origin}" if (origin := model.get("checkpoint") or first.get("file")) else ""
    if first["epochs"]:
        training = _TRAININGS.get(first["training"], f"{first['training']} training")
        sentence += f", after {counted(first['epochs'], 'epoch')} of {training}"
    else:
        sentence += ", with a new last layer" if model.get("new_head") else ", as it was given"
    return f"{sentence}. Its accuracy is {accuracies(backbones)}."


def _traits(result: Result, hashes: bool) -> dict[str, str]:
    """What a name may mention, the most telling first."""
    detector, outliers, budget = result.detector, result.outliers, result.config.get("train_eps")
    recipe, file = recipe_of(result), (result.backbone or {}).get("model", {}).get("checkpoint")
    found = {"the network": network(result), "the file": str(file or recipe["file"] or "")}
    found["the outliers"] = outliers["name"] if outliers else "no outliers"
    found["their number"] = f"{outliers['images']:,} outliers" if outliers else ""
    found["train_eps"] = "" if budget is None else f"train_eps={as_text(budget):.7}"
    found |= {key: f"{key}={as_text(value)}" for key, value in detector["settings"].items()}
    for key in (key for key in recipe if key not in ("model", "weights")):
        found[f"backbone.{key}"] = f"backbone.{key}={as_text(recipe[key])}" if recipe[key] is not None else ""
    if hashes:
        found["the weights"] = detector["weights"][:_SHOWN_OF_A_HASH]
        found["the code"] = f"code {detector['source'][:_SHOWN_OF_A_HASH]}"
    return found
