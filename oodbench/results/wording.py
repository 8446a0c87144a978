"""Figures and facts as text, for the terminal and the pages."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from tabulate import tabulate

from .._util import registry
from ..api.threat import Threat
from ..config.benchmarks import find_benchmark
from .flags import meanings

_FURTHER = {
    "AUPR\nin": "aupr_in",
    "AUPR\nout": "aupr_out",
    "FPR95\nID pos.": "fpr95_id_positive",
    "FPR95\nOOD pos.": "fpr95_ood_positive",
}
_PARTLY_ATTACKED = {"half\nattacked": "half_attacked", "ID\nonly": "id_only", "OOD\nonly": "ood_only"}


def percent(fraction: float) -> str:
    # Rounded twice, so that a tie such as 24.15 goes one way however it was summed.
    return f"{round(100 * fraction, 9):.1f}"


def interval(row: Mapping[str, Any]) -> str:
    return " to ".join(map(percent, row["auroc_ci"]))


def auroc(row: Mapping[str, Any], part: str | None = None) -> str:
    """The row's AUROC, or that of a `part` of it such as `id_only`."""
    fraction = (row[part] if part else row)["auroc"]
    # A proof is rounded down, or 49.96 would read as a proof of 50.
    return percent(math.floor(round(1000 * fraction, 6)) / 1000 if row.get("attack") == "certified" else fraction)


def with_deviation(row: Mapping[str, Any], part: str | None = None) -> str:
    """A mean over seeds."""
    deviation = (row[part] if part else row)["auroc_sd"]
    return auroc(row, part) + ("" if deviation is None else f" ± {percent(deviation)}")


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(words: Iterable[object], most: int | None = None) -> str:
    """As in `a, b and c`."""
    found = [str(word) for word in words]
    if most and len(found) > most:
        found[most - 1 :] = [f"{len(found) - most + 1} others"]
    return " and ".join(filter(None, [", ".join(found[:-1]), *found[-1:]]))


def backbone_summary(backbone: Mapping[str, Any] | None, train: Mapping[str, Any] | None = None) -> str:
    """Given a result's `train`, it also says if the training set was a partial copy."""
    caveat = f"; trained on a partial copy: {part}" if train and (part := partial_copy(train)) else ""
    if backbone is None:
        return f"none{caveat}"
    model = backbone.get("model", {})
    origin = f" from {file}" if (file := model.get("checkpoint") or backbone.get("file")) else ""
    if backbone["epochs"]:
        training = f"{backbone['training']} training, {counted(backbone['epochs'], 'epoch')}"
    else:
        training = "with a new last layer" if model.get("new_head") else "as given"
    return f"{backbone['architecture']}{origin}, {training}; accuracy {accuracies([backbone])}{caveat}"


def backbone_threat(backbone: Mapping[str, Any]) -> Threat:
    """The budget that it was trained against, and that of its robust accuracy."""
    return Threat(**{key: backbone[key] for key in ("norm", "eps") if backbone.get(key) is not None})


def accuracies(backbones: Sequence[Mapping[str, Any]]) -> str:
    """Each on the most images that it was measured on. For several seeds of one recipe, each is a range."""
    if not (measured := [each["accuracy"] for each in backbones if each["accuracy"]]):
        return "unknown, for want of labels"
    phrases = []
    for key, count, words in (
        ("clean", "images", "on {} held-out images"),
        ("robust", "attacked_images", f"on {{}} of them under PGD-10 at {backbone_threat(backbones[0])}"),
        ("test", "test_images", "on {} ID test images"),
    ):
        most = max(each.get(count) or 0 for each in measured)
        if values := [each[key] for each in measured if each.get(key) is not None and (each.get(count) or 0) == most]:
            span = " to ".join(dict.fromkeys(f"{end(values):.1%}" for end in (min, max)))
            phrases.append(f"{span} {words.format(f'{most:,}' if most else 'some')}")
    return ", ".join(phrases)


def backbone_remarks(backbone: Mapping[str, Any]) -> list[str]:
    return [*(f"Warning: {warning}" for warning in backbone.get("warnings", ())), *backbone.get("notes", ())]


def partial_copy(train: Mapping[str, Any]) -> str | None:
    """As in `500 of 50,000`, if the training set was not all there."""
    available, whole = train["available"], train["whole"]
    return f"{available:,} of {whole:,}" if 0 < (available or 0) < (whole or 0) else None


