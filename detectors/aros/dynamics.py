"""The neural ODE and the binary layer that reads its end point."""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torchdiffeq import odeint

from .embedding import CLASS_RADIUS

FieldKind = Literal["radial", "perceptron"]

# The state is the embedding and this many zeros. They give fakes a direction to leave in that no class occupies.
_SPARE_COORDINATES = 2
_UNITS_PER_CLASS = 4
_DECAY = 0.02
# Not learned: training would sharpen the units until the coarse grid no longer follows the field.
_SHARPNESS = 0.3 / CLASS_RADIUS**2
_FIRST_HEIGHT = 1 - math.log(_UNITS_PER_CLASS)
_HIDDEN_UNITS = 128


def initial_state(embeddings: Tensor) -> Tensor:
    return pad(embeddings, (0, _SPARE_COORDINATES))


class Field(nn.Module):
    """A radial basis network on states: h(z) = shares(z) @ pulls + far(z) * drift - decay * z.

    `shares` is the softmax of the units' responses, and `far` rises from 0 to 1 as all of them fade.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        units = _UNITS_PER_CLASS * classes
        self.centres = nn.Parameter(torch.zeros(units, width))
        self.heights = nn.Parameter(torch.full((units,), _FIRST_HEIGHT))
        self.pulls = nn.Parameter(torch.zeros(units, width))
        self.drift = nn.Parameter(torch.zeros(width))

    @torch.no_grad()
    def contract_towards(self, means: Tensor) -> None:
        """Start as a contraction towards the classes' mean embeddings."""
        centres = means.repeat(_UNITS_PER_CLASS, 1)
        jitter = 0.3 * CLASS_RADIUS / math.sqrt(means.shape[1]) * torch.randn_like(centres)
        self.centres.copy_(initial_state(centres + jitter))
        self.pulls.copy_(_DECAY * self.centres)

    def forward(self, z: Tensor) -> Tensor:
        shares, far = self._activations(z)
        return torch.addmm(z, shares, self.pulls, beta=-_DECAY).addcmul(far, self.drift)

    def jacobian(self, z: Tensor) -> Tensor:
        """(B, D, D), with dh_i / dz_j at [:, i, j]."""
        shares, far = self._activations(z)
        local_centre = shares @ self.centres
        of_shares = self.pulls.T @ (shares[:, :, None] * (self.centres - local_centre[:, None]))
        of_far = self.drift[:, None] * (far * (1 - far) * (z - local_centre))[:, None]
        return 2 * _SHARPNESS * (of_shares + of_far) - _DECAY * torch.eye(z.shape[1], dtype=z.dtype, device=z.device)

    def _activations(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """A unit's response is its height - sharpness * |z - centre|², multiplied out to need one matrix product."""
        lengths = z.square().sum(dim=1, keepdim=True) + self.centres.square().sum(dim=1)
        distances = torch.addmm(lengths, z, self.centres.T, alpha=-2)
        responses = self.heights.sub(distances, alpha=_SHARPNESS)
        return responses.softmax(dim=1), responses.logsumexp(dim=1, keepdim=True).neg().sigmoid()


class Perceptron(nn.Module):
    """The usual field of a neural ODE, with one hidden layer: h(z) = outer(tanh(inner(z))) - decay * z."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inner, self.outer = nn.Linear(width, _HIDDEN_UNITS), nn.Linear(_HIDDEN_UNITS, width)

    def forward(self, z: Tensor) -> Tensor:
        return self.outer(self.inner(z).tanh()) - _DECAY * z

    def jacobian(self, z: Tensor) -> Tensor:
        slopes = 1 - self.inner(z).tanh().square()
        of_layers = (self.outer.weight * slopes[:, None]) @ self.inner.weight
        return of_layers - _DECAY * torch.eye(z.shape[1], dtype=z.dtype, device=z.device)


class Dynamics(nn.Module):
    """Maps embeddings to the log-odds of being fake."""

    def __init__(
        self, width: int, classes: int, *, horizon: float, solver_steps: int, field: FieldKind = "radial"
    ) -> None:
        super().__init__()
        state = width + _SPARE_COORDINATES
        self.field = Field(state, classes) if field == "radial" else Perceptron(state)
        self.binary = nn.Linear(state, 2)
        self.binary.weight = nn.Parameter(pad(torch.eye(_SPARE_COORDINATES), (width, 0)))
        self.times = nn.Buffer(torch.linspace(0, horizon, solver_steps + 1), persistent=False)

    def start(self, means: Tensor) -> None:
        """Set the first weights from the classes' mean embeddings. A perceptron keeps its random ones."""
        if isinstance(self.field, Field):
            self.field.contract_towards(means)

    def forward(self, embeddings: Tensor) -> Tensor:
        real, fake = self.outputs(embeddings).unbind(dim=1)
        return fake - real

    def outputs(self, embeddings: Tensor) -> Tensor:
        """(B, 2): the binary layer's logits of real and fake."""
        # A fixed grid: an adaptive solver picks its steps for the whole batch, so scores would depend on each other.
        end = odeint(lambda _, z: self.field(z), initial_state(embeddings), self.times, method="rk4")[-1]
        return self.binary(end)
