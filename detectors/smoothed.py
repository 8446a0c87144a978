"""Median smoothing of any detector."""

import math
from importlib.metadata import entry_points

import torch
from scipy.stats import binom, norm
from torch import Tensor

from oodbench import Card, Detector, Task, Threat, require, unknown_name

#: An attack averages over steps and draws too, so its stand-ins need few noisy copies.
_STAND_IN_COPIES = 4
_PIXELS_AT_ONCE = 2**19


class Smoothed(Detector):
    """The median of a `base` detector's score under Gaussian noise, with bounds for L2.

    `base` is an installed detector's name or, from Python, a detector. A named one has its constructor's defaults,
    whatever the preset, benchmark or protocol. The noise has the deviation `noise`, and noisy images are clipped to
    [0, 1] for the base. The score is the median of `copies` draws, and the bounds are order statistics of `draws`
    others. With probability `confidence`, they hold for the true median of all `images` at once.
    """

    random = True
    card = Card(
        paper="Chiang et al., arXiv 2007.03730",
        needs=("labels",),
        offers="the base score without noise, and the means under noise of the base score and of whatever it offers",
        departures=(
            "The paper smooths an object detector, behind a denoiser. This has no denoiser, and its base is not "
            "trained on noise unless you bring one that is.",
        ),
    )

    def __init__(
        self,
        *,
        base: str | Detector = "energy",
        noise: float = 0.25,
        copies: int = 15,
        draws: int = 2000,
        confidence: float = 0.999,
        images: int = 100_000,
    ) -> None:
        super().__init__()
        require(noise > 0, "noise must be above 0")
        require(copies >= 1 and copies % 2 == 1, "copies must be odd, and 1 or more")
        require(draws >= 1 and images >= 1, "draws and images must be 1 or more")
        require(0 < confidence < 1, "confidence must lie between 0 and 1")
        self.base = _installed(base) if isinstance(base, str) else base
        self.noise, self.copies, self.draws, self.confidence, self.images = noise, copies, draws, confidence, images

    def build(self, task: Task) -> None:
        self.base.build(task)

    def fit(self, task: Task) -> None:
        self.base.fit(task)

    def score(self, x: Tensor) -> Tensor:
        return self.base(self._noisy(x, self.copies)).view(self.copies, -1).median(dim=0).values

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        noisy = self._noisy(x, _STAND_IN_COPIES)
        offered = {"under noise": self.base(noisy)} | self.base.objectives(noisy)
        means = {name: value.unflatten(0, (_STAND_IN_COPIES, -1)).mean(dim=0) for name, value in offered.items()}
        return {"no noise": self.base(x)} | means

    def certified_bounds(self, x: Tensor, threat: Threat) -> tuple[Tensor, Tensor] | None:
        if threat.norm != "l2":
            return None
        # A union bound, over the two bounds of every image.
        rank = safe_rank(self.draws, norm.cdf(-threat.eps / self.noise), (1 - self.confidence) / (2 * self.images))
        if rank == 0:
            return x.new_full((len(x),), -math.inf), x.new_full((len(x),), math.inf)
        counts = map(len, torch.arange(self.draws).split(max(_PIXELS_AT_ONCE // x.numel(), 1)))
        scores = torch.cat([self.base(self._noisy(x, count)).view(count, -1) for count in counts]).sort(dim=0).values
        return scores[rank - 1], scores[-rank]

    def _noisy(self, x: Tensor, copies: int) -> Tensor:
        repeated = x.repeat(copies, 1, 1, 1)
        return (repeated + self.noise * torch.randn_like(repeated)).clamp(0, 1)


def safe_rank(draws: int, share: float, risk: float) -> int:
    """The highest rank whose draw lies above the `share` quantile with a chance of at most `risk`; 0 if none does."""
    return int((binom.cdf(range(draws), draws, share) <= risk).sum())


def _installed(name: str) -> Detector:
    detectors = entry_points(group="oodbench.detectors")
    if name not in detectors.names:
        raise unknown_name("base", name, detectors.names)
    return detectors[name].load()()
