"""Scoring, auditing and attacking the test sets, shard by shard. Attacked images are cached, and scores never are."""

import copy
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from .._util import progress
from .._util.cache import Entry
from .._util.devices import Batcher
from .._util.digests import digest, tensors_digest
from .._util.errors import OodbenchError
from .._util.randomness import seeded
from ..api.attack import Attack
from ..api.threat import Threat
from ..data.images import ImageSet
from ..fitting.fit import Fit
from ..fitting.fitted_detector import BATCH, FittedDetector
from ..fitting.plugins import PluginSpec
from ..fitting.scoring import decimals
from ..fitting.setup import RunSetup
from ..results.result import Scores
from .audit import PROBE_COST, PROBE_IMAGES
from .copies import copier
from .shards import VERSION, AttackJob, Shard, ShardWorker
from .surrogates import fitted_surrogate
from .tuning import SECONDS_WORTH_COMPILING, Tuning, passes_to_choose
from .tuning import VERSION as TUNING_VERSION
from .workers import Workers

# The shard is fixed, and the batch cut from it, so that statistics over a shard do not depend on the tuning.
SHARD_SIZE = {"cpu": 64, "cuda": 512}
BATCH_SIZES = {"cpu": [64, 32, 16], "cuda": [128, 256, 512]}

Work = Callable[..., Entry]
#: From a shard's key and the shard to the arguments of the work on it.
Arguments = Callable[[str, Shard], tuple[Any, ...]]


@dataclass
class ScoredSet:
    """One test set with the scores that it has been given so far."""

    images: ImageSet
    sign: int
    flags: frozenset[str] = frozenset()
    scores: dict[str, Scores] = field(default_factory=dict)
    #: For each attack, the cache keys of its shards, which hold the attacked images.
    keys: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def each_of(cls, sets: Iterable[ImageSet]) -> list["ScoredSet"]:
        """The first is the ID set."""
        return [cls(images, -1 if number else 1) for number, images in enumerate(sets)]


class _Pace:
    """Turns passes into a bar's progress, in images. The stated cost is the guess until a shard has shown it."""

    def __init__(self, advance: Callable[[float], None], sizes: list[int], cost: float) -> None:
        self._advance, self._sizes, self._cost = advance, sizes, cost
        self._passes, self._shown = [0] * len(sizes), [0.0] * len(sizes)

    def count(self, shard: int, images: int) -> None:
        self._passes[shard] += images
        if self._cost:
            self._show(shard, min(self._passes[shard] / self._cost, self._sizes[shard]))

    def finish(self, shard: int) -> None:
        self._show(shard, self._sizes[shard])
        self._cost = self._passes[shard] / self._sizes[shard]

    def _show(self, shard: int, done: float) -> None:
        self._advance(done - self._shown[shard])
        self._shown[shard] = done


