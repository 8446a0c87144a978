"""Losses that several detectors share."""

from torch import Tensor
from torch.nn.functional import cross_entropy, softplus

from oodbench.models import flatness

#: The label of an outlier, whose target is the uniform distribution.
UNIFORM = -1


def to_uniform(logits: Tensor) -> Tensor:
    """The cross-entropy to the uniform label, which is at least log K."""
    return -flatness(logits)


def to_label_or_uniform(logits: Tensor, labels: Tensor) -> Tensor:
    return to_uniform(logits).where(labels == UNIFORM, cross_entropy(logits, labels.clamp_min(0), reduction="none"))


def divergence(logits: Tensor, moved: Tensor) -> Tensor:
    """KL(softmax(logits) || softmax(moved))."""
    return (logits.softmax(dim=1) * (logits.log_softmax(dim=1) - moved.log_softmax(dim=1))).sum(dim=1)


def misordered(of_id: Tensor, of_outliers: Tensor) -> Tensor:
    """A smooth share of the pairs of an ID image and an outlier in which the ID image has the higher score."""
    return softplus(of_id[:, None] - of_outliers).mean()
