"""Muon (Jordan et al., 2024): momentum whose step for each matrix is made nearly orthogonal."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim import Optimizer

#: The authors' quintic, which moves every singular value in (0, 1] towards 1.
_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_ITERATIONS = 3
_MOMENTUM = 0.85


class Muon(Optimizer):
    """Unlike the authors' and PyTorch's, it takes filters, and `rate` is a step's length as a share of the weight's."""

    def __init__(self, weights: Iterable[Tensor], rate: float, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(weights, {"lr": rate})
        self._dtype = dtype

    @staticmethod
    def split(weights: Iterable[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The convolutions' filters, which are for Muon, and the other weights."""
        weights = list(weights)
        return [each for each in weights if each.ndim == 4], [each for each in weights if each.ndim != 4]

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight] = self.state[weight] or {"momentum": torch.zeros_like(weight)}
                ahead = weight.grad.add(state["momentum"].mul_(_MOMENTUM).add_(weight.grad), alpha=_MOMENTUM)
                step = orthogonalised(ahead.to(self._dtype).flatten(1)).float().view(weight.shape)
                weight.sub_(step * (group["lr"] * weight.norm() / step.norm().clamp_min(1e-12)))


def orthogonalised(matrix: Tensor) -> Tensor:
    """The same singular vectors, with singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T.contiguous()
    (a, b, c), matrix = _COEFFICIENTS, matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(_ITERATIONS):
        gram = matrix @ matrix.T
        matrix = a * matrix + (b * gram + c * gram @ gram) @ matrix
    return matrix
