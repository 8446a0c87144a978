import html
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import oodbench
from data_files import pictures, shades, write_images
from made_results import HOSTILE, beaten, made, replace, sampled
from oodbench import Result, Threat
from oodbench.commands import report as writing
from oodbench.data.loading import Data
from oodbench.reporting import report_attacks
from oodbench.results.metrics import metrics
from runs import BRIEF_TRAINING, MINE, command, entries, quick_run, write
from shared_networks import made as made_network
from shared_networks import resnet
from support import Linear

DRAWING = """
    def report_figures(self, exhibit):
        figure, axes = exhibit.canvas("pixel", "mean")
        axes.plot(exhibit.attacked[0].mean(0).flatten())
        return {"My <b>plot": (figure, "Read it <i>so."), "Bare": exhibit.canvas("", "AUROC")[0]}
"""


@pytest.fixture
def short_curves(monkeypatch):
    """For a test that does not look at them."""
    monkeypatch.setattr(report_attacks, "_BUDGETS", (1,))
    monkeypatch.setattr(report_attacks, "_PGD_STEPS", (1,))


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each plot, by its title, in place of the files."""
    found = {}

    def keep(page, chapters, **about):
        plots = [plot for chapter in chapters for plot in chapter.plots]
        found.update({plot.title: plot.figure.axes[0] for plot in plots} | about)
        found["captions"] = {plot.title: plot.caption for plot in plots}

    monkeypatch.setattr(writing, "_write", keep)
    return found


def text_of(page):
    return " ".join(html.unescape(re.sub("<style>.*</style>|<[^>]+>", " ", page.read_text(), flags=re.DOTALL)).split())


def test_the_curves_are_those_of_the_closed_form(drawn, digits_test):
    result = quick_run(Linear, attack="standard", samples=32)
    oodbench.report(result, detector=Linear, samples=16)

    def worst(levels, count):
        detector, threat = Linear(), Threat(eps=levels / 255)
        sides = (
            detector.worst_images(test.images(slice(count)), threat, s)
            for test, s in zip(digits_test, (1, -1), strict=True)
        )
        return 100 * metrics(*map(detector.score, sides))["auroc"]

    budgets, aurocs = drawn["AUROC against the budget"].lines[0].get_data()
    assert budgets == pytest.approx([0, 2, 4, 8, 16]) and aurocs == pytest.approx([worst(each, 16) for each in budgets])
    pgd, _, standard = drawn["PGD beside standard"].lines
    assert pgd.get_xdata() == pytest.approx([1, 2, 5, 10, 20, 50, 100])
    assert [pgd.get_ydata()[-1], standard.get_ydata()[0]] == pytest.approx([worst(8, 16)] * 2)
    for curve, levels, row in zip(drawn["ROC curves"].lines, (0, 8), result.rows[::2], strict=False):
        across, up = curve.get_data()
        assert np.diff(across) @ (up[1:] + up[:-1]) / 200 == pytest.approx(worst(levels, 32))
        assert across[np.argmax(up >= 95)] == pytest.approx(100 * row["fpr95_id_positive"])
        assert f"{100 * row['fpr95_id_positive']:.1f}%" in drawn["captions"]["ROC curves"]
    assert sum(bar.get_height() for bar in drawn["Scores"].patches) == pytest.approx(200)
    for title in ("AUROC against the budget", "PGD beside standard", "ROC curves"):
        assert "guessing" in drawn[title].get_legend_handles_labels()[1]
    caption = drawn["captions"]["AUROC against the budget"]
    assert f"from {worst(0, 16):.1f} with no attack to {worst(8, 16):.1f} at the run's Linf 8/255" in caption
    assert (
        f"16 + 16 images. On all images, the table has {worst(0, 32):.1f} clean and {worst(8, 32):.1f} under" in caption
    )


def test_aros_draws_the_papers_plots_of_the_very_fit_that_was_tested(drawn, short_curves, monkeypatch):
    monkeypatch.setattr("oodbench_detectors.aros.plots._POINTS", 12)
    result = quick_run("aros", attack="standard", set={"steps": 2, "solver_steps": 1, **BRIEF_TRAINING})
    oodbench.report(result)
    clean, attacked = (line.get_ydata()[-1] for line in drawn["AUROC over training"].lines)
    assert drawn["caveats"] == [] and clean == pytest.approx(100 * result.rows[0]["auroc"])
    layers = drawn["captions"]["The orthogonal and the plain layer"]
    assert f"{clean:.1f} clean and {attacked:.1f} attacked with the orthogonal layer" in layers
    assert "10 steps of PGD" in layers and f"has {100 * result.rows[-1]['auroc']:.1f} under standard" in layers
    stable = drawn["Jacobian eigenvalues, with and without the stability terms"].lines[0]
    assert (stable.get_xdata() < 0).mean() == pytest.approx(result.detector["diagnostics"]["stable_eigenvalues"])
    assert "training images" in drawn["captions"]["Real and fake embeddings"]
    assert result.detector["stages"].keys() == {"fakes", "dynamics"}


def test_it_opens_with_the_runs_verdict_and_says_what_was_tested_and_flagged():
    result = sampled("msp", range(50))
    flagged = replace(result.id, flags=["zero-gradient", "black-box-wins"])
    result = replace(result, id=flagged, config=result.config | {"attack": ["standard"]})
    said, verdict = text_of(oodbench.report(result)), " ".join(str(result).rpartition("\n\n")[2].split())
    assert "--attack standard --attack square" in verdict and verdict in said.partition("What was tested")[0]
    assert "softmax probability" in said and "The digits 6 to 9" in said and "each pixel by 0.1 at most" in said
    assert "zero-gradient, against digits-ood The score gives gradient attacks nothing" in said


def test_each_ood_set_has_its_table_and_a_certified_row_its_bracket():
    result = sampled(HOSTILE, range(50))
    other = replace(sampled("other", range(20)).ood[0], name="far")
    inside, *outside = (
        replace(test, certified=[score + shift for score in test.scores["standard"].scores])
        for test, shift in zip((result.id, result.ood[0], other), (70.5, 0, 0), strict=True)
    )
    page = oodbench.report(replace(result, id=inside, ood=outside))
    said = text_of(page)
    # Of the 100 x 100 pairs, 50 x 100 were beaten, and the wider bounds lose 20 + 19 + ... + 1 more.
    assert "its own bounds prove 47.9" in said and "against far the worst case is 80.0" in said
    assert said.count("the true worst case lies between") == said.count(" certified ") == 2
    assert re.findall(r" worst (\d+\.\d) ", said) == ["50.0", "80.0"] and "<script>" not in page.read_text()
    assert len(list(page.parent.glob("*.png"))) == 4


def test_its_command_gives_the_same_result():
    write("mine.py", MINE)
    result = quick_run("mine.py:Mine", attack=["pgd2", "fgsm"], set={"power": 1.5}, seed=2, norm="l2", eps=0.3)
    (line,) = re.findall('<pre class="repeat">(.+)</pre>', oodbench.report(result).read_text())
    command(*shlex.split(html.unescape(line))[1:], "--cache-dir", "empty")
    (repeated,) = map(Result.load, Path("leaderboard/results").iterdir())
    assert (repeated.stem, repeated.rows) == (result.stem, result.rows)


def test_the_command_takes_the_newest_result_and_a_detectors_own_figure(short_curves):
    made("older", beaten(1)).save("leaderboard/results"), write("mine.py", MINE)
    quick_run("mine.py:Mine", out="leaderboard")
    write("mine.py", MINE + DRAWING)
    page = Path(command("report", "--detector", "mine.py:Mine").stdout.strip())
    pngs = sorted(page.parent.glob("*.png"))
    assert page.parent.name.startswith("digits-mine") and "My &lt;b&gt;plot" in page.read_text()
    assert len(pngs) == page.read_text().count("data:image/png") == 8 and Image.open(pngs[-1]).width > 600
    captions = re.findall("<figcaption>(.+)</figcaption>", page.read_text())
    assert len(captions) == 7 and captions[-1] == "Read it &lt;i&gt;so."
    done = command("report")
    assert "Name it with --detector" in done.stderr and len(list(page.parent.glob("*.png"))) == 2


def test_the_last_run_is_taken_though_the_cache_served_it(drawn):
    write("mine.py", MINE)
    for seed in (1, 2, 1):
        quick_run("mine.py:Mine", attack="none", seed=seed, out="leaderboard")
    oodbench.report()
    assert drawn["record"]["Run"].startswith("seed 1,")


def test_of_results_from_elsewhere_an_ordinary_entry_is_taken_and_no_data_is_read(drawn, monkeypatch):
    def save(seed, folder, protocol="standard"):
        result = made("msp", beaten(seed), seed=seed)
        started = result.provenance | {"started": f"200{seed}"}
        replace(result, provenance=started, protocol={"name": protocol, "settings": {}}).save(f"leaderboard/{folder}")

    save(0, "results"), save(1, "results"), save(2, "results", "backdoor"), save(3, "experiments")
    monkeypatch.setattr(Data, "load", lambda *_, **__: pytest.fail("It might have been downloaded."))
    oodbench.report(detector="msp", cache_dir="empty")
    assert drawn["record"]["Run"].startswith("seed 1,") and "not in the cache" in drawn["caveats"][0]


def test_a_run_that_attacked_nothing_shows_no_worst_case():
    page = oodbench.report(quick_run(Linear, attack="none"), detector=Linear)
    assert "worst" not in text_of(page).lower() and page.read_text().count("<figcaption>") == 2
    assert "It says nothing of robustness" in text_of(page) and "The attacker" not in text_of(page)


def test_a_broken_figure_costs_only_itself(drawn, short_curves):
    write("mine.py", MINE + DRAWING.replace("axes.plot", "axes.plott"))
    oodbench.report(quick_run("mine.py:Mine"), detector="mine.py:Mine")
    assert "plott" in drawn["caveats"][0] and "ID: digits" in drawn


def test_nothing_is_trained_unasked(drawn, short_curves):
    result = quick_run("msp", set=BRIEF_TRAINING)
    oodbench.report(result, cache_dir="empty")
    assert "--refit" in drawn["caveats"][0] and "ID: digits" not in drawn and not entries("empty", "backbones")
    oodbench.report(replace(result, detector=result.detector | {"weights": "other"}), refit=True, samples=2)
    assert "not the result's" in drawn["caveats"][0] and "ID: digits" in drawn


@pytest.mark.parametrize("part", ["detector", "backbone", "protocol"])
def test_a_result_cannot_name_code_to_run(part, drawn):
    write("evil.py", "open('ran', 'w')")
    result = quick_run("msp", attack="none", set=BRIEF_TRAINING)
    named = getattr(result, part) | {"architecture" if part == "backbone" else "name": "evil.py:Evil"}
    oodbench.report(replace(result, config=result.config | {part: "evil.py:Evil"}, **{part: named}))
    assert f"--{part}" in drawn["caveats"][0] and not Path("ran").exists()


def test_a_run_on_a_users_images_and_checkpoint_is_found_again(drawn, short_curves):
    write_images("photos", *shades(45))
    torch.save(made_network(resnet, torch.rand(1, 3, 8, 8), classes=7)[0], "model.pt")
    write_images("strangers", pictures(8))
    own = {"id": "photos", "ood": "strangers", "checkpoint": "model.pt"}
    settings = {"backbone.new_head": True, "backbone.mean": 0.5, "backbone.std": 0.5}
    result = quick_run("msp", **own, set=settings, samples=2, save_weights="weights")
    oodbench.report(result, **own)
    assert (
        drawn["caveats"] == []
        and oodbench.load(next(Path("weights").iterdir())).detector.backbone.head.out_features == 3
    )


@pytest.mark.parametrize("name", ["report.html", "report-01-mine.png"])
def test_a_users_own_file_is_never_overwritten(name):
    own, file = write(f"out/{name}", "Mine"), made("a", beaten(1)).save("results")
    assert "would be overwritten" in command("report", file, "--out", "out").stderr and own.read_text() == "Mine"


def test_a_users_picture_beside_an_earlier_report_is_kept():
    file = made("a", beaten(1)).save("results")
    oodbench.report(file, out="out")
    own = write("out/report-09-mine.png", "Mine")
    assert "would be overwritten" in command("report", file, "--out", "out").stderr and own.read_text() == "Mine"


def test_a_missing_or_damaged_result_is_named():
    assert "no result file or folder leaderboard" in command("report").stderr
    torn = write("results/torn.json", "{")
    assert "torn.json is not a readable result" in command("report", torn).stderr
    assert "holds no such result" in command("report", ".").stderr
