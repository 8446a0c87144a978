"""Grids of options, and the run configs that they multiply out to."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from pydantic import BaseModel, ConfigDict

from .._util.errors import OodbenchError
from .run_config import RunConfig
from .stored import shareable

MOST_CELLS = 10_000
#: Marks the key of a `--set` setting among those of the options.
SETTING = "set."


class Cell:
    """A run's config, with its options as they were written, which label it."""

    def __init__(self, options: Mapping[str, Any], is_entry: bool = True) -> None:
        self.options = options
        self.config = RunConfig.of(dict(options))
        #: Whether its result is an entry of the leaderboard.
        self.is_entry = is_entry

    @property
    def words(self) -> dict[str, str]:
        """Each option and setting as text."""
        options = {key: value for key, value in self.options.items() if key != "set"}
        return {key: _text(value) for key, value in {**self.config.set, **options}.items()}

    def key(self, *, apart_from: Collection[str] = ()) -> str:
        """Equal for cells that differ only in these options. An object from Python equals only itself."""
        options = {name: value for name, value in self.config if name not in apart_from}
        return json.dumps(options, sort_keys=True, default=id)

    def label(self, keys: Collection[str]) -> str:
        words = self.words
        shown = [f"{key}={word}" for key, word in words.items() if key in keys and key != "detector"]
        return " ".join([words.get("detector", "saved"), *sorted(shown)])


def varying(cells: Sequence[Cell]) -> set[str]:
    """The options and settings that tell these cells apart."""
    words = [cell.words for cell in cells]
    return {key for key in set().union(*words) if len({each.get(key) for each in words}) > 1}


def _text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_text, value))
    if isinstance(value, bool):
        return str(value).lower()
    return value if isinstance(value, str) else str(shareable(value)).strip("<>")


#: For each option or setting, the values that it takes.
Axes = Mapping[str, list[Any]]


def expand(axes: Axes) -> Iterator[dict[str, Any]]:
    """The options of each run in a grid. Over several budgets a detector is fitted once, at the usual one."""
    if len(set(map(str, axes.get("eps", ())))) > 1:
        follows_eps = all(axes.get(key, [None]) == [None] for key in ("train_eps", "load"))
        # The budgets come last, so that the runs which share a fit follow each other.
        others = {key: values for key, values in axes.items() if key != "eps"}
        axes = others | ({"train_eps": ["default"]} if follows_eps else {}) | {"eps": axes["eps"]}
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        settings = {key.removeprefix(SETTING): chosen.pop(key) for key in axes if key.startswith(SETTING)}
        yield chosen | {"set": settings}


@dataclass(frozen=True, kw_only=True)
class Grid:
    #: Those of the grid itself, without what it takes from its suite.
    own: frozenset[str]
    #: For each preset that the grid is in.
    axes: Mapping[str, Axes]
    is_entry: bool
    #: A paper's AUROC in percent: for each OOD set, `clean` and `attacked`.
    reported: Mapping[str, Mapping[str, float]]
    #: A paper's time for each stage.
    reported_hours: Mapping[str, float]

    def size(self, preset: str, changes: Axes) -> int:
        return math.prod(map(len, {**self.axes[preset], **changes}.values())) if preset in self.axes else 0

    def cells(self, preset: str, changes: Axes | None = None) -> Iterator[Cell]:
        if preset in self.axes:
            axes = {**self.axes[preset], **(changes or {})}
            # A saved detector and a benchmark know their ID sets.
            usual = {"seed": 0} if axes.keys() & {"load", "benchmark"} else {"id": "digits", "seed": 0}
            yield from (Cell(usual | options | {"preset": preset}, self.is_entry) for options in expand(axes))


class Claim(BaseModel):
    """What the reproduction page says of a suite."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    #: Suites with one paper share a part of the page. Without it, a claim stands alone under its title.
    paper: str = ""
    order: int
    title: str
    claim: str
    differences: str
    #: On the paper as a whole. It stands above the paper's claims.
    introduction: str = ""
    #: What a reader must know of our run. With it, the suite may sum the paper up on the leaderboard's first page.
    headline: str = ""
    #: Whether the cells use the paper's own networks in every preset, as they do in the preset `paper`.
    same_networks: bool = False
    #: If that is all the claim says: whether the detector beats guessing under attack.
    robust: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Suite:
    name: str
    description: str
    preset: str
    grids: list[Grid]
    claim: Claim | None

    def cells(self, preset: str | None = None, changes: Axes | None = None) -> list[Cell]:
        """Each once. `changes` take the place of the suite's own values."""
        preset = preset or self.preset
        if not 0 < (count := sum(grid.size(preset, changes or {}) for grid in self.grids)) <= MOST_CELLS:
            raise OodbenchError(
                f"The suite {self.name} has {count:,} cells in the preset {preset}; it needs 1 to {MOST_CELLS:,}."
            )
        cells: dict[str, Cell] = {}
        try:
            for cell in (cell for grid in self.grids for cell in grid.cells(preset, changes)):
                if cell.config.detector is None and cell.config.load is None:
                    raise OodbenchError('A grid has no detector. Name one, as in detector = "msp".')
                if (key := cell.key()) not in cells or cell.is_entry:
                    cells[key] = cell
        except OodbenchError as error:
            raise OodbenchError(f"In the suite {self.name}: {error}") from None
        return list(cells.values())
