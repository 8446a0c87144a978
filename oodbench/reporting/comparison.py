"""What `compare` returns: detectors side by side, with their differences and a conclusion."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from html import escape
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from .._util import registry
from .._util.errors import OodbenchError
from .._util.files import PathLike, replacing, slug, writable_directory, write_text
from ..api.attack import MASKING
from ..api.threat import parse_eps
from ..config.benchmarks import RANKED_ATTACK
from ..results.fairness import on_equal_terms
from ..results.flags import VOIDING, meanings
from ..results.merging import is_same_fit
from ..results.result import Result
from ..results.scores import Row
from ..results.statistics import LEVEL, Difference, beats_guessing, difference
from ..results.table import Entry, Table, by_task, frame_of, over_seeds, public_frame
from ..results.wording import auroc, counted, listed, text_table, with_deviation
from . import latex, notes
from .templating import as_csv, as_markdown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAIR = ("detector", "other", "ood", "eps", "attack")
_TEXT_COLUMNS = ("Detector", "Less", "Flags")


class Comparison:
    """Detectors on the same images and under the same attacks, over seeds and budgets. Frames hold fractions."""

    def __init__(self, groups: Sequence[Sequence[Result]], failures: Mapping[str, str] | None = None) -> None:
        """Each group holds the results of one detector."""
        self.results = [result for group in groups for result in group]
        #: The cause of each run that failed, by its label.
        self.failures = dict(failures or {})
        self.detectors = _names([group[0] for group in groups])
        named = {
            name: [result.changed(detector=result.detector | {"name": name}) for result in group]
            for name, group in zip(self.detectors, groups, strict=True)
        }
        self._runs, self._left_out = on_equal_terms(named)
        self._frame = frame_of((name, run) for name, runs in self._runs.items() for run in runs)
        self._sets = list(self._frame["ood"].unique())
        tables = by_task(over_seeds(self._frame))
        self._tables = sorted(tables, key=lambda table: (self._sets.index(table.ood.name), table.threat.eps))

    @property
    def rows(self) -> list[Row]:
        """Every result's rows, in which an image that was found at a smaller budget counts at the larger."""
        return [row for runs in self._runs.values() for run in runs for row in run.rows]

    def to_frame(self) -> pd.DataFrame:
        """A row for each detector, seed, eps, OOD set and attack."""
        return public_frame(self._frame)

    @cached_property
    def differences(self) -> pd.DataFrame:
        """The AUROC of `detector` less that of `other`, corrected for the pairs at one OOD set, eps and attack."""
        return _differences(((table, attack) for table in self._tables for attack in _shared_rows(table)), half=False)

    @cached_property
    def half_attacked_differences(self) -> pd.DataFrame:
        """The same for the half-attacked AUROC, by which `conclusion` goes."""
        return _differences(((table, "worst") for table in self._tables if table.is_attacked), half=True)

    @property
    def conclusion(self) -> str:
        """A sentence for each OOD set and budget: which detector is best, and which cannot be told from it."""
        return "\n".join(dict.fromkeys(map(_conclusion, self._tables)))

    def to_latex(self) -> str:
        """One table of AUROC by detector and OOD set, and the same for FPR95."""
        entries = [entry for table in self._tables for entry in table.entries]
        flags = {
            name: {f for each in entries if each.label == name for f in each.worst["flags"]} for name in self.detectors
        }
        short = _without_files(self.detectors)
        names, key = latex.flagged([(short[name], own) for name, own in flags.items()])
        first = {short[name]: runs[0].result for name, runs in self._runs.items()}
        sets = {test.name: test for table in self._tables for test in (table.id, table.ood)}
        counts = listed(f"{len(test.images):,} of {name}" for name, test in sets.items())
        facts = [
            f"The test images are {counts}.",
            *notes.about_set_up(first),
            *notes.about_data(first.values(), sets.values()),
            *self._left_out,
        ]
        benchmark, *others = {result.config["benchmark"] for result in self.results}
        is_benchmark = not others and benchmark in registry.BENCHMARKS.names()
        doubted = {each.label for each in entries if _doubts(each) or "uninformative" in each.worst["flags"]}
        tables = latex.set_tables(
            self._frame,
            latex.set_columns(self._sets, benchmark if is_benchmark else None),
            names=dict(zip(self.detectors, names, strict=True)),
            contenders={*self.detectors} - doubted,
            label=slug(self._tables[0].id.name),
            caption=f"{self._tables[0].id.name} against each OOD set, {_measure(entries)}",
            notes=[*map(latex.escape, facts), *key],
        )
        return "\n\n".join([latex.PREAMBLE, *tables]) + "\n"

    def to_markdown(self) -> str:
        return "\n\n".join(self._parts("pipe")) + "\n"

    def plot(self) -> "Figure":
        """The worst-case AUROC against eps, a line a detector."""
        from . import comparison_plots  # which imports matplotlib

        if not any(table.is_attacked for table in self._tables):
            raise OodbenchError("No attack ran on every detector, so there is no curve against eps. Try plot_roc().")
        return comparison_plots.against_budget(self._tables, self.detectors)

    def plot_roc(self, eps: str | float | None = None) -> "Figure":
        """ROC curves, clean and in the worst case at `eps`, which is by default the largest budget."""
        from . import comparison_plots

        threats = {each.threat.eps: each.threat for each in self._tables}
        chosen = max(threats) if eps is None else parse_eps(eps, self._tables[0].threat.norm)
        if chosen not in threats:
            raise OodbenchError(f"Nothing was run at eps {eps}, only at {', '.join(map(str, threats.values()))}.")
        return comparison_plots.roc([each for each in self._tables if each.threat.eps == chosen], self.detectors)

    def save(self, folder: PathLike) -> Path:
        """Write the tables as Markdown, CSV and LaTeX, and the figures as PDF and SVG."""
        from . import comparison_plots

        folder = writable_directory(folder, "comparison's folder")
        write_text(folder / "comparison.md", self.to_markdown())
        write_text(folder / "comparison.tex", self.to_latex())
        write_text(folder / "comparison.csv", as_csv(self.to_frame()))
        write_text(folder / "differences.csv", as_csv(self.differences))
        figures = {"roc": self.plot_roc()}
        figures |= {"auroc-against-eps": self.plot()} if any(table.is_attacked for table in self._tables) else {}
        for name, figure in figures.items():
            for suffix in ("pdf", "svg"):
                with replacing(folder / f"{name}.{suffix}") as draft:
                    draft.write_bytes(comparison_plots.as_file(figure, suffix))
        return folder

    def as_json(self) -> dict[str, Any]:
        frames = {key: getattr(self, key).to_dict("records") for key in ("differences", "half_attacked_differences")}
        words = {"notes": list(self._notes()), "failures": self.failures, "conclusion": self.conclusion}
        return {"rows": self.rows} | frames | words

    def __str__(self) -> str:
        return "\n\n".join(self._parts("simple"))

    def __repr__(self) -> str:
        seeds, budgets = (self._frame[key].nunique() for key in ("seed", "eps"))
        counts = counted(len(self.detectors), "detector"), counted(seeds, "seed"), counted(budgets, "budget")
        return f"<Comparison on {self.results[0].id.name}: {', '.join(counts)}>"

    def _repr_html_(self) -> str:
        return "\n".join(self._parts("html"))

    def _parts(self, style: str) -> Iterator[str]:
        """Paragraphs and tables, in one of tabulate's styles. It escapes HTML itself, and Markdown not."""

        def cell(text: str) -> str:
            return as_markdown(text) if style == "pipe" else text

        def paragraph(text: str) -> str:
            return f"<p>{escape(text)}</p>" if style == "html" else cell(text)

        for caption, lines in (part for table in self._tables for part in (_figures(table), _pairs(table)) if part[1]):
            cells = [{cell(column): cell(text) for column, text in line.items()} for line in lines]
            yield from (paragraph(caption), text_table(cells, style, _TEXT_COLUMNS))
        flags = meanings(entry.worst for table in self._tables for entry in table.entries)
        yield from (paragraph(f"{flag}: {sentence}") for flag, sentence in flags.items())
        yield from map(paragraph, self._notes())
        yield from (paragraph(f"Failed: {label}: {error}") for label, error in self.failures.items())
        yield from map(paragraph, self.conclusion.splitlines())

    def _notes(self) -> Iterator[str]:
        """What a reader must know to trust the tables."""
        yield from self._left_out
        yield from notes.about_data((), (test for table in self._tables for test in (table.id, table.ood)))
        for name, runs in self._runs.items():
            if any(a.seed == b.seed and not is_same_fit(a.result, b.result) for a, b in combinations(runs, 2)):
                yield f"{name} has different weights or code at different budgets, so its curve is not that of one fit."
        if self.detectors[1:] and any(len(entry.runs) == 1 for table in self._tables for entry in table.entries):
            yield "With one seed, an interval covers the choice of test images and not the luck of training."


