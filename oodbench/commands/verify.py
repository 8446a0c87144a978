"""`verify`: whether a stored result's scores are what its detector gives on this machine."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from .._util import progress, registry
from .._util.devices import choose_device, plain_float32
from .._util.errors import OodbenchError, memory_explained, unknown_name
from .._util.files import PathLike
from .._util.randomness import seeded
from ..api.attack import Attack
from ..api.recipe import AS_GIVEN
from ..config.benchmarks import RANKED_ATTACK
from ..evaluation.certifying import bounds_of
from ..evaluation.replay import fit_config, is_detector_of, load_again, saved_config
from ..evaluation.runner import AttackRunner, ScoredSet
from ..evaluation.workers import Workers
from ..fitting.fit import Fit
from ..fitting.fitted_detector import FittedDetector
from ..fitting.plugins import PluginSpec
from ..fitting.saving import weights_name
from ..fitting.setup import RunSetup, set_up
from ..results.flags import OF_THE_DETECTOR
from ..results.result import Result, TestSet

_OWN = (
    *("detector", "backbone", "checkpoint", "id", "id_train", "ood", "outliers", "protocol", "set"),
    *("device", "data_dir", "cache_dir"),
)
_ATTACKED = 32
#: Rounding can tip an image into another class, so one clean score in this many may differ.
_IMAGES_PER_SLIP = 500
#: Stored scores may be kinder by this much AUROC, and by this many standard errors of their noise.
_SLACK, _ERRORS = 0.005, 4


class Verification(NamedTuple):
    file: Path
    outcome: Literal["verified", "failed", "unchecked"]
    reason: str


class _Refuted(Exception):
    """The result is not what its detector gives. Any OodbenchError means only that it could not be checked."""


def verify(*results: PathLike, weights: PathLike | None = None, **own: Any) -> list[Verification]:
    """Fit each result's detector again, score all its clean images, and attack a random 32 of them.

    `weights` is the saved detector, or a folder of such, to take in place of a fit. A result never opens a file, so
    `own` must name whatever was your own in the run, such as `detector` or `id`.
    """
    for name in own.keys() - _OWN:
        raise unknown_name("option", name, _OWN)
    if weights is not None and not Path(weights).expanduser().exists():
        raise OodbenchError(f"There is no file or folder {weights}.")
    found = []
    for file, result in [(Path(each), Result.read(Path(each))) for each in results]:
        try:
            with seeded(result.options["seed"]), plain_float32(), memory_explained():
                found.append(Verification(file, "verified", _check(result, weights, own)))
        except _Refuted as error:
            found.append(Verification(file, "failed", str(error)))
        except OodbenchError as error:
            found.append(Verification(file, "unchecked", str(error)))
    return found


def _check(result: Result, weights: PathLike | None, own: dict[str, Any]) -> str:
    if result.edit:
        raise _Refuted(result.edit)
    setup, workers = _setup(result, weights, own), Workers(choose_device(own.get("device")))
    attack, tests = _repeatable_attack(result, setup), [result.id, *result.ood]
    fit, sides = load_again(result, setup, workers.device)
    fitted = _fitted(result, fit, is_saved=bool(setup.config.load))
    runner = AttackRunner(setup, lambda: fit, fitted, workers, fit.store.validation)

    runner.score_clean(sides)
    _compare_clean(tests, sides, fitted)
    clean = f"Its {sum(len(test.images) for test in tests):,} clean scores hold"
    if attack is None:
        return f"{clean}, and it faced no attack."

    if result.options["audit"]:
        runner.audit(sides)
    flags = {flag for side in sides for flag in side.flags}
    for flag in (flags & OF_THE_DETECTOR) - {flag for row in result.rows for flag in row["flags"]}:
        raise _Refuted(f"The audit raises the flag {flag}, which the result lacks.")
    picks = _pick(tests)
    parts = [ScoredSet(side.images.subset(at), side.sign, side.flags) for side, at in zip(sides, picks, strict=True)]
    runner.score_clean(parts)
    runner.attack(attack, parts, audit=False)
    attacked = f"a random {sum(map(len, picks))}"
    try:
        _refuse_kinder(tests, picks, attack.name, [part.scores[attack.name].scores for part in parts])
    except _Refuted:
        # An attack may try more on a few images than it did in the run's batches, so only those can refute it.
        progress.say("The sample's stored scores look too kind, so all the images are attacked, as in the run.")
        runner.attack(attack, sides, audit=False)
        _refuse_kinder(tests, _every_image(tests), attack.name, [side.scores[attack.name].scores for side in sides])
        attacked = "all its"
    if result.id.certified:
        with fitted.spec.blamed():
            images = (part.images.images(device=workers.device) for part in parts)
            bounds = [bounds_of(fitted.detector, fitted.name, x, runner.threat) for x in images]
        if None in bounds:
            raise _Refuted("It has certified bounds, but its detector proves none.")
        proved = [pair[part.sign > 0].tolist() for pair, part in zip(bounds, parts, strict=True) if pair]
        _refuse_kinder(tests, picks, "certified", proved)
    return f"{clean}, and so do those of {attacked} images under {attack.name}."


def _setup(result: Result, weights: PathLike | None, own: dict[str, Any]) -> RunSetup:
    saved = weights and Path(weights).expanduser()
    if isinstance(saved, Path) and saved.is_dir():
        saved = file if (file := saved / weights_name({"detector": result.detector})).exists() else None
    return set_up(saved_config(result, saved, own) if saved else fit_config(result, own))


def _repeatable_attack(result: Result, setup: RunSetup) -> PluginSpec[Attack] | None:
    """`standard` if it faced that. An attack runs only with its defaults, since a setting could name a file of code."""
    for name in sorted(result.attacks, key=lambda name: name != RANKED_ATTACK):
        with suppress(OodbenchError):
            kind, _ = registry.ATTACKS.installed(name, Attack)
            (spec,), stored = setup.attacks_named([name]), result.attacks[name]
            if (kind.version, spec.settings) == (stored["version"], stored.get("settings", {})):
                return spec
        if name == RANKED_ATTACK:
            raise OodbenchError(f"It faced {name} in another version than is installed, or with other settings.")
    if result.attacks:
        raise OodbenchError("It faced no installed attack at today's version and with its default settings.")
    return None


def _fitted(result: Result, fit: Fit, *, is_saved: bool) -> FittedDetector:
    """Another machine trains other weights, so a training is never repeated. Only this machine's own can be used."""
    if is_saved:
        if not is_detector_of(result, (fitted := fit.run()).facts["detector"]):
            raise OodbenchError("The given weights are those of another fit.")
        return fitted
    trained = [s for s in fit.stores if s.recipe.training != AS_GIVEN and not (s.model and s.model.training)]
    if not (trained or fit.rehearsal.trainings):
        return fit.run()
    if fit.is_cached() and (fitted := fit.run()).facts["detector"]["weights"] == result.detector["weights"]:
        return fitted
    raise OodbenchError(
        "It was trained, so it cannot be checked without its weights. Give them with --weights; `oodbench run "
        "--save-weights DIR` keeps them."
    )


