"""`verify`: whether a stored result's scores are what its detector gives on this machine."""

from collections.abc import Sequence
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
from ..results.scores import sides as sides_of
from ..results.scores import worst_scores

_OWN = (
    *("detector", "backbone", "checkpoint", "id", "id_train", "ood", "outliers", "protocol", "set"),
    *("device", "data_dir", "cache_dir"),
)
_ATTACKED, _OF_A_FURTHER_SET = 32, 2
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
    _compare_facts(result, fitted, sides)
    clean = f"Its {sum(len(test.images) for test in tests):,} clean scores hold"
    if attack is None:
        return f"{clean}, and it faced no attack."

    if result.options["audit"]:
        runner.audit(sides)
        _compare_flags(result, {flag for side in sides for flag in side.flags} & OF_THE_DETECTOR)
    picks = _pick(tests)
    parts = [ScoredSet(side.images.subset(at), side.sign, side.flags) for side, at in zip(sides, picks, strict=True)]
    runner.score_clean(parts)
    runner.attack(attack, parts, audit=False)
    _compare_flags(result, {flag for part in parts for flag in part.scores[attack.name].flags} & {"no-surrogate"})
    attacked = f"a random {sum(map(len, picks))}"
    try:
        _compare_attacked(tests, picks, attack.name, parts)
    except _Refuted:
        # An attack may try more on a few images than it did in the run's batches, so only those can refute it.
        progress.say("The sample's stored scores look too kind, so all the images are attacked, as in the run.")
        runner.attack(attack, sides, audit=result.options["audit"])
        _compare_attacked(tests, _every_image(tests), attack.name, sides)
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
            # A rank rests on the version alone, so no setting may spare a result the check.
            is_as_installed = name == RANKED_ATTACK or spec.settings == stored.get("settings", {})
            if kind.version == stored["version"] and is_as_installed:
                return spec
        if name == RANKED_ATTACK:
            raise OodbenchError(f"It faced another version of {name} than is installed.")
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
    """Most are of the first two sets, which rank. With no seed, nobody can know which images to leave honest."""
    further = [_OF_A_FURTHER_SET] * len(tests[2:])
    counts = [_ATTACKED // 2, max(_ATTACKED // 2 - sum(further), _ATTACKED // 4), *further]
    orders = (np.random.default_rng().permutation(len(test.images)) for test in tests)
    return [torch.from_numpy(np.sort(order[:count])) for order, count in zip(orders, counts, strict=True)]


def _every_image(tests: Sequence[TestSet]) -> list[torch.Tensor]:
    return [torch.arange(len(test.images)) for test in tests]


def _compare_facts(result: Result, fitted: FittedDetector, sides: Sequence[ScoredSet]) -> None:
    """What the pages go by, besides the scores."""
    if result.detector["random"] != fitted.traits.random:
        raise _Refuted(f"Its score is {'' if fitted.traits.random else 'not '}random, and the result says otherwise.")
    if fitted.record["outliers"] and not result.outliers:
        raise _Refuted("Its detector learns from outliers, which the result does not name.")
    _compare_flags(result, {flag for side in sides for flag in side.scores["clean"].flags})


def _compare_flags(result: Result, found: set[str]) -> None:
    for flag in found - {flag for row in result.rows for flag in row["flags"]}:
        raise _Refuted(f"The check raises the flag {flag}, which the result lacks.")


def _compare_attacked(
    tests: Sequence[TestSet], picks: list[torch.Tensor], attack: str, sides: Sequence[ScoredSet]
) -> None:
    """The worst case too, since a random detector's is picked by other draws than the attack's own scores."""
    _refuse_kinder(tests, picks, attack, [side.scores[attack].scores for side in sides])
    _refuse_kinder(tests, picks, "worst", [worst_scores(side.scores, side.sign).tolist() for side in sides])


def _compare_clean(tests: Sequence[TestSet], sides: Sequence[ScoredSet], fitted: FittedDetector) -> None:
    found = [side.scores["clean"].scores for side in sides]
    for test, scores in zip(tests, found, strict=True) if not fitted.traits.random else ():
        differing = int(fitted.traits.differ(torch.tensor(scores), torch.tensor(test.scores["clean"].scores), 0).sum())
        if differing > len(scores) // _IMAGES_PER_SLIP:
            raise _Refuted(f"{differing:,} of its {len(scores):,} clean scores on {test.name} are not its detector's.")
    _refuse_kinder(tests, _every_image(tests), "clean", found)


def _refuse_kinder(tests: Sequence[TestSet], picks: list[torch.Tensor], column: str, found: list[list[float]]) -> None:
    """For each OOD set by itself, so that harsh scores on one cannot pay for kind ones on another."""
    for number, ood in enumerate(tests[1:], start=1):
        inside, outside = map(np.asarray, sides_of(tests[0], ood, column))
        clean_inside, clean_outside = sides_of(tests[0], ood, "clean")
        gaps = [
            _outranked(found[0], inside[picks[0].numpy()], np.append(outside, clean_outside)),
            -_outranked(found[number], outside[picks[number].numpy()], np.append(inside, clean_inside)),
        ]
        # Noise moves honest scores both ways, so the images whose stored score is the harsher one show its size.
        variance = 2 * np.mean(np.concatenate(gaps).clip(max=0) ** 2)
        gap, error = np.mean([each.mean() for each in gaps]), np.sqrt(sum(variance / len(each) for each in gaps)) / 2
        if gap > _SLACK + _ERRORS * error:
            raise _Refuted(
                f"Its {column} scores are kinder than those found here, by {100 * gap:.1f} points of AUROC a side "
                f"against {ood.name}, on {sum(map(len, gaps)):,} images."
            )


def _outranked(found: Sequence[float], stored: np.ndarray, rivals: np.ndarray) -> np.ndarray:
    """For each image, how many more of the rivals lie under its found score than its stored one, as a share."""
    ordered = np.sort(rivals)
    return (np.searchsorted(ordered, found) - np.searchsorted(ordered, stored)) / len(rivals)
