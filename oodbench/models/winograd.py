"""Winograd's 3 x 3 convolution (Lavin and Gray, arXiv 1509.09308), which needs up to four times fewer products."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from .winograd_kernel import KernelConv, kernel_suits, tile_transforms

#: With fewer channels, the transforms cost more than the products save.
_LEAST_CHANNELS = 64
#: So many tiles at a time stay in a CPU's cache.
_TILES_A_PASS = 256


def may_gain_by_winograd(network: nn.Module) -> bool:
    """Only on a CPU, since cuDNN chooses such algorithms itself."""
    return any(layer.stride == (1, 1) for layer in _wide_convolutions(network))


def use_winograd(network: nn.Module) -> None:
    """Run the wide 3 x 3 convolutions of a frozen network by it, with the weights that they have now."""
    for layer in filter(_is_quicker, _wide_convolutions(network)):
        # The layer stays in its place, for code that reads its weights or hooks its output.
        layer.forward = WinogradConv(layer).forward  # type: ignore[method-assign, assignment]


def _wide_convolutions(network: nn.Module) -> Iterator[nn.Conv2d]:
    for layer in network.modules():
        # A hook may make the weights anew for each pass, as that of spectral normalisation does.
        if type(layer) is nn.Conv2d and layer.weight.is_cpu and not layer._forward_pre_hooks:
            shape = layer.kernel_size, layer.padding, layer.dilation, layer.groups, layer.padding_mode
            is_wide = min(layer.in_channels, layer.out_channels) >= _LEAST_CHANNELS
            if is_wide and shape == ((3, 3), (1, 1), (1, 1), 1, "zeros"):
                yield layer


def _is_quicker(layer: nn.Conv2d) -> bool:
    """PyTorch's own convolution is harder to beat in bfloat16."""
    weight = layer.weight
    if weight.dtype == torch.float32:
        return layer.stride == (1, 1) or (layer.stride == (2, 2) and kernel_suits(weight))
    is_wider = min(weight.shape[:2]) >= 2 * _LEAST_CHANNELS
    return weight.dtype == torch.bfloat16 and layer.stride == (1, 1) and (is_wider or kernel_suits(weight))


class WinogradConv(nn.Module):
    """A convolution with fixed weights, and a gradient for its input alone."""

    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        self.stride, weight = conv.stride[0], conv.weight.detach()
        # Adding even zeros makes a new tensor. Autograd lets no later layer change a function's view in place.
        self.bias = weight.new_zeros(len(weight)) if conv.bias is None else conv.bias
        self.ahead: nn.Module
        self.back: nn.Module
        if kernel_suits(weight):
            self.ahead, self.back = (KernelConv(weight, self.stride, transposed) for transposed in (False, True))
        else:
            # In bfloat16, large tiles are off by a percent or two. A gradient bears that, but a score does not.
            self.ahead = _Tiled(weight, 4 if weight.dtype == torch.float32 else 2)
            self.back = _Tiled(weight.flip(2, 3).transpose(0, 1), 4)

    def forward(self, x: Tensor) -> Tensor:
        size = [-(-side // self.stride) for side in x.shape[2:]]
        return _Affine.apply(x, self.ahead, self.back, size, self.bias)


class _Affine(torch.autograd.Function):
    """A linear map to images of a size, given with its transpose, and then a bias."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, ahead: nn.Module, back: nn.Module, size: Sequence[int], bias: Tensor | None
    ) -> Tensor:
        context.transpose = back, ahead, x.shape[2:], None
        # Not `detach`, which BPDA lets gradients through.
        return ahead(x.data, size, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        return _Affine.apply(gradient, *context.transpose), None, None, None, None


class _Tiled(nn.Module):
    """In PyTorch's own operations, which serve any precision and need no compiler. The stride is 1."""

    into: Tensor
    filters: Tensor
    out_of: Tensor

    def __init__(self, weight: Tensor, side: int) -> None:
        super().__init__()
        self.side = side
        into, of_filters, out_of = (each.kron(each) for each in tile_transforms(side))
        filters = of_filters.float() @ weight.float().permute(2, 3, 1, 0).reshape(9, -1)
        tensors = {"into": into, "filters": filters.unflatten(1, (-1, len(weight))), "out_of": out_of}
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor.to(weight.dtype))

    def forward(self, x: Tensor, size: Sequence[int], bias: Tensor | None) -> Tensor:
        (count, channels), (height, width), side, points = x.shape[:2], size, self.side, len(self.into)
        down, across, step = -(-height // side), -(-width // side), side + 2
        y = x.new_empty(count, down, side, across, side, self.filters.shape[2])
        images = max(_TILES_A_PASS // (down * across), 1)
        for part, target in zip(x.permute(0, 2, 3, 1).split(images), y.split(images), strict=True):
            padded = pad(part, (0, 0, 1, across * side - width + 1, 1, down * side - height + 1))
            tiles = padded.unfold(1, step, side).unfold(2, step, side).permute(4, 5, 0, 1, 2, 3).reshape(points, -1)
            products = (self.into @ tiles).view(points, -1, channels) @ self.filters
            found = (self.out_of @ products.view(points, -1)).view(side, side, len(part), down, across, -1)
            target.copy_(found.permute(2, 3, 0, 4, 1, 5))
        y = y.view(count, down * side, across * side, -1)[:, :height, :width].permute(0, 3, 1, 2)
        return y if bias is None else y + bias[:, None, None]
