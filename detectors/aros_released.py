"""The method in the code released with AROS (AdaptiveMotorControlLab/AROS at b73f1d3), which is not the paper's."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear
from torch.nn.utils.parametrizations import orthogonal
from torch.optim import Adam
from torchdiffeq import odeint, odeint_adjoint

from oodbench import Card, Detector, Task, progress, require
from oodbench.models import class_log_odds, msp_score
from oodbench.training import Trainer

_WIDTH = 128
_END_TIME = 5.0
_BATCH = 65
_FIELD_BATCH = 100
_FLOW_BATCH = 500
_JACOBIANS = 16


class ArosReleased(Detector):
    """The AROS authors' released code: softmax confidence after a stable neural ODE.

    With `adjoint` on, the score is differentiated as they do, by solving the ODE backwards. A field that contracts
    cannot be retraced, so that gradient can be far from the true one, which `objectives` offers. The solver's steps
    are shared by a batch, so an image's score depends slightly on the others.

    `tune_field` lets the field move a little while the head is trained, as they do, at two ODE solves a step.
    """

    card = Card(
        paper="the code of Mirzaei and Mathis, AdaptiveMotorControlLab/AROS at b73f1d3",
        needs=("labels",),
        offers="the gradient through the solver, and each class's log-odds",
        departures=("See [its own page](aros.md#departures-from-the-released-code).",),
    )
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"paper": {"tune_field": True}}

    def __init__(
        self,
        *,
        projection_epochs: int = 2,
        field_epochs: int = 1,
        head_epochs: int = 2,
        tolerance: float = 1e-3,
        adjoint: bool = True,
        tune_field: bool = False,
    ) -> None:
        super().__init__()
        require(min(projection_epochs, field_epochs, head_epochs) >= 1, "each number of epochs must be 1 or more")
        require(tolerance > 0, "tolerance must be above 0")
        self.projection_epochs, self.field_epochs, self.head_epochs = projection_epochs, field_epochs, head_epochs
        self.tolerance, self.adjoint, self.tune_field = tolerance, adjoint, tune_field

    def build(self, task: Task) -> None:
        self.backbone = task.backbone
        self.projection = nn.Linear(self.backbone.head.in_features, _WIDTH, bias=False)
        self.field = nn.Linear(_WIDTH, _WIDTH)
        self.head = nn.Linear(_WIDTH, len(task.classes))

    def fit(self, task: Task) -> None:
        task.require_labels()
        features, labels = task.features(task.train), task.train.labels.to(task.device)
        self._fit_projection(task, features, labels)
        embeddings = self.projection(features).detach()
        self._fit_field(task, embeddings)
        self._fit_head(task, embeddings, labels)

    def score(self, x: Tensor) -> Tensor:
        return msp_score(self._logits(x, adjoint=self.adjoint))

    def objectives(self, x: Tensor) -> dict[str, Tensor]:
        logits = self._logits(x, adjoint=False)
        return {"through-solver": msp_score(logits), "classes": class_log_odds(logits)}

    def flow(self, z: Tensor, *, adjoint: bool) -> Tensor:
        """Where the field has carried the embeddings `z` at the end time."""
        weights: tuple[Tensor, ...] = self.field.weight, self.field.bias
        solve = odeint
        if adjoint:
            # The authors attack with the field's weights unfrozen, and the errors of those weights' adjoints take
            # part in choosing the backward steps. torchdiffeq would leave frozen weights out.
            weights = tuple(w if w.requires_grad else w.detach().requires_grad_(z.requires_grad) for w in weights)
            solve = partial(odeint_adjoint, adjoint_params=weights)
        times = z.new_tensor([0, _END_TIME])
        return solve(
            lambda _, state: torch.sin(-linear(state, *weights)), z, times, rtol=self.tolerance, atol=self.tolerance
        )[-1]

    def instability(self, z: Tensor) -> Tensor:
        """The field's loss: its speed at the embeddings, and the diagonal of its Jacobian at the first few."""
        angles = -self.field(z)
        diagonal = -angles[:_JACOBIANS].cos() * self.field.weight.diagonal()
        return 0.1 * (20 * angles.sin()).square().mean() + 10 * (diagonal + 1).exp().mean()

    def _logits(self, x: Tensor, *, adjoint: bool) -> Tensor:
        return self.head(self.flow(self.projection(self.backbone.features(x)), adjoint=adjoint))

    def _fit_projection(self, task: Task, features: Tensor, labels: Tensor) -> None:
        # A layer apart, because one with a parametrisation cannot be pickled.
        layer = nn.Linear(features.shape[1], _WIDTH, bias=False, device=task.device)
        orthogonal(layer, orthogonal_map="matrix_exp")
        random_head = torch.randn(len(task.classes), _WIDTH, device=task.device)
        _train(
            task,
            "the projection",
            layer,
            lambda index: cross_entropy(linear(layer(features[index]), random_head), labels[index]),
            Adam(layer.parameters(), lr=5e-3, eps=1e-2, amsgrad=True),
            epochs=self.projection_epochs,
            decay=0.5,
        )
        self.projection.load_state_dict({"weight": layer.weight})

    def _fit_field(self, task: Task, embeddings: Tensor) -> None:
        _train(
            task,
            "the field",
            self.field,
            lambda index: self.instability(embeddings[index]),
            Adam(self.field.parameters(), lr=1e-2, eps=1e-3, amsgrad=True),
            epochs=self.field_epochs,
            decay=0.5,
            batch=_FIELD_BATCH,
        )

    def _fit_head(self, task: Task, embeddings: Tensor, labels: Tensor) -> None:
        if not self.tune_field:
            with torch.no_grad():
                parts = progress.track(embeddings.split(_FLOW_BATCH), "Solving the ODE")
                ends = torch.cat([self.flow(part, adjoint=False) for part in parts])

        def loss(index: Tensor) -> Tensor:
            end = self.flow(embeddings[index], adjoint=True) if self.tune_field else ends[index]
            return cross_entropy(self.head(end), labels[index])

        groups = [
            {"params": self.field.parameters(), "lr": 1e-5, "eps": 1e-6},
            {"params": self.head.parameters(), "lr": 5e-3, "eps": 1e-4},
        ]
        layers = nn.ModuleList([self.field, self.head])
        _train(task, "the head", layers, loss, Adam(groups, amsgrad=True), epochs=self.head_epochs)


def _train(
    task: Task,
    label: str,
    module: nn.Module,
    loss: Callable[[Tensor], Tensor],
    optimiser: Adam,
    *,
    epochs: int,
    decay: float = 1.0,
    batch: int = _BATCH,
) -> None:
    """Lower `loss`, a function of positions in the training set. The rate falls by `decay` after each epoch."""
    steps_an_epoch = math.ceil(task.train_size / batch)
    batches = [
        index for _ in range(epochs) for index in torch.randperm(len(task.train), device=task.device).split(batch)
    ]
    Trainer(task, steps=epochs * steps_an_epoch).run(
        module,
        lambda trainer: loss(batches[trainer.step % len(batches)]),
        optimiser,
        label=label,
        schedule=lambda step: decay ** (step // steps_an_epoch),
    )
