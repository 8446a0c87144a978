"""Winograd's matrices, and compiling and calling winograd.cpp, which is far quicker than PyTorch's own steps."""

import ctypes
import itertools
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn

#: For each side of a tile, the points at which its polynomials are evaluated. These give the least rounding.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}
#: The kernel takes channels in groups, and none is wider than this.
_CHANNEL_GROUP = 32
#: The kernel is built once for each type of image.
_FLAGS = {torch.float32: [], torch.bfloat16: ["-DBFLOAT16"]}
#: With a stride of 2, the even and the odd pixels each meet a filter of stride 1. These are its taps, or None for 0.
_TAPS: dict[int, list[tuple[int | None, ...]]] = {1: [(0, 1, 2)], 2: [(None, 1, None), (0, 2, None)]}


def tile_transforms(side: int) -> tuple[Tensor, Tensor, Tensor]:
    """In one dimension: for a tile of the input, for a filter, and from their product to the output."""
    points = torch.tensor(_POINTS[side], dtype=torch.float64)

    def powers(count: int) -> Tensor:
        # The last row stands for the point at infinity.
        return torch.vstack([torch.linalg.vander(points, N=count), torch.eye(count)[-1]])

    into = powers(side + 2).inverse().T
    # With these scales, every entry of the input's transform is exact in bfloat16.
    scales = points.new_tensor([(point - points[points != point]).prod() for point in points] + [1])[:, None]
    return (into * scales).round(decimals=9).contiguous(), powers(3) / scales, powers(side).T.contiguous()


def has_kernel(dtype: torch.dtype) -> bool:
    return dtype in _FLAGS and _library(dtype) is not None


def kernel_suits(weight: Tensor) -> bool:
    return not any(channels % _CHANNEL_GROUP for channels in weight.shape[:2]) and has_kernel(weight.dtype)


@cache
def _library(dtype: torch.dtype) -> ctypes.CDLL | None:
    """Built for this very CPU, which takes a second. It is None without a C++ compiler that has OpenMP."""
    # Elsewhere, an OpenMP library beside PyTorch's own can abort the process.
    if sys.platform != "linux":
        return None
    into, _, out_of = (",".join(map(str, matrix.flatten().tolist())) for matrix in tile_transforms(4))
    compiler, source = shlex.split(os.environ.get("CXX") or "c++"), Path(__file__).with_name("winograd.cpp")
    flags = ["-std=gnu++17", "-O3", "-march=native", "-fopenmp", "-shared", "-fPIC", *_FLAGS[dtype]]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        built, matrices = f"{folder}/winograd.so", [f"-DINTO_ENTRIES={into}", f"-DOUT_OF_ENTRIES={out_of}"]
        try:
            subprocess.run([*compiler, *flags, *matrices, str(source), "-o", built], check=True, capture_output=True)
            return ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            return None


class KernelConv(nn.Module):
    """A 3 x 3 convolution with a padding of 1, or its transpose, for weights that `kernel_suits`."""

    def __init__(self, weight: Tensor, stride: int, transposed: bool) -> None:
        super().__init__()
        self.dtype, library, of_filter = weight.dtype, _library(weight.dtype), tile_transforms(4)[1].float()
        assert library is not None
        weight = weight.transpose(0, 1) if transposed else weight
        self.outputs, self.inputs, self.stride, self.transposed = len(weight), weight.shape[1], stride, transposed
        width, words = library.panel_width(), self.inputs * weight.itemsize // 4
        panels = weight.unflatten(0, (-1, width)).permute(0, 2, 3, 4, 1).contiguous().float()
        picks = [torch.tensor([[float(tap == k) for k in range(3)] for tap in taps]) for taps in _TAPS[stride]]
        of_taps = [of_filter @ (pick.flip(0) if transposed else pick) for pick in picks]
        self._phases = {}
        for row, column in itertools.product(range(stride), repeat=2):
            used = (matrix := of_taps[row].kron(of_taps[column])).any(1)
            matrix = matrix[used].contiguous()
            filters = panels.new_empty(len(matrix), len(panels), words + 1, width)
            sizes = len(matrix), len(panels), self.inputs
            library.transform_filters(_address(panels), _address(matrix), *sizes, _address(filters))
            self._phases[row, column] = filters, used

    def forward(self, x: Tensor, size: Sequence[int], bias: Tensor | None) -> Tensor:
        library = _library(self.dtype)
        assert library is not None
        # The kernel reads raw memory, and checks nothing.
        if (x.dtype, x.is_cpu, x.dim(), x.shape[1]) != (self.dtype, True, 4, self.inputs):
            raise RuntimeError(f"Expected {self.dtype} images of {self.inputs} channels, not {x.dtype} {[*x.shape]}.")
        x = x.contiguous(memory_format=torch.channels_last)
        y = torch.empty(len(x), self.outputs, *size, dtype=x.dtype, memory_format=torch.channels_last)
        start = x.new_zeros(self.outputs) if bias is None else bias.contiguous()
        for (row, column), (filters, used) in self._phases.items():
            phase = (y if self.transposed else x)[:, :, row :: self.stride, column :: self.stride]
            source, target = (x, phase) if self.transposed else (phase, y)
            is_first = self.transposed or row == column == 0
            addresses = _address(filters), _address(used), _address(start) if is_first else None
            library.convolve(_images(source), _images(target), *addresses, torch.get_num_threads())
        return y


def _address(tensor: Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.data_ptr())


def _images(x: Tensor) -> ctypes.Array[ctypes.c_int64]:
    """The struct `Images` of winograd.cpp."""
    return (ctypes.c_int64 * 8)(x.data_ptr(), *x.shape, x.stride(0), x.stride(2), x.stride(3))
