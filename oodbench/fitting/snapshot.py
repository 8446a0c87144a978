"""A fitted detector as tensors and plain values, so that it is stored without pickling."""

import copy
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._util.cache import Entry
from .._util.errors import OodbenchError, needing
from .._util.state import assign, attributes_of, is_plain
from ..api.task import Task
from ..models.backbone import Backbone

_ARRAY, _MODEL = "numpy/", "skops/"
#: The parts of scikit-learn's models that skops does not trust by itself. They hold numbers, and run no code.
_TRUSTED = re.compile(
    r"sklearn\.(tree\._tree\.Tree|neighbors\._\w+_tree\.\w+Tree\d*|metrics\._dist_metrics\.\w+Distance\d*"
    r"|_loss\.\w+\.[A-Z]\w+|ensemble\._hist_gradient_boosting\.predictor\.TreePredictor|utils\._bunch\.Bunch)"
    r"|numpy\.dtype"
)


def snapshot(detector: nn.Module) -> Entry:
    """The tensors, arrays, plain values and scikit-learn models of every sub-module. Other objects are left out."""
    attributes = dict(attributes_of(detector))
    tensors = {name: value for name, value in attributes.items() if isinstance(value, Tensor)}
    arrays = {
        _ARRAY + name: torch.from_numpy(np.array(value)) for name, value in attributes.items() if _is_array(value)
    }
    models = {_MODEL + name: _model_bytes(value) for name, value in attributes.items() if _holds_model(value)}
    halved = {name: tensor.half() for name, tensor in tensors.items() if _fits_half_precision(tensor)}
    return Entry(
        tensors | halved | arrays | models,
        {
            "halved": list(halved),
            # A file holds tensors row by row. Another layout, such as channels-last, rounds differently.
            "strides": {name: strides for name, tensor in tensors.items() if (strides := _unusual_strides(tensor))},
            "values": {name: value for name, value in attributes.items() if is_plain(value)},
            "backbones": [name for name, module in detector.named_modules() if isinstance(module, Backbone)],
            "aliases": _aliases(detector),
            "trainable": [name for name, weight in detector.named_parameters() if weight.requires_grad],
        },
    )


def put_back(detector: nn.Module, entry: Entry, task: Task) -> None:
    for number, path in enumerate(entry.facts["backbones"]):
        if path not in dict(detector.named_modules()):
            assign(detector, path, copy.deepcopy(task.backbone) if number else task.backbone)
    for path, first_path in entry.facts["aliases"].items():
        assign(detector, path, detector.get_submodule(first_path))
    for path, tensor in entry.tensors.items():
        if path.startswith(_ARRAY):
            assign(detector, path.removeprefix(_ARRAY), tensor.numpy()[()])
        elif path.startswith(_MODEL):
            assign(detector, path.removeprefix(_MODEL), _opened_model(tensor))
        else:
            whole = tensor.float() if path in entry.facts["halved"] else tensor
            assign(detector, path, _laid_out(whole, entry.facts["strides"].get(path), task.device))
    for path, value in entry.facts["values"].items():
        assign(detector, path, value)
    for name, weight in detector.named_parameters():
        weight.requires_grad_(name in entry.facts["trainable"])


def _fits_half_precision(tensor: Tensor) -> bool:
    """Whether half the bytes hold it with no loss, as they hold the reference backbone's weights."""
    is_usual = (tensor.dtype, tensor.layout) == (torch.float32, torch.strided)
    return is_usual and torch.equal(tensor.half().float(), tensor)


def _unusual_strides(tensor: Tensor) -> list[int] | None:
    if tensor.layout != torch.strided:
        return None
    own, usual = torch.empty_like(tensor, device="meta").stride(), torch.empty(tensor.shape, device="meta").stride()
    return None if own == usual else list(own)


def _laid_out(tensor: Tensor, strides: list[int] | None, device: torch.device) -> Tensor:
    # Strides that leave gaps come from a damaged file, and could ask for any amount of memory.
    if (
        not strides
        or sum((size - 1) * step for size, step in zip(tensor.shape, strides, strict=True)) >= tensor.numel()
    ):
        return tensor.to(device, copy=True)
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=device).copy_(tensor.detach())


def _aliases(detector: nn.Module) -> dict[str, str]:
    """For each further name of a sub-module, its first."""
    first = {module: path for path, module in detector.named_modules()}
    named = detector.named_modules(remove_duplicate=False)
    return {path: first[module] for path, module in named if path != first[module]}


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _holds_model(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(map(_holds_model, value.values() if type(value) is dict else value))
    return any(kind.__module__.startswith("sklearn.") for kind in type(value).__mro__)


def _model_bytes(model: Any) -> Tensor:
    with needing("skops", "Saving a scikit-learn model", extra="skops"):
        import skops.io
    return torch.frombuffer(bytearray(skops.io.dumps(model)), dtype=torch.uint8)


def _opened_model(stored: Tensor) -> Any:
    with needing("skops", "Opening a scikit-learn model", extra="skops"):
        import skops.io
    kinds = skops.io.get_untrusted_types(data=(data := stored.numpy().tobytes()))
    if strangers := [kind for kind in kinds if not _TRUSTED.fullmatch(kind)]:
        raise OodbenchError(f"Its scikit-learn model holds {', '.join(strangers)}, which could run code when opened.")
    return skops.io.loads(data, trusted=kinds)
