"""The residual networks of OpenOOD, RobustBench and torchvision, known by the names of their weights."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ..._util.errors import OodbenchError, blamed_on
from ...data.names import listed
from .checkpoints import Checkpoint, Weights, is_needless, is_statistic
from .model import NORMALISATIONS, ModelSettings, Network, Normalisation

Layer = TypeVar("Layer", bound=nn.Module)

_FIRST_BLOCK = re.compile(r"(.*\.)?((layer1|block1\.layer)\.0\.bn1|(layer\.0\.block|layer_0)\.0\.batchnorm_0)\.weight")
_DEEPMIND = {
    10: Normalisation((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    100: Normalisation((0.5071, 0.4865, 0.4409), (0.2673, 0.2564, 0.2762)),
}
_OPENOOD = {10: NORMALISATIONS["cifar10"], 100: NORMALISATIONS["cifar100"]}
_HALF = NORMALISATIONS["half"]
_CIFAR10 = Normalisation((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616))
_CIFAR100 = Normalisation((0.507075, 0.486549, 0.440918), (0.267334, 0.256438, 0.276150))

# What RobustBench's models do in their classes, so that their files do not show it, by the start of the file's name.
# The figures are those of its `model_zoo` at commit 78fcc9e.
#: The normalisation, by the number of classes.
_ROBUSTBENCH = {
    "Augustin2020Adversarial": {10: Normalisation((0.491400, 0.482159, 0.446531), (0.247032, 0.243485, 0.261588))},
    "Chen2020Efficient": {10: _CIFAR10, 100: NORMALISATIONS["cifar100"]},
    "Chen2024Data": {1000: NORMALISATIONS["none"]},
    "Engstrom2019Robustness": {10: NORMALISATIONS["cifar10-narrow"]},
    "Hendrycks2019Using": {10: _HALF, 100: _HALF},
    "Hendrycks2020AugMix": {10: _HALF, 100: _HALF},
    "Kireev2021Effectiveness": {10: _CIFAR10},
    "Modas2021PRIMEResNet18": {10: _HALF, 100: _HALF},
    "Pang2020Boosting": {10: _CIFAR10},
    "Rice2020Overfitting": {10: _CIFAR10, 100: _CIFAR100},
    "Rony2019Decoupling": {10: Normalisation((0.491, 0.482, 0.447), (0.247, 0.243, 0.262))},
    "Wong2020Fast": {10: _CIFAR10},
    "Wu2020Adversarial": {100: _CIFAR100},
}
_COSINE = ("Pang2020Boosting",)
_UNSUPPORTED = {"Chen2020Adversarial": "is an ensemble of three networks", "Ding2020MMA": "standardises each image"}


class Layers:
    """Makes layers of a network's weights, so that depths and widths follow from the file. It uses each weight once."""

    def __init__(self, file: Path, weights: Weights) -> None:
        self.file = file
        self._left = {key: weight for key, weight in weights.items() if not (is_needless(key) or is_statistic(key))}

    def has(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self._left)

    def numbered(self, pattern: str, start: int = 0) -> Iterator[tuple[int, str]]:
        """The layers `pattern.format(n)` that exist, each with its position."""
        return enumerate(list(itertools.takewhile(self.has, map(pattern.format, itertools.count(start)))))

    def conv(self, name: str, stride: int = 1, *, padded: bool = True) -> nn.Conv2d:
        outputs, inputs, size, _ = self._shape(name)
        padding = size // 2 if padded else 0
        return self._filled(nn.Conv2d(inputs, outputs, size, stride, padding, bias=f"{name}.bias" in self._left), name)

    def norm(self, name: str) -> nn.BatchNorm2d:
        return self._filled(nn.BatchNorm2d(self._shape(name)[0]), name)

    def linear(self, name: str) -> nn.Linear:
        outputs, inputs = self._shape(name)
        self._left.setdefault(f"{name}.bias", torch.zeros(outputs))
        return self._filled(nn.Linear(inputs, outputs), name)

    def refuse_leftovers(self, architecture: str) -> None:
        if self._left:
            raise OodbenchError(f"{self.file} has weights that {architecture} has no place for: {listed(self._left)}.")

    def _shape(self, name: str) -> torch.Size:
        return self._weight(f"{name}.weight").shape

    def _weight(self, key: str) -> Tensor:
        if key not in self._left:
            raise OodbenchError(f"{self.file} lacks the weight {key}.")
        return self._left[key]

    def _filled(self, layer: Layer, name: str) -> Layer:
        for key, tensor in layer.state_dict().items():
            if not is_needless(key):
                tensor.copy_(self._weight(f"{name}.{key}"))
                del self._left[f"{name}.{key}"]
        return layer


