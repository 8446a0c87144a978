"""The one training adversary: PGD on a loss of a backbone's features."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from .._util.devices import Batcher
from ..api.threat import Threat, per_image
from ..attacking.ascent import ascend, fixed_steps
from ..models.backbone import Backbone
from ..models.folding import FoldedTrunk, Opaque
from ..models.winograd import may_gain_by_winograd, use_winograd
from ..models.winograd_kernel import has_kernel

#: The steps of PGD in each adversarial training of a backbone.
ATTACK_STEPS = {"fast": 1, "pgd": 10}


class Adversary:
    """Attacks a folded copy of a backbone in evaluation mode, which follows the backbone as it trains."""

    def __init__(self, backbone: Backbone, dtype: torch.dtype = torch.float32) -> None:
        self._backbone, self._dtype = backbone, dtype

    def frozen(self) -> Callable[[Tensor], Tensor]:
        """A function from images to the features that the present weights give."""
        self._trunk.refresh(self._backbone.trunk)
        may_gain = not isinstance(self._backbone.trunk, Opaque) and may_gain_by_winograd(self._trunk)
        if may_gain and (self._dtype == torch.float32 or has_kernel(self._dtype)):
            use_winograd(self._trunk)
        return lambda x: self._trunk((x - self._backbone.mean) / self._backbone.std)

    def attack(
        self,
        x: Tensor,
        threat: Threat,
        loss: Callable[..., Tensor],
        *targets: Tensor,
        steps: int,
        start: Tensor | None = None,
    ) -> Tensor:
        """Raise `loss(features, *targets)`, which gives one value an image, from a random start.

        One step is 1.25 eps long, as in fast adversarial training. More steps are shorter, down to eps / 4.
        """
        features, move = self.frozen(), fixed_steps(threat, threat.eps * max(1.25 / steps, 0.25))

        def climb(clean: Tensor, first: Tensor, *own: Tensor) -> tuple[Tensor]:
            objective = _Loss(lambda images: loss(features(images), *own))
            return (ascend(objective, clean, threat, steps=steps, move=move, start=first),)

        return Batcher(_piece(x)).map(climb, x, _random_start(x, threat) if start is None else start, *targets)[0]

    def attack_labels(self, x: Tensor, threat: Threat, labels: Tensor, *, steps: int) -> Tensor:
        def loss(features: Tensor, own: Tensor) -> Tensor:
            return cross_entropy(self._backbone.head(features), own, reduction="none")

        start = torch.cat([_backbones_start(piece, threat) for piece in x.split(_piece(x))])
        return self.attack(x, threat, loss, labels, steps=steps, start=start)

    @cached_property
    def _trunk(self) -> FoldedTrunk:
        return FoldedTrunk(self._backbone.trunk, self._dtype)


@dataclass
class _Loss:
    of: Callable[[Tensor], Tensor]

    def value(self, x: Tensor) -> Tensor:
        return self.of(x)

    def gradient(self, x: Tensor) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            loss = self.of(x)
            # A user's model may cut its input off from autograd.
            if not loss.requires_grad:
                return loss, torch.zeros_like(x)
            gradient = torch.autograd.grad(loss.sum(), x, materialize_grads=True)[0]
        return loss.detach(), gradient.nan_to_num(0.0, 1e30, -1e30)


def _piece(x: Tensor) -> int:
    """Batches of 64 stay in a CPU's cache."""
    return 64 if x.device.type == "cpu" else len(x)


def _random_start(x: Tensor, threat: Threat) -> Tensor:
    if threat.norm == "linf":
        return x + threat.eps * (2 * torch.rand_like(x) - 1)
    return x + threat.eps * torch.rand_like(x[:, :1, :1, :1]) * threat.direction(torch.randn_like(x))


def _backbones_start(x: Tensor, threat: Threat) -> Tensor:
    """The law of `_random_start`, rounded otherwise. With either in the other's place, a seed gives other weights."""
    if threat.norm == "linf":
        return x + torch.empty_like(x).uniform_(-threat.eps, threat.eps)
    return x + per_image(x.new_empty(len(x)).uniform_(0, threat.eps), x) * threat.direction(torch.randn_like(x))
