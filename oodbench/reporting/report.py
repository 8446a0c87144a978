"""What a report says: what was tested, the flags, and a chapter for each OOD set."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from .._util import registry
from .._util.errors import OodbenchError
from ..api.attack import Attack
from ..api.detector import Detector, card_of
from ..api.threat import Threat
from ..config.benchmarks import RANKED_ATTACK
from ..data.source import DataSource
from ..results import wording
from ..results.flags import meanings
from ..results.merging import MergedRun
from ..results.metrics import Sides, metrics
from ..results.result import Result, Scores, TestSet
from ..results.scores import Row
from ..results.wording import auroc, listed, percent
from . import plots
from .notes import about_parts
from .plots import Figures, Plot
from .report_attacks import Rerun


@dataclass(frozen=True)
class Chapter:
    title: str
    plots: list[Plot]
    note: str = ""
    rows: Sequence[Mapping[str, str]] = ()


def tested(result: Result, runs: Sequence[MergedRun]) -> list[tuple[str, str]]:
    """The detector, the sets and the attacks, each under a heading, for a reader who knows none of their names."""
    name, settings = result.detector["name"], result.detector["settings"]
    detector = _described(name, registry.DETECTORS, Detector)
    detector += f" Its settings are {listed(f'{key}={value}' for key, value in settings.items())}." if settings else ""
    found = [("The detector", detector)]
    if backbone := result.backbone:
        said = f"{wording.backbone_summary(backbone, result.train)}.", *wording.backbone_remarks(backbone)
        found.append(("The classifier beneath it", " ".join(said)))
    found.append(("The in-distribution (ID) images, which it should accept", _test_set(result.id)))
    found += [("Out-of-distribution (OOD) images, which it should reject", _test_set(test)) for test in result.ood]
    if result.outliers:
        found.append(("The outliers that it learned from", f"{wording.outlier_summary(result.outliers)}."))
    if attacks := dict.fromkeys(name for run in runs for each in run.results for name in each.attacks):
        threat = Threat(**result.threat)
        limit = (
            f"each pixel by {threat.eps:.3g}"
            if threat.norm == "linf"
            else f"an image by {threat.eps:.3g} in L2 distance"
        )
        aim = (
            f"It knows the detector, and may change {limit} at most, with pixels in [0, 1] ({threat}). It raises the "
            "score of each ID image and lowers that of each OOD image."
        )
        found += [
            ("The attacker", aim),
            *(("The attacks", _described(name, registry.ATTACKS, Attack)) for name in attacks),
        ]
    return found


def record(result: Result) -> dict[str, str]:
    detector, provenance = result.detector, result.provenance
    found = {
        **{name.capitalize(): f"{percent(value)}%" for name, value in result.figures.items()},
        "Diagnostics": ", ".join(f"{name} {value:.4g}" for name, value in detector["diagnostics"].items()),
        "Run": f"seed {result.options['seed']}, on {provenance.get('device')}, at {provenance['started']}",
        "Digest of the weights": detector["weights"],
    }
    return {name: text for name, text in found.items() if text}


def flags(runs: Sequence[MergedRun]) -> list[tuple[str, str, str]]:
    """Each flag, where it was raised, and what it means."""

    def places(flag: str) -> Iterator[str]:
        for run in runs:
            if attacks := [row["attack"] for row in run.rows if flag in row["flags"]]:
                yield run.ood.name + ("" if len(attacks) == len(run.rows) else f" ({', '.join(attacks)})")

    raised = meanings(row for run in runs for row in run.rows)
    return [(flag, "; ".join(places(flag)), meaning) for flag, meaning in raised.items()]


def against_set(run: MergedRun, number: int, rerun: Rerun | None) -> Chapter:
    """For the result's OOD set `number`, counted from 1."""
    stages: list[Sides] = [run.scores("clean"), *([run.scores("worst")] if run.is_attacked else [])]
    drawn = [plots.roc(stages), plots.histograms(stages)]
    if rerun and run.is_attacked and run.result.threat["eps"]:
        drawn += _curves(run, number, rerun)
    rows = [row for row in run.rows if run.is_attacked or row["attack"] != "worst"]
    note = f"In percent, on {len(run.id.images):,} ID and {len(run.ood.images):,} OOD images."
    note += f" {said}" if run.is_attacked and (said := wording.bracket(rows)) else ""
    note = " ".join([note, *about_parts([run])])
    return Chapter(f"Against {run.ood.name}", drawn, note, [_cells(row, run.is_attacked) for row in rows])


