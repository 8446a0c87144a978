"""From `--backbone` and `--checkpoint`, or from what a saved detector records of them, to a model."""

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..._util.devices import has_bfloat16
from ..._util.digests import digest
from ..._util.errors import OodbenchError, blamed_on
from ..._util.plugin_source import source_digest
from ..._util.state import state_digest
from ...data.names import listed
from ..backbone import Backbone
from ..folding import FoldedTrunk, Opaque
from ..networks import build_backbone
from . import heads, hugging_face, preprocessing, sources
from .checkpoints import Checkpoint
from .exported import is_exported
from .heads import agree, run
from .model import Model, ModelSettings, Network, Normalisation, Target
from .parametrisations import kinds_of_part, make_plain, plain_weights
from .resnets import recognise
from .saved_backbones import BackboneRecord, read_record, saved_backbone

BackboneLike = str | Path | nn.Module

_LIBRARIES = ("torch", "torchvision", "timm", "transformers")
_NAME_IT = "Name its network with --backbone timm:NAME or --backbone FILE.py:factory."
#: The settings that only decide which weights a model has, so that a saved detector's own weights settle them.
_OF_WEIGHTS = ("weights", "classes", "new_head")
_PROBES = 3


def is_own_network(backbone: BackboneLike | None) -> bool:
    """Whether the network's code comes from the user, from timm or from Hugging Face."""
    if backbone is None or isinstance(backbone, nn.Module) or is_exported(backbone):
        return backbone is not None
    if not isinstance(backbone, str):
        raise OodbenchError(f"The backbone must be a name or a torch.nn.Module, not a {type(backbone).__name__}.")
    return backbone.startswith(("timm:", "hf:")) or ".py:" in backbone or backbone.endswith(".py")


def wants_stretching(backbone: BackboneLike | None, settings: ModelSettings, *, has_weights: bool) -> bool:
    """Whether images must be stretched already when they are read, so that the model sees their ends."""
    if settings.stretch is not None or not isinstance(backbone, str) or has_weights or settings.pretrained is False:
        return bool(settings.stretch)
    source, _, name = backbone.partition(":")
    return hugging_face.stretches(name) if source == "hf" else source == "timm" and sources.timm_stretches(name)


def load_model(
    backbone: BackboneLike | None,
    checkpoint: Checkpoint | None,
    settings: ModelSettings,
    shape: Sequence[int],
    class_names: Sequence[str],
    *,
    cropped: float = 1.0,
) -> Model:
    """Random weights come from torch's global generator."""
    target = Target(shape=tuple(shape), class_names=class_names, cropped=cropped)
    record, is_own = checkpoint and read_record(checkpoint.file), is_own_network(backbone)
    if (is_own or record) and ((settings.activation, settings.shortcut) != ("auto", "auto") or settings.cosine):
        raise OodbenchError("backbone.activation, shortcut and cosine are only for --checkpoint by itself.")
    if settings.weights and not checkpoint:
        raise OodbenchError("backbone.weights chooses among the weights of a --checkpoint, and there is none.")
    if backbone is not None and is_own:
        network = _own_network(backbone, checkpoint, settings, target)
        return _assemble(network, str(checkpoint.file) if checkpoint else network.name, settings, target)
    assert checkpoint is not None
    network = _saved(checkpoint, record) if record else _recognised(checkpoint, settings)
    if backbone not in (None, network.name):
        raise OodbenchError(f"{checkpoint.file} holds a {network.name}, not a {backbone}. Leave out --backbone.")
    try:
        return _assemble(network, str(checkpoint.file), settings, target)
    except OodbenchError as error:
        if error.__cause__ and not record:
            raise OodbenchError(f"{str(error).rstrip('.')}. It was read as a {network.name}. {_NAME_IT}") from error
        raise


def blank_model(
    described: Mapping[str, Any] | None,
    layout: Mapping[str, Any] | None,
    backbone: BackboneLike | None,
    shape: Sequence[int],
    class_names: Sequence[str],
    path: Path,
) -> Model | None:
    """The model of the saved detector at `path`, with weights that are yet to be filled. None for a built-in one.

    `described` is its record of the backbone. No file is opened but the `backbone` that the user names.
    """
    if not described or "model" not in described:
        return None
    name, facts = described["architecture"], described["model"]
    keys = (field.name for field in fields(ModelSettings) if field.name not in _OF_WEIGHTS)
    read = {key: facts[key] for key in keys if facts.get(key) is not None}
    settings = ModelSettings(pretrained=False, new_head=bool(facts.get("new_head") or facts.get("no_head")), **read)
    if not layout:
        if backbone is None and not name.startswith("timm:"):
            raise OodbenchError(
                f"{path} holds the weights of the backbone {name}, but no code. Name that with --backbone."
            )
        return load_model(name if name.startswith("timm:") else backbone, None, settings, shape, class_names)
    if isinstance(hub := layout.get("hugging_face"), dict):
        network = hugging_face.from_layout(name, hub)
    elif isinstance(own := layout.get("built_in"), dict):
        built = build_backbone(own["architecture"], own["shape"], own["classes"])
        network = Network(name=name, module=nn.Sequential(built.trunk, built.head))
    else:
        zeros = {key: torch.zeros(size) for key, size in layout.items()}
        network = _recognised(Checkpoint(Path("the saved detector"), zeros), settings)
    return _assemble(network, str(path), settings, Target(shape=tuple(shape), class_names=class_names))


