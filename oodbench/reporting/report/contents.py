"""What a report shows: its facts, tables and figures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.figure import Figure

from ...api.threat import Threat
from ...results.merging import MergedRun
from ...results.metrics import Sides, metrics
from ...results.result import Result, Scores, TestSet
from ...results.wording import (
    advice,
    auroc,
    backbone_summary,
    backbone_warnings,
    interval,
    outlier_summary,
    percent,
    training_caveat,
)
from . import captions, charts
from .probing import Probe


@dataclass(frozen=True)
class Plot:
    title: str
    figure: Figure
    caption: str


@dataclass(frozen=True)
class Chapter:
    title: str
    plots: list[Plot]
    note: str = ""
    rows: Sequence[Mapping[str, str]] = ()


def facts(result: Result) -> dict[str, str]:
    detector, provenance = result.detector, result.provenance
    backbone = backbone_summary(result.backbone) + training_caveat(result.train)
    found = {
        "Settings": ", ".join(f"{key}={value}" for key, value in detector["settings"].items()),
        "Backbone": ". ".join([backbone, *backbone_warnings(result.backbone)]),
        "Outliers": outlier_summary(result.outliers),
        **{name.capitalize(): f"{percent(value)}%" for name, value in result.figures.items()},
        "Diagnostics": ", ".join(f"{name} {value:.4g}" for name, value in detector["diagnostics"].items()),
        "Data": " ".join(remark for test in (result.id, *result.ood) for remark in test.remarks),
        "Run": f"seed {result.options['seed']}, on {provenance.get('device')}, at {provenance['started']}",
        "Weights": detector["weights"],
    }
    return {name: text for name, text in found.items() if text}


def findings(runs: Sequence[MergedRun]) -> list[tuple[str, str, str]]:
    """Each flag, where it was raised, and its advice."""
    rows = [row for run in runs for row in run.rows]

    def places(flag: str) -> Iterator[str]:
        for run in runs:
            attacks = [row["attack"] for row in run.rows if flag in row["flags"]]
            if attacks:
                yield run.ood.name + ("" if len(attacks) == len(run.rows) else f" ({', '.join(attacks)})")

    return [(flag, "; ".join(places(flag)), text) for flag, text in advice(rows).items()]


def against_set(run: MergedRun, number: int, probe: Probe | None) -> Chapter:
    """For the result's OOD set `number`, counted from 1."""
    inside, outside = run.id, run.ood
    stages: dict[str, Sides] = {"clean": (inside.scores["clean"].scores, outside.scores["clean"].scores)}
    stages |= {"worst case": run.worst_scores} if run.is_attacked else {}
    plots = [Plot("ROC curves", charts.roc(stages), captions.ROC)]
    plots += [Plot(f"Scores, {n}", figure, captions.SCORES[n]) for n, figure in charts.histograms(stages).items()]
    if probe and run.is_attacked:
        plots += _probed(run, number, probe)
    elif run.is_attacked:
        attacks = {
            row["attack"]: (row["gradients_per_image"], row) for row in run.rows[1:-1] if row["attack"] != "certified"
        }
        budgets = [(0.0, run.clean), (run.result.threat["eps"], run.worst)]
        plots += _curves(run, budgets, [], attacks, "The figures are the table's.")
    note = (
        f"{len(inside.images):,} images of {inside.label} and {len(outside.images):,} of {outside.label}, in percent."
    )
    rows = run.rows if run.is_attacked else [run.clean]
    return Chapter(f"Against {outside.name}", plots, note, [_row(row, run.is_attacked) for row in rows])


def pictures(result: Result, probe: Probe) -> Chapter:
    plots = [
        Plot(f"{'OOD' if number else 'ID'}: {test.name}", charts.images(*probe.images(number)), captions.images(number))
        for number, test in enumerate((result.id, *result.ood))
    ]
    note = f"The first test images, under the attack standard at {Threat(**result.threat)}."
    return Chapter("Clean and perturbed images", plots, note)


