"""AROS: adversarially robust OOD detection through stability (Mirzaei and Mathis, arXiv 2410.10744)."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

import torch
from torch import Tensor
from torch.optim import SGD, Adam

from oodbench import Card, Detector, Reported, Task, require
from oodbench.training import Trainer

from ..shared.gaussians import ClassGaussians
from .dynamics import Dynamics
from .embedding import Embedding, EmbeddingKind
from .fakes import FakeKind, make_fakes
from .fields import FieldKind
from .training import BATCH_SIZE, Watcher, train

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from oodbench import Exhibit

Recipe = Literal["paper", "ours"]

_DIAGNOSED_IMAGES = 64
_COMPONENTS = 16
#: A short training has a tenth of the paper's epochs, or more if a small set would give it too few steps.
_FEW_EPOCHS, _LEAST_STEPS = 10, 400
#: In our recipe, the weight of the penalty that keeps the binary layer near orthogonal.
_ORTHOGONALITY_WEIGHT = 10.0


class Aros(Detector):
    """A stable neural ODE that tells real embeddings from unlikely fake ones.

    The score is the log-odds of "fake". A preset changes only the `epochs`.
    """

    version = 2
    card = Card(
        paper="Mirzaei and Mathis, arXiv 2410.10744",
        needs=("labels",),
        offers="each class's distance in its embedding",
        departures=("See [its own page](aros.md#departures-from-the-paper).",),
        reported=(Reported(0.882, "its paper"), Reported(0.930, "its paper", ood="svhn")),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"medium": {"epochs": 100}, "paper": {"epochs": 100}}
    earlier_defaults: ClassVar[Mapping[str, Any]] = {
        "recipe": "ours",
        "embedding": "pca",
        "unit_length": True,
        "field": "radial",
        "solver_steps": 2,
        "steps": 400,
        "learning_rate": 0.02,
    }

    def __init__(
        self,
        *,
        beta: float = 0.001,
        gamma1: float = 1.0,
        gamma2: float = 0.05,
        gamma3: float = 0.05,
        fakes: FakeKind = "conditional",
        outliers: bool = False,
        orthogonal: bool = True,
        recipe: Recipe = "paper",
        embedding: EmbeddingKind = "features",
        components: int = _COMPONENTS,
        unit_length: bool = False,
        field: FieldKind = "relu",
        horizon: float = 5.0,
        solver_steps: int = 5,
        epochs: int | None = None,
        steps: int | None = None,
        learning_rate: float = 0.05,
    ) -> None:
        super().__init__()
        require(0 < beta < 1, "beta must lie between 0 and 1")
        require(all(gamma >= 0 for gamma in (gamma1, gamma2, gamma3)), "gamma1, gamma2 and gamma3 must be 0 or more")
        require(fakes in get_args(FakeKind), f"fakes must be one of {', '.join(get_args(FakeKind))}")
        require(recipe in get_args(Recipe), f"recipe must be one of {', '.join(get_args(Recipe))}")
        require(embedding in get_args(EmbeddingKind), f"embedding must be one of {', '.join(get_args(EmbeddingKind))}")
        require(components >= 2, "components must be 2 or more")
        is_used = embedding in ("pca", "discriminant") or recipe == "ours"
        require(is_used or components == _COMPONENTS, "components needs embedding=pca or embedding=discriminant")
        require(field in get_args(FieldKind), f"field must be one of {', '.join(get_args(FieldKind))}")
        require(horizon > 0 and learning_rate > 0, "horizon and learning_rate must be above 0")
        counts = (each for each in (solver_steps, epochs, steps) if each is not None)
        require(min(counts) >= 1, "solver_steps, epochs and steps must be 1 or more")
        self.beta, self.gamma1, self.gamma2, self.gamma3 = beta, gamma1, gamma2, gamma3
        self.fakes, self.outliers, self.orthogonal, self.recipe = fakes, outliers, orthogonal, recipe
        self.embedding, self.components, self.unit_length = embedding, components, unit_length
        self.field, self.horizon, self.solver_steps = field, horizon, solver_steps
        self.epochs, self.steps, self.learning_rate = epochs, steps, learning_rate

    def build(self, task: Task) -> None:
        self.backbone, is_ours = task.backbone, self.recipe == "ours"
        self.embed = Embedding(
            self.embedding,
            features=self.backbone.head.in_features,
            classes=self.backbone.head.out_features,
            components=self.components,
            unit_length=self.unit_length,
            standardise=is_ours,
        )
        classes = len(task.train.labels.unique())
        self.gaussians = ClassGaussians(classes, self.embed.width)
        self.dynamics = Dynamics(
            self.embed.width,
            classes,
            field=self.field,
            horizon=self.horizon,
            solver_steps=self.solver_steps,
            spare=is_ours,
            exact=self.orthogonal and not is_ours,
        )

    def fit(self, task: Task, watch: Watcher | None = None) -> None:
        task.require_labels()
        features, is_ours = task.features(task.train), self.recipe == "ours"
        with task.timed("fakes"):
            self.embed.fit(features, labels := _labels(task), self.backbone.head)
            self.gaussians.fit(real := self.embed(features), labels)
            fake = self.draw_fakes(real, task)
        if self.outliers:
            fake = torch.cat([fake, self.embed(task.features(task.outliers.train))])
        self.dynamics.field.start(self.dynamics.state(self.gaussians.means))
        # A rehearsal has few of the images, and must foresee the time for all.
        steps_an_epoch = max((len(real) + len(fake)) * task.train_size // len(real) // BATCH_SIZE, 1)
        if self.steps is None and self.epochs is None:
            self.epochs = max(_FEW_EPOCHS, math.ceil(_LEAST_STEPS / steps_an_epoch))
        with task.timed("dynamics"):
            train(
                Trainer(task, steps=self.steps or (self.epochs or 0) * steps_an_epoch),
                self.dynamics,
                (Adam if is_ours else SGD)(self.dynamics.parameters(), self.learning_rate),
                real,
                fake,
                gammas=(self.gamma1, self.gamma2, self.gamma3),
                orthogonality_weight=_ORTHOGONALITY_WEIGHT * (self.orthogonal and is_ours),
                watch=watch,
            )
        with task.diagnosing():
            self.figures = self._diagnose(task)

    def draw_fakes(self, real: Tensor, task: Task) -> Tensor:
        """`real` are the embeddings of the task's training images."""
        return make_fakes(self.fakes, real, _labels(task), self.gaussians, self.beta, by_class=self.recipe == "paper")

    def score(self, x: Tensor) -> Tensor:
        return self.dynamics(self.embed(self.backbone.features(x)))

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        return {"classes": self.gaussians.distances(self.embed(self.backbone.features(x)))}

    def diagnostics(self) -> dict[str, float]:
        return dict(self.figures)

    def report_figures(self, exhibit: "Exhibit") -> dict[str, tuple["Figure", str]]:
        from .plots import papers_plots

        return papers_plots(self, exhibit)

    @torch.no_grad()
    def eigenvalues(self, task: Task) -> Tensor:
        """The eigenvalues of the field's Jacobian, at the embeddings of some held-out images."""
        held_out = self.embed(task.features(task.validation))
        z = self.dynamics.state(held_out[:: max(len(held_out) // _DIAGNOSED_IMAGES, 1)])
        return torch.linalg.eigvals(self.dynamics.field.jacobian(z).cpu())

    @torch.no_grad()
    def _diagnose(self, task: Task) -> dict[str, float]:
        return {
            "stable_eigenvalues": float((self.eigenvalues(task).real < 0).float().mean()),
            "orthogonality_error": float(self.dynamics.orthogonality_error()),
        }


def _labels(task: Task) -> Tensor:
    """From 0, with no gap for a class that has no training image."""
    return task.train.labels.to(task.device).unique(return_inverse=True)[1]