def _pick(tests: Sequence[TestSet]) -> list[torch.Tensor]:
    """Half are ID images. The generator has no seed, so that nobody can know which images to leave honest."""
    counts = [_ATTACKED // 2, *[max(_ATTACKED // 2 // len(tests[1:]), 2)] * len(tests[1:])]
    orders = (np.random.default_rng().permutation(len(test.images)) for test in tests)
    return [torch.from_numpy(np.sort(order[:count])) for order, count in zip(orders, counts, strict=True)]


def _every_image(tests: Sequence[TestSet]) -> list[torch.Tensor]:
    return [torch.arange(len(test.images)) for test in tests]


def _compare_clean(tests: Sequence[TestSet], sides: Sequence[ScoredSet], fitted: FittedDetector) -> None:
    found = [side.scores["clean"].scores for side in sides]
    for test, scores in zip(tests, found, strict=True) if not fitted.traits.random else ():
        differing = int(fitted.traits.differ(torch.tensor(scores), torch.tensor(test.scores["clean"].scores), 0).sum())
        if differing > len(scores) // _IMAGES_PER_SLIP:
            raise _Refuted(f"{differing:,} of its {len(scores):,} clean scores on {test.name} are not its detector's.")
    _refuse_kinder(tests, _every_image(tests), "clean", found)


def _refuse_kinder(tests: Sequence[TestSet], picks: list[torch.Tensor], column: str, found: list[list[float]]) -> None:
    """Noise moves honest scores both ways, so the images whose stored score is the harsher one show its size."""
    gaps = np.concatenate(list(_auroc_gaps(tests, picks, column, found)))
    error = np.sqrt(2 * np.mean(gaps.clip(max=0) ** 2) / len(gaps))
    if gaps.mean() > _SLACK + _ERRORS * error:
        raise _Refuted(
            f"Its {column} scores are kinder than those found here, by {100 * gaps.mean():.1f} points of AUROC a side "
            f"on {len(gaps):,} images."
        )


def _auroc_gaps(
    tests: Sequence[TestSet], picks: list[torch.Tensor], column: str, found: list[list[float]]
) -> Iterator[np.ndarray]:
    """For each image, the share of the other side's scores that its stored score beats and the found one does not."""

    def stored(test: TestSet, column: str) -> np.ndarray:
        return np.array((test.certified or []) if column == "certified" else test.scores[column].scores)

    for number, (test, at, scores) in enumerate(zip(tests, picks, found, strict=True)):
        sign, others = (-1, tests[:1]) if number else (1, tests[1:])
        rivals = np.sort(np.concatenate([stored(other, name) for other in others for name in ("clean", column)]))
        here, there = (np.searchsorted(rivals, each) for each in (scores, stored(test, column)[at.numpy()]))
        yield sign * (here - there) / len(rivals)
