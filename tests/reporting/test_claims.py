"""A paper's claims beside our figures."""

import re

from made_results import beaten, made, replace
from oodbench.config.stored import stored_config
from oodbench.config.suite_files import installed_suites, read_suite
from oodbench.fitting.setup import RunSetup
from oodbench.reporting.leaderboard.board import Board
from oodbench.reporting.leaderboard.claims import papers
from oodbench.results.result import Scores


def cells(name):
    return read_suite(installed_suites()[name]).cells("small")


def answer(cell, count):
    """A result that the cell takes for its own. `standard` beats `count` quarters of its OOD images, and others one."""
    setup, base = RunSetup(cell.config), made(cell.config.detector, beaten(count), seed=cell.config.seed)
    (ood,), names = base.ood, [each.name for each in setup.attacks]
    weaker = dict.fromkeys(names, Scores(scores=beaten(1)))
    return replace(
        base,
        detector=base.detector | {"settings": setup.detector.settings, "stages": {"fakes": 2.0 * count}},
        backbone=base.backbone | {"architecture": cell.config.backbone or "small-cnn"},
        config=stored_config(cell.config),
        train=base.train | {"name": "cifar10"},
        threat={"norm": "linf", "eps": 8 / 255},
        attacks={each.name: {"version": each.kind.version, "settings": each.settings} for each in setup.attacks},
        id=replace(base.id, name="cifar10", scores=dict.fromkeys(["clean", *names], base.id.scores["clean"])),
        ood=[replace(ood, name="cifar100", scores={name: (weaker | ood.scores)[name] for name in ("clean", *names)})],
    )


def page_of(results, template="reproduction.md"):
    return Board(sections=[], papers=papers(results)).filled(template)


def rows(page):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if line.startswith("|")]


def test_the_reproduction_page_sets_our_figures_beside_the_papers_and_folds_the_rest_away():
    assert papers([made("aros", beaten(1))]) == {}
    answers = [answer(cell, count) for cell, count in zip(cells("aros-main"), (1, 2, 3), strict=False)]
    page = page_of(answers)
    unfolded = re.sub("<details.*?</details>", "", page, flags=re.S)
    (main,) = (
        row for row in rows(unfolded) if row[:4] == ["aros", "cifar10", "cifar100", "88.2"] and "pgd1000" in row[7]
    )
    assert main[4].startswith("100.0 ± 0.0 (") and main[5] == "80.1" and main[6].startswith("50.0 ± 25.0 (")
    assert "3 seeds" in main[7]
    assert ["cifar10", "fakes", "7 h", "4.0 s", "2.0 s to 6.0 s"] in [row[:5] for row in rows(unfolded)]
    assert ["aros", "cifar10", "svhn", "93.0", "86.4"] in rows(page) and "svhn" not in unfolded.replace("SVHN", "")
    assert "<summary>Backbones trained from scratch" in page.partition("## Not run")[2]
    figures = [re.findall(r"(?:clean|attacked) = ([\d.]+)", file.read_text()) for file in installed_suites().values()]
    assert all(page.count(f" {figure} |") >= each.count(figure) for each in figures for figure in each)


def test_only_a_result_on_one_of_the_papers_networks_gives_a_verdict():
    small = answer(cells("aros-main")[0], 3)
    large = answer(next(cell for cell in cells("aros-backbones") if cell.config.backbone == "resnet18"), 4)
    assert re.search(
        r"88\.2 .* 80\.1 .*100\.0 and 25\.0.* neither confirms nor refutes", page_of([small], "findings.md")
    )
    said = page_of([small, large], "findings.md")
    assert re.search(
        r"82\.2 .* 74\.4 .* and 0\.0\]\(reproduction.md#aros-backbones\).*resnet18, 1 seed.* fall short", said
    )
    verdicts = {row[1]: row[2] for row in rows(page_of([small, large])) if row[0] == "AROS"}
    assert verdicts["[The main comparison](#aros-main)"].startswith("Undecided, since no run is on the paper's network")
    assert verdicts["[Backbones trained from scratch](#aros-backbones)"].startswith("Not reproduced")
    assert verdicts["[L2 attacks](#aros-l2)"] == "Not run."


def test_an_authors_own_attack_stands_beside_ours():
    results = [answer(*cells("aros-released"), 4)]
    row = rows(page_of(results).partition("## The authors' attacks")[2])[2]
    assert row[:7] == ["aros-released", "cifar10 against cifar100", "pgd10", "", "100.0", "75.0", "0.0"]
    assert not page_of(results, "findings.md").strip()


def verdict(name, results):
    return next(each.verdict for own in papers(results).values() for each in own if each.name == name)


def test_a_claim_of_robustness_goes_by_guessing():
    advrad, ross = (answer(cells(name)[0], 1) for name in ("aros-advrad", "ross"))
    said = [verdict("aros-advrad", [advrad]), verdict("ross", [replace(ross, threat=ross.threat | {"eps": 2 / 255})])]
    assert said == [
        "Holds in our runs, on another network: under attack advrad does not beat guessing.",
        "Does not hold in our runs, on another network: under attack ross does not beat guessing.",
    ]