def pictures(result: Result, rerun: Rerun) -> Chapter:
    drawn = [
        plots.images(f"{'OOD' if number else 'ID'}: {test.name}", *rerun.images(number))
        for number, test in enumerate((result.id, *result.ood))
    ]
    note = f"The first test images, under {RANKED_ATTACK} at {Threat(**result.threat)}."
    return Chapter("Clean and attacked images", drawn, note)


def own_figures(rerun: Rerun) -> list[Chapter]:
    """No chapter if the detector draws none."""
    drawn = [Plot(title, figure, caption) for title, (figure, caption) in rerun.own_figures().items()]
    note = "The detector's own code drew these and wrote their captions."
    return [Chapter("The detector's own figures", drawn, note)] if drawn else []


def _described(name: str, plugins: registry.Registry, base: type) -> str:
    """From the docstring of an installed plugin. A file that a result names is never opened."""
    with suppress(OodbenchError):
        kind: type = plugins.installed(name, base)[0]
        summary, card = " ".join((kind.__doc__ or "").partition("\n\n")[0].split()), card_of(kind)
        return f"{name}. {summary}{f' Source: {card.paper}.' if card else ''}".replace("`", "")
    return f"{name}, which is the user's own or not installed here."


def _test_set(test: TestSet) -> str:
    copy = f"a partial copy of {test.available:,}" if test.partial_copy else f"{test.available:,}"
    size = f"The test used {len(test.images):,} of {copy} images, at {' x '.join(map(str, test.shape[1:]))} pixels."
    return " ".join([_described(test.name, registry.DATASETS, DataSource), size, *test.remarks])


def _curves(run: MergedRun, number: int, rerun: Rerun) -> list[Plot]:
    """These attack anew, on the first of the test images."""
    threat, clean = Threat(**run.result.threat), [rerun.clean[side] for side in (0, number)]

    def worst(attacks: Sequence[Sequence[Scores]]) -> Figures:
        inside, outside = (
            replace(
                test,
                images=test.images[: len(scores.scores)],
                scores={"clean": scores} | {str(at): found[side] for at, found in enumerate(attacks)},
                certified=None,
            )
            for test, scores, side in zip((run.id, run.ood), clean, (0, number), strict=True)
        )
        return metrics(inside.worst(1), outside.worst(-1))

    # An image that was found within a smaller budget counts at each larger one.
    found = rerun.budgets()
    budgets = {limit: worst([found[eps] for eps in found if eps <= limit]) for limit in (0.0, *found)}
    steps: dict[float, Figures] = {count: worst([scores]) for count, scores in rerun.steps().items()}

    counts = [len(each.scores) for each in clean]
    is_all = counts == [len(run.id.images), len(run.ood.images)]
    images = f"{'all' if is_all else 'the first'} {counts[0]:,} + {counts[1]:,} images"
    basis = f"These attacks were made for the plot, on {images}."
    if (auroc(budgets[0]), auroc(budgets[threat.eps])) != (auroc(run.clean), auroc(run.worst)):
        table = f"{auroc(run.clean)} clean and {auroc(run.worst)} under {listed(run.attacks, most=4)}"
        basis += f" {'The' if is_all else 'On all images, the'} table has {table}."
    return [plots.against_budget(threat, budgets, basis), plots.against_steps(steps, budgets[threat.eps], basis)]


def _cells(row: Row, is_attacked: bool) -> dict[str, str]:
    cells = {
        "Attack": row["attack"],
        "AUROC": auroc(row),
        "95% interval": wording.interval(row),
        "FPR95": percent(row["fpr95_id_positive"]),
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
