"""The kit for training. The names here are public, for plugins."""

from .augmentation import augment
from .muon import Muon
from .trainer import Trainer, new_network

__all__ = ["Muon", "Trainer", "augment", "new_network"]