@dataclass(kw_only=True)
class Recognised:
    name: str
    body: list[nn.Module]
    head: nn.Linear
    #: What the family usually applies, if anything.
    normalisation: Normalisation | None = None
    #: For each setting that the keys leave open, the value taken and the other one.
    open_settings: dict[str, tuple[str, str]] = field(default_factory=dict)


class UnitLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return normalize(features)


class Residual(nn.Module):
    def __init__(
        self, before: list[nn.Module], main: list[nn.Module], shortcut: list[nn.Module], *, takes_raw: bool
    ) -> None:
        super().__init__()
        self.before, self.main, self.shortcut = nn.Sequential(*before), nn.Sequential(*main), nn.Sequential(*shortcut)
        self.takes_raw = takes_raw or not shortcut

    def forward(self, x: Tensor) -> Tensor:
        active = self.before(x)
        return self.main(active) + self.shortcut(x if self.takes_raw else active)


def recognise(checkpoint: Checkpoint, settings: ModelSettings) -> Network:
    """The network that the names of the weights show."""
    file, name = checkpoint.file, checkpoint.file.stem.partition("_")[0]
    if name in _UNSUPPORTED:
        raise OodbenchError(f"RobustBench's {name} {_UNSUPPORTED[name]}, which {file} does not show.")
    prefixes = dict.fromkeys(block[1] or "" for key in checkpoint.weights if (block := _FIRST_BLOCK.fullmatch(key)))
    if not (parts := checkpoint.parts(prefixes)):
        raise OodbenchError(
            f"No key of {file} matches a ResNet, PreActResNet or WideResNet: it has {listed(checkpoint.weights)}."
        )
    weights = parts[chosen := checkpoint.choose(parts, settings.weights)]
    found = _build(Layers(file, weights), settings)
    is_cosine = name in _COSINE if settings.cosine is None else settings.cosine
    if is_cosine:
        found.head.weight.data = normalize(found.head.weight.data)
    pooling = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), *([UnitLength()] if is_cosine else [])]
    guessed = {key: values for key, values in found.open_settings.items() if getattr(settings, key) == "auto"}
    taken = " and ".join(f"backbone.{key}={value}" for key, (value, _) in guessed.items())
    stated = {"cosine": is_cosine} | ({} if settings.shortcut == "auto" else {"shortcut": settings.shortcut})
    network = Network(
        name=found.name,
        module=nn.Sequential(*found.body, *pooling, found.head),
        normalisation=found.normalisation,
        normalised_as="that of such networks",
        layout={key: list(weight.shape) for key, weight in weights.items()},
        taken={key: value for key, (value, _) in found.open_settings.items()} | stated,
        alternatives={key: [other] for key, (_, other) in guessed.items()},
        notes=[
            f"The names of the weights suggest a {found.name}{taken and f', with {taken}'}. Name another network with "
            "--backbone."
        ],
    )
    if known := _ROBUSTBENCH.get(name, {}).get(found.head.out_features):
        network.normalisation, network.normalised_as = known, "that of RobustBench's model of this name"
    checkpoint.describe(network, parts, chosen, settings.weights)
    return network


def _build(layers: Layers, settings: ModelSettings) -> Recognised:
    with blamed_on(f"Building a network from {layers.file}"):
        if layers.has("init_conv") or layers.has("conv_2d"):
            found = _deepmind(layers, settings)
        elif layers.has("block1.layer.0"):
            found = _wide(layers, settings)
        else:
            found = _resnet(layers, settings) if layers.has("bn1") else _preactivated(layers, settings)
    layers.refuse_leftovers(found.name)
    return found


def _blocks(layers: Layers, stage: str, block: str, start: int) -> Iterator[tuple[str, int]]:
    """Each block's name and stride."""
    for number, name in layers.numbered(stage, start):
        for position, inner in layers.numbered(f"{name}.{block}"):
            yield inner, 2 if number and not position else 1


def _activation(settings: ModelSettings, usual: str) -> tuple[type[nn.Module], dict[str, tuple[str, str]]]:
    is_silu = (usual if settings.activation == "auto" else settings.activation) == "silu"
    return nn.SiLU if is_silu else nn.ReLU, {"activation": ("silu", "relu") if is_silu else ("relu", "silu")}


def _takes_raw(settings: ModelSettings, usual: bool) -> bool:
    return usual if settings.shortcut == "auto" else settings.shortcut == "raw"


def _head(layers: Layers) -> nn.Linear:
    return layers.linear("linear" if layers.has("linear") else "fc")


