"""The repository's own leaderboard: its stored scores, and the links of its pages."""

import re
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest
from markdown_it import MarkdownIt

import oodbench
from made_results import replace
from oodbench import Result
from oodbench._util.digests import tensors_digest
from oodbench.evaluation.replay import is_detector_of
from oodbench.fitting.saving import weights_name
from oodbench.models.load.checkpoints import Checkpoint
from oodbench.models.load.saved_backbones import read_record, saved_backbone
from oodbench.reporting.leaderboard.claims import papers
from oodbench.results.metrics import half_attacked, metrics
from oodbench.results.ranks import tables
from oodbench.results.scores import Scores, sides

BOARD = Path(__file__).parents[2] / "leaderboard"


def half_attacked_after(change, clean, worst):
    return metrics(*half_attacked(*([change(side) for side in each] for each in (clean, worst))))["auroc"]


def test_no_constant_noise_or_clamp_of_another_entry_outranks_outlier_at():
    stored = map(Result.load, BOARD.glob("results/cifar10-*.json"))
    # Later entries are left out, so that sending a good detector breaks no test.
    stored = (each for each in stored if each.provenance["started"] < "2027-01-02")
    full = [each for each in stored if each.config["benchmark"] and len(each.ood) == 4 and "standard" in each.attacks]
    (leader,) = (each for each in full if each.detector["settings"].get("steps") == 3000)
    others, random = [each for each in full if each is not leader], np.random.default_rng(0)

    def scoring(name, draw):
        id_set, *ood = (
            replace(test, scores=dict.fromkeys(test.scores, Scores(scores=draw(len(test.images)).tolist())))
            for test in (leader.id, *leader.ood)
        )
        return replace(leader, detector=leader.detector | {"name": name}, id=id_set, ood=ood)

    found = tables([*full, scoring("constant", np.zeros), scoring("noise", random.random)])
    (table,) = (each for each in found if each.ood.name == "cifar100")
    first = table.entries[0]
    assert len(table.ranks) >= len(full) >= 38 and first.result is leader
    assert first.half["auroc"] == pytest.approx(0.695, abs=5e-4)
    winners = {entry.result.detector["name"] for entry in table.entries if table.beats_guessing(entry, half=True)}
    assert winners == {"outlier-at", "atom", "react"}
    clamped = defaultdict(list)
    for other in others:
        clean, worst = (sides(other.id, other.ood[0], row) for row in ("clean", "worst"))
        for level in np.quantile(np.concatenate(clean), [0.05, 0.2, 0.5, 0.8, 0.95]):
            changes = (lambda x, at=level: x.clip(max=at), lambda x, at=level: x.clip(min=at), level.__lt__)
            clamped[other.detector["name"]] += [half_attacked_after(change, clean, worst) for change in changes]
    best = {name: max(each) for name, each in clamped.items()}
    assert max(best.values()) < first.half["auroc"], best
    assert max(each for name, each in best.items() if name != "outlier-at") == pytest.approx(0.596, abs=5e-4)


def test_a_verdict_counts_the_reported_figure_of_each_attack():
    stored = [Result.load(each) for each in BOARD.glob("results/cifar10-aros-*.json")]
    (experiment,) = (each for each in papers(stored)["AROS"] if each.name == "aros-autoattack")
    assert "2 of 2 reported figures" in experiment.verdict


def test_the_committed_backbone_is_the_one_beneath_the_results_that_name_it():
    (file,) = BOARD.glob("backbones/*.safetensors")
    weights = tensors_digest(saved_backbone(Checkpoint.read(file), read_record(file)).state_dict())
    stored = (Result.load(each) for each in BOARD.glob("*/cifar10-*.json"))
    backbones = [each.backbone for each in stored if each.backbone and each.backbone.get("file") == file.name]
    assert {backbone["weights"] for backbone in backbones} == {weights}


def test_the_committed_detector_has_half_precision_weights_and_an_entry_that_verify_finds_them_for():
    (file,) = BOARD.glob("detectors/*")
    stored = map(Result.load, BOARD.glob("results/cifar10-outlier-at-*.json"))
    (entry,) = (each for each in stored if len(each.ood) == 4 and weights_name(vars(each)) == file.name)
    assert is_detector_of(entry, oodbench.load(file).facts["detector"]) and file.stat().st_size < 24e6


def test_every_link_of_every_page_leads_somewhere_and_no_heading_is_repeated():
    pages = {file: file.read_text(encoding="utf-8") for file in BOARD.glob("*.html")}
    pages |= {
        file: MarkdownIt().enable("table").render(file.read_text(encoding="utf-8")) for file in BOARD.glob("*.md")
    }
    anchors = {file: re.findall(r' id="([^"]+)"', html) for file, html in pages.items()}
    assert len(pages) == 6
    for file, html in pages.items():
        headings, links = re.findall(r"<h\d[^>]*>(.*?)</h", html), re.findall(r' (?:href|src)="([^"]*)"', html)
        assert links and len(set(headings)) == len(headings) and len(set(anchors[file])) == len(anchors[file])
        for name, _, anchor in (link.partition("#") for link in links if not link.startswith("https://arxiv.org/")):
            target = BOARD / unquote(name) if name else file
            assert target.is_file() and (not anchor or anchor in anchors[target]), (file, name, anchor)