def _own_network(
    given: BackboneLike, checkpoint: Checkpoint | None, settings: ModelSettings, target: Target
) -> Network:
    pretrained = settings.pretrained is not False and not checkpoint
    if isinstance(given, nn.Module):
        network = sources.from_module(given)
    elif is_exported(given):
        if checkpoint:
            raise OodbenchError(f"{given} is an exported model and holds its weights. Leave out --checkpoint.")
        network = sources.from_exported(given)
    elif (name := str(given)).startswith("timm:"):
        classes = 0 if settings.new_head else target.classes
        network = sources.from_timm(name.removeprefix("timm:"), classes, pretrained, settings)
    elif name.startswith("hf:"):
        if not pretrained:
            raise OodbenchError(
                f"{name} comes with its weights. Save others with save_pretrained, and name the folder."
            )
        network = hugging_face.from_hub(name.removeprefix("hf:"), settings)
    else:
        network = sources.from_factory(name, target.classes)
    if checkpoint:
        if kinds_of_part(checkpoint.weights) != kinds_of_part(network.module.state_dict()):
            make_plain(network.module)
            checkpoint = replace(checkpoint, weights=plain_weights(checkpoint.weights))
        checkpoint.fill(network, settings.weights)
    return network


def _recognised(checkpoint: Checkpoint, settings: ModelSettings) -> Network:
    try:
        return recognise(replace(checkpoint, weights=plain_weights(checkpoint.weights)), settings)
    except OodbenchError as error:
        raise OodbenchError(f"{error} {_NAME_IT}") from error


def _saved(checkpoint: Checkpoint, record: BackboneRecord) -> Network:
    """A backbone of `train --save`, as any other model: on other images than its own, or to be fine-tuned."""
    data, saved = record.data, saved_backbone(checkpoint, record)
    layout: dict[str, Any] = {"architecture": record.architecture, "shape": data.shape, "classes": len(data.classes)}
    recipe = f"{record.recipe.get('training')} training, {record.recipe.get('epochs')} epochs"
    return Network(
        name=record.architecture,
        module=nn.Sequential(saved.trunk, saved.head),
        normalisation=Normalisation(tuple(saved.mean.flatten().tolist()), tuple(saved.std.flatten().tolist())),
        normalised_as="that in the file",
        knows_normalisation=True,
        side=data.shape[1] if data.shape[1] == data.shape[2] else data.shape[1:],
        interpolation="bilinear",
        class_names=data.classes,
        layout={"built_in": layout},
        taken={"checkpoint": checkpoint.file.name},
        notes=[f"Before this run it was trained on {data.images:,} images of {data.name} ({recipe})."],
    )


def _assemble(network: Network, culprit: str, settings: ModelSettings, target: Target) -> Model:
    """Give the network its preprocessing, cut it before its last layer, and give it the head for the ID set."""
    module = network.module
    make_plain(module.to("cpu", torch.float32))
    module.requires_grad_(False)
    normalisation = preprocessing.choose_normalisation(network, settings)
    shape = (preprocessing.count_channels(network, culprit, normalisation, target), *target.shape[1:])
    resizing = preprocessing.choose_resizing(network, settings, target)
    resize = preprocessing.resizer(shape, **resizing)
    x = torch.rand(_PROBES, *shape, generator=torch.Generator().manual_seed(0))
    features = heads.OUTPUT if network.is_encoder and settings.features == heads.AUTO else settings.features
    with blamed_on(f"Running {culprit} on images of shape {shape}"):
        if features in (heads.AUTO, heads.OUTPUT):
            output = settings.output or network.output
            cut = heads.cut(module, resize(x), culprit, classes=target.classes, output=output, features=features)
        else:
            cut = heads.cut_at_layer(module, resize(x), features)
    network.notes += cut.notes

    order = _class_order(network, settings, target)
    head, is_new = _head(cut.head, network, culprit, settings, target, order)
    needs_head = bool(target.classes) and (is_new or network.needs_head)
    if needs_head and not settings.new_head:
        network.notes.append(f"Its last layer is new: a logistic regression for the {target.classes} ID classes.")
    layers = nn.Sequential(resize, cut.trunk)
    backbone = Backbone(layers if _can_fold(layers, x) else Opaque(*layers), head, shape[0])
    backbone.eval().requires_grad_(False).normalise(*normalisation)

    facts = {"checkpoint": None, "mean": list(normalisation.mean), "std": list(normalisation.std), **resizing}
    facts |= {"features": features, "output": cut.output, "no_head": is_new and not target.classes}
    if order and order != sorted(order) and not is_new:
        facts["classes"] = [target.class_names[order.index(output)] for output in range(len(order))]
    return Model(
        name=network.name,
        backbone=backbone,
        key=_key(backbone, x),
        needs_head=needs_head,
        doubts_head=network.is_pretrained and not (needs_head or order) and settings.new_head is None,
        knows_normalisation=network.knows_normalisation,
        alternatives=network.alternatives,
        facts=facts | network.taken,
        layout=network.layout,
        notes=tuple(network.notes),
    )


