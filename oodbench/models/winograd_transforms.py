"""The matrices of Winograd's convolution."""

import torch
from torch import Tensor

#: For each side of a tile, the points at which its polynomials are evaluated. These give the least rounding.
_POINTS = {2: (0, 1, -1), 4: (0, 1, -1, 0.5, -2)}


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
