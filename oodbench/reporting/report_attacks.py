"""The part of a report that needs the detector itself: a result's fit, attacked anew on a few of its images."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

import torch
from matplotlib.figure import Figure
from torch import Tensor

from .._util.cache import Cache
from .._util.devices import Batcher
from .._util.errors import OodbenchError
from .._util.randomness import Streams
from ..api.attack import Attack
from ..api.detector import Detector
from ..api.objective import Objective, Target
from ..api.plugin import settings_of
from ..api.task import Task
from ..api.threat import Threat
from ..attacking.ascent import Best, Move, annealed_steps, ascend, fixed_steps
from ..config.benchmarks import RANKED_ATTACK
from ..evaluation.replay import fit_config, load_again
from ..evaluation.runner import AttackRunner, ScoredSet
from ..evaluation.workers import Workers
from ..fitting.setup import RunSetup
from ..results.metrics import metrics
from ..results.result import Result, Scores
from . import plots

Kind = TypeVar("Kind", bound=Detector)
#: ID images and OOD images, each (N, C, H, W) on the task's device.
Pair = tuple[Tensor, Tensor]

_BUDGETS = (0.25, 0.5, 1, 2)
_PGD_STEPS = (1, 2, 5, 10, 20, 50, 100)
_BATCH = 32
_OF_FIGURES = "report_figures must return a dict from titles to matplotlib figures, or to (figure, caption)"
_NOT_CACHED = "The fitted detector is not in the cache. Give --refit to fit it again."


@dataclass(frozen=True, kw_only=True)
class Exhibit:
    """What a detector is given to draw its own figures from."""

    task: Task
    threat: Threat
    #: Some of the test images, of the ID set and the first OOD set.
    clean: Pair
    #: The same under `standard`.
    attacked: Pair
    #: The report's own, which colour-blind readers can tell apart.
    colours: ClassVar[Mapping[str, str]] = {
        "blue": plots.BLUE,
        "orange": plots.ORANGE,
        "green": plots.GREEN,
        "purple": plots.PURPLE,
        "grey": plots.GREY,
    }
    canvas = staticmethod(plots.canvas)
    legend = staticmethod(plots.legend)
    literal = staticmethod(plots.literal)

    def variant(self, detector: Kind, **changes: Any) -> Kind:
        """A new detector with these settings changed. It is built as a run's is, and not yet fitted."""
        variant = type(detector)(**settings_of(detector) | changes)
        with self.task.seeded("build"):
            variant.build(self.task)
        return variant.to(self.task.device)

    def attack(self, detector: Detector, steps: int = 20) -> Pair:
        """The clean images under annealed PGD on any detector, such as a variant of your own."""
        target, threat = Target(detector=detector, batcher=Batcher(_BATCH)), self.threat

        def perturbed(x: Tensor, sign: int) -> Tensor:
            objective = Objective(target, sign=sign, random=Streams(range(len(x)), x.device))
            return _pgd(objective, x, threat, steps, annealed_steps(threat, steps))

        return perturbed(self.clean[0], 1).detach(), perturbed(self.clean[1], -1).detach()

    @torch.no_grad()
    def auroc(self, detector: Detector, images: Pair) -> float:
        scores = [Batcher(_BATCH).map(lambda batch: (detector.score(batch),), x)[0].cpu().numpy() for x in images]
        return metrics(*scores)["auroc"]


class PlainPGD(Attack):
    """As most papers run it: one start, and equal steps that add up to 2.5 times the budget."""

    def __init__(self, *, steps: int) -> None:
        self.steps = self.cost = steps

    def perturb(self, objective: Objective, x: Tensor, threat: Threat) -> Tensor:
        return _pgd(objective, x, threat, self.steps, fixed_steps(threat, 2.5 * threat.eps / self.steps))