def _head(
    own: nn.Linear, network: Network, culprit: str, settings: ModelSettings, target: Target, order: list[int] | None
) -> tuple[nn.Linear, bool]:
    """The network's own last layer with its classes in the ID set's order, or else a new one, and whether it is new."""
    classes, width = target.classes, own.in_features
    has_no_logits = network.is_encoder or settings.features not in (heads.AUTO, heads.OUTPUT)
    has_other_count = classes not in (0, own.out_features)
    has_other_classes = has_other_count or (not order and _are_other_words(network.class_names, target.class_names))
    is_foreign = network.is_pretrained and settings.new_head is None and bool(classes) and has_other_classes
    is_new = settings.new_head or has_no_logits or is_foreign
    if isinstance(own, heads.HiddenHead) and (is_new or network.needs_head):
        raise heads.hidden_features(culprit, "A new last layer")
    if is_new:
        return nn.Linear(width, classes) if classes else heads.NoHead(width), True
    if has_other_count:
        raise OodbenchError(
            f"{culprit} has {own.out_features} classes, but the ID set has {classes}. If it was trained on another "
            "set, give --set backbone.new_head=true."
        )
    if order and order != sorted(order):
        own.load_state_dict({name: weight[order] for name, weight in own.state_dict().items()})
        if not settings.classes:
            network.notes.append("Its logits are put in the ID set's order by its own class names (backbone.classes).")
    return own, False


def _class_order(network: Network, settings: ModelSettings, target: Target) -> list[int] | None:
    """For each ID class the position of its logit, if the model's classes have the ID set's names."""
    spelled = _spelled if settings.class_names is None else str
    theirs = [spelled(name) for name in settings.class_names or network.class_names]
    ours = [spelled(name) for name in target.class_names]
    if not target.classes or sorted(theirs) != sorted(ours):
        if settings.class_names is not None:
            raise OodbenchError(f"backbone.classes must name each class of the ID set once: {listed(ours)}.")
        return None
    # Sorting is stable, so classes of one name keep their order.
    pairs = zip(*(sorted(range(len(names)), key=names.__getitem__) for names in (ours, theirs)), strict=True)
    return [position for _, position in sorted(pairs)]


def _spelled(name: str) -> str:
    """Without case, punctuation and synonyms, so that `Great_White_Shark` is `great white shark, white shark`."""
    return re.sub(r"[\W_]", "", name.partition(",")[0]).lower() or name


def _are_other_words(theirs: Sequence[str], ours: Sequence[str]) -> bool:
    """Names such as `LABEL_0`, `7` or `n01440764` say nothing. A tenth may differ, as `plane` from `airplane`."""
    theirs, ours = list(map(_spelled, theirs)), list(map(_spelled, ours))
    are_words = all(any(not name[-1:].isdigit() for name in names) for names in (theirs, ours))
    return are_words and 10 * sum(name not in theirs for name in ours) > len(ours)


def _can_fold(trunk: nn.Module, x: Tensor) -> bool:
    """A forward pass that cannot be traced, or that calls `view` on its activations, cannot be."""
    with contextlib.suppress(Exception):
        if has_bfloat16(x.device):
            run(FoldedTrunk(trunk, torch.bfloat16), x)
        return agree(run(FoldedTrunk(trunk, torch.float32), x), run(trunk, x))
    return False


def _key(backbone: Backbone, x: Tensor) -> str:
    """Its outputs on a few images stand for what no source shows, such as a library's code or a notebook's."""
    kinds = {type(layer) for layer in backbone.modules()}
    sources = sorted(source_digest(kind) or "" for kind in kinds if kind.__module__.partition(".")[0] not in _LIBRARIES)
    features = run(backbone.trunk, (x - backbone.mean) / backbone.std)
    outputs = [f"{value:.3g}" for value in (*features.mean(1).tolist(), *features.norm(dim=1).tolist())]
    return digest(state_digest(backbone), sources, outputs)
