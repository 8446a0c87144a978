"""One run, from its set-up to its result: prepare, fit, score, audit and attack."""

from pathlib import Path
from typing import NamedTuple

from ..api.attack import MASKING
from ..fitting import plan
from ..fitting.backbones import require_gradients
from ..fitting.calibration import calibrated
from ..fitting.fit import Fit
from ..fitting.fitted_detector import BATCH, FittedDetector
from ..fitting.saving import weights_name
from ..fitting.setup import RunSetup
from ..results.result import Result
from .provenance import Stopwatch
from .record import record
from .runner import AttackRunner, ScoredSet
from .surrogates import surrogate_fit
from .workers import Workers


class Evaluation(NamedTuple):
    result: Result
    fit: Fit
    fitted: FittedDetector
    #: These two give the attacked images.
    runner: AttackRunner
    sides: list[ScoredSet]


def evaluate(
    setup: RunSetup, workers: Workers, stopwatch: Stopwatch, weights_folder: Path | None, earlier: Evaluation | None
) -> Evaluation:
    """`earlier` is the same run at another budget, whose fit is taken over."""
    config, attacks = setup.config, setup.attacks

    # Read the data, and find every mistake that can be found before any training.
    fit, whole = setup.load(workers.device)
    fit, threat = earlier.fit if earlier else fit, setup.threat(fit.store.train.shape)
    sides = ScoredSet.each_of(map(setup.sample, whole))
    _announce(setup, fit, sides, workers.hardware)

    if earlier:
        fitted, runner = earlier.fitted, earlier.runner.changed(threat=threat)
    else:
        fitted = workers.fit(fit, config.batch_size or BATCH)
        if attacks and not config.black_box:
            require_gradients(fitted.detector, fit.store.train.images(slice(2), fitted.device))
        runner = AttackRunner(setup, lambda: fit, fitted, workers, fit.store.validation)
        if weights_folder:
            calibrated(setup, fit, fitted)[0].save(weights_folder / weights_name(fitted.facts))

    runner.score_clean(sides, check_all=bool(attacks))
    if config.audit:
        runner.audit(sides, attacks=bool(attacks))
    surrogates = {attack.name: runner.attack(attack, sides, config.audit) for attack in attacks}

    result = record(setup, fit.store, fitted, surrogates, whole, sides, stopwatch.provenance(workers.hardware))
    return Evaluation(result, fit, fitted, runner, sides)


def _announce(setup: RunSetup, fit: Fit, sides: list[ScoredSet], hardware: str) -> None:
    """Check the attacks, rehearse the fits and print the plan."""
    threat, preset, is_audited = setup.threat(fit.store.train.shape), setup.config.preset, setup.config.audit
    surrogates, later = [], ["audit for gradient masking"] if is_audited and setup.attacks else []
    for spec in setup.attacks:
        with spec.blamed():
            (attack := spec.make()).check(threat)
            if wanted := attack.surrogate(()):
                surrogates.append(surrogate_fit(wanted, fit, preset))
            elif is_audited and fit.store.has_labels and (wanted := attack.surrogate(MASKING)):
                backbone = plan.backbone_line(surrogate_fit(wanted, fit, preset).store)
                later.append(f"  only if the gradient is masked, a surrogate {backbone}")
    names = ", ".join(spec.name for spec in setup.attacks) or "none"
    images = " + ".join(f"{len(side.images):,} {side.images.name}" for side in sides)
    plan.announce(fit, surrogates, *later, f"attacks ({names}) at {threat} on {images} images; {hardware}")
