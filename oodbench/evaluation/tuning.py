"""Finding the quickest way to differentiate a detector on this hardware, by trying."""

import contextlib
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from .._util.devices import Batcher, has_bfloat16, synchronise
from .._util.randomness import Streams, seeded
from ..api.detector import Detector
from ..api.objective import Meter, NonFiniteScore, Objective, Target, safe_factor
from ..api.threat import l2_norm
from ..models.backbone import Backbone
from ..models.folding import FoldedTrunk
from ..models.winograd import may_gain_by_winograd, use_winograd
from ..models.winograd_kernel import has_kernel

#: Raise it when a change can give the same detector another tuning.
VERSION = 2
_CHECKED_IMAGES = 16
_SCORE_TOLERANCE = 0.03
_GRADIENT_TOLERANCE = 0.25
# Below this, overhead rules and timings are noise, so the choice is fixed and repeats from cache to cache.
_FLOPS_WORTH_MEASURING = 5e6
_SECONDS_A_TRIAL = 0.25
_GAIN_WORTH_A_CHANGE = 1.08
#: The rate of a tuning that fails.
_UNUSABLE = 1e-9
#: Compiling takes about a minute and gains perhaps a fifth.
SECONDS_WORTH_COMPILING = 600


@dataclass(frozen=True, kw_only=True)
class Tuning:
    batch_size: int
    #: A frozen copy, with batch norm folded and channels last. Without it the detector itself is attacked.
    folded: bool = False
    bfloat16: bool = False
    winograd: bool = False
    compiled: bool = False

    @property
    def may_compile(self) -> bool:
        """torch.compile cannot enter our own kernel for Winograd's algorithm."""
        return not self.winograd or (self.bfloat16 and not has_kernel(torch.bfloat16))


