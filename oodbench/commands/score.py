"""`score`: a verdict on each image, at a threshold that is set on ID images."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._util.devices import plain_float32
from .._util.errors import OodbenchError
from .._util.randomness import seeded
from ..config.benchmarks import RANKED_ATTACK
from ..config.run_config import TO_FIT, RunConfig
from ..data.decoding import Decoding
from ..data.images import ImageSet
from ..data.source import SPLIT_NAMES
from ..evaluation import score_table
from ..evaluation.runner import AttackRunner, ScoredSet
from ..evaluation.workers import Workers
from ..fitting import image_sets
from ..fitting.backbones import require_gradients
from ..fitting.fit import Fit
from ..fitting.fitted_detector import FittedDetector, load
from ..fitting.setup import LoadedSetup, RunSetup, refuse_with_load
from ..fitting.thresholds import ACCEPT, Threshold
from ..results.flags import VOIDING
from ..results.scores import worst_scores
from ..results.wording import backbone_summary
from .fit import fit_alone

_WITH_LOAD = ("detector", "backbone", "device", "skip_unreadable", "data_dir", "cache_dir", "set")
_OF_THE_ATTACK = ("norm", "eps", "outliers", "seed", "id")
_MOST_OUTLIERS = 256


def score(
    paths: Sequence[Path],
    *,
    accept: float = ACCEPT,
    held_out: Path | None = None,
    conformal: bool = True,
    robust: bool = False,
    **options: Any,
) -> tuple[str, str]:
    """The table as CSV, and a summary that says how far the threshold can be trusted."""
    config, names = RunConfig.of(options), score_table.named_images(paths)
    if not (config.load or config.detector):
        raise OodbenchError("Name a saved detector with --load, or one to fit with --detector.")
    setup, fit = RunSetup(config), None
    if config.load:
        fitted, images = _loaded(setup, held_out, robust)
    else:
        fitted, fit, images = fit_alone(setup, held_out)
        images = images if conformal or held_out else [fit.store.validation]

    threshold = fitted.calibration(accept, conformal=conformal)
    sentences = [threshold.sentence()]
    if robust:
        with seeded(config.seed), plain_float32():
            threshold, sentences = _under_attack(setup, fitted, fit, images, threshold)

    scores = score_table.score_files(fitted, list(names), skip_unreadable=config.skip_unreadable)
    counts = Counter(score_table.verdict(value, threshold.value) for value in scores.values())
    tally = ", ".join(f"{count:,} {verdict}" for verdict, count in sorted(counts.items()))
    summary = [f"Backbone: {backbone_summary(fitted.facts['backbone'])}", *fitted.notes, f"{tally}.", *sentences]
    return score_table.as_csv(scores, names, threshold.value), "\n".join(summary + fitted.doubts(conformal=conformal))


def _loaded(setup: RunSetup, held_out: Path | None, robust: bool) -> tuple[FittedDetector, list[ImageSet]]:
    config, allowed = setup.config, (*_WITH_LOAD, *(_OF_THE_ATTACK if robust else ()))
    assert config.load is not None
    refuse_with_load(config, [name for name in RunConfig.options(TO_FIT) if name not in allowed], config.set)
    if robust and not held_out:
        raise OodbenchError("A saved detector holds no images to attack. With --robust, give some with --held-out.")
    fitted = load(config.load, detector=config.detector, backbone=config.backbone, device=config.device)
    if not held_out:
        return fitted, []
    images = _read_for(fitted, setup, held_out)
    return fitted.with_held_out_set(images), [images]


def _read_for(fitted: FittedDetector, setup: RunSetup, given: Any) -> ImageSet:
    return fitted.unread(setup.other_images(given, fitted.shape, Decoding(**fitted.facts["task"]["decoding"])))


def _under_attack(
    setup: RunSetup, fitted: FittedDetector, fit: Fit | None, inside: list[ImageSet], clean: Threshold
) -> tuple[Threshold, list[str]]:
    """The same threshold on the worst scores that `standard` finds."""
    config, threat, outliers = setup.config, setup.threat(fitted.shape), _outliers(fitted, setup)
    sides = [ScoredSet(images, 1) for images in inside] + ([ScoredSet(outliers, -1)] if outliers else [])
    (attack,), workers = setup.attacks_named([RANKED_ATTACK]), Workers(fitted.device)
    require_gradients(fitted.detector, inside[0].images(slice(2), fitted.device))

    def fit_or_loaded() -> Fit:
        """A surrogate is trained on the ID set, which a saved detector does not hold, so only then is that read."""
        if fit:
            return fit
        loaded = LoadedSetup(config.changed(outliers=None))
        return loaded.fit(loaded.store(fitted.device), loaded.outlier_data)

    runner = AttackRunner(setup, fit_or_loaded, fitted.observed(inside[0], setup.cache), workers, inside[0])
    runner.score_clean(sides)
    runner.audit(sides)
    runner.attack(attack, sides, audit=True)
    for flag in VOIDING & {flag for side in sides for flag in side.scores[attack.name].flags}:
        raise OodbenchError(f"The attack on {fitted.name} raised the flag {flag}, so no threshold is known to hold.")

    threshold = Threshold.of(torch.cat([*map(_worst, sides[: len(inside)])]), clean.accept, conformal=clean.conformal)
    sentence = threshold.sentence(f"held-out ID images under {attack.name} at {threat}")
    if not outliers:
        return threshold, [sentence, "To learn what share of attacked outliers it catches, give --outliers."]
    caught = (_worst(sides[-1]) > threshold.value).double().mean()
    return threshold, [sentence, f"It catches {caught:.1%} of {len(outliers):,} attacked outliers of {outliers.name}."]


def _worst(side: ScoredSet) -> torch.Tensor:
    return torch.from_numpy(worst_scores(side.scores, side.sign))


def _outliers(fitted: FittedDetector, setup: RunSetup) -> ImageSet | None:
    """Those that a fit would hold out, or for a saved detector all that were named. None is downloaded unasked."""
    config = setup.config
    if config.load:
        return _read_for(fitted, setup, config.outliers).subset(slice(_MOST_OUTLIERS)) if config.outliers else None
    data = image_sets.name_outliers(setup.id_data, config.outliers, [])
    if not data or not (config.outliers or any(data.source.find(split, data.data_dir) for split in SPLIT_NAMES)):
        return None
    loader = image_sets.outlier_loader(data, setup.id_data, fitted.shape, [])
    assert loader
    # A detector that learnt nothing from the outliers can be tested on any of them.
    return (loader().validation if fitted.facts["outliers"] else loader().train).subset(slice(_MOST_OUTLIERS))
