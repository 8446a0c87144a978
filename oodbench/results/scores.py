"""The per-image scores of a test set, and the row of figures that each attack's scores give."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..config.benchmarks import RANKED_ATTACK
from .flags import OF_THE_DETECTOR, VOIDING
from .metrics import Sides, half_attacked, is_inverted, metrics, tied_share

Row = dict[str, Any]

_TIED_ABOVE = 0.1
#: A share of the images moves an AUROC by that share at most, and this is the last digit that a table shows.
_SHARED_FROM = 0.001


@dataclass(frozen=True, kw_only=True)
class Scores:
    """One test set's scores, clean or under one attack, and their cost summed over its images."""

    scores: list[float]
    #: For a random detector, means of other draws. The worst attack is picked by these, so luck does not count.
    selection: list[float] | None = None
    gradients: int = 0
    queries: int = 0
    seconds: float = 0.0
    flags: list[str] = field(default_factory=list)
    tunings: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class TestSet:
    name: str
    #: The hash of each image, in the order of the scores.
    images: list[str]
    shape: list[int]
    #: Images in the copy that was sampled, and in the published split if that is known.
    available: int
    whole: int | None
    flags: list[str]
    #: By attack, `clean` first.
    scores: dict[str, Scores]
    #: Sentences on how the set was made.
    notes: list[str] = field(default_factory=list)
    #: How many images of the whole copy are also `training` or `ID test` images, and could be tested all the same.
    shared: dict[str, int] = field(default_factory=dict)
    #: And how many were left out for that.
    left_out: dict[str, int] = field(default_factory=dict)
    #: The bound that the detector proves for each score: the upper one of an ID image, the lower one of an OOD image.
    certified: list[float] | None = None

    def __post_init__(self) -> None:
        columns = [column for each in self.scores.values() for column in (each.scores, each.selection or each.scores)]
        columns += [] if self.certified is None else [self.certified]
        if "clean" not in self.scores or len(self.images) < 2:
            raise ValueError(f"{self.name} has no clean scores")
        if any(np.shape(column) != (len(self.images),) or not np.isfinite(column).all() for column in columns):
            raise ValueError(f"{self.name} does not have one finite score an image")

    @property
    def partial_copy(self) -> str | None:
        """As in `500 of 10,000`, if the split was not all there."""
        return f"{self.available:,} of {self.whole:,}" if self.available < (self.whole or 0) else None

    @property
    def label(self) -> str:
        return f"{self.name} (a partial copy: {self.partial_copy} images)" if self.partial_copy else self.name

    @property
    def remarks(self) -> list[str]:
        return [f"{self.name}: {note}" for note in self.notes] + self.overlaps

    @property
    def overlaps(self) -> list[str]:
        return [
            f"{self.name} shares {count:,} of its images ({self.available:,} in all) with the {kind} images."
            for kind, count in self.shared.items()
        ] + [
            f"Left out of {self.name} for also being {kind} images: {count:,} of its images."
            for kind, count in self.left_out.items()
        ]

    def under(self, attacks: Iterable[str]) -> "TestSet":
        """Without the scores of any other attack."""
        return replace(self, scores={name: self.scores[name] for name in ("clean", *attacks)})

    def worst_attacks(self, sign: int) -> list[str]:
        """For each image, the attack that moved its score furthest: up if `sign` is 1, down if it is -1."""
        names = list(self.scores)
        return [names[winner] for winner in _winners(self.scores, sign)]

    def worst(self, sign: int) -> NDArray[np.float64]:
        return worst_scores(self.scores, sign)


def worst_scores(by_attack: Mapping[str, Scores], sign: int) -> NDArray[np.float64]:
    winners = _winners(by_attack, sign)
    return np.array([each.scores for each in by_attack.values()])[winners, range(len(winners))]


def _winners(by_attack: Mapping[str, Scores], sign: int) -> NDArray[np.intp]:
    return np.argmax(sign * np.array([each.selection or each.scores for each in by_attack.values()]), axis=0)


def sides(id_set: TestSet, ood_set: TestSet, attack: str) -> Sides:
    """The scores behind a row: `clean`, an attack's name, `certified` or `worst`."""
    if attack == "worst":
        return id_set.worst(1), ood_set.worst(-1)
    if attack == "certified" and attack not in id_set.scores:
        return np.array(id_set.certified), np.array(ood_set.certified)
    return np.array(id_set.scores[attack].scores), np.array(ood_set.scores[attack].scores)