def _names(results: Sequence[Result]) -> list[str]:
    """Detectors of one name are told apart by what differs between them, or else by a number."""
    found: list[str] = []
    for result, marks in zip(results, notes.distinctions(results, hashes=False), strict=True):
        name = " ".join([result.detector["name"], *marks])
        found.append(f"{name} #{len(found) + 1}" if name in found else name)
    return found


def _without_files(names: Sequence[str]) -> dict[str, str]:
    """`mine.py:Mine` is `Mine` in a paper, unless another detector would be too."""
    short = {name: name.rpartition(".py:")[2] for name in names}
    uses = Counter(short.values())
    return {name: each if uses[each] == 1 else name for name, each in short.items()}


def _shared_rows(table: Table) -> list[str]:
    rows = [name for name in table.entries[0].by_attack if all(name in entry.by_attack for entry in table.entries)]
    return rows if table.is_attacked else rows[:-1]


def _difference(table: Table, first: Entry, second: Entry, attack: str, half: bool) -> Difference:
    return difference(first.seeds(attack, half=half), second.seeds(attack, half=half), table.pairs)


def _differences(wanted: Iterable[tuple[Table, str]], *, half: bool) -> pd.DataFrame:
    rows = [
        (a.label, b.label, table.ood.name, table.threat.eps, attack, *_difference(table, a, b, attack, half))
        for table, attack in wanted
        for a, b in combinations(table.entries, 2)
    ]
    return pd.DataFrame(rows, columns=[*_PAIR, *Difference._fields])


