"""The results of one fitted detector on the same images, merged so that every attack on it counts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .._util.digests import digest
from ..api.threat import Threat
from .metrics import Sides, half_attacked, placements
from .result import Result
from .scores import Row, Scores, TestSet, comparison_rows, sides

#: An ID set and an OOD set.
_Sets = tuple[TestSet, TestSet]

_SAME_SCORES = 1e-3


@dataclass(frozen=True, kw_only=True, eq=False)
class MergedRun:
    """One fitted detector against one OOD set, with the attacks of all its results."""

    #: Oldest first.
    results: list[Result]
    id: TestSet
    ood: TestSet
    #: Runs on its first images alone. Their attacks count in the worst case, and have no rows.
    parts: Sequence["MergedRun"] = ()
    #: The scores of the worst case, if they are not those of the rows: with the parts' attacks or, for a random
    #: detector, without later attacks that raised it by chance.
    lowest: _Sets | None = None

    @property
    def result(self) -> Result:
        return self.results[0]

    @property
    def seed(self) -> int:
        return self.result.options["seed"]

    @property
    def threat(self) -> Threat:
        return Threat(**self.result.threat)

    @cached_property
    def task(self) -> str:
        """Equal for runs with the same sets, test images and threat."""
        return digest(
            f"{self.id.name} against {self.ood.name}",
            self.result.threat,
            self.id.images,
            self.ood.images,
            self.ood.shape,
        )

    @property
    def sources(self) -> list[Result]:
        """Every result that its worst case rests on."""
        return [*self.results, *(part.result for part in self.parts)]

    @property
    def attacks(self) -> list[str]:
        return list(self.id.scores)[1:]

    @property
    def is_attacked(self) -> bool:
        return bool(self.attacks)

    @cached_property
    def rows(self) -> list[Row]:
        *rows, worst = comparison_rows(name := self.result.detector["name"], self.id, self.ood)
        if self.lowest:
            of_all = {key: worst[key] for key in ("flags", "gradients_per_image", "queries_per_image")}
            worst = comparison_rows(name, *self.lowest)[-1] | of_all
        return [row | {"seed": self.seed, **self.result.threat} for row in (*rows, worst)]

    @property
    def clean(self) -> Row:
        return self.rows[0]

    @property
    def worst(self) -> Row:
        return self.rows[-1]

    @cached_property
    def _worst_scores(self) -> Sides:
        return sides(*(self.lowest or (self.id, self.ood)), "worst")

    def scores(self, attack: str, *, half: bool = False) -> Sides:
        found = self._worst_scores if attack == "worst" else sides(self.id, self.ood, attack)
        return half_attacked(self.scores("clean"), found) if half else found


def single_runs(results: Iterable[Result]) -> list[MergedRun]:
    """One for each result and OOD set, with nothing merged."""
    return [MergedRun(results=[result], id=result.id, ood=ood) for result in results for ood in result.ood]


def merged_runs(result: Result, others: Sequence[Result] = ()) -> list[MergedRun]:
    """One for each OOD set of the result. The attacks of any other result with the same weights join it."""
    found = {run.ood.name: run for run in merged([result], others)}
    return [found[test.name] for test in result.ood]


def merged(results: Sequence[Result], others: Sequence[Result] = ()) -> list[MergedRun]:
    """One for each fitted detector and task, oldest first. `others` only lend their attacks."""
    tasks: dict[str, list[list[MergedRun]]] = defaultdict(list)
    # Oldest first, so that a later result only ever adds to a run.
    every = single_runs(sorted([*results, *others], key=lambda each: each.provenance["started"]))
    for run in every:
        if same := next((runs for runs in tasks[run.task] if is_same_fit(runs[0].result, run.result)), None):
            same.append(run)
        else:
            tasks[run.task].append([run])
    listed, fits = set(map(id, results)), (runs for task in tasks.values() for runs in task)
    found = (_with_parts(_merged(runs), every) for runs in fits if any(id(run.result) in listed for run in runs))
    return sorted(found, key=lambda run: run.result.provenance["started"])


def is_same_fit(first: Result, second: Result) -> bool:
    """For results whose ID images start alike. An edit of the code makes a new fit only if it changes the scores."""
    if any(first.detector[key] != second.detector[key] for key in ("name", "settings", "weights")):
        return False
    # The worst of two seeds' draws would be lower than either by luck alone.
    if first.detector["random"] and first.options["seed"] != second.options["seed"]:
        return False
    count = min(len(first.id.images), len(second.id.images))
    a, b = (np.array(result.id.scores["clean"].scores[:count]) for result in (first, second))
    return first.detector["source"] == second.detector["source"] or abs(a - b).max() <= _SAME_SCORES * a.std()


def with_smaller_budgets(runs: Iterable[MergedRun]) -> list[MergedRun]:
    """An image that was found within a smaller budget lies within every larger one, so it counts there too."""
    found: list[MergedRun] = []
    for run in sorted(runs, key=lambda run: run.threat.eps):
        alike = (each for each in reversed(found) if (each.seed, each.ood.name) == (run.seed, run.ood.name))
        if smaller := next((each for each in alike if is_same_fit(each.result, run.result)), None):
            inside, outside = _with_smaller_budget((smaller.id, smaller.ood), (run.id, run.ood))
            run = replace(run, id=inside, ood=outside, parts=(), lowest=None)
        found.append(run)
    return found


def _merged(runs: Sequence[MergedRun]) -> MergedRun:
    if len(runs) == 1:
        return runs[0]
    # A random detector's worst attack is picked on other draws, so by chance a further one could raise the figure.
    sets, earlier = _joined(runs), (_joined(runs[:count]) for count in range(1, len(runs)))
    lowest = min([sets, *earlier], key=lambda each: _aurocs(each, "worst")[1])
    results = [run.result for run in runs]
    return MergedRun(results=results, id=sets[0], ood=sets[1], lowest=None if lowest is sets else lowest)


def _with_parts(run: MergedRun, others: Iterable[MergedRun]) -> MergedRun:
    """A slow attack often takes only the first images. What it finds there lowers the figure of them all."""
    for number, part in enumerate(each for each in others if _is_part(each, run)):
        sets = run.lowest or (run.id, run.ood)
        lowered = _with_part(sets[0], part.id, number), _with_part(sets[1], part.ood, number)
        # By chance, a random detector's further draws could raise it.
        if (_aurocs(lowered, "worst") <= _aurocs(sets, "worst")).all():
            run = replace(run, lowest=lowered, parts=[*run.parts, part])
    return run


def _is_part(part: MergedRun, run: MergedRun) -> bool:
    pairs = (part.id, run.id), (part.ood, run.ood)
    return (
        part.task != run.task
        and all(some.name == whole.name and some.images == whole.images[: len(some.images)] for some, whole in pairs)
        and part.result.threat == run.result.threat
        and part.is_attacked
        and run.is_attacked
        and is_same_fit(part.result, run.result)
    )


def _with_part(whole: TestSet, part: TestSet, number: int) -> TestSet:
    """With the part's attacks, under which the other images keep their clean scores."""
    clean, rest = whole.scores["clean"], slice(len(part.images), None)

    def padded(own: Scores) -> Scores:
        selection = own.selection + clean.selection[rest] if own.selection and clean.selection else None
        return Scores(scores=own.scores + clean.scores[rest], selection=selection)

    further = {f"{name} (part {number})": padded(each) for name, each in part.scores.items() if name != "clean"}
    return replace(whole, scores=whole.scores | further)


