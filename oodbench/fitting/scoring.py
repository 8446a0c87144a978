"""Scores from the plain detector, checked. Every reported figure passes through here."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from .._util import progress
from .._util.cache import Cache
from .._util.devices import Batcher
from .._util.errors import OodbenchError
from .._util.randomness import seeded
from ..api.detector import Detector
from ..api.objective import safe_factor
from .shared_passes import sharing_passes

_RANDOM_ABOVE = 1e-5
#: Scores count as equal within this share of the range of the middle half of ID scores, which moves no AUROC much.
_EQUAL_WITHIN = 0.01
#: And within this share of their distance from its middle, as far out the rounding grows.
_EQUAL_FAR_OUT = 1e-3
_ROUNDINGS = _NOISES = 4


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What held-out ID images show of a detector."""

    threshold: float
    #: The standard deviation of the scores. It is 0 only for a score that seems constant.
    spread: float
    #: The typical difference between two passes, or 0 if there is none.
    noise: float
    random: bool
    differentiable: bool
    #: The quartiles of the scores, which a few extreme ones cannot stretch.
    quartiles: tuple[float, float, float]

    def differ(self, first: Tensor, second: Tensor, noise: Tensor | float) -> Tensor:
        """Where two scores of one image are further apart than rounding and `noise`, a deviation, explain."""
        (low, middle, high), rounding = self.quartiles, _ROUNDINGS * torch.finfo(first.dtype).eps
        first, second = first.double(), second.double()
        allowed = _EQUAL_WITHIN * (high - low or self.spread) + _EQUAL_FAR_OUT * (first - middle).abs()
        return (first - second).abs() > allowed + rounding * first.abs() + _NOISES * noise


def raw_scores(detector: Detector, name: str, x: Tensor) -> Tensor:
    with torch.no_grad():
        scores = detector.score(x.clone())
    if not isinstance(scores, Tensor):
        raise OodbenchError(f"The detector {name} must return a torch.Tensor of scores, not a {type(scores).__name__}.")
    if scores.shape != (len(x),):
        raise OodbenchError(
            f"The detector {name} must return one score an image, shape ({len(x)},), not {tuple(scores.shape)}."
        )
    if not scores.is_floating_point():
        raise OodbenchError(f"The detector {name} must return floating-point scores, not {scores.dtype}.")
    return scores.detach().to(torch.promote_types(scores.dtype, torch.float32))


def checked_scores(
    detector: Detector,
    name: str,
    x: Tensor,
    *,
    batcher: Batcher,
    seed: int,
    of: str,
    on_pass: Callable[[int], None] = lambda images: None,
    cache: Cache | None = None,
) -> Tensor:
    """Finite scores on the CPU. `of` names the images in the error. A `cache` keeps the backbone's passes."""

    def score(batch: Tensor) -> tuple[Tensor]:
        scores = raw_scores(detector, name, batch)
        on_pass(len(batch))
        return (scores,)

    # Looking up a single image would cost as much as its pass.
    with seeded(seed), sharing_passes(detector, cache) if batcher.size > 1 else nullcontext():
        scores = batcher.map(score, x)[0].cpu()
    if not scores.isfinite().all():
        count, kind = int((~scores.isfinite()).sum()), "NaN" if scores.isnan().any() else "infinite"
        raise OodbenchError(f"The detector {name} gave {kind} scores on {count} of {len(x)} {of}; none can be ranked.")
    return scores


def decimals(scores: Tensor) -> list[float]:
    """The shortest decimals that name each float32 keep every order and tie."""
    return [float(str(value)) for value in scores.numpy()]


def observe(
    detector: Detector, name: str, x: Tensor, batcher: Batcher, cache: Cache | None = None
) -> tuple[Traits, Tensor]:
    """The detector's traits, and its scores on the held-out images `x`."""
    of = "held-out ID images"
    with progress.bar(f"Scoring {of}", 2 * len(x)) as advance:
        first, second = (
            checked_scores(detector, name, x, batcher=batcher, seed=seed, of=of, on_pass=advance, cache=cache).double()
            for seed in (0, 1)
        )
    spread = _deviation(first) or _deviation_elsewhere(detector, name, x, batcher)
    varies = (first - second).abs().max().item() > _RANDOM_ABOVE * spread
    traits = Traits(
        threshold=first.quantile(0.95).item(),
        spread=spread,
        noise=_at_any_scale(lambda gaps: gaps.square().mean().sqrt(), first - second) if varies else 0.0,
        random=varies or bool(detector.random),
        differentiable=_takes_gradients(detector, x[:2]),
        quartiles=(first.quantile(0.25).item(), first.median().item(), first.quantile(0.75).item()),
    )
    return traits, first


def deviations(draws: Tensor) -> Tensor:
    """Of each image's scores (draws, images), at any scale. One draw has none."""
    factor = safe_factor(draws.abs().max().item())
    return (draws.double() * factor).std(0, correction=min(len(draws) - 1, 1)) / factor


def _deviation(scores: Tensor) -> float:
    # The rounding of a mean could give equal scores a deviation.
    return _at_any_scale(torch.std, scores) if len(scores.unique()) > 1 else 0.0


def _deviation_elsewhere(detector: Detector, name: str, x: Tensor, batcher: Batcher) -> float:
    """A yardstick for a score that is flat on ID images, from a few of them, their negatives and noise."""
    with seeded(0):
        others = torch.cat([x[:8], 1 - x[:8], torch.rand_like(x[:8])])
        scores = batcher.map(lambda batch: (raw_scores(detector, name, batch),), others)[0].cpu().double()
    return _deviation(scores[scores.isfinite()])


def _at_any_scale(measure: Callable[[Tensor], Tensor], values: Tensor) -> float:
    """For a measure whose squares could overflow or underflow."""
    factor = safe_factor(values.abs().max().item())
    return measure(values * factor).item() / factor


def _takes_gradients(detector: Detector, x: Tensor) -> bool:
    x = x.clone().requires_grad_()
    try:
        with seeded(0):
            scores = detector.score(x.clone())
            if scores.requires_grad:
                torch.autograd.grad(scores.sum(), x, allow_unused=True)
    except Exception:
        # It has just scored the same images without a gradient, so the gradient is the cause.
        return False
    return True