def _measure(entries: Sequence[Entry]) -> str:
    counts = sorted({len(entry.runs) for entry in entries})
    fewest = f"{counts[0]} to " if len(counts) > 1 else ""
    seeds = f"as the mean ± standard deviation over {fewest}{counts[-1]} seeds" if counts[-1] > 1 else "with one seed"
    attacks = dict.fromkeys(attack for entry in entries for attack in entry.attacks)
    return f"{seeds}. Attacked with {listed(attacks)}." if attacks else f"{seeds}."


def _figures(table: Table) -> tuple[str, list[dict[str, str]]]:
    def line(entry: Entry) -> dict[str, str]:
        rows = {"Clean": entry.clean}
        rows |= {"Half attacked": entry.half, "Worst case": entry.worst} if entry.attacks else {}
        cells = {"Detector": entry.label, "Seeds": str(len(entry.runs))}
        cells |= {column: with_deviation(row) for column, row in rows.items()}
        cells |= {f"Under {name}": with_deviation(entry.by_attack[name]) for name in attacks if attacks[1:]}
        cells["Certified"] = with_deviation(entry.by_attack["certified"]) if "certified" in entry.by_attack else ""
        return cells | {"Flags": ", ".join(entry.worst["flags"])}

    attacks, threat = table.entries[0].attacks, f", at {table.threat}" if table.is_attacked else ""
    sets = f"{table.id.label} against {table.ood.label}, on {table.counts} images{threat}"
    return f"{sets}. AUROC in percent, where guessing is 50, {_measure(table.entries)}", list(map(line, table.entries))


