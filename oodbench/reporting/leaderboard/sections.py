"""The leaderboard's tables as plain text, from which each of its formats is written."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import pandas as pd

from ..._util.digests import digest
from ..._util.files import slug
from ...config.benchmarks import find_benchmark
from ...results.flags import VOIDING, meanings
from ...results.ranks import Ranking, is_whole, tables
from ...results.result import Result
from ...results.table import Entry, by_set, frame_of
from ...results.wording import bracket, interval, listed, percent, with_deviation
from .. import notes
from ..latex import Column, set_columns

GUESSING = "Guessing"
RERUN = "rerun by CI"
HALF, WORST, CLEAN = "Half attacked", "Worst case", "Clean"
#: The columns that hold words.
WORDS = frozenset({"Detector", "ID", "OOD", "Task", "Backbone", "Outliers", "Flags"})


@dataclass(frozen=True, kw_only=True, eq=False)
class Listing:
    """An entry as the pages show it."""

    table: Ranking
    entry: Entry
    #: In a benchmark, the same entry against the further OOD sets.
    further: Sequence[Entry]
    name: str
    is_rerun: bool

    @property
    def entries(self) -> list[Entry]:
        return [self.entry, *self.further]

    @property
    def results(self) -> list[Result]:
        sources = (result for entry in self.entries for run in entry.runs for result in run.sources)
        return list({id(result): result for result in sources}.values())

    @property
    def rank(self) -> int | None:
        return self.table.ranks.get(self.entry)

    @property
    def task(self) -> str:
        return _task(self.table)

    @property
    def anchor(self) -> str:
        """Of its place on the page of details."""
        detector, task = self.entry.result.detector, (self.entry.runs[0].task, self.table.benchmark)
        own = digest(
            task, *(detector[key] for key in ("name", "settings", "weights", "source")), self.entry.runs[0].seed
        )
        return f"{slug(detector['name'])}-{own[:8]}"


@dataclass(frozen=True, eq=False)
class Line:
    cells: dict[str, str]
    #: None for guessing.
    listing: Listing | None = None
    #: The columns in which it beats guessing.
    marked: frozenset[str] = frozenset()


@dataclass(frozen=True, kw_only=True, eq=False)
class Section:
    title: str
    anchor: str
    notes: list[str]
    lines: list[Line]
    #: The column of the main figure.
    emphasis: str
    #: In a benchmark's table, the columns of its OOD sets.
    sets: list[Column] = field(default_factory=list)
    #: Whether its entries have the same test images, so that a plot can set them side by side.
    is_comparable: bool = False

    @property
    def listings(self) -> list[Listing]:
        return [line.listing for line in self.lines if line.listing]

    @property
    def columns(self) -> list[str]:
        cells = sorted((line.cells for line in self.lines), key=len, reverse=True)
        return list(dict.fromkeys(key for each in cells for key in each))

    @property
    def has_plot(self) -> bool:
        return self.is_comparable and sum(bool(each.entry.attacks) for each in self.listings) > 1


def sections(
    results: Sequence[Result], experiments: Sequence[Result] = (), reruns: Sequence[Result] = ()
) -> list[Section]:
    """The benchmarks come first. Then the table with the most evidence, and with it the others of its ID set.

    `reruns` are those of the results that CI made itself.
    """
    found = sorted(tables(results, experiments), key=_task)
    found.sort(key=lambda table: table.evidence, reverse=True)
    order = list(dict.fromkeys(table.id.name for table in found))
    found.sort(key=lambda table: order.index(table.id.name))
    benchmarks, attacked, clean = defaultdict(list), [], defaultdict(list)
    for table in found:
        if table.benchmark:
            benchmarks[table.benchmark].append(table)
        elif table.is_attacked:
            attacked.append(table)
        else:
            for listing in _listings([(table, entry, []) for entry in table.entries], reruns):
                clean[listing.entry.result.protocol["name"]].append(listing)
    titles = Counter(map(_task, attacked))
    return [
        *(section for name, own in benchmarks.items() for section in _benchmark_sections(name, own, reruns)),
        *(_attacked_section(table, titles[_task(table)] > 1, reruns) for table in attacked),
        *(_clean_section(protocol, listings) for protocol, listings in sorted(clean.items())),
    ]


def by_attack(found: Sequence[Section]) -> list[Section]:
    """One table of the entries that faced several attacks, if there are any."""

    def faced(listing: Listing) -> list[str]:
        return list(dict.fromkeys(attack for result in listing.entry.results for attack in result.attacks))

    listings = [each for section in found for each in section.listings if faced(each)[1:]]
    # Those on a benchmark have one threat, so other tasks do not stand among them.
    listings = [each for each in listings if each.table.benchmark] or listings
    attacks = dict.fromkeys(attack for each in listings for attack in faced(each))

    def line(listing: Listing) -> Line:
        rows, cells = listing.entry.by_attack, {"Detector": listing.name, CLEAN: with_deviation(listing.entry.clean)}
        cells |= {f"Under {name}": with_deviation(rows[name]) if name in rows else "" for name in attacks}
        cells |= {WORST: with_deviation(listing.entry.worst), "Task": listing.task}
        return Line(cells | {"Backbone": notes.short_backbone(listing.entry.result)}, listing)

    note = "The AUROC with every image attacked, for the entries that faced more than one attack."
    lines = list(map(line, listings))
    return [Section(title="By attack", anchor="by-attack", notes=[note], lines=lines, emphasis=WORST)] if lines else []


def flag_meanings(listings: Sequence[Listing]) -> dict[str, str]:
    return meanings(entry.worst for each in listings for entry in each.entries)


def frame_by_name(listings: Sequence[Listing]) -> pd.DataFrame:
    return frame_of((each.name, run) for each in listings for entry in each.entries for run in entry.runs)


def _task(table: Ranking) -> str:
    return f"{table.id.name} against {table.ood.name}, {table.threat}, {table.counts} images"


def _listings(
    found: Sequence[tuple[Ranking, Entry, list[Entry]]], reruns: Sequence[Result], beside: Sequence[Result] = ()
) -> list[Listing]:
    """Their names tell them from each other, and from the other fits `beside` them."""
    checked, listings, uses = set(map(id, reruns)), [], Counter[str]()
    own = [entry.result for _, entry, _ in found]
    others = [each for each in beside if each.detector["weights"] not in (one.detector["weights"] for one in own)]
    distinctions = notes.distinctions(own + others, hashes=True)
    for (table, entry, further), marks in zip(found, distinctions, strict=False):
        name = entry.result.detector["name"] + (f" ({', '.join(marks)})" if marks else "")
        uses[name] += 1
        name += f" #{uses[name]}" if uses[name] > 1 else ""
        is_rerun = all(checked.intersection(map(id, run.results)) for run in entry.runs)
        listings.append(Listing(table=table, entry=entry, further=further, name=name, is_rerun=is_rerun))
    return listings


def _benchmark_sections(name: str, found: Sequence[Ranking], reruns: Sequence[Result]) -> Iterator[Section]:
    """A table of entries by OOD set, and one beneath it for the entries on fewer images."""
    benchmark, entries = find_benchmark(name), defaultdict(list)
    for table in sorted(found, key=lambda table: (benchmark.ood.index(table.ood.name), -len(table.id.images))):
        for entry in table.entries:
            entries[entry.label, len(table.id.images)].append((table, entry))
    heads = [(*own[0], [entry for _, entry in own[1:]]) for own in entries.values()]
    columns, table = set_columns(benchmark.ood, name), found[0]
    key = f"Under each OOD set stand the clean and the worst-case AUROC. Half attacked is against {benchmark.near}."
    if whole := _listings([head for head in heads if is_whole(head[0], name)], reruns):
        sizes = listed(f"{len(benchmark.images(data)):,} of {data}" for data in (benchmark.id, *benchmark.ood))
        yield Section(
            title=f"The benchmark {name}, {table.threat}",
            anchor=f"benchmark-{slug(name)}",
            notes=[key, f"The test images are {sizes}.", *_notes(whole)],
            lines=_with_guessing(_benchmark_lines(whole, columns, benchmark.near), {HALF: "50.0"}),
            emphasis=HALF,
            sets=columns,
            is_comparable=True,
        )
    parts = [head for head in heads if not is_whole(head[0], name)]
    lines, above = list[Line](), [each.entry.result for each in whole]
    for count in dict.fromkeys(len(head[0].id.images) for head in parts):
        same = _listings([head for head in parts if len(head[0].id.images) == count], reruns, above)
        lines += _benchmark_lines(same, columns, benchmark.near)
    if lines:
        no_rank = (
            "These entries have only its first images or some of its sets, and so no rank. A few images can be far "
            "easier than all of them, so compare only figures with the same counts."
        )
        yield Section(
            title=f"On a part of the benchmark {name}",
            anchor=f"part-of-{slug(name)}",
            notes=[no_rank, key, *_notes([line.listing for line in lines if line.listing])],
            lines=lines,
            emphasis=HALF,
        )


def _benchmark_lines(listings: Sequence[Listing], columns: Sequence[Column], near: str) -> list[Line]:
    figures = by_set(frame_by_name(listings), "auroc", [column.sets for column in columns])
    titles = [f"{each.group} mean" if each.sets[1:] else f"{each.group}: {each.title}" for each in columns]

    def cell(listing: Listing, at: int) -> str:
        return " / ".join(map(percent, figures[at]["mean"][listing.name].reindex(["clean", "worst"]).dropna()))

    def line(listing: Listing) -> Line:
        table, entry = listing.table, listing.entry
        first = {"Rank": str(listing.rank or "unranked")} if is_whole(table, table.benchmark) else {}
        cells = first | {
            "Detector": listing.name,
            HALF: with_deviation(entry.half) if entry.attacks and table.ood.name == near else "",
        }
        cells |= {} if first else {"Images": table.counts}
        cells |= {title: cell(listing, at) for at, title in enumerate(titles)}
        marked = frozenset([HALF] if table.beats_guessing(entry, half=True) else [])
        return Line(cells | _closing_cells(listing), listing, marked)

    return list(map(line, listings))


def _attacked_section(table: Ranking, has_namesake: bool, reruns: Sequence[Result]) -> Section:
    def line(listing: Listing) -> Line:
        entry = listing.entry
        attacked = {HALF: with_deviation(entry.half), WORST: with_deviation(entry.worst)}
        attacked |= {CLEAN: "", "FPR95": percent(entry.worst["fpr95_id_positive"])}
        cells = {"Rank": str(listing.rank or "unranked"), "Detector": listing.name}
        cells |= (attacked if entry.attacks else dict.fromkeys(attacked, "")) | {CLEAN: with_deviation(entry.clean)}
        marked = frozenset(column for column in (HALF, WORST) if table.beats_guessing(entry, half=column == HALF))
        return Line(cells | _closing_cells(listing), listing, marked)

    listings = _listings([(table, entry, []) for entry in table.entries], reruns)
    code, guessing = table.entries[0].runs[0].task[:6], dict.fromkeys((HALF, WORST, CLEAN), "50.0") | {"FPR95": "95.0"}
    return Section(
        title=_task(table) + f" (sample {code})" * has_namesake,
        anchor=f"{slug(_task(table).rpartition(', ')[0])}-{code}",
        notes=_notes(listings),
        lines=_with_guessing(list(map(line, listings)), guessing),
        emphasis=HALF,
        is_comparable=True,
    )


def _with_guessing(lines: Sequence[Line], figures: dict[str, str]) -> list[Line]:
    """In its place among the ranked entries, or among all if none is ranked."""
    listings = [line.listing for line in lines if line.listing and line.listing.entry.attacks]
    place = sum(each.entry.half["auroc"] > 0.5 for each in [each for each in listings if each.rank] or listings)
    return [*lines[:place], Line({"Detector": GUESSING} | figures), *lines[place:]]


def _clean_section(protocol: str, listings: list[Listing]) -> Section:
    def line(listing: Listing) -> Line:
        table, clean = listing.table, listing.entry.clean
        cells = {"ID": table.id.name, "OOD": table.ood.name, "Detector": listing.name, CLEAN: with_deviation(clean)}
        cells |= {"95% interval": interval(clean), "Images": table.counts}
        return Line(cells | _closing_cells(listing), listing)

    return Section(
        title="Clean results" if protocol == "standard" else f"{protocol.capitalize()} detection",
        anchor=f"clean-{slug(protocol)}-{digest(protocol)[:6]}",
        notes=["No image was perturbed to fool the detector here, so there are no ranks.", *_notes(listings)],
        lines=[*map(line, listings), Line({"Detector": GUESSING, CLEAN: "50.0"})],
        emphasis=CLEAN,
    )


def _closing_cells(listing: Listing) -> dict[str, str]:
    result, results = listing.entry.result, [run.result for run in listing.entry.runs]
    of_protocol = {
        name.capitalize(): percent(fmean(each.figures[name] for each in results if name in each.figures))
        for name in result.figures
        if name.capitalize() not in {"Rank", HALF, WORST, CLEAN, "Images", *WORDS}
    }
    flags = ", ".join(listing.entry.worst["flags"] + [RERUN] * listing.is_rerun)
    return of_protocol | {
        "Backbone": notes.short_backbone(result),
        "Outliers": notes.short_outliers(result),
        "Flags": flags,
    }


def _notes(listings: Sequence[Listing]) -> list[str]:
    runs = [run for listing in listings for entry in listing.entries for run in entry.runs]
    results, found = [run.result for run in runs], []
    for listing in listings:
        if listing.entry.attacks and (said := bracket(listing.entry.rows)):
            found.append(f"{listing.name} is certified. {said}")
        for entry in listing.further:
            if flags := sorted(VOIDING.intersection(entry.worst["flags"])):
                found.append(
                    f"Against {entry.clean['ood']}, the figure of {listing.name} may be too high: {listed(flags)}."
                )
    leaky = (test for run in runs if "shared-images" in run.worst["flags"] for test in (run.id, run.ood))
    found += dict.fromkeys(sentence for test in leaky for sentence in test.overlaps)
    sets = (test for run in runs for test in (run.id, run.ood))
    return [*found, *notes.about_retraining(results), *notes.about_data(results, sets)]
