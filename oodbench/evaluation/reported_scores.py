"""The scores that a result reports: from fresh copies of the detector, and each a function of its own image."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._util.cache import Entry
from .._util.devices import Batcher
from .._util.digests import derive_seed
from .._util.state import move
from ..api.detector import Detector
from ..fitting.fitted_detector import FittedDetector
from ..fitting.scoring import checked_scores, deviations
from .copies import Maker

#: Rounding can tip a few images over a step in the score, and noise has a tail, so so many may differ unflagged.
_SHARE_ALLOWED = 1 / 8
_SAMPLED = 4
_SELECTION_DRAWS = 8


@dataclass(frozen=True, kw_only=True)
class Scorer:
    fitted: FittedDetector
    fresh: Maker
    batcher: Batcher

    def report(
        self, x: Tensor, *, seed: int, of: str, check_all: bool = True, on_pass: Callable[[int], None] = lambda _: None
    ) -> Entry:
        """The `scores`, a random detector's `selection`, and the flag `batch-dependent` if it is due.

        A batch is all ID or all OOD, so an image that scores otherwise alone gets the score that it has alone.
        With `check_all` off, the other images are tried alone only if a sample shows a difference.
        """
        traits = self.fitted.traits
        draws = self._draws(self.fresh(), x, seed, of, on_pass)
        together, noise = _mean(draws), deviations(draws).clamp_min(traits.noise)

        def alone(*groups: Tensor) -> Tensor:
            """One image at a time, with a copy for each group."""
            seeds = (derive_seed(seed, "alone", group.tolist()) for group in groups)
            return torch.cat([self._scores(self.fresh(), x[at], Batcher(1), next(seeds), of) for at in groups])

        everyone = torch.arange(len(x))
        sample = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))[:_SAMPLED]
        if traits.differ(alone(*sample.split(1)), together[sample], noise[sample]).any():
            single = alone(*everyone.split(1))
        elif check_all or traits.random:
            # Backwards, which shows a score that depends on the images before it.
            single = alone(everyone.flip(0)).flip(0)
        else:
            single = together
        differs = traits.differ(single, together, noise)
        facts = {"flags": ["batch-dependent"] if _are_many(differs) else []}
        if traits.random:
            return Entry({"scores": single, "selection": together}, facts)
        return Entry({"scores": single.where(differs, together)}, facts)

    def remembers(self, used: Detector, x: Tensor, *, seed: int, of: str) -> bool:
        """Whether a detector that has answered queries scores these new images otherwise than a fresh one."""
        traits = self.fitted.traits
        after, fresh = (self._draws(detector, x, seed, of) for detector in (used, self.fresh()))
        return _are_many(traits.differ(_mean(after), _mean(fresh), deviations(fresh).clamp_min(traits.noise)))

    def _draws(
        self, detector: Detector, x: Tensor, seed: int, of: str, on_pass: Callable[[int], None] = lambda _: None
    ) -> Tensor:
        seeds = [derive_seed(seed, number) for number in range(_SELECTION_DRAWS if self.fitted.traits.random else 1)]
        return torch.stack([self._scores(detector, x, self.batcher, each, of, on_pass) for each in seeds])

    def _scores(
        self,
        detector: Detector,
        x: Tensor,
        batcher: Batcher,
        seed: int,
        of: str,
        on_pass: Callable[[int], None] = lambda _: None,
    ) -> Tensor:
        move(detector, x.device)
        return checked_scores(detector, self.fitted.spec.name, x, batcher=batcher, seed=seed, of=of, on_pass=on_pass)


def _mean(draws: Tensor) -> Tensor:
    # Divided first, so that the sum of large scores does not overflow.
    return (draws / len(draws)).sum(0)


def _are_many(differs: Tensor) -> bool:
    return bool(differs.float().mean() > _SHARE_ALLOWED)