class _CompiledTrunk(nn.Module):
    """Compiled for gradients of full batches alone, since every other case would be compiled anew."""

    def __init__(self, trunk: nn.Module, batch_size: int) -> None:
        super().__init__()
        self.eager, self.batch_size = trunk, batch_size
        self.compiled = torch.compile(trunk.forward, dynamic=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.compiled(x) if x.requires_grad and len(x) == self.batch_size else self.eager(x)


def passes_to_choose(batch_sizes: list[int]) -> int:
    """About how many images `Tuner.choose` takes gradients of, for the progress bar."""
    return 4 * _CHECKED_IMAGES + 3 * (2 * batch_sizes[0] + sum(batch_sizes))


def tuned_copy(detector: Detector, backbone: Backbone | None, tuning: Tuning) -> tuple[Detector, Backbone | None]:
    if not tuning.folded:
        return detector, backbone
    # deepcopy takes what its memo holds in place of copying, which swaps each trunk wherever it is referred to.
    memo: dict[int, object] = {}
    for module in {*detector.modules(), backbone}:
        if isinstance(module, Backbone):
            trunk = FoldedTrunk(module.trunk, torch.bfloat16 if tuning.bfloat16 else torch.float32)
            trunk.keep_pixels_exact(module.trunk)
            memo[id(module.trunk)] = _CompiledTrunk(trunk, tuning.batch_size) if tuning.compiled else trunk
    detector, backbone = copy.deepcopy((detector, backbone), memo)
    if tuning.winograd:
        use_winograd(nn.ModuleList(filter(None, (detector, backbone))))
    return detector.requires_grad_(False), backbone


def _has_hooks(detector: Detector) -> bool:
    """A hook is tied to the original's layers and state, so a copy would not be the same function."""
    return any(module._forward_hooks or module._forward_pre_hooks for module in detector.modules())


class Tuner:
    """Times one change at a time on held-out images `x`, and keeps it if it is faithful and clearly quicker."""

    def __init__(
        self,
        detector: Detector,
        x: Tensor,
        *,
        spread: float,
        differentiable: bool,
        on_pass: Callable[[int], None] = lambda images: None,
    ) -> None:
        self._meter = Meter(on_pass=on_pass)
        self._detector, self._x, self._spread, self._differentiable = detector, x, spread, differentiable
        self._plain = self._probe(detector)
        # A copy that wrongly reads what the original last computed must not find the right answer there.
        with torch.no_grad(), seeded(0):
            detector.score(1 - self._batch(_CHECKED_IMAGES))

    def choose(self, batch_sizes: list[int]) -> tuple[Tuning, float]:
        """The best tuning short of compiling, and its gradients a second. The first batch size is the default."""
        best = Tuning(batch_size=batch_sizes[0], folded=True)
        if _has_hooks(self._detector) or not self._is_faithful(best):
            best = replace(best, folded=False)
        rate = self._rate(best)
        if self._is_tiny():
            return best, rate
        if best.folded and has_bfloat16(self._x.device) and self._is_faithful(rounded := replace(best, bfloat16=True)):
            best, rate = self._quicker(best, rate, rounded)
        tiled = replace(best, winograd=True)
        if best.folded and may_gain_by_winograd(self._detector) and self._is_faithful(tiled):
            best, rate = self._quicker(best, rate, tiled)
        for size in batch_sizes[1:]:
            best, rate = self._quicker(best, rate, replace(best, batch_size=size))
        return best, rate

    def can_adopt(self, tuning: Tuning, flops: int) -> bool:
        """Whether the tuning of a bare backbone, whose convolutions take `flops`, serves this detector too."""
        is_one_pass = self.convolution_flops() == flops
        return is_one_pass and tuning.folded and not _has_hooks(self._detector) and self._is_faithful(tuning)

    def try_compiling(self, best: Tuning) -> tuple[Tuning, float]:
        compiled, rate = replace(best, compiled=True), self._rate(best)
        return self._quicker(best, rate, compiled) if best.folded and self._is_faithful(compiled) else (best, rate)

    def _is_tiny(self) -> bool:
        # The counter takes seconds to import torch's compiler, and most networks' convolutions settle the matter.
        if self.convolution_flops() >= _FLOPS_WORTH_MEASURING:
            return False
        # The counter cannot follow a score that takes gradients itself.
        with contextlib.suppress(RuntimeError), FlopCounterMode(display=False) as counter, torch.no_grad(), seeded(0):
            self._detector.score(self._x[:1].clone())
            return counter.get_total_flops() < _FLOPS_WORTH_MEASURING
        return False

    def convolution_flops(self) -> int:
        flops = list[int]()

        def count(layer: nn.Conv2d, inputs: object, output: Tensor) -> None:
            flops.append(2 * output.numel() * layer.weight[0].numel())

        with contextlib.ExitStack() as hooks, torch.no_grad(), seeded(0):
            for layer in self._detector.modules():
                if type(layer) is nn.Conv2d:
                    hooks.enter_context(layer.register_forward_hook(count))
            # Two images, since a layer that takes batch statistics may refuse a single one.
            self._detector.score(self._batch(2))
        return sum(flops) // 2

    def _quicker(self, best: Tuning, rate: float, rival: Tuning) -> tuple[Tuning, float]:
        rival_rate = self._rate(rival)
        return (rival, rival_rate) if rival_rate > _GAIN_WORTH_A_CHANGE * rate else (best, rate)

    def _objective(self, detector: Detector, batch_size: int) -> Objective:
        target = Target(
            detector=detector, spread=self._spread, differentiable=self._differentiable, batcher=Batcher(batch_size)
        )
        return Objective(target, sign=1, random=Streams([]), meter=self._meter)

    def _batch(self, size: int) -> Tensor:
        return self._x[torch.arange(size) % len(self._x)]

    def _probe(self, detector: Detector, size: int = _CHECKED_IMAGES) -> tuple[Tensor, Tensor]:
        with seeded(0):
            return self._objective(detector, size).gradient(self._batch(size))

    def _is_faithful(self, tuning: Tuning) -> bool:
        # Whatever stops a copy, from an untraceable layer to a missing compiler, only means that it is not used.
        with contextlib.suppress(Exception):
            detector, _ = tuned_copy(self._detector, None, tuning)
            size = tuning.batch_size if tuning.compiled else _CHECKED_IMAGES
            scores, gradient = self._probe(detector, size)
            plain_scores, plain_gradient = self._probe(self._detector, size) if tuning.compiled else self._plain
            drift = l2_norm((gradient - plain_gradient).double()) / l2_norm(plain_gradient.double()).clamp_min(1e-300)
            close = (scores - plain_scores).abs().mean() <= _SCORE_TOLERANCE * self._spread * safe_factor(self._spread)
            return bool(close and drift.mean() <= _GRADIENT_TOLERANCE)
        return False

    def _rate(self, tuning: Tuning) -> float:
        """From the quickest of a few passes, which other work on the machine disturbs least."""
        objective = self._objective(tuned_copy(self._detector, None, tuning)[0], tuning.batch_size)
        x, times = self._batch(tuning.batch_size), list[float]()
        while len(times) < 3 or sum(times[1:]) < _SECONDS_A_TRIAL:
            started = time.perf_counter()
            try:
                objective.gradient(x)
            except NonFiniteScore:
                return _UNUSABLE
            synchronise(x.device)
            times.append(time.perf_counter() - started)
        ran_out_of_memory = objective.target.batcher.size < tuning.batch_size
        return _UNUSABLE if ran_out_of_memory else len(x) / min(times)