class AttackRunner:
    """`fit` is asked only for a surrogate, or if the detector cannot be copied. Tuning is on `held_out` ID images."""

    def __init__(
        self, setup: RunSetup, fit: Callable[[], Fit], fitted: FittedDetector, workers: Workers, held_out: ImageSet
    ) -> None:
        config = setup.config
        self._worker = ShardWorker(
            fitted=fitted,
            threat=setup.threat(fitted.shape),
            seed=config.seed,
            eot=config.eot,
            batcher=Batcher(config.batch_size or BATCH),
            fresh=copier(fitted, held_out, workers.device, lambda make: fit().again(make)),
        )
        self._fit, self._workers, self._cache, self._held_out = fit, workers, setup.cache, held_out
        self._preset, self._batch_size, self._tune = config.preset, config.batch_size, config.tune
        self._shard_size = max(SHARD_SIZE[workers.kind], config.batch_size or 1)
        self._this_run = uuid.uuid4().hex

    @property
    def threat(self) -> Threat:
        return self._worker.threat

    def changed(self, **changes: Any) -> "AttackRunner":
        """With another `threat` or `seed`."""
        other = copy.copy(self)
        other._worker = replace(self._worker, **changes)
        return other

    def score_clean(self, sides: Sequence[ScoredSet], check_all: bool = True) -> None:
        """With `check_all` off, as when no rank is at stake, only a sample is compared with its scores alone."""
        for side in sides:
            jobs = [(shard, check_all) for shard in self._shards(side)]
            side.scores["clean"] = _gather(self._score(f"Scoring {side.images.name}", self._worker.score, jobs))

    def score_images(self, side: ScoredSet, x: Tensor, attack: str) -> Scores:
        """Of other versions of a set's images."""
        jobs = [(*pair, attack) for pair in zip(self._shards(side), x.split(self._shard_size), strict=True)]
        return _gather(self._score(f"Scoring {side.images.name}", self._worker.rescore, jobs))

    def audit(self, sides: Sequence[ScoredSet], attacks: bool = True) -> None:
        """With `attacks` off, as when the run has none, only the probes of the clean images run."""
        shards, source = {}, self._key_of(self._worker.fitted.spec)
        for side in sides:
            shard = Shard(images=side.images.subset(slice(PROBE_IMAGES)), sign=side.sign)
            shards[self._key("audits", side, 0, shard, attacks, source, side.images.name)] = shard
        found = {key: entry for key in shards if (entry := self._cache.load(key))}
        missing = {key: shard for key, shard in shards.items() if key not in found}
        tuning, cost = Tuning(batch_size=self._worker.batcher.size), 2
        if attacks and missing:
            tuning, cost = self._tuning(self._worker.fitted), PROBE_COST
        found |= self._make("Auditing", self._worker.audit, missing, cost, lambda _, shard: (shard, attacks, tuning))
        for side, key in zip(sides, shards, strict=True):
            side.flags = frozenset(found[key].facts["flags"])

    def attack(self, attack: PluginSpec[Attack], sides: Sequence[ScoredSet], audit: bool) -> FittedDetector | None:
        """The sides must have their clean scores. It gives the surrogate that the attack used, if any."""
        fitted, shards, flags = self._worker.fitted, dict[str, Shard](), {flag for side in sides for flag in side.flags}
        with attack.blamed():
            wanted, surrogate = attack.make().surrogate(flags), None
        if wanted:
            surrogate = fitted_surrogate(
                attack, wanted, self._fit(), self._workers, self._preset, self._batch_size or BATCH
            )
        conditions = attack.name, self._key_of(attack), surrogate and surrogate.identity
        for side in sides:
            side.keys[attack.name] = []
            for number, shard in enumerate(self._shards(side)):
                shard = replace(shard, flags=side.flags, audited=audit and number == 0)
                side.keys[attack.name].append(key := self._key("shards", side, number, shard, *conditions))
                shards[key] = shard

        # Memory-mapped, so they take no room until they are scored.
        cached = {key: entry for key in shards if (entry := self._cache.load(key))}
        progress.say(f"{attack.name}: {len(cached)} of {len(shards)} shards are cached.")
        jobs = [(shards[key], entry.tensors["images"], attack.name) for key, entry in cached.items()]
        scored = zip(cached, self._score("Scoring the cached images", self._worker.rescore, jobs), strict=True)
        done = {key: Entry(entry.tensors, cached[key].facts | entry.facts) for key, entry in scored}

        if missing := {key: shard for key, shard in shards.items() if key not in done}:
            weights = tensors_digest(dict(fitted.detector.named_parameters()))
            done |= self._attack_shards(attack, surrogate, missing)
            if tensors_digest(dict(fitted.detector.named_parameters())) != weights:
                for key in missing:
                    self._cache.discard(key)
                raise OodbenchError(f"The weights of {fitted.spec.name} changed while {attack.name} attacked it.")
        for side in sides:
            entries = [done[key] for key in side.keys[attack.name]]
            side.scores[attack.name] = _gather(entries, ["no-surrogate"] if wanted and not surrogate else [])
        return surrogate

    def attacked_images(self, side: ScoredSet, attack: str) -> Tensor:
        found = [entry.tensors["images"] for entry in map(self._cache.load, side.keys[attack]) if entry]
        if len(found) < len(side.keys[attack]):
            raise OodbenchError(f"The images that {attack} made were deleted from the cache. Run the command again.")
        return torch.cat(found)

    def _key(self, kind: str, side: ScoredSet, number: int, shard: Shard, *conditions: object) -> str:
        """The clean scores stand for whatever no setting shows, such as a file that the detector reads."""
        worker, clean = self._worker, side.scores["clean"].scores[number * self._shard_size :][: len(shard.images)]
        run = worker.fitted.identity, asdict(worker.threat), worker.seed, worker.eot, self._batch_size, self._tune
        marks = shard.images.digest, shard.sign, sorted(shard.flags), shard.audited
        return f"{kind}/{digest(VERSION, run, marks, clean, conditions)}"

    def _key_of(self, plugin: PluginSpec[Any]) -> str:
        """Without a source, nothing shows that an earlier run had the same code."""
        return plugin.key if plugin.has_source else digest(plugin.key, self._this_run)

    def _attack_shards(
        self, attack: PluginSpec[Attack], surrogate: FittedDetector | None, shards: dict[str, Shard]
    ) -> dict[str, Entry]:
        fitted, cost = self._worker.fitted, attack.make().cost
        passes = cost * sum(len(shard.images) for shard in shards.values())
        shares = attack.kind.shared_starts is not Attack.shared_starts and fitted.classifier is not None
        job = AttackJob(
            attack=attack,
            tuning=self._tuning(fitted, passes),
            surrogate=surrogate,
            surrogate_tuning=self._tuning(surrogate, passes) if surrogate else None,
            backbone_tuning=self._backbone_tuning if shares else None,
        )
        starts = self._shared_starts(job, shards) if shares else {}

        def arguments(key: str, shard: Shard) -> tuple[Any, ...]:
            return job, shard, self._cache.load(starts[key]) if starts else None

        return self._make(f"Attacking with {attack.name}", self._worker.attack, shards, cost, arguments)

    def _shared_starts(self, job: AttackJob, shards: dict[str, Shard]) -> dict[str, str]:
        """Bring them into the cache, and give their key for each shard's key."""
        assert job.backbone_tuning is not None
        conditions = self._backbone, asdict(job.backbone_tuning), self._key_of(job.attack), asdict(self.threat), VERSION
        keys = {key: f"starts/{digest(conditions, each.images.digest, each.sign)}" for key, each in shards.items()}
        missing = {keys[key]: shard for key, shard in shards.items() if keys[key] not in self._cache}
        label, cost = "Finding the backbone's shared starts", job.attack.make().cost / 2
        self._make(label, self._worker.starts, missing, cost, lambda _, shard: (job, shard))
        return keys

    @cached_property
    def _backbone(self) -> str:
        """Changes with the classifier's weights and, through its answers to two images, with its code."""
        backbone = self._worker.fitted.classifier
        assert backbone is not None
        with torch.no_grad(), seeded(0), self._worker.fitted.spec.blamed():
            logits = backbone(self._held_out.images(slice(2), backbone.mean.device))
        return digest(tensors_digest(backbone.state_dict()), tensors_digest({"logits": logits}))

    @property
    def _batch_sizes(self) -> list[int]:
        return [self._batch_size] if self._batch_size else BATCH_SIZES[self._workers.kind]

    @property
    def _backbone_tuning(self) -> Tuning:
        return Tuning(**self._tuned_backbone["tuning"]) if self._tune else Tuning(batch_size=self._batch_sizes[0])

    @cached_property
    def _tuned_backbone(self) -> dict[str, Any]:
        return self._measured("Tuning the backbone", self._worker.tune_backbone, self._backbone)

    def _tuning(self, fitted: FittedDetector, passes: int = 0) -> Tuning:
        if not self._tune:
            return Tuning(batch_size=self._batch_sizes[0])
        tune, name = replace(self._worker, fitted=fitted).tune, fitted.spec.name
        of_backbone = self._tuned_backbone if fitted is self._worker.fitted and fitted.classifier else None
        facts = self._measured(f"Tuning {name}", tune, fitted.identity, None, of_backbone)
        if passes / facts["rate"] > SECONDS_WORTH_COMPILING and Tuning(**facts["tuning"]).may_compile:
            label = f"Trying torch.compile on {name}"
            facts = self._measured(label, tune, (fitted.identity, facts["tuning"]), Tuning(**facts["tuning"]), None)
        return Tuning(**facts["tuning"])

    def _measured(self, label: str, work: Work, subject: object, *arguments: Any) -> dict[str, Any]:
        """Once for a subject and a kind of hardware."""
        sizes, shard = self._batch_sizes, Shard(images=self._held_out.subset(slice(64)), sign=1)

        def measure() -> Entry:
            progress.say(f"{label}.")
            [(_, entry)] = self._map(label, work, [(shard, sizes, *arguments)], [1], passes_to_choose(sizes))
            return entry

        key = digest(subject, self._workers.hardware, sizes, torch.__version__, TUNING_VERSION)
        return self._cache.fetch(f"tunings/{key}", measure).facts

    def _shards(self, side: ScoredSet) -> list[Shard]:
        starts = range(0, len(side.images), self._shard_size)
        return [Shard(images=side.images.subset(slice(at, at + self._shard_size)), sign=side.sign) for at in starts]

    def _score(self, label: str, work: Work, jobs: list[tuple[Any, ...]]) -> list[Entry]:
        """In the order of the jobs, each of which begins with its shard."""
        found = dict(self._map(label, work, jobs, [len(job[0].images) for job in jobs], 1)) if jobs else {}
        return [found[position] for position in range(len(jobs))]

    def _make(
        self, label: str, work: Work, shards: dict[str, Shard], cost: float, arguments: Arguments
    ) -> dict[str, Entry]:
        """Work on each shard, and cache the outcome under its key."""
        keys, sizes, made = list(shards), [len(shard.images) for shard in shards.values()], {}
        # Lazy, since a job may hold its shard's starts.
        jobs = itertools.starmap(arguments, shards.items())
        for position, entry in self._map(label, work, jobs, sizes, cost) if shards else ():
            self._cache.save(keys[position], entry)
            made[keys[position]] = _summary(entry)
        return made

    def _map(
        self, label: str, work: Work, jobs: Iterable[tuple[Any, ...]], sizes: list[int], cost: float
    ) -> Iterator[tuple[int, Entry]]:
        """`Workers.map` under a bar. In this process it moves with each pass, and on a cluster with each job."""
        with progress.bar(label, sum(sizes)) as advance:
            pace = _Pace(advance, sizes, cost)
            if self._workers.is_local:
                jobs = ((*job, partial(pace.count, position)) for position, job in enumerate(jobs))
            for position, entry in self._workers.map(work, jobs):
                yield position, entry
                pace.finish(position)


def _summary(entry: Entry) -> Entry:
    """What a result needs of a shard. It is held in memory, so that deleting the cache cannot lose it."""
    columns = {name: tensor.clone() for name, tensor in entry.tensors.items() if name in ("scores", "selection")}
    return Entry(columns, entry.facts)


def _gather(entries: Sequence[Entry], flags: Sequence[str] = ()) -> Scores:
    def column(name: str) -> list[float]:
        return [value for entry in entries if name in entry.tensors for value in decimals(entry.tensors[name])]

    facts = [entry.facts for entry in entries]
    return Scores(
        scores=column("scores"),
        selection=column("selection") or None,
        gradients=sum(shard.get("gradients", 0) for shard in facts),
        queries=sum(shard.get("queries", 0) for shard in facts),
        seconds=round(sum(shard.get("seconds", 0) for shard in facts), 2),
        flags=sorted(
            {*flags, *(flag for shard in facts for flag in (*shard["flags"], *shard.get("attack_flags", ())))}
        ),
        tunings=list({digest(shard["tuning"]): shard["tuning"] for shard in facts if "tuning" in shard}.values()),
    )
