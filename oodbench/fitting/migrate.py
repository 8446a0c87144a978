"""Bringing a saved detector of an earlier format up to today's. Nothing else knows that those formats exist."""

from typing import Any

import torch

from .._util.cache import Entry
from ..config.stored import earlier_defaults
from ..models.load.parametrisations import plain_weights

FORMAT = 4


def migrate(saved: Entry) -> None:
    """Change the facts and the tensors of a file, in place."""
    fitted, version = saved.facts["fitted"], saved.facts["format"]
    model = (fitted["backbone"] or {}).get("model")
    if version < 2:
        fitted["task"] |= {"decoding": {"drop_alpha": True}}
    if version < 3:
        decoding = fitted["task"]["decoding"]
        decoding["plain_ground"] = not decoding.pop("drop_alpha", False)
        fitted["task"].setdefault("digest", None)
        saved.facts["state"].setdefault("strides", {})
        saved.tensors.setdefault("unseen", saved.tensors["held_out"])
        saved.tensors.setdefault("fitted_on", torch.empty(0, dtype=torch.long))
        if model:
            _migrate_model(saved, model)
    if version < 4:
        saved.facts["state"]["halved"] = []
    for key, value in earlier_defaults(fitted["detector"]["name"]).items():
        fitted["detector"]["settings"].setdefault(key, value)


def _migrate_model(saved: Entry, model: dict[str, Any]) -> None:
    """State as settings the ways in which a user's model was read then, and is no longer read by default."""
    fitted, state = saved.facts["fitted"], saved.facts["state"]
    if "features" not in model:
        # Format 1 kept whatever followed the last layer, such as a log-softmax, behind a head that changed nothing.
        heads = (saved.tensors[f"state/{path}.head.weight"] for path in state["backbones"])
        is_uncut = any(torch.equal(head, torch.eye(len(head))) for head in heads)
        model["features"] = "output" if is_uncut else "auto"
        saved.tensors = plain_weights(saved.tensors)
        state["values"] = {path: value for path, value in state["values"].items() if ".parametrizations." not in path}
    elif any("as no linear layer is seen" in note for note in fitted["backbone"]["notes"]):
        model["features"] = "output"
    if not (model.get("crop") or model.get("interpolation")):
        model |= {"stretch": True, "interpolation": "aliased"}
    if (fitted["layout"] or {}).get("hugging_face", {}).get("takes_bgr"):
        model["bgr"] = True