def own_training(detector: Mapping[str, Any], train: Mapping[str, Any]) -> str:
    """From its length, the setting `network` and the diagnostic `accuracy`, where a detector has them."""
    settings, accuracy = detector["settings"], detector["diagnostics"].get("accuracy")
    if not (length := training_length(settings)):
        return "none"
    network = f" of {settings['network']}" if settings.get("network", "backbone") != "backbone" else ""
    measured = "" if accuracy is None else f"; accuracy {accuracy:.1%} on {train['held_out']:,} held-out images"
    return f"{length}{network}{measured}"


def training_length(settings: Mapping[str, Any]) -> str | None:
    """From a detector's setting `steps`, or else `epochs`. One that is given a `model` does not train."""
    units = () if settings.get("model") else ("steps", "epochs")
    return next((f"{settings[unit]:,} {unit}" for unit in units if isinstance(settings.get(unit), int)), None)


def outlier_summary(outliers: Mapping[str, Any] | None) -> str:
    return f"{outliers['name']}, {outliers['images']:,} images" if outliers else "none"


def bracket(rows: Sequence[Mapping[str, Any]]) -> str | None:
    """A sentence on the rows of one OOD set, if the detector proves bounds."""
    if not (proved := next((row for row in rows if row["attack"] == "certified"), None)):
        return None
    return (
        f"Against {proved['ood']}, the true worst case lies between {auroc(proved)}, which the detector's "
        f"own bounds certify, and {auroc(rows[-1])}, the lowest that was found."
    )


def filled_columns(lines: Sequence[Mapping[str, Any]]) -> list[str]:
    """The keys under which any line has something, in the order of the fullest line."""
    keys = dict.fromkeys(key for line in sorted(lines, key=len, reverse=True) for key in line)
    return [key for key in keys if any(line.get(key) for line in lines)]


def text_table(lines: Sequence[Mapping[str, Any]], style: str, left: Collection[str]) -> str:
    """In one of tabulate's formats, without empty columns. Those not in `left` are figures, and are set right."""
    columns = filled_columns(lines)
    cells = [[line.get(column) for column in columns] for line in lines]
    alignment = ["left" if column in left else "right" for column in columns]
    return tabulate(cells, columns, style, disable_numparse=True, colalign=alignment)


def attack_table(rows: Sequence[Mapping[str, Any]], style: str) -> str:
    """The rows of one OOD set, in one of tabulate's formats."""
    is_attacked = rows[-1]["attack"] == "worst"

    def cells(row: Mapping[str, Any]) -> dict[str, str]:
        partly = {title: auroc(row, key) for title, key in _PARTLY_ATTACKED.items()}
        return {
            "attack": row["attack"],
            "AUROC": auroc(row),
            "95% interval": interval(row),
            **(partly if is_attacked else {}),
            **{title: percent(row[key]) for title, key in _FURTHER.items()},
            **({"gradients\nan image": f"{row['gradients_per_image']:.0f}"} if is_attacked else {}),
            "flags": "\n".join(row["flags"]),
        }

    return text_table(list(map(cells, rows)), style, left=("attack", "flags"))


def explanations(rows: Sequence[Mapping[str, Any]], benchmark: str | None) -> list[str]:
    """The sentences beneath the tables of a run."""
    attacks, found = {row["attack"] for row in rows}, _far_mean(rows, benchmark)
    if "worst" in attacks:
        sets = dict.fromkeys(row["ood"] for row in rows)
        found += filter(None, (bracket([row for row in rows if row["ood"] == ood]) for ood in sets))
        found.append("half attacked: The AUROC when each image is attacked with probability one half. Ranks go by it.")
    return found + [f"{flag}: {text}" for flag, text in meanings(rows).items()]


def _far_mean(rows: Sequence[Mapping[str, Any]], benchmark: str | None) -> list[str]:
    """Of a run on all the far OOD sets of a benchmark."""
    far = find_benchmark(benchmark).far if benchmark and benchmark in registry.BENCHMARKS.names() else ()
    clean, worst = ([row for row in rows if row["ood"] in far and row["attack"] == of] for of in ("clean", "worst"))
    if not far or len(clean) < len(far):
        return []
    means = {"clean": clean, "half attacked": [row["half_attacked"] for row in worst], "in the worst case": worst}
    figures = (f"{percent(fmean(row['auroc'] for row in each))} {words}" for words, each in means.items() if each)
    return [f"The mean AUROC over the far sets ({', '.join(far)}) is {', '.join(figures)}."]
