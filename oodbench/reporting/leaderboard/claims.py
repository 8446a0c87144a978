"""Papers' claims, as the suites declare them, with the stored results that bear on each."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ...config.benchmarks import RANKED_ATTACK
from ...config.run_config import RunConfig
from ...config.suite_files import installed_suites, read_suite
from ...config.suites import Cell, Claim, Grid
from ...evaluation.matching import matches
from ...results.merging import single_runs
from ...results.result import Result
from ...results.scores import Row
from ...results.statistics import beats_guessing
from ...results.table import Entry, frame_of, over_seeds
from ...results.wording import counted, duration, interval, listed, with_deviation
from .. import notes

_Cells = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """A cell of a suite against one OOD set, over its seeds."""

    grid: Grid
    cell: Cell
    entry: Entry
    is_papers_network: bool

    @property
    def label(self) -> str:
        return _label(self.grid, self.cell)

    @property
    def reported(self) -> Mapping[str, float]:
        """In percent, `clean` and `attacked`."""
        return _reported(self.grid, self.cell).get(self.entry.clean["ood"], {})

    def figure(self, key: str) -> tuple[object, ...]:
        """Equal for measurements that answer the same reported figure, which is `clean` or `attacked`."""
        row = self.cell.label(self.grid.own - {"ood", "seed", "samples", "attack"})
        return row, self.entry.clean["ood"], key, self.reported[key]

    @property
    def shortfalls(self) -> dict[str, bool]:
        """For each figure that the paper reports and we measured, whether our whole interval lies under it."""
        ours = {"clean": self.entry.clean} | ({"attacked": self.entry.worst} if self.entry.attacks else {})
        highest = {key: 100 * each["auroc_ci"][1] for key, each in ours.items() if key in self.reported}
        return {key: value < self.reported[key] for key, value in highest.items()}

    @property
    def authors_attacks(self) -> list[Row]:
        """Those that a suite runs beside the ranked one."""
        attacks = self.entry.attacks if RANKED_ATTACK in self.entry.attacks else []
        return [self.entry.by_attack[name] for name in attacks if name != RANKED_ATTACK]

    @property
    def extent(self) -> str:
        seeds, row = counted(len(self.entry.runs), "seed"), self.entry.clean
        return f"{notes.network(self.entry.result)}, {seeds}, {row['n_id']:,} + {row['n_ood']:,} images"


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A suite that tests a claim."""

    name: str
    claim: Claim
    grids: list[Grid]
    measurements: list[Measurement]

    @property
    def verdict(self) -> str:
        if not self.measurements:
            return "Not run."
        if any(grid.reported_hours for grid in self.grids):
            return "Undecided, since our times are for another machine and another set-up."
        subject = next(self.grids[0].cells(next(iter(self.grids[0].axes)))).config.detector
        if not any(each.cell.config.detector == subject for each in self.measurements):
            return f"Not run for {subject}, but only for what it is compared with."
        for each in self.measurements:
            if any(each.entry.worst["auroc_ci"][1] < row["auroc_ci"][0] for row in each.authors_attacks):
                return "The authors' attack is too weak: ours leaves far less."
        if self.claim.robust is not None and any(each.entry.attacks for each in self.measurements):
            return self._on_robustness(subject)
        return self._on_figures()

    def _on_robustness(self, subject: object) -> str:
        attacked = (each.entry for each in self.measurements if each.entry.attacks)
        is_robust = all(beats_guessing(entry.seeds("worst"), among=1) for entry in attacked)
        where = "" if any(each.is_papers_network for each in self.measurements) else ", on another network"
        finding = f"under attack {subject} {'beats' if is_robust else 'does not beat'} guessing"
        return f"{'Holds' if is_robust == self.claim.robust else 'Does not hold'} in our runs{where}: {finding}."

    def _on_figures(self) -> str:
        alike = [each for each in self.measurements if each.is_papers_network and each.shortfalls]
        # A figure that several runs answer counts once, by the one with the most images.
        by_size = sorted(alike or self.measurements, key=lambda each: each.entry.clean["n_id"])
        figures = {each.figure(key): short for each in by_size for key, short in each.shortfalls.items()}
        if not (found := list(figures.values())):
            return "Undecided, since our runs have no reported AUROC to stand beside."
        tally = f"ours fall short of {sum(found)} of {counted(len(found), 'reported figure')}"
        if alike:
            return f"{'Not reproduced' if any(found) else 'Reproduced'}: on the paper's network, {tally}."
        return f"Undecided, since no run is on the paper's network. On another, {tally}."

    @property
    def rows(self) -> list[_Cells]:
        return [
            row
            for each in self.measurements
            for row in (_time_rows(each) if each.grid.reported_hours else [_row(each)])
        ]

    @property
    def rows_not_run(self) -> list[_Cells]:
        return [
            row
            for grid in self.grids
            for row in _rows_not_run(grid, [each for each in self.measurements if each.grid is grid])
        ]

    @property
    def notes(self) -> list[str]:
        runs = [run for each in self.measurements for run in each.entry.runs]
        results = [run.result for run in runs]
        outliers = (each.outliers for each in results if each.outliers)
        learned = dict.fromkeys(f"The outliers are {each['images']:,} images of {each['name']}." for each in outliers)
        sets = (test for run in runs for test in (run.id, run.ood))
        return [*notes.about_backbones(results), *learned, *notes.about_data(results, sets)]

    @property
    def commands(self) -> list[str]:
        presets = [each.cell.config.preset for each in self.measurements] or ["small"]
        return [f"oodbench sweep {self.name}{'' if each == 'small' else f' --preset {each}'}" for each in presets]


