"""Letting detectors on one frozen backbone share its passes over the same clean images."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from .._util.cache import Cache, Entry
from .._util.devices import describe_device
from .._util.digests import digest, tensors_digest
from .._util.plugin_source import is_users
from .._util.state import attributes_of, is_plain, tensors_of
from ..models.backbone import Backbone, features_from

#: Raise it when a change moves the features that the same weights give.
VERSION = 1
_MOST_BYTES = 256 * 2**20


@dataclass
class _Passes:
    """The features that one backbone gave, by the digest of the batch."""

    layers: str = ""
    weights: list[Tensor] = field(default_factory=list)
    features: OrderedDict[str, Tensor] = field(default_factory=OrderedDict)

    @cached_property
    def identity(self) -> str:
        weights = tensors_digest({str(number): weight for number, weight in enumerate(self.weights)})
        return digest(VERSION, self.layers, weights, torch.__version__, describe_device(self.weights[0].device))

    def is_of(self, layers: str, weights: list[Tensor]) -> bool:
        return layers == self.layers and all(map(torch.equal, weights, self.weights))

    def keep(self, key: str, features: Tensor) -> None:
        self.features[key] = features
        while len(self.features) > max(_MOST_BYTES // features.nbytes, 1):
            self.features.popitem(last=False)


#: Only the backbone that was used last is kept.
_latest = [_Passes()]


@contextmanager
def sharing_passes(detector: nn.Module, cache: Cache | None = None) -> Iterator[None]:
    """Within this, a backbone's features of a batch come from memory if an equal backbone has seen that batch.

    With a `cache`, they are kept for later runs too.
    """
    with ExitStack() as stack:
        for each in detector.modules():
            if type(each) is Backbone and "features" not in vars(each):
                stack.enter_context(features_from(each, partial(_features, each, cache)))
        yield


def forget() -> None:
    _latest[0] = _Passes()


def _features(backbone: Backbone, cache: Cache | None, x: Tensor) -> Tensor:
    compute = partial(Backbone.features, backbone)
    # A GPU takes longer to look a batch up than to pass it.
    if not x.is_cpu or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not _is_pure(backbone.trunk):
        return compute(x)
    # Looked at for every batch, since a score may change its backbone as it goes.
    kinds = [type(module).__name__ for module in backbone.trunk.modules()]
    settings = {path: value for path, value in attributes_of(backbone.trunk) if is_plain(value)}
    weights = tensors_of(backbone.trunk) | {".mean": backbone.mean, ".std": backbone.std}
    if not _latest[0].is_of(layers := digest(kinds, settings, list(weights)), list(weights.values())):
        _latest[0] = _Passes(layers, [weight.detach().clone() for weight in weights.values()])
    passes, key = _latest[0], digest(tensors_digest({"x": x}), x.stride(), torch.get_num_threads())
    entry = cache.load(f"passes/{passes.identity}-{key}") if cache and key not in passes.features else None
    known = entry.tensors["features"] if entry else passes.features.get(key)
    # Two of the images are passed all the same, which shows any difference that the weights do not, and randomness.
    if known is None or not _agree(known[:2], compute(x[:2])):
        known = compute(x)
        if cache:
            cache.save(f"passes/{passes.identity}-{key}", Entry({"features": known}))
    passes.keep(key, known)
    return known.clone()


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= 1e-5 * first.abs().max())


def _is_pure(trunk: nn.Module) -> bool:
    """Whether a pass has no effects: no hook, no layer in training mode, and none of the user's own code."""
    everywhere = torch.nn.modules.module._global_forward_hooks or torch.nn.modules.module._global_forward_pre_hooks
    return not everywhere and not any(
        m.training or m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) or is_users(type(m).__module__)
        for m in trunk.modules()
    )
