"""Facts about several results as sentences, each said once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..._util.digests import digest
from ...api.threat import Threat
from ...results.ranks import recipe_of
from ...results.result import Result
from ...results.scores import TestSet
from ...results.wording import counted, percent

_MOST_NAMED = 6
_TRAININGS = {"fast": "fast adversarial training", "pgd": "PGD training", "standard": "ordinary training"}


def listed(words: Iterable[object]) -> str:
    """As in `a, b and c`."""
    found = [str(word) for word in words]
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED - 1 :] = [f"{len(found) - _MOST_NAMED + 1} others"]
    return " and ".join(filter(None, [", ".join(found[:-1]), found[-1]]))


def about_backbones(results: Sequence[Result]) -> list[str]:
    """A sentence for each recipe, with the range of its seeds' accuracies."""
    recipes: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        if result.backbone:
            recipes[digest(result.train["name"], recipe_of(result))].append(result)
    return list(map(_about_backbone, recipes.values()))


def about_retraining(results: Iterable[Result]) -> list[str]:
    """A warning if rows that name one backbone do not stand on the same weights."""
    weights: dict[str, set[str]] = defaultdict(set)
    for result in results:
        if backbone := result.backbone:
            weights[digest(recipe_of(result), backbone.get("seed"))].add(backbone.get("weights", ""))
    sentence = (
        "Some entries name the same backbone but have separate trainings of it, as machines differ in their rounding. "
        "That alone can move a figure as much as another seed does."
    )
    return [sentence] if any(len(each) > 1 for each in weights.values()) else []


def about_partial_copies(results: Iterable[Result], sets: Iterable[TestSet]) -> list[str]:
    found = []
    for train in (result.train for result in results):
        if (available := train.get("available") or train["images"] + train["held_out"]) < (train["whole"] or 0):
            found.append(f"Training had a partial copy of {train['name']}: {available:,} of {train['whole']:,} images.")
    copies: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
    for test in sets:
        if test.available < (test.whole or 0):
            copies[test.available, test.whole or 0][test.name] = None
    for (available, whole), names in copies.items():
        found.append(f"The test images of {listed(names)} are from a partial copy: {available:,} of {whole:,} images.")
    return list(dict.fromkeys(found))


def about_sets(sets: Iterable[TestSet]) -> list[str]:
    """The sets' own notes."""
    names: dict[str, dict[str, None]] = defaultdict(dict)
    for test in sets:
        for note in test.notes:
            names[note][test.name] = None
    return [f"In {listed(of)}: {note}" for note, of in names.items()]


def training_and_accuracy(results: Sequence[Result]) -> str:
    """Of the trained backbones of one recipe, as a phrase."""
    return _training(results) + (f" (accuracy {accuracy})" if (accuracy := _accuracy(results)) else "")


def _about_backbone(results: Sequence[Result]) -> str:
    first = results[0].backbone or {}
    model = first.get("model", {})
    sentence = f"The backbone for {results[0].train['name']} is {first['architecture']}"
    sentence += f" from {origin}" if (origin := model.get("checkpoint") or first.get("file")) else ""
    if first["epochs"]:
        sentence += f", after {_training(results)}"
    else:
        sentence += ", with a new last layer" if model.get("new_head") else ", as it was given"
    return sentence + (f". Its accuracy is {accuracy}." if (accuracy := _accuracy(results)) else ".")


def _training(results: Sequence[Result]) -> str:
    first = results[0].backbone or {}
    training = _TRAININGS.get(first["training"], f"{first['training']} training")
    return f"{counted(first['epochs'], 'epoch')} of {training}"


def _accuracy(results: Sequence[Result]) -> str:
    backbones = [result.backbone or {} for result in results]

    def span(kind: str) -> str:
        found = [
            each["accuracy"][kind] for each in backbones if each["accuracy"] and each["accuracy"][kind] is not None
        ]
        return " to ".join(dict.fromkeys(f"{percent(end(found))}%" for end in (min, max))) if found else ""

    threat = Threat(norm=backbones[0].get("norm", "linf"), eps=backbones[0].get("eps") or Threat.eps)
    robust = f", and {span('robust')} under PGD-10 at {threat}" if span("robust") else ""
    return f"{span('clean')} on clean images{robust}" if span("clean") else ""