class Rerun:
    """Its lists follow the result's sets, the ID set first. It uses the cache as a run does."""

    def __init__(
        self, result: Result, own: Mapping[str, Any], *, samples: int, refit: bool, device: torch.device
    ) -> None:
        self._result, self._workers = result, Workers(device)
        self._setup = RunSetup(fit_config(result, own))
        # Before any data is read, since that may start a download.
        if not (refit or _holds_fit(self._setup.cache, result.detector["weights"])):
            raise OodbenchError(_NOT_CACHED)
        self._fit, sides = load_again(result, self._setup, device)
        self._threat, tests = Threat(**result.threat), (result.id, *result.ood)
        # An edit of the detector's file, as of its report_figures, needs no --refit unless the detector trains.
        is_quick = not self._fit.rehearsal.trainings and all(each.key in each.cache for each in self._fit.stores)
        if not (refit or is_quick or self._fit.is_cached()):
            raise OodbenchError(_NOT_CACHED)
        self._fitted = self._fit.run(_BATCH)
        #: False if the fit gave other weights than the result's, as it may on another machine.
        self.is_same = self._fitted.record["detector"]["weights"] == result.detector["weights"]
        if not (self.is_same or refit):
            raise OodbenchError("The detector in the cache has other weights. Give --refit to use it all the same.")
        self._runner = AttackRunner(
            self._setup, lambda: self._fit, self._fitted, self._workers, self._fit.store.validation
        )
        self._sides = [
            ScoredSet(side.images.subset(slice(samples)), side.sign, frozenset(test.flags))
            for side, test in zip(sides, tests, strict=True)
        ]
        self._runner.score_clean(self._sides)
        self._attacked: dict[tuple[str | Attack, float], list[ScoredSet]] = {}

    @property
    def clean(self) -> list[Scores]:
        return [side.scores["clean"] for side in self._sides]

    def budgets(self) -> dict[float, list[Scores]]:
        """The scores under `standard`, by budget."""
        return {eps: self._scores(RANKED_ATTACK, eps) for eps in (share * self._threat.eps for share in _BUDGETS)}

    def steps(self) -> dict[int, list[Scores]]:
        """The scores under PGD, by its steps."""
        return {steps: self._scores(PlainPGD(steps=steps), self._threat.eps) for steps in _PGD_STEPS}

    def images(self, number: int) -> tuple[Tensor, Tensor, list[float], list[float]]:
        """One set's images, clean and under `standard`, and their scores."""
        side = self._attack(RANKED_ATTACK, self._threat.eps)[number]
        attacked = self._runner.attacked_images(side, RANKED_ATTACK)
        return side.images.images(), attacked, self.clean[number].scores, side.scores[RANKED_ATTACK].scores

    def own_figures(self) -> dict[str, tuple[Figure, str]]:
        """By title, each with its caption if the detector gives one."""
        if type(self._fitted.detector).report_figures is Detector.report_figures:
            return {}
        inside, outside = ([x.to(self._workers.device) for x in self.images(number)[:2]] for number in (0, 1))
        exhibit = Exhibit(
            task=self._fit.task(),
            threat=self._threat,
            clean=(inside[0], outside[0]),
            attacked=(inside[1], outside[1]),
        )
        with self._fitted.spec.blamed():
            figures = self._fitted.detector.report_figures(exhibit)
            if not isinstance(figures, Mapping):
                raise TypeError(_OF_FIGURES)
            return {str(title): _captioned(figure) for title, figure in figures.items()}

    def _scores(self, given: str | Attack, eps: float) -> list[Scores]:
        return [list(side.scores.values())[-1] for side in self._attack(given, eps)]

    def _attack(self, given: str | Attack, eps: float) -> list[ScoredSet]:
        if (given, eps) in self._attacked:
            return self._attacked[given, eps]
        sides = [replace(side, scores=dict(side.scores), keys={}) for side in self._sides]
        (attack,) = self._setup.attacks_named([given])
        # As the run did it, so that its shards are found.
        is_audited = (given, eps) == (RANKED_ATTACK, self._threat.eps) and self._result.options["audit"]
        self._runner.changed(threat=replace(self._threat, eps=eps)).attack(attack, sides, is_audited)
        return self._attacked.setdefault((given, eps), sides)


def _pgd(objective: Objective, x: Tensor, threat: Threat, steps: int, move: Move) -> Tensor:
    best = Best(x, objective.value(x))
    # In L2 a random start would spend the budget on a useless direction.
    start = x if threat.norm == "l2" else threat.random_start(x, objective.random)
    ascend(objective, x, threat, steps=steps, move=move, start=start, best=best)
    return best.point


def _holds_fit(cache: Cache, weights: str) -> bool:
    return any(entry.facts.get("weights") == weights for entry in map(cache.load, cache.keys("fits/")) if entry)


def _captioned(given: object) -> tuple[Figure, str]:
    match given:
        case Figure():
            return given, ""
        case Figure() as figure, str(caption):
            return figure, caption
    raise TypeError(_OF_FIGURES)
