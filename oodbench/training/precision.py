"""The precision that a network trains in."""

import copy
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from .._util.devices import has_bfloat16
from .._util.randomness import seeded
from ..api.recipe import Recipe
from ..models.backbone import Backbone
from ..models.folding import quickest_layout

CHECKED_IMAGES = 16
#: Rounding moves a weight's gradient by a few percent of its length, and a faulty kernel by far more.
_TOLERANCE = 0.25
#: A gradient this much shorter than the longest is mostly rounding.
_NEGLIGIBLE = 0.01


def training_dtype(recipe: Recipe, backbone: Backbone, x: Tensor) -> torch.dtype:
    """bfloat16 only if the hardware has it, and it gives the weights float32's gradients on the images `x`."""
    may_round = recipe.precision == "auto" and has_bfloat16(x.device) and _bears_bfloat16(backbone, x)
    return torch.bfloat16 if may_round else torch.float32


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # Cached casts would outlive the step if the caller has an autocast block of its own open.
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16, cache_enabled=False)


def _bears_bfloat16(backbone: Backbone, x: Tensor) -> bool:
    layout = quickest_layout(backbone.trunk)
    # A network that cannot be checked trains in float32.
    with suppress(RuntimeError), torch.enable_grad():
        network = copy.deepcopy(backbone).to(x.device, memory_format=layout).eval().requires_grad_()  # type: ignore[call-overload]
        x = x.contiguous(memory_format=layout)
        if _has_idle_weights(network, x):
            return False
        exact, rounded = (_gradients(network, x, dtype) for dtype in (torch.float32, torch.bfloat16))
        lengths = torch.stack([each.norm() for each in exact])
        drifts = torch.stack([(a - b).norm() for a, b in zip(exact, rounded, strict=True)])
        return bool((drifts <= _TOLERANCE * lengths + _NEGLIGIBLE * lengths.max()).all())
    return False


def _gradients(network: Backbone, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    with seeded(0), autocast(x.device, dtype):
        loss = network(x).float().logsumexp(1).sum()
    return torch.autograd.grad(loss, list(network.parameters()), materialize_grads=True)


def _has_idle_weights(network: Backbone, x: Tensor) -> bool:
    """Whether a convolution has weights that meet only padding, as a 3 x 3 one has on a 1 x 1 map.

    On CPUs with AMX, PyTorch 2.14 leaves their bfloat16 gradient uninitialised, so it may pass a check by luck.
    """
    idle = list[bool]()

    def look(layer: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
        kernel, image = torch.ones(1, 1, *layer.kernel_size, requires_grad=True), torch.ones(1, 1, *inputs[0].shape[2:])
        uses = torch.autograd.grad(
            conv2d(image, kernel, None, layer.stride, layer.padding, layer.dilation).sum(), kernel
        )
        idle.append(not uses[0].all())

    hooks = [layer.register_forward_pre_hook(look) for layer in network.modules() if isinstance(layer, nn.Conv2d)]
    with seeded(0):
        network(x[:2])
    for hook in hooks:
        hook.remove()
    return any(idle)