def repeated(attack: str) -> str:
    """The attack that a row such as `standard (run 2)` repeats. Any other name stands for itself."""
    return attack.partition(" (run ")[0]


def comparison_rows(detector: str, id_set: TestSet, ood_set: TestSet) -> list[Row]:
    """`clean`, each attack, `certified` if the detector proves bounds, and `worst`."""
    clean = sides(id_set, ood_set, "clean")
    count, of_clean = len(id_set.images) + len(ood_set.images), metrics(*clean)
    common = {*id_set.flags, *ood_set.flags}
    common |= OF_THE_DETECTOR & {
        flag for test in (id_set, ood_set) for each in test.scores.values() for flag in each.flags
    }
    if _shared_share(id_set, ood_set) >= _SHARED_FROM:
        common.add("shared-images")
    if of_clean["auroc_ci"][0] <= 0.5:
        common.add("inverted" if is_inverted(of_clean) else "uninformative")
    # Copies of one image rightly tie.
    _, distinct = np.unique(id_set.images + ood_set.images, return_index=True)
    known = {_key(*clean): of_clean, _key(*half_attacked(clean, clean)): of_clean}

    def figures(*scores: ArrayLike) -> Row:
        """Each is computed once, since the worst case often has one attack's scores."""
        if (key := _key(*scores)) not in known:
            known[key] = metrics(*scores)
        return known[key] | {"auroc_ci": list(known[key]["auroc_ci"])}

    def row(attack: str, spent: Sequence[Scores], flags: set[str]) -> Row:
        inside, outside = scores = sides(id_set, ood_set, attack)
        # Bounds that say nothing are all equal, which is no fault of the score.
        is_tied = bool(spent) and tied_share(np.concatenate([inside, outside])[distinct]) > _TIED_ABOVE
        tied = {"tied-scores"} if is_tied else set()
        return {
            "detector": detector,
            "id": id_set.name,
            "ood": ood_set.name,
            "attack": attack,
            **figures(inside, outside),
            "n_id": len(id_set.images),
            "n_ood": len(ood_set.images),
            "gradients_per_image": sum(each.gradients for each in spent) / count,
            "queries_per_image": sum(each.queries for each in spent) / count,
            "flags": sorted(common | flags | tied),
            "shared_images": sum([*id_set.shared.values(), *ood_set.shared.values()]),
            "id_only": figures(inside, clean[1]),
            "ood_only": figures(clean[0], outside),
            "half_attacked": figures(*half_attacked(clean, scores)),
        }

    pairs = {name: (id_set.scores[name], ood_set.scores[name]) for name in id_set.scores}
    rows = [row(name, (a, b), {*a.flags, *b.flags}) for name, (a, b) in pairs.items()]
    # The worst case has converged if any one attack has; ties anywhere are a property of the detector.
    worst_flags = set.intersection(*(set(each["flags"]) for each in rows[1:] or rows)) | set(rows[0]["flags"])
    # But no other attack's convergence can vouch for the one that ranks rest on.
    if ranked := [set(each["flags"]) for each in rows if repeated(each["attack"]) == RANKED_ATTACK]:
        worst_flags |= VOIDING.intersection(*ranked)
    certified = [row("certified", (), set())] if id_set.certified and ood_set.certified else []
    return [*rows, *certified, row("worst", [each for pair in pairs.values() for each in pair], worst_flags)]


def flat_row(row: Mapping[str, Any]) -> Row:
    """With plain columns: an interval is two, and `half_attacked`, `id_only` and `ood_only` are AUROCs."""
    found: Row = {}
    for key, value in row.items():
        if key == "auroc_ci":
            found["auroc_low"], found["auroc_high"] = value
        elif isinstance(value, Mapping):
            found[key] = value["auroc"]
            found[f"{key}_low"], found[f"{key}_high"] = value["auroc_ci"]
        else:
            found[key] = " ".join(value) if key == "flags" else value
    return found


def _key(*scores: ArrayLike) -> tuple[bytes, ...]:
    return tuple(np.asarray(side, dtype=float).tobytes() for side in scores)


def _shared_share(id_set: TestSet, ood_set: TestSet) -> float:
    """Of the tested images. The counts are of the whole copies, from which those are drawn at random."""
    expected = sum(count / max(test.available, 1) for test in (id_set, ood_set) for count in test.shared.values())
    in_both = len({*id_set.images} & {*ood_set.images}) if "ID test" in ood_set.shared else 0
    return max(expected, in_both / len(ood_set.images))
