"""Somebody's attacked images, checked and scored against an entry's weights."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._util import progress
from .._util.devices import describe_device, plain_float32
from .._util.digests import derive_seed, tensors_digest
from .._util.errors import OodbenchError, blamed_on, unknown_name
from .._util.files import PathLike, refuse_other_file
from ..api.threat import NORMS, Threat, default_eps, parse_eps
from ..config.benchmarks import RANKED_ATTACK
from ..evaluation.provenance import Stopwatch
from ..evaluation.replay import is_detector_of, load_again, saved_config
from ..evaluation.runner import AttackRunner
from ..evaluation.shards import within_budget
from ..evaluation.workers import Workers
from ..evaluation.worst_images import images_name, write_images
from ..fitting.fitted_detector import load
from ..fitting.setup import RunSetup, set_up
from ..reporting.leaderboard.pages import claim_directory, update_leaderboard
from ..results.folder import ENTRIES, EXPERIMENTS, ResultFolder
from ..results.result import Result, Scores, TestSet
from ..results.scores import repeated

#: As shares of the clean scores' standard deviation: what another machine's rounding may move a score by.
_DRIFT = 0.01
#: And how far a random detector's mean of several draws may move, in the root mean square.
_RANDOM_DRIFT = 1.0


class Rescoring:
    """An entry, found by its weights, and its clean test images. The arguments are those of `oodbench rescore`."""

    def __init__(
        self,
        *,
        weights: PathLike,
        out: PathLike,
        norm: str,
        eps: str | None,
        device: str | None,
        **own: Any,
    ) -> None:
        self._stopwatch, self._folder = Stopwatch(), Path(out).expanduser()
        self._weights, self._own = weights, own | {"device": device}
        self._fitted = load(weights, detector=own["detector"], backbone=own["backbone"], device=device)
        if norm not in NORMS:
            raise unknown_name("norm", norm, NORMS)
        self._threat = Threat(
            norm=norm, eps=default_eps(norm, self._fitted.shape) if eps is None else parse_eps(eps, norm)
        )
        self._results = self._entry()

    def write_clean(self, folder: Path) -> list[Path]:
        """Files to start from, in which `worst` is still the clean image."""
        result = self._results[0]
        files = [folder / name for name in _file_names(result)]
        for file in files:
            refuse_other_file(file, "an empty file")
        _, sides = load_again(result, self._setup(result), self._fitted.device)
        for file, side in zip(files, sides, strict=True):
            clean = side.images.images().numpy()
            write_images(file, clean=clean, worst=clean, hashes=side.images.hex_hashes)
        return files

    @plain_float32()
    def rescore(self, folder: Path, name: str) -> Result:
        """Store the entry's result once more, with the images as a further attack."""
        files = {file.name for file in folder.glob("*.npz")}
        result = next((each for each in self._results if files <= set(_file_names(each))), None)
        if not (files and result):
            expected = ", ".join(_file_names(self._results[0]))
            raise OodbenchError(f"{folder} must hold one or more of {expected}, and no other .npz file.")
        if not name.strip() or repeated(name) in ("clean", "worst", "certified", RANKED_ATTACK, *result.attacks):
            raise OodbenchError(f"The attack cannot be called {name!r} in this entry. Give another --name.")
        claim_directory(self._folder)
        fit, sides = load_again(result, setup := self._setup(result), self._fitted.device)
        runner = AttackRunner(setup, lambda: fit, fit.run(), Workers(self._fitted.device), fit.store.validation)
        # Seeded by the time, so that no submission can be fitted to a random detector's draws.
        runner = runner.changed(seed=derive_seed(self._stopwatch.started))
        tests, submitted = [], {}
        for test, side, file in zip((result.id, *result.ood), sides, _file_names(result), strict=True):
            _verify(test, runner.score_images(side, clean := side.images.images(), "no attack"))
            attacked = _submitted(folder / file, test.images, clean) if file in files else clean
            submitted[file] = within_budget(attacked, clean, self._threat, f"in {folder / file}")
            tests.append(replace(test, scores=test.scores | {name: runner.score_images(side, submitted[file], name)}))
        if any(_breaks_bounds(test, name, -1 if number else 1) for number, test in enumerate(tests)):
            progress.say(f"{name} gets past the certified bounds of {self._fitted.name}, so this result has none.")
            tests = [replace(test, certified=None) for test in tests]
        attack = {"version": 1, "settings": {}, "source": tensors_digest(submitted), "surrogate": None}
        rescored = result.changed(
            attacks=result.attacks | {name: attack},
            id=tests[0],
            ood=tests[1:],
            provenance=result.provenance | self._stopwatch.provenance(describe_device(self._fitted.device)),
        )
        path = rescored.save(self._folder / ENTRIES)
        progress.say(f"Result: {path}\nLeaderboard: {update_leaderboard(self._folder)[0]}")
        return rescored

    def _entry(self) -> list[Result]:
        """Its results, the largest first."""
        shelves, described = ResultFolder.read(self._folder), self._fitted.facts["detector"]
        shelves.say_left_out()
        own = [
            result
            for file, result in shelves.results.items()
            if file.parent.name != EXPERIMENTS and result.threat == asdict(self._threat)
            if is_detector_of(result, described)
        ]
        if not own:
            raise OodbenchError(
                f"No entry in {self._folder} has these weights ({described['weights'][:8]}) at {self._threat}. "
                "Its result file is published beside them: put that in the folder results."
            )
        return sorted(own, key=lambda result: (-len(result.id.images), -len(result.ood), -len(result.attacks)))

    def _setup(self, result: Result) -> RunSetup:
        return set_up(saved_config(result, self._weights, self._own))


