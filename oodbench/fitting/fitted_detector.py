"""A fitted detector with all that using it needs, and nothing of its training data."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .._util.cache import Cache
from .._util.devices import Batcher, choose_device, plain_float32
from .._util.digests import digest, tensors_digest
from .._util.errors import OodbenchError, blamed_on
from .._util.files import PathLike, refuse_other_file, refuse_other_format, replacing
from .._util.randomness import seeded
from .._util.registry import DATASETS
from .._util.state import tensors_of
from ..api.detector import Detector
from ..config.run_config import several
from ..data.decoding import Decoding, conform, open_picture
from ..data.images import ImageSet
from ..models.backbone import Backbone
from ..models.load import BackboneLike, is_exported
from .plugins import DetectorLike, PluginSpec
from .saving import read_saved, restored, saved_spec, write_saved
from .scoring import Traits, checked_scores, observe
from .thresholds import Threshold

Picture = PathLike | Image.Image
#: The detector and the backbone as the user gave them, if their code is the user's.
OwnCode = tuple[DetectorLike | None, BackboneLike | None]

BATCH = 32
_ROUNDING = 1e-5
_PROBES = 3
_OBSERVED_IMAGES = 256
_NONE = torch.empty(0, dtype=torch.long)


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FittedDetector:
    spec: PluginSpec[Detector]
    detector: Detector
    device: torch.device
    own_code: OwnCode
    #: The network beneath the score, if there is one.
    backbone: Backbone | None = None
    #: What a result records of the detector and its backbone, and `task`: what `build` may ask about.
    facts: dict[str, Any] = field(default_factory=dict)
    #: The scores of the held-out ID images, which a fit such as `react`'s may have read all the same.
    held_out: Tensor = _NONE
    #: The scores of ID images that no fit has read. The conformal threshold rests on them.
    unseen: Tensor = _NONE
    #: The hashes of the images that the fit has read, so that none of them is tested.
    fitted_on: Tensor = _NONE
    #: Changes with the detector's source, its weights and its scores of held-out images. `observed` sets these two.
    identity: str = ""
    _traits: Traits | None = None

    def __repr__(self) -> str:
        return f"<FittedDetector {self.name} on {self.facts['task']['name']}, for images of shape {self.shape}>"

    @property
    def name(self) -> str:
        return self.facts["detector"]["name"]

    @property
    def shape(self) -> tuple[int, ...]:
        """(C, H, W) of the images that it takes."""
        return tuple(self.facts["task"]["shape"])

    @property
    def notes(self) -> list[str]:
        """What was guessed about the backbone and the detector, and how to change it."""
        return [note for part in ("backbone", "detector") for note in (self.facts[part] or {}).get("notes", ())]

    @property
    def record(self) -> dict[str, Any]:
        """The parts of a result that describe the detector, its backbone and its outliers."""
        return {part: self.facts[part] for part in ("detector", "backbone", "outliers")}

    @property
    def classifier(self) -> Backbone | None:
        """The backbone, unless it is an encoder, whose head has one output and no classes to attack."""
        return self.backbone if self.backbone is not None and self.backbone.head.out_features > 1 else None

    @property
    def traits(self) -> Traits:
        assert self._traits is not None
        return self._traits

    def observed(self, images: ImageSet, cache: Cache, batch_size: int = BATCH) -> "FittedDetector":
        """A copy that knows what an attack needs to, as these ID images show it."""
        # Before any scoring, which may leave a note in the detector.
        weights, x = tensors_digest(tensors_of(self.detector)), images.images(slice(_OBSERVED_IMAGES), self.device)
        with self.spec.blamed():
            traits, scores = observe(self.detector, self.spec.name, x, Batcher(batch_size), cache)
        return replace(
            self, _traits=traits, identity=digest(self.spec.key, weights, tensors_digest({"scores": scores}))
        )

    def score_set(self, images: ImageSet) -> Tensor:
        return torch.cat([self.score(x) for x, _ in images.batches(BATCH)]) if len(images) else torch.empty(0)

    def score(self, x: Tensor | Picture | Iterable[Picture]) -> Tensor:
        """Scores (B,) on the CPU, higher for more OOD.

        It takes images (B, C, H, W) in [0, 1], or a file, a PIL image or a list of those, in any size.
        """
        if isinstance(x, Tensor):
            return self._score(x)
        if not (pictures := several(x)):
            raise OodbenchError("There are no images to score.")
        batches = (pictures[start : start + BATCH] for start in range(0, len(pictures), BATCH))
        return torch.cat([self._score(torch.from_numpy(np.stack([*map(self.pixels, each)])) / 255) for each in batches])

    def pixels(self, picture: Picture) -> np.ndarray:
        """Bytes (C, H, W), decoded and resized as the training images were."""
        if not isinstance(picture, str | os.PathLike | Image.Image):
            kinds = f"a batch of images of shape {self.shape}, files or PIL images"
            raise OodbenchError(f"{self.name} takes {kinds}, not a {type(picture).__name__}.")
        decoding = Decoding(**self.facts["task"]["decoding"])
        opened = open_picture(picture if isinstance(picture, Image.Image) else Path(picture).expanduser(), decoding)
        return conform(opened, self.shape, decoding)

    def threshold(self, accept: float = 0.95, *, conformal: bool = True) -> float:
        """A score above it is OOD. A new ID image is accepted with the probability `accept` or more.

        With `conformal` off it is the plain quantile of the held-out scores, which promises nothing of new images.
        """
        value = self.calibration(accept, conformal=conformal).value
        for doubt in self.doubts(conformal=conformal):
            warnings.warn(doubt, stacklevel=2)
        return value

    def calibration(self, accept: float = 0.95, *, conformal: bool = True) -> Threshold:
        """The threshold's `value`, with the 95% `interval` of the share of new ID images that it accepts."""
        return Threshold.of(self.unseen if conformal else self.held_out, accept, conformal=conformal)

    def doubts(self, *, conformal: bool = True) -> list[str]:
        """Why a threshold's images may have been seen in training, which would make it too strict."""
        facts, is_checked = self.facts, self.facts.get("recalibrated") or (conformal and self.facts.get("test_split"))
        reasons = {
            "This file does not say whether its fit read the held-out images": facts.get("saw_held_out") is None,
            "The fit read the held-out images": facts.get("saw_held_out") and not conformal,
            "The model may have been trained on the threshold's images": self.has_given_weights and not is_checked,
        }
        advice = "so fewer new images may be accepted than is stated. Give others with --held-out DIR."
        return [f"{reason}, {advice}" for reason, holds in reasons.items() if holds][:1]

    @property
    def has_given_weights(self) -> bool:
        """Whether it rests on a model that was trained elsewhere, and perhaps on the ID set's training images."""
        model, is_published = (
            (self.facts["backbone"] or {}).get("model"),
            self.facts["task"]["name"] in DATASETS.names(),
        )
        is_own = model and (model.get("checkpoint") or self.own_code[1] is not None)
        return bool(is_own or (model and is_published) or is_exported(self.own_code[0]))

    def with_held_out(self, scores: Tensor) -> "FittedDetector":
        """A copy that sets its threshold on these scores of ID images, which no training may have seen."""
        with blamed_on("Reading the held-out scores"):
            scores = torch.as_tensor(scores, dtype=torch.float64).detach().cpu().clone()
        if scores.dim() != 1 or not len(scores) or not scores.isfinite().all():
            raise OodbenchError("with_held_out takes one finite score an image, as `score` gives them.")
        # The held-out images are a tenth of their folder, so with them and many more the rest of it has come too.
        is_own_folder = len(scores) > 5 * len(self.held_out) and _are_among(self.held_out.double(), scores)
        if is_own_folder and not self.facts.get("recalibrated"):
            raise OodbenchError(f"These images include those that {self.name} was fitted on. Give other ID images.")
        return self._recalibrated(scores)

    def with_held_out_set(self, images: ImageSet) -> "FittedDetector":
        """The same from images, of which `unread` has been taken."""
        scores = self.score_set(images)
        return self._recalibrated(scores) if len(self.fitted_on) else self.with_held_out(scores)

    def unread(self, images: ImageSet) -> ImageSet:
        """Without those that the fit has read."""
        return images.subset(~torch.isin(images.hashes, self.fitted_on))

    def _recalibrated(self, scores: Tensor) -> "FittedDetector":
        facts = self.facts | {"saw_held_out": False, "recalibrated": True}
        return replace(self, held_out=scores, unseen=scores, facts=facts)

    def save(self, file: PathLike) -> None:
        """The file is read back before it takes its place, so one that would not open is never written."""
        path = claim_file(file)
        generator = torch.Generator().manual_seed(0)
        probes = torch.randint(256, (_PROBES, *self.shape), generator=generator, dtype=torch.uint8)
        tensors = {"held_out": self.held_out, "probes": probes, "probe_scores": self.score(probes / 255)}
        tensors |= {"unseen": self.unseen, "fitted_on": self.fitted_on}
        with replacing(path) as draft:
            write_saved(draft, self.detector, self.facts, tensors)
            try:
                opened = load(draft, detector=self.own_code[0], backbone=self.own_code[1], device=self.device)
                # `load` checks all but a random score, and on this device most of those repeat themselves.
                is_random = self.facts["detector"]["random"]
                if is_random and _has_drifted(opened, tensors) and not _has_drifted(self, tensors):
                    raise OodbenchError("It gives other scores when it is opened again.")
            except OodbenchError as error:
                raise OodbenchError(
                    f"{self.name} cannot be saved: it may hold only tensors, arrays, plain values, scikit-learn "
                    "models, the backbone, and layers made in its constructor or in build(). "
                    f"{str(error).replace(str(draft), 'the file')}"
                ) from error

    def _score(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.shape or not len(x):
            raise OodbenchError(f"{self.name} takes a batch of images of shape {self.shape}, not {tuple(x.shape)}.")
        if not (x.min() >= -_ROUNDING and x.max() <= 1 + _ROUNDING):
            raise OodbenchError(f"Pixels must lie in [0, 1], not from {x.min():.4g} to {x.max():.4g}.")
        # By the images, so that a random detector repeats itself but does not give every batch the same noise.
        seed = int(x.sum().item() * 255)
        with plain_float32(), self.spec.blamed():
            images = x.to(self.device, torch.float32)
            return checked_scores(self.detector, self.name, images, batcher=Batcher(BATCH), seed=seed, of="images")


def own_backbone(detector: Detector) -> Backbone | None:
    return next((module for module in detector.modules() if isinstance(module, Backbone)), None)


def claim_file(file: PathLike) -> Path:
    """A path at which a detector may be saved."""
    path = Path(file).expanduser()
    refuse_other_format(path, ".safetensors", "`oodbench export` then converts it to .onnx or .pt2.")
    refuse_other_file(path, "a saved detector", read_saved)
    return path


def _has_drifted(fitted: FittedDetector, saved: Mapping[str, Tensor]) -> bool:
    drift = (fitted.score(saved["probes"] / 255) - saved["probe_scores"]).abs()
    return bool((drift > 0.01 * saved["held_out"].std() + 0.001 * saved["probe_scores"].abs()).any())


def _are_among(few: Tensor, many: Tensor) -> bool:
    """Whether `many` holds each of `few`, up to rounding, and more. Tied scores could meet by chance."""
    if not 1 < len(few.unique()) == len(few) < len(many):
        return False
    ordered, slack = many.sort().values, 1e-4 * few.std()
    return bool((torch.searchsorted(ordered, few + slack) > torch.searchsorted(ordered, few - slack)).all())


def load(
    file: PathLike,
    *,
    detector: DetectorLike | None = None,
    backbone: BackboneLike | None = None,
    device: str | torch.device | None = None,
) -> FittedDetector:
    """Open a saved detector. If its code or its backbone's is your own, name that as when it was fitted."""
    path, chosen = Path(file).expanduser(), choose_device(device)
    entry = read_saved(path)
    with seeded(0), plain_float32(), blamed_on(f"Restoring {path}"):
        facts, tensors = entry.facts["fitted"], entry.tensors
        spec = saved_spec(facts, detector, path)
        fitted = FittedDetector(
            spec=spec,
            detector=(module := restored(entry, spec, backbone, path, chosen)),
            backbone=own_backbone(module),
            device=chosen,
            held_out=tensors["held_out"],
            unseen=tensors["unseen"],
            fitted_on=tensors["fitted_on"],
            facts=facts,
            own_code=(detector, backbone),
        )
        if _has_drifted(fitted, tensors) and not facts["detector"]["random"]:
            raise OodbenchError(f"{fitted.name} gives other scores than when {path} was saved. Has its code changed?")
    return fitted