def own_figures(run: MergedRun, probe: Probe) -> list[Chapter]:
    """No chapter if the detector draws none. `run` is against the first OOD set."""
    plots, basis = [], _basis(run, probe.clean[0], probe.clean[1])
    for title, (figure, caption) in probe.own_figures().items():
        shows_auroc = "AUROC" in " ".join(
            [title, caption, *(axes.get_xlabel() + axes.get_ylabel() for axes in figure.axes)]
        )
        plots.append(Plot(title, figure, (caption or captions.MISSING) + f" {basis}" * shows_auroc))
    return [Chapter("The detector's own figures", plots, basis)] if plots else []


def _probed(run: MergedRun, number: int, probe: Probe) -> list[Plot]:
    pair, counts = (0, number), [len(probe.clean[side].scores) for side in (0, number)]

    def point(found: Sequence[Scores], sizes: Sequence[int]) -> charts.Point:
        inside, outside = (each.scores[:count] for each, count in zip(found, counts, strict=True))
        return sum(each.gradients for each in found) / sum(sizes), metrics(inside, outside)

    tests = run.id, run.ood
    attacks = {
        name: point([test.scores[name] for test in tests], [len(test.images) for test in tests])
        for name in run.id.scores
        if name != "clean" and probe.is_same
    }
    # An image that was found within a smaller budget counts at each larger one.
    so_far = [
        replace(test, images=test.images[:count], scores={"clean": probe.clean[side]})
        for test, count, side in zip(tests, counts, pair, strict=True)
    ]
    budgets = [(0.0, _worst(so_far))]
    for eps, found in probe.budgets().items():
        so_far = [
            replace(test, scores=test.scores | {str(eps): found[s]}) for test, s in zip(so_far, pair, strict=True)
        ]
        budgets.append((eps, _worst(so_far)))
    pgd = [point([found[side] for side in pair], counts) for found in probe.steps()]
    basis = _basis(run, probe.clean[0], probe.clean[number], dict(budgets).get(run.result.threat["eps"]))
    return _curves(run, budgets, pgd, attacks, basis)


def _basis(run: MergedRun, inside: Scores, outside: Scores, attacked: Mapping[str, Any] | None = None) -> str:
    """Which images a plot is on, and how its AUROCs differ from the table's. The scores are the clean ones."""
    counts = len(inside.scores), len(outside.scores)
    is_all = counts == (len(run.id.images), len(run.ood.images))
    figures = {"the clean AUROC": (metrics(inside.scores, outside.scores), run.clean)}
    figures |= {"the worst case of its own attacks": (dict(attacked), run.worst)} if attacked else {}
    shown = {name: [percent(each["auroc"]) for each in pair] for name, pair in figures.items()}
    gaps = [f"{name} is {here} (the table has {there})" for name, (here, there) in shown.items() if here != there]
    where = f", where {' and '.join(gaps)}" if gaps else ""
    return f"Drawn from {'all' if is_all else 'only the first'} {counts[0]:,} + {counts[1]:,} test images{where}."


def _worst(tests: Sequence[TestSet]) -> dict[str, Any]:
    return metrics(tests[0].worst(1), tests[1].worst(-1))


def _curves(
    run: MergedRun,
    budgets: Sequence[charts.Point],
    pgd: Sequence[charts.Point],
    attacks: Mapping[str, charts.Point],
    basis: str,
) -> list[Plot]:
    return [
        Plot(
            "AUROC against the budget",
            charts.against_budget(run.result.threat["norm"], budgets),
            f"{captions.BUDGET} {basis}",
        ),
        Plot(
            "AUROC against gradients spent",
            charts.against_gradients(budgets[0][1]["auroc"], pgd, attacks),
            f"{captions.GRADIENTS} {basis}",
        ),
    ]


def _row(row: Mapping[str, Any], is_attacked: bool) -> dict[str, str]:
    cells = {
        "Attack": row["attack"],
        "AUROC": auroc(row),
        "95% interval": interval(row),
        "FPR95, ID positive": percent(row["fpr95_id_positive"]),
    }
    if not is_attacked:
        return cells
    return cells | {
        "Half attacked": auroc(row, "half_attacked"),
        "ID only": auroc(row, "id_only"),
        "OOD only": auroc(row, "ood_only"),
        "Gradients an image": f"{row['gradients_per_image']:,.0f}",
        "Queries an image": f"{row['queries_per_image']:,.0f}",
    }
