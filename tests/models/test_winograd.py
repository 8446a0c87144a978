import copy
import shutil
import sys
from functools import cache

import pytest
import torch
from torch import nn

from oodbench import Detector
from oodbench.attacking.bpda import straight_through
from oodbench.models import Backbone, winograd_kernel
from oodbench.models.folding import FoldedTrunk, Opaque
from oodbench.models.winograd import WinogradConv, use_winograd
from oodbench.models.winograd_kernel import KernelConv, has_kernel
from oodbench.training.adversary import Adversary

needs_compiler = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and GCC")
needs_rounded_kernel = pytest.mark.skipif(not has_kernel(torch.bfloat16), reason="needs AVX-512's bfloat16, and no AMX")


def relative_error(found, wanted):
    return ((found.float() - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.04)])
@pytest.mark.parametrize("size", [(1, 1), (4, 4), (5, 7), (36, 33)])
def test_values_and_gradients_are_those_of_the_convolution(size, dtype, tolerance):
    torch.manual_seed(0)
    conv, x = nn.Conv2d(6, 5, 3, padding=1).requires_grad_(False), torch.randn(5, 6, *size, requires_grad=True)
    weights = torch.randn(5, 5, *size)
    wanted, found = conv(x), WinogradConv(copy.deepcopy(conv).to(dtype))(x.to(dtype))
    slopes = [torch.autograd.grad((weights * each).sum(), x)[0] for each in (found, wanted)]
    assert relative_error(found, wanted) < tolerance and relative_error(*slopes) < tolerance


