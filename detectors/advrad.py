"""AdvRAD: the error of a diffusion model's reconstruction."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate, mse_loss
from torch.optim import Adam

from oodbench import Card, Detector, OodbenchError, Reported, Task, needing, progress, require
from oodbench.training import Trainer

from .shared.classifier import check_training
from .shared.pretrained import pretrained

_SCALES = (1, 2, 4, 8)
_TIMESTEPS = 1000
_BATCH = 32
#: The soft maximum's temperature, as a share of the mean error.
_SOFTNESS = 0.25


class AdvRAD(Detector):
    """How unusual the error is when a diffusion model denoises the image in one step.

    Noise is added as at `timestep` of 1,000. The score is the largest gap between the error map and its mean over
    `images` training images. The U-Net has `levels` resolutions, from `width` channels, and is trained on the ID set.
    `model` takes a pretrained DDPM in its place, by hub name or folder. On the benchmark `cifar10` it is
    `google/ddpm-cifar10-32`.
    """

    card = Card(
        paper="Cao, Lin and Chen, arXiv 2408.04839",
        offers="a soft maximum of the gap",
        departures=(
            "No code was released, and the formulas are from summaries of the paper.",
            "One model serves all ID classes, and `timestep` is fixed. The paper has one of each for every kind of "
            "industrial object, at 256 pixels.",
            "Without `model`, the U-Net is diffusers' `UNet2DModel`, with one block a level and no attention.",
            "At the `small` preset it is tiny: 8 and 16 channels. A pretrained one takes hours to attack on a CPU.",
        ),
        reported=(Reported(0.610, "the AROS paper"), Reported(0.685, "the AROS paper", ood="svhn")),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "benchmark:cifar10": {"model": "google/ddpm-cifar10-32"},
        "paper": {
            "width": 128,
            "levels": 4,
            "steps": 30_000,
            "batch_size": 128,
            "learning_rate": 1e-4,
            "images": 50_000,
        },
    }
    random = True

    def __init__(
        self,
        *,
        model: str | None = None,
        timestep: int = 50,
        images: int = 1000,
        width: int = 8,
        levels: int = 2,
        steps: int = 1200,
        batch_size: int = 16,
        learning_rate: float = 5e-3,
    ) -> None:
        super().__init__()
        check_training(steps, batch_size, learning_rate)
        require(1 <= timestep <= _TIMESTEPS, "timestep must lie between 1 and 1000")
        require(width >= 4 and width % 4 == 0, "width must be a multiple of 4")
        require(1 <= levels <= 6 and images >= 1, "levels must lie between 1 and 6, and images be 1 or more")
        self.model, self.timestep, self.images, self.width, self.levels = model, timestep, images, width, levels
        self.steps, self.batch_size, self.learning_rate = steps, batch_size, learning_rate

    def build(self, task: Task) -> None:
        with needing("diffusers", "advrad", extra="pretrained"):
            from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
        channels, *sides = task.train.shape
        if self.model:
            # Otherwise diffusers prints advice to install another package.
            pipeline = pretrained(DDPMPipeline, self.model, "model", low_cpu_mem_usage=False)
            self.unet, scheduler, side = pipeline.unet, pipeline.scheduler, pipeline.unet.config.sample_size
            if scheduler.config.prediction_type != "epsilon" or len(scheduler.alphas_cumprod) < self.timestep:
                raise OodbenchError(f"{self.model} must predict the noise, over {self.timestep} or more timesteps.")
            if (self.unet.config.in_channels, self.unet.config.out_channels) != (channels, channels):
                raise OodbenchError(f"{self.model} is not a model of images with {channels} channels.")
            self.sides = [side, side] if isinstance(side, int) else list(side)
        else:
            scheduler, stride = DDPMScheduler(_TIMESTEPS, beta_schedule="linear"), 2 ** (self.levels - 1)
            self.sides = [stride * math.ceil(side / stride) for side in sides]
            self.unet = UNet2DModel(
                in_channels=channels,
                out_channels=channels,
                block_out_channels=(self.width, *[2 * self.width] * (self.levels - 1)),
                down_block_types=("DownBlock2D",) * self.levels,
                up_block_types=("UpBlock2D",) * self.levels,
                layers_per_block=1,
                norm_num_groups=math.gcd(self.width // 4, 32),
                add_attention=False,
            )
        # diffusers fills this from a set, whose order would give the same weights another digest in each process.
        self.unet.register_to_config(_use_default_values=[])
        self.signal = scheduler.alphas_cumprod.clone()

    def fit(self, task: Task) -> None:
        if not self.model:
            trainer = Trainer(task, steps=self.steps, batch_size=self.batch_size)
            trainer.run(self, self._loss, Adam(self.parameters(), self.learning_rate))
        self.eval().requires_grad_(False)
        chosen = torch.arange(min(2 if task.rehearsal else self.images, len(task.train)))
        parts = progress.track(chosen.split(_BATCH), "Averaging the errors")
        sums = [self._errors(task.train.images(part, task.device)).sum(dim=0) for part in parts]
        self.usual_errors = torch.stack(sums).sum(dim=0) / len(chosen)

    def score(self, x: Tensor) -> Tensor:
        return self._gaps(x).amax(dim=1)

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        return {"soft maximum": (self._gaps(x) / _SOFTNESS).logsumexp(dim=1)}

    def _gaps(self, x: Tensor) -> Tensor:
        """The gaps between the error map and its training mean, in units of the mean error."""
        return (self._errors(x) - self.usual_errors).abs().flatten(1) / self.usual_errors.mean().clamp_min(1e-12)

    def _errors(self, x: Tensor) -> Tensor:
        clean, times = self._as_input(x), torch.full((len(x),), self.timestep - 1, device=x.device)
        noisy, signal = self._noised(clean, times, torch.randn_like(clean)), self.signal[self.timestep - 1]
        return error_map(clean, (noisy - (1 - signal).sqrt() * self.unet(noisy, times).sample) / signal.sqrt())

    def _loss(self, trainer: Trainer) -> Tensor:
        x, _ = trainer.batch(augment=False)
        clean, times = self._as_input(x), torch.randint(len(self.signal), (len(x),), device=x.device)
        noise = torch.randn_like(clean)
        return mse_loss(self.unet(self._noised(clean, times, noise), times).sample, noise)

    def _as_input(self, x: Tensor) -> Tensor:
        return 2 * (x if list(x.shape[2:]) == self.sides else interpolate(x, self.sides, mode="bilinear")) - 1

    def _noised(self, clean: Tensor, times: Tensor, noise: Tensor) -> Tensor:
        signal = self.signal[times].view(-1, 1, 1, 1)
        return signal.sqrt() * clean + (1 - signal).sqrt() * noise


def error_map(x: Tensor, reconstruction: Tensor) -> Tensor:
    """The squared error, averaged over channels and four scales, and then over 3 x 3 pixels."""
    difference, (height, width) = x - reconstruction, x.shape[2:]
    coarse = [adaptive_avg_pool2d(difference, (max(height // scale, 1), max(width // scale, 1))) for scale in _SCALES]
    maps = [interpolate(each.square().mean(dim=1, keepdim=True), (height, width), mode="bilinear") for each in coarse]
    return avg_pool2d(torch.stack(maps).mean(dim=0), 3, stride=1, padding=1, count_include_pad=False)