def _joined(runs: Sequence[MergedRun]) -> _Sets:
    """With the attacks of all the runs. One that was repeated with other scores gets a number."""
    # The clean scores should agree. If they do not, a further file must not be able to raise the figure.
    plainest = min(runs, key=lambda run: _aurocs((run.id, run.ood), "clean")[0])
    inside, outside = ({"clean": test.scores["clean"]} for test in (plainest.id, plainest.ood))
    for run in runs:
        for attack in run.attacks:
            pair, name, repeat = (run.id.scores[attack].scores, run.ood.scores[attack].scores), attack, 1
            while name in inside and (inside[name].scores, outside[name].scores) != pair:
                repeat += 1
                name = f"{attack} (run {repeat})"
            inside[name], outside[name] = run.id.scores[attack], run.ood.scores[attack]
    flags = sorted({flag for run in runs for flag in (*run.id.flags, *run.ood.flags)})
    bounds = next(((run.id.certified, run.ood.certified) for run in runs if run.ood.certified), (None, None))
    return (
        replace(runs[0].id, scores=inside, flags=flags, certified=bounds[0]),
        replace(runs[0].ood, scores=outside, certified=bounds[1]),
    )


def _with_smaller_budget(smaller: _Sets, larger: _Sets) -> _Sets:
    inside, outside = _worse_by_image(smaller[0], larger[0], 1), _worse_by_image(smaller[1], larger[1], -1)
    # A random detector's images are picked by other draws than those reported, so noise can still lift a figure.
    # The smaller budget's images then stand as they are.
    for attack in (*list(smaller[0].scores)[1:], "worst"):
        if (_aurocs((inside, outside), attack) > _aurocs(smaller, attack)).any():
            inside, outside = _restored(smaller[0], inside, attack), _restored(smaller[1], outside, attack)
    return inside, outside


def _worse_by_image(smaller: TestSet, larger: TestSet, sign: int) -> TestSet:
    def of_attack(old: Scores, new: Scores) -> Scores:
        judged = [np.array(each.selection or each.scores) for each in (old, new)]
        is_old = sign * judged[0] > sign * judged[1]
        selection = np.where(is_old, *judged).tolist() if new.selection else None
        return replace(new, scores=np.where(is_old, old.scores, new.scores).tolist(), selection=selection)

    scores = {name: of_attack(smaller.scores.get(name, new), new) for name, new in larger.scores.items()}
    return replace(larger, scores=smaller.scores | scores | {"clean": smaller.scores["clean"]})


def _restored(old: TestSet, new: TestSet, attack: str) -> TestSet:
    kept = {
        name: replace(new.scores[name], scores=each.scores, selection=each.selection)
        for name, each in old.scores.items()
        if attack in (name, "worst")
    }
    return replace(new, scores=new.scores | kept)


def _aurocs(sets: _Sets, attack: str) -> np.ndarray:
    """Under the attack, and half attacked."""
    attacked = sides(*sets, attack)
    both = attacked, half_attacked(sides(*sets, "clean"), attacked)
    return np.round([placements(each)[0].mean() for each in both], 12)