@needs_compiler
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(("count", "size"), [(0, (4, 4)), (1, (1, 1)), (7, (4, 4)), (3, (5, 7)), (2, (36, 33))])
def test_the_kernel_gives_the_values_and_gradients_of_the_convolution(count, size, stride, threads, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    conv = nn.Conv2d(64, 32, 3, stride, padding=1).requires_grad_(False)
    x, quick = torch.randn(count, 64, *size, requires_grad=True), WinogradConv(conv)
    assert isinstance(quick.ahead, KernelConv)
    wanted, found = conv(x), quick(x)
    weights = torch.randn_like(wanted)
    slopes = [torch.autograd.grad((weights * each).sum(), x)[0] for each in (found, wanted)]
    torch.testing.assert_close([found, slopes[0]], [wanted, slopes[1]], atol=3e-5, rtol=0)


@needs_compiler
@pytest.mark.parametrize("x", [torch.zeros(1, 16, 4, 4), torch.zeros(1, 32, 4, 4).half(), torch.zeros(4, 32, 4)])
def test_the_kernel_refuses_images_that_it_would_misread(x):
    with pytest.raises(RuntimeError, match="float32 images of 32 channels"):
        WinogradConv(nn.Conv2d(32, 32, 3, padding=1))(x)


@needs_compiler
@pytest.mark.parametrize(("compiler", "panel"), [("no-such-compiler", None), ("g++ -U__AVX512F__ -U__AVX__", 8)])
def test_a_network_gives_the_same_values_with_narrow_vectors_and_without_a_compiler(compiler, panel, monkeypatch):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(winograd_kernel, "_library", library := cache(winograd_kernel._library.__wrapped__))
    layers = nn.Conv2d(64, 64, 3, padding=1, bias=False), nn.ReLU(inplace=True), nn.Conv2d(64, 64, 3, 2, padding=1)
    network, x = nn.Sequential(*layers).requires_grad_(False), torch.randn(2, 64, 6, 6, requires_grad=True)
    wanted = network(x)
    use_winograd(network)
    assert (library(torch.float32) and library(torch.float32).panel_width()) == panel
    assert relative_error(network(x), wanted) < 1e-5


@needs_rounded_kernel
@pytest.mark.parametrize("scale", [1e-28, 1, 1e30])
@pytest.mark.parametrize(("channels", "size"), [(32, (1, 1)), (64, (5, 7)), (512, (4, 4))])
def test_in_bfloat16_the_kernel_errs_by_little_more_than_the_rounding_of_its_output(channels, size, scale):
    """A saturated softmax gives tiny gradients, and one image's must not drown in another's."""
    torch.manual_seed(0)
    conv = nn.Conv2d(channels, 64, 3, padding=1, bias=False).bfloat16().requires_grad_(False)
    scales = torch.tensor([scale, 1, 1], dtype=torch.float64).view(3, 1, 1, 1)
    x, weights = ((torch.randn(3, each, *size) * scales).bfloat16() for each in (channels, 64))
    found, wanted = WinogradConv(conv)(x.requires_grad_()), conv.double()(wide := x.double())
    slopes = torch.autograd.grad(found, x, weights)[0], torch.autograd.grad(wanted, wide, weights.double())[0]
    for ours, exact in (found, wanted), slopes:
        assert relative_error(ours / scales, exact / scales) < 0.004


@needs_rounded_kernel
def test_in_bfloat16_the_largest_sums_do_not_overflow_and_zeros_and_nans_stay_what_they_are():
    conv = nn.Conv2d(2048, 32, 3, padding=1, bias=False).bfloat16().requires_grad_(False)
    conv.weight.fill_(1)[0] = 0
    x = torch.ones(3, 2048, 4, 4).bfloat16()
    x[1], x[2, 5, 1, 1] = 0, torch.nan
    found = WinogradConv(conv)(x)
    torch.testing.assert_close(found[:2], conv(x[:2]), atol=0, rtol=0.02)
    assert found[2, :, 1, 1].isnan().all()


class Viewed(nn.Module):
    """It fails on images with their channels last."""

    def forward(self, x):
        return x.view(len(x), -1)


@pytest.mark.parametrize(
    ("kind", "wrap", "flatten"),
    [(nn.Sequential, None, nn.Flatten), (Opaque, None, Viewed), (nn.Sequential, nn.utils.spectral_norm, nn.Flatten)],
)
def test_the_training_adversary_follows_the_weights_of_wide_convolutions(kind, wrap, flatten):
    conv = nn.Conv2d(64, 64, 3, padding=1)
    trunk = kind(nn.Conv2d(3, 64, 1), wrap(conv) if wrap else conv, flatten())
    backbone, x = Backbone(trunk, nn.Linear(1024, 2), channels=3).eval(), torch.rand(2, 3, 4, 4)
    adversary = Adversary(backbone)
    for _ in range(2):
        for weight in conv.parameters():
            nn.init.normal_(weight)
        assert relative_error(adversary.frozen()(x), backbone.features(x)) < 1e-4


@needs_rounded_kernel
def test_so_does_the_adversary_of_a_training_in_bfloat16():
    trunk = nn.Sequential(nn.Conv2d(3, 64, 1), conv := nn.Conv2d(64, 64, 3, padding=1), nn.Flatten())
    backbone, x = Backbone(trunk, nn.Linear(1024, 2), channels=3).eval(), torch.rand(2, 3, 4, 4)
    adversary = Adversary(backbone, torch.bfloat16)
    for _ in range(2):
        nn.init.normal_(conv.weight)
        assert relative_error(adversary.frozen()(x), backbone.features(x)) < 0.01


def test_only_wide_plain_3_x_3_convolutions_are_replaced():
    changes = [{}, {"stride": 3}, {"groups": 2}, {"padding_mode": "reflect"}, {"in_channels": 3}, {"padding": 0}]
    usual = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    use_winograd(network := nn.Sequential(*(nn.Conv2d(**usual | each) for each in changes)))
    assert [isinstance(layer.forward.__self__, WinogradConv) for layer in network] == [True] + [False] * 5


def test_second_derivatives_and_bpda_pass_through_it():
    class Energy(Detector):
        def score(self, x):
            return self.conv(x).square().sum((1, 2, 3)).detach()

    plain, tiled, x = Energy(), Energy(), torch.rand(2, 3, 6, 6, requires_grad=True)
    plain.conv = nn.Conv2d(3, 4, 3, padding=1).requires_grad_(False)
    tiled.conv = WinogradConv(plain.conv)

    def derivatives(detector):
        (first,) = torch.autograd.grad(straight_through(detector, x).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), x)[0]

    torch.testing.assert_close(derivatives(tiled), derivatives(plain), atol=1e-4, rtol=1e-4)


def test_a_bfloat16_trunk_sees_a_change_of_a_pixel_that_bfloat16_would_round_away():
    source = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1, eps=1e-12), nn.Conv2d(1, 1, 1, bias=False)).eval()
    for weight, value in ((source[0].weight, 1), (source[0].bias, -0.75), (source[2].weight, 1)):
        nn.init.constant_(weight, value)
    trunk, x = FoldedTrunk(source, torch.bfloat16), torch.full((1, 1, 2, 2), 0.751)
    assert not trunk(x).any()
    trunk.keep_pixels_exact(source)
    torch.testing.assert_close(trunk(x), source(x), atol=0, rtol=0.01)