def papers(results: Sequence[Result]) -> dict[str, list[Experiment]]:
    """The experiments of each paper that any result bears on, so that installing a suite changes no page."""
    suites = ((suite, suite.claim) for suite in map(read_suite, installed_suites().values()) if suite.claim)
    found: dict[str, list[Experiment]] = defaultdict(list)
    for suite, claim in sorted(suites, key=lambda pair: pair[1].order):
        measured = [each for grid in suite.grids for each in _measurements(grid, claim, results)]
        found[claim.paper or claim.title].append(
            Experiment(name=suite.name, claim=claim, grids=suite.grids, measurements=measured)
        )
    return {paper: own for paper, own in found.items() if any(each.measurements for each in own)}


def headline(experiments: Sequence[Experiment]) -> tuple[Experiment, Measurement] | None:
    """The measurement by which a paper is summed up: on one of its own networks, if there is such a one."""
    measured = ((own, each) for own in experiments if own.claim.headline for each in own.measurements)
    found = ((own, each) for own, each in measured if each.shortfalls.keys() == {"clean", "attacked"})
    return max(found, key=lambda pair: pair[1].is_papers_network, default=None)


def _measurements(grid: Grid, claim: Claim, results: Sequence[Result]) -> Iterator[Measurement]:
    for preset, axes in grid.axes.items():
        # Every run rebuilds the pages, and most grids have no result that is even near.
        inside = axes.get("id") or [RunConfig.of({"benchmark": name}).id for name in axes.get("benchmark", [None])]
        near = [each for each in results if each.config["preset"] == preset and each.config["id"] in inside]
        for seeds in matches(grid.cells(preset), near) if near else ():
            for entry in over_seeds(frame_of(("", run) for run in single_runs(each.asked for each in seeds))):
                is_alike = claim.same_networks or preset == "paper"
                yield Measurement(grid=grid, cell=seeds[0].cell, entry=entry, is_papers_network=is_alike)


def _reported(grid: Grid, cell: Cell) -> dict[str, Mapping[str, float]]:
    """By OOD set. In a suite, a key is DETECTOR/SET where a grid has several detectors."""
    keys = {key: key.removeprefix(f"{cell.config.detector}/") for key in grid.reported}
    return {ood: grid.reported[key] for key, ood in keys.items() if "/" not in ood}


def _label(grid: Grid, cell: Cell) -> str:
    return cell.label(grid.own - {"id", "ood", "seed", "samples"})


def _row(measured: Measurement) -> _Cells:
    entry, reported = measured.entry, _reported_cells(measured.reported)
    clean, worst = (f"{with_deviation(row)} ({interval(row)})" for row in (entry.clean, entry.worst))
    under = [name + f" ({with_deviation(entry.by_attack[name])})" * bool(entry.attacks[1:]) for name in entry.attacks]
    return (
        {"Detector": measured.label, "ID": str(measured.cell.config.id), "OOD": entry.clean["ood"]}
        | {"Reported clean": reported["Reported clean"], "Ours clean": clean}
        | {"Reported attacked": reported["Reported attacked"], "Ours attacked": worst if under else ""}
        | {
            "Our run": measured.extent + (f", {listed(under)}" if under else ""),
            "Flags": ", ".join(entry.worst["flags"]),
        }
    )


def _reported_cells(figures: Mapping[str, float]) -> _Cells:
    return {f"Reported {key}": f"{figures[key]:.1f}" if key in figures else "" for key in ("clean", "attacked")}


def _time_rows(measured: Measurement) -> Iterator[_Cells]:
    results = measured.entry.results
    times = [{"backbone": (each.backbone or {}).get("seconds"), **each.detector.get("stages", {})} for each in results]
    devices = listed(sorted({each.provenance.get("device", "") for each in results}))
    for stage, hours in measured.grid.reported_hours.items():
        known = [time for each in times if (time := each.get(stage)) is not None]
        yield {
            **{"ID": str(measured.cell.config.id), "Stage": stage, "Reported": f"{hours:g} h"},
            "Ours": duration(fmean(known)) if known else "not recorded",
            "Range": f"{duration(min(known))} to {duration(max(known))}" if len(known) > 1 else "",
            "Our run": f"{notes.network(results[0])}, {counted(len(times), 'seed')}, on {devices}",
        }


def _rows_not_run(grid: Grid, measured: Sequence[Measurement]) -> Iterator[_Cells]:
    """What the paper reports and no result answers."""
    shown = {(each.label, str(each.cell.config.id), each.entry.clean["ood"]) for each in measured}
    for cell in grid.cells("paper" if "paper" in grid.axes else next(iter(grid.axes)), {"seed": [0]}):
        name, inside, reported = _label(grid, cell), str(cell.config.id), _reported(grid, cell)
        is_shown = any(key[:2] == (name, inside) for key in shown)
        if grid.reported_hours:
            stages = {} if is_shown else grid.reported_hours
            yield from ({"ID": inside, "Stage": key, "Reported": f"{hours:g} h"} for key, hours in stages.items())
            continue
        for ood in reported or ([] if is_shown else [", ".join(map(str, cell.config.ood))]):
            if (name, inside, ood) not in shown:
                shown.add((name, inside, ood))
                yield {"Detector": name, "ID": inside, "OOD": ood} | _reported_cells(reported.get(ood, {}))
