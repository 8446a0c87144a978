"""The surrogates that transfer attacks take their gradients from."""

from dataclasses import fields, replace

from torch import Tensor

from .._util import progress
from .._util.digests import derive_seed
from .._util.errors import OodbenchError
from .._util.randomness import Streams, seeded
from ..api.attack import Attack, Surrogate
from ..api.detector import Detector
from ..api.objective import Objective, Target
from ..api.plugin import parameters
from ..api.recipe import Recipe
from ..api.task import Task
from ..config.settings import construct
from ..fitting import plan
from ..fitting.fit import Fit, LoadedFit
from ..fitting.fitted_detector import FittedDetector
from ..fitting.plugins import PluginSpec, detector_spec
from ..models.backbone import Backbone, msp_score
from ..training.store import BackboneStore, RefinedStore
from .workers import Workers


class BackboneMSP(Detector):
    """MSP, which stands for a bare backbone, and for a surrogate whose own score has no gradient."""

    @classmethod
    def on(cls, backbone: Backbone) -> "BackboneMSP":
        detector = cls()
        detector.backbone = backbone
        return detector

    def fit(self, task: Task) -> None:
        self.backbone = task.backbone

    def score(self, x: Tensor) -> Tensor:
        return msp_score(self.backbone(x))


def _surrogate_recipe(wanted: Surrogate, target: Fit) -> Recipe:
    saved = (target.saved.facts["backbone"] if isinstance(target, LoadedFit) else None) or {}
    if target.store.model or saved.keys() & {"model", "file"}:
        # Weights from a file come in one set, and a copy of them would be no transfer.
        usual = Recipe().for_data(target.store.train)
    elif saved:
        usual = construct(Recipe, "the saved backbone", {key: saved[key] for key in saved.keys() & parameters(Recipe)})
    else:
        usual = target.store.recipe
    changes = {"architecture": wanted.backbone, "training": wanted.training, "epochs": wanted.epochs}
    return replace(usual, **{key: value for key, value in changes.items() if value is not None})  # type: ignore[arg-type]


def surrogate_fit(wanted: Surrogate, target: Fit, preset: str) -> Fit:
    """The target's fit, with another seed and whatever else the attack changes."""
    recipe = _surrogate_recipe(wanted, target)
    store = replace(target.store, recipe=recipe, model=None, seed=derive_seed(target.store.seed, "surrogate") % 2**31)
    if wanted.refinement is not None:
        shared = {field.name: getattr(store, field.name) for field in fields(BackboneStore)}
        store = RefinedStore(**shared, base=store, refinement=wanted.refinement)
    spec = (
        target.spec if wanted.detector is None else detector_spec(wanted.detector, {}, preset=preset, seed=store.seed)
    )
    return Fit(spec=spec, store=store, threat=target.threat, outliers=target.outliers)


def fitted_surrogate(
    attack: PluginSpec[Attack], wanted: Surrogate, target: Fit, workers: Workers, preset: str, batch: int
) -> FittedDetector | None:
    with attack.blamed():
        always_wanted = attack.make().surrogate(())
    try:
        if not always_wanted:
            target.store.require_labels()
        return _fit_surrogate(attack, surrogate_fit(wanted, target, preset), workers, preset, batch)
    except OodbenchError as error:
        if isinstance(error.__cause__, OSError):
            raise
        if always_wanted:
            raise OodbenchError(f"The surrogate of {attack.name} could not be fitted. {error}") from error
        # An attack that asks only because of a flag can do without. The error's advice is for a user's own backbone.
        cause = str(error).partition(". ")[0].removesuffix(".")
        progress.say(f"{attack.name} goes on without a surrogate, so its figure earns no rank. {cause}.")
        return None


def _fit_surrogate(attack: PluginSpec[Attack], fit: Fit, workers: Workers, preset: str, batch: int) -> FittedDetector:
    if not fit.is_cached():
        progress.say(f"{attack.name} needs a surrogate. Its {plan.backbone_line(fit.store)}.")
    fitted = workers.fit(fit, batch)
    if _has_gradient(fitted, fit.store.validation.images(slice(8), workers.device)):
        return fitted
    fit = replace(fit, spec=detector_spec(BackboneMSP, {}, preset=preset, seed=fit.store.seed))
    return workers.fit(fit, batch)


def _has_gradient(fitted: FittedDetector, x: Tensor) -> bool:
    target = Target(detector=fitted.detector, spread=fitted.traits.spread, differentiable=fitted.traits.differentiable)
    with seeded(0):
        return bool(Objective(target, sign=1, random=Streams([])).gradient(x)[1].any())