def _verify(test: TestSet, found: Scores) -> None:
    """A file can claim any digest, but not the entry's scores."""
    stored = test.scores["clean"]
    gaps = np.subtract(stored.selection or stored.scores, found.selection or found.scores)
    drift, allowed = (np.sqrt(np.mean(gaps**2)), _RANDOM_DRIFT) if found.selection else (abs(gaps).max(), _DRIFT)
    if drift > allowed * np.std(stored.scores) + 1e-6:
        raise OodbenchError(f"These weights do not give the entry's clean scores on {test.name}.")


def _breaks_bounds(test: TestSet, attack: str, sign: int) -> bool:
    found = test.scores[attack]
    allowed = (_RANDOM_DRIFT if found.selection else _DRIFT) * np.std(test.scores["clean"].scores)
    return test.certified is not None and bool((sign * np.subtract(found.scores, test.certified) > allowed).any())


def _file_names(result: Result) -> list[str]:
    return [images_name(result.id.name, 1), *(images_name(test.name, -1) for test in result.ood)]


def _submitted(file: Path, hashes: list[str], clean: Tensor) -> Tensor:
    """In the entry's order. An image that was not submitted stays clean."""
    with blamed_on(f"Reading {file}"), np.load(file, allow_pickle=False) as arrays:
        if not {"worst", "hashes"} <= set(arrays):
            raise OodbenchError(f"{file} needs the arrays worst and hashes, but has {', '.join(arrays) or 'none'}.")
        given, worst = arrays["hashes"].astype(str).tolist(), arrays["worst"]
        images = torch.from_numpy(worst.astype(np.float32)) / (255 if worst.dtype == np.uint8 else 1)
        if images.shape != (wanted := (len(given), *clean.shape[1:])):
            raise OodbenchError(f"worst in {file} must have the shape {wanted}, not {tuple(images.shape)}.")
    if strangers := set(given) - set(hashes):
        raise OodbenchError(f"{len(strangers):,} of the hashes in {file} are not among the entry's test images.")
    row = {image: at for at, image in enumerate(given)}
    return torch.stack([images[row[image]] if image in row else clean[at] for at, image in enumerate(hashes)])