def _pairs(table: Table) -> tuple[str, list[dict[str, str]]]:
    def cell(found: Difference) -> str:
        gap, low, high = (f"{100 * value:+z.1f}" for value in found[:3])
        return f"{gap} ({low} to {high}) p{'<0.001' if found.p_value < 0.001 else f'={found.p_value:.3f}'}"

    columns = {"Clean": ("clean", False)}
    columns |= {"Half attacked": ("worst", True), "Worst case": ("worst", False)} if table.is_attacked else {}
    lines = [
        {"Detector": a.label, "Less": b.label}
        | {key: cell(_difference(table, a, b, *of)) for key, of in columns.items()}
        for a, b in combinations(table.entries, 2)
    ]
    corrected = f", corrected for {len(lines)} pairs" if len(lines) > 1 else ""
    return f"Differences in points, with the 95% interval and the p-value{corrected}.", lines


def _doubts(entry: Entry) -> list[str]:
    """The flags with which its figure may be too high. Only the ranked attack goes round a masked gradient."""
    if not entry.attacks:
        return sorted(VOIDING.intersection(entry.clean["flags"]))
    doubtful = VOIDING if RANKED_ATTACK in entry.attacks else (VOIDING - {"not-converged"}) | MASKING
    return sorted(doubtful.intersection(entry.worst["flags"]))


def _conclusion(table: Table) -> str:
    """By the half-attacked AUROC. Under attack a constant outscores many detectors, so the best must beat guessing."""
    count, is_attacked = len(table.entries), table.is_attacked
    trusted = [entry for entry in table.entries if not _doubts(entry)]
    working = [entry for entry in trusted if beats_guessing(entry.seeds("clean"), count)]
    clauses = _about_the_best(table, working) if working else []
    if guessing := [entry.label for entry in trusted if entry not in working]:
        who = "no detector can" if len(guessing) == count else f"{listed(guessing)} cannot"
        clauses.append(f"{who} be told to beat guessing{' even unattacked' * is_attacked}")
    for entry in (entry for entry in table.entries if entry not in trusted):
        clauses.append(f"{entry.label} is set aside, since its figure may be too high ({listed(_doubts(entry))})")
    where = f"Against {table.ood.name}" + (f" at {table.threat}" if is_attacked else ", by the clean AUROC alone")
    pairs = f" and their {table.pairs} pairs" if table.pairs > 1 else ""
    allowing = f" This allows for the number of comparisons: {count} detectors{pairs}." if count > 1 else ""
    return f"{where}, {'; '.join(clauses)}.{allowing}"


def _about_the_best(table: Table, working: Sequence[Entry]) -> list[str]:
    top, has_rivals = max(working, key=lambda entry: entry.half["auroc"]), len(table.entries) > 1
    figure = f"AUROC {auroc(top.half)}" + f" half attacked, {auroc(top.worst)} in the worst case" * table.is_attacked
    figure += f"; flagged {listed(top.worst['flags'])}" if top.worst["flags"] else ""
    if beats_guessing(top.seeds("worst", half=True), len(table.entries)):
        clauses = [f"{top.label} {'is best' if has_rivals else 'beats guessing'} ({figure})"]
    else:
        clauses = [f"{top.label} {'comes first but ' * has_rivals}does not beat guessing under attack ({figure})"]
    rivals = [entry for entry in working if entry is not top]
    if tied := [entry.label for entry in rivals if _difference(table, top, entry, "worst", True).p_value >= LEVEL]:
        return [*clauses, f"{listed(tied)} cannot be told from it"]
    return [*clauses, f"it is clearly ahead of {listed(entry.label for entry in rivals)}"] if rivals else clauses
