"""Random numbers that do not depend on the batch, and that leave the process's generators alone."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed Python's, NumPy's and torch's global generators for a block, and put their states back after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    # Not fork_rng, which starts CUDA. It has no generators until it is in use, and then takes up the latest seed.
    states = [(each, each.get_state()) for each in (torch.default_generator, *torch.cuda.default_generators)]
    try:
        random.seed(seed)
        np.random.seed(seed % 2**32)
        # Not torch.manual_seed, which also formats a slow stack trace for each other kind of accelerator.
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed_all(seed)
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for generator, state in states:
            generator.set_state(state)


class Streams:
    """One random stream for each image. A draw of shape S has shape (images, *S)."""

    def __init__(self, seeds: Iterable[int | np.random.Generator], device: torch.device | str = "cpu") -> None:
        self._generators = [np.random.default_rng(seed) for seed in seeds]
        self._device = device

    def __len__(self) -> int:
        return len(self._generators)

    def subset(self, index: Tensor) -> "Streams":
        """The streams of some images. They are shared, not copied."""
        return Streams([self._generators[position] for position in index.tolist()], self._device)

    def uniform(self, *shape: int) -> Tensor:
        """Uniform in [0, 1)."""
        return self._draw(lambda generator: generator.random(shape, dtype=np.float32))

    def normal(self, *shape: int) -> Tensor:
        return self._draw(lambda generator: generator.standard_normal(shape, dtype=np.float32))

    def signs(self, *shape: int) -> Tensor:
        """Either -1 or 1."""
        return torch.where(self.uniform(*shape) < 0.5, -1.0, 1.0)

    def _draw(self, draw: Callable[[np.random.Generator], np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack([draw(generator) for generator in self._generators])).to(self._device)