def _resnet(layers: Layers, settings: ModelSettings) -> Recognised:
    act, open_settings = _activation(settings, "relu")
    stem, is_openood, depth = layers.conv("conv1"), layers.has("fc"), 2
    body: list[nn.Module] = [stem, layers.norm("bn1"), act()]
    if is_imagenet := stem.kernel_size == (7, 7):
        stem.stride = (2, 2)
        body.append(nn.MaxPool2d(3, 2, 1))
    for block, stride in _blocks(layers, "layer{}", "{}", 1):
        main: list[nn.Module] = []
        strides = (1, stride, 1) if layers.has(f"{block}.conv3") else (stride, 1)
        for number, step in enumerate(strides, start=1):
            main += [layers.conv(f"{block}.conv{number}", step), layers.norm(f"{block}.bn{number}"), act()]
        path = next(filter(layers.has, (f"{block}.shortcut", f"{block}.downsample")), None)
        if stride > 1 and not path:
            raise OodbenchError(f"{layers.file} has no weights for the shortcut of {block}, so its form is unknown.")
        shortcut = [layers.conv(f"{path}.0", stride), layers.norm(f"{path}.1")] if path else []
        body += [Residual([], main[:-1], shortcut, takes_raw=True), act()]
        depth += len(strides)
    head = _head(layers)
    usual = NORMALISATIONS["imagenet"] if is_imagenet else _OPENOOD.get(head.out_features) if is_openood else None
    return Recognised(name=f"resnet{depth}", body=body, head=head, normalisation=usual, open_settings=open_settings)


def _preactivated_block(
    layers: Layers, block: str, stride: int, shortcut: str, act: type[nn.Module], *, takes_raw: bool
) -> Residual:
    before = [layers.norm(f"{block}.bn1"), act()]
    main = [layers.conv(f"{block}.conv1", stride), layers.norm(f"{block}.bn2"), act(), layers.conv(f"{block}.conv2")]
    path = f"{block}.{shortcut}"
    return Residual(before, main, [layers.conv(path, stride)] if layers.has(path) else [], takes_raw=takes_raw)


def _preactivated(layers: Layers, settings: ModelSettings) -> Recognised:
    act, open_settings = _activation(settings, "relu")
    ending = [layers.norm("bn"), act()] if layers.has("bn") else []
    takes_raw = _takes_raw(settings, not ending)
    blocks = [
        _preactivated_block(layers, block, stride, "shortcut.0", act, takes_raw=takes_raw)
        for block, stride in _blocks(layers, "layer{}", "{}", 1)
    ]
    return Recognised(
        name=f"preactresnet{2 * len(blocks) + 2}",
        body=[layers.conv("conv1"), *blocks, *ending],
        head=_head(layers),
        open_settings=open_settings | {"shortcut": ("raw", "activated") if takes_raw else ("activated", "raw")},
    )


def _wide(layers: Layers, settings: ModelSettings) -> Recognised:
    act, open_settings = _activation(settings, "relu")
    blocks = [
        _preactivated_block(layers, block, stride, "convShortcut", act, takes_raw=_takes_raw(settings, False))
        for block, stride in _blocks(layers, "block{}", "layer.{}", 1)
    ]
    body, head = [layers.conv("conv1"), *blocks, layers.norm("bn1"), act()], _head(layers)
    name = f"wrn-{2 * len(blocks) + 4}-{head.in_features // 64}"
    return Recognised(name=name, body=body, head=head, open_settings=open_settings)


def _deepmind(layers: Layers, settings: ModelSettings) -> Recognised:
    act, open_settings = _activation(settings, "silu")

    def conv(name: str, stride: int = 1) -> list[nn.Module]:
        """As TensorFlow pads: at stride 2, only on the right and at the bottom."""
        if stride == 1:
            return [layers.conv(name)]
        layer = layers.conv(name, stride, padded=False)
        return [layer] if layer.kernel_size == (1, 1) else [nn.ZeroPad2d((0, 1, 0, 1)), layer]

    is_wide, blocks = layers.has("init_conv"), []
    first, second = ("conv_0", "conv_1") if is_wide else ("conv_2d_1", "conv_2d_2")
    for block, stride in (
        _blocks(layers, "layer.{}", "block.{}", 0) if is_wide else _blocks(layers, "layer_{}", "{}", 0)
    ):
        before = [layers.norm(f"{block}.batchnorm_0"), act()]
        main = [
            *conv(f"{block}.{first}", stride),
            layers.norm(f"{block}.batchnorm_1"),
            act(),
            *conv(f"{block}.{second}"),
        ]
        shortcut = conv(f"{block}.shortcut", stride) if layers.has(f"{block}.shortcut") else []
        blocks.append(Residual(before, main, shortcut, takes_raw=_takes_raw(settings, not is_wide)))
    body = [*conv("init_conv" if is_wide else "conv_2d"), *blocks, layers.norm("batchnorm"), act()]
    head, depth = layers.linear("logits"), 2 * len(blocks)
    name = f"dm-wrn-{depth + 4}-{head.in_features // 64}" if is_wide else f"dm-preactresnet{depth + 2}"
    usual = _DEEPMIND.get(head.out_features)
    return Recognised(name=name, body=body, head=head, normalisation=usual, open_settings=open_settings)
