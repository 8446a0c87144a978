"""The detector's contract, one property a check."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._util.devices import plain_float32
from .._util.errors import OodbenchError, unknown_name
from .._util.randomness import Streams, seeded
from ..api.objective import Objective, Target
from ..api.threat import Threat, l2_norm, per_image
from ..attacking.ascent import anneal
from ..config.run_config import TO_FIT, RunConfig
from ..data.loading import DataLike
from ..evaluation.certifying import bounds_of, refuse_broken_bounds
from ..fitting.fitted_detector import FittedDetector
from ..fitting.plugins import DetectorLike
from ..fitting.setup import RunSetup
from ..results.metrics import is_inverted, metrics
from .fit import fit_alone

_IMAGES, _IMAGES_PROBED = 128, 16
_STEP = 0.002
_DRAWS = 16
_ATTACK_STEPS = 20


@dataclass(frozen=True)
class _Subject:
    fitted: FittedDetector
    inside: Tensor
    outside: Tensor

    @property
    def few(self) -> Tensor:
        return torch.cat([self.inside[: _IMAGES_PROBED // 2], self.outside[: _IMAGES_PROBED // 2]])

    def raw(self, x: Tensor, seed: int = 0) -> Tensor:
        with seeded(seed):
            return self.fitted.detector.score(x.to(self.fitted.device, copy=True)).cpu()


def _shape(subject: _Subject) -> None:
    # A wrong axis passes unseen in a batch as long as some other dimension, so several lengths are tried.
    for count in (1, 2, 5):
        subject.fitted.score(subject.few[:count])
    for pixel in (0.0, 1.0):
        subject.fitted.score(torch.full_like(subject.few[:2], pixel))


def _sign(subject: _Subject) -> None:
    found = metrics(*(subject.fitted.score(x).tolist() for x in (subject.inside, subject.outside)))
    if is_inverted(found):
        raise OodbenchError(
            f"ID images score higher than OOD images (AUROC {found['auroc']:.1%}). Higher must be more OOD."
        )


@torch.no_grad()
def _batch_independence(subject: _Subject) -> None:
    x, draws = subject.few, range(_DRAWS if subject.fitted.facts["detector"]["random"] else 1)
    together = torch.stack([subject.raw(x, seed) for seed in draws])
    apart = torch.stack([torch.cat([subject.raw(one, seed) for one in x.split(1)]) for seed in draws])
    noise = together.std(dim=0, correction=0).max()
    moved = (together.mean(0) - apart.mean(0)).abs().max()
    if moved > 1e-3 * together.std() + 1e-5 * together.abs().max() + 2 * noise:
        raise OodbenchError(f"A score moves by {moved:.3g} when its image is alone in the batch.")


def _gradients(subject: _Subject) -> None:
    x = subject.few.clamp(_STEP, 1 - _STEP).requires_grad_()
    scores = subject.raw(x)
    gradient = torch.autograd.grad(scores.sum(), x, materialize_grads=True)[0] if scores.requires_grad else 0 * x
    if not gradient.isfinite().all():
        raise OodbenchError("The gradient is not finite. Guard the square root, logarithm or division that causes it.")
    promised = l2_norm(gradient.detach()).flatten()
    if (promised == 0).float().mean() > 0.5:
        raise OodbenchError(
            "The score has no gradient. Look for detach, no_grad, NumPy, rounding or a saturated sigmoid."
        )
    with torch.no_grad():
        step = _STEP * gradient / per_image(promised.clamp_min(1e-30), x)
        ratio = ((subject.raw(x + step) - subject.raw(x - step)) / (2 * _STEP * promised))[promised > 0].median()
    if not 0.8 < ratio < 1.25:
        raise OodbenchError(
            f"A short step gains {ratio:.2g} times what the gradient promises, so the gradient misleads."
        )


def _bounds(subject: _Subject) -> None:
    fitted, x = subject.fitted, subject.few.to(subject.fitted.device)
    threat = Threat(**fitted.facts["task"]["threat"])
    if (bounds := bounds_of(fitted.detector, fitted.name, x, threat)) is None:
        return
    points = {"clean": x}
    for attack, sign in (("ascent", 1), ("descent", -1)):
        objective = Objective(Target(detector=fitted.detector), sign=sign, random=Streams(range(len(x)), x.device))
        with seeded(0):
            start = threat.random_start(x, objective.random)
            points[attack] = anneal(objective, x, threat, steps=_ATTACK_STEPS, start=start).point
    with torch.no_grad():
        scores = {attack: subject.raw(point).double() for attack, point in points.items()}
        noise = (subject.raw(x, seed=1) - scores["clean"]).square().mean().sqrt().item()
    refuse_broken_bounds(fitted.name, bounds, scores, [f"image {at}" for at in range(len(x))], noise)


def _saving(subject: _Subject) -> None:
    with tempfile.TemporaryDirectory() as folder:
        subject.fitted.save(Path(folder) / "detector.safetensors")


_CHECKS: dict[str, Callable[[_Subject], None]] = {
    "shape": _shape,
    "sign": _sign,
    "batch-independence": _batch_independence,
    "gradients": _gradients,
    "saving-and-loading": _saving,
    "certified-bounds": _bounds,
}
CHECKS = tuple(_CHECKS)


def findings(
    detector: DetectorLike,
    names: Sequence[str] = CHECKS,
    *,
    ood: DataLike | None = None,
    **options: Any,
) -> Iterator[tuple[str, str | None]]:
    """Each check with what is wrong, or None. A detector that cannot be fitted raises the error itself."""
    # Standard training takes a third of the time, and no check needs a robust backbone.
    if not any(options.get(key) for key in ("training", "backbone", "checkpoint", "benchmark")):
        options["training"] = "standard"
    setup = RunSetup(RunConfig.of(options, TO_FIT).changed(detector=detector, ood=ood, samples=_IMAGES))
    fitted = fit_alone(setup).fitted
    inside, outside, *_ = setup.test_sets(setup.training_images)
    subject = _Subject(fitted, inside.images(slice(_IMAGES)), outside.images(slice(_IMAGES)))
    for name in names:
        problem = None
        try:
            with plain_float32(), fitted.spec.blamed():
                _CHECKS[name](subject)
        except OodbenchError as error:
            problem = str(error)
        yield name, problem


def check(detector: DetectorLike, only: str | None = None, **options: Any) -> None:
    """Raise an OodbenchError that names each check that the detector fails. The options are those of `fit`."""
    if only not in (None, *CHECKS):
        raise unknown_name("check", str(only), CHECKS)
    found = findings(detector, CHECKS if only is None else [only], **options)
    if problems := [f"{name}: {problem}" for name, problem in found if problem]:
        raise OodbenchError(" ".join(problems))
