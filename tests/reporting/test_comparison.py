"""Comparisons of results with chosen scores."""

import statistics

import numpy as np
import pandas as pd
import pytest

from made_results import HOSTILE, beaten, made, replace, sampled
from oodbench import OodbenchError, Result, compare
from oodbench.config.suites import Cell
from oodbench.evaluation.matching import Match
from oodbench.reporting.sweep import Outcome, Sweep
from oodbench.results.result import Scores

IMAGES = 200


def scored(name, apart, moved, *, seed=0, eps=0.1, noise=1.0, weights="w", draw=0, random=0.0, **more):
    """OOD scores lie `apart` over the ID ones, and the attack moves each by `moved`. `random` blurs every reading."""
    base, draws = made(name, beaten(0), eps=eps, seed=seed, **more), np.random.default_rng([draw, round(1000 * eps)])
    spread = noise * np.random.default_rng([*name.encode(), seed]).normal(size=(2, IMAGES))

    def reading(scores):
        blurred = [(scores + random * draws.normal(size=IMAGES)).tolist() for _ in range(2)]
        return Scores(scores=blurred[0], selection=blurred[1] if random else None)

    def test_set(of, side, clean, sign):
        scores = {"clean": reading(clean), more.get("attack", "standard"): reading(clean + sign * np.asarray(moved))}
        return replace(of, images=[f"{side}{n}" for n in range(IMAGES)], scores=scores, shared={})

    inside, outside = test_set(base.id, "i", spread[0], 1), test_set(base.ood[0], "o", spread[1] + apart, -1)
    return replace(
        base, detector=base.detector | {"weights": weights, "random": bool(random)}, id=inside, ood=[outside]
    )


def compared(*results):
    return compare(*results, out=None)


def worst(comparison):
    frame = comparison.to_frame()
    return frame[frame.attack == "worst"]


def test_seeds_are_one_line_and_a_difference_is_that_of_the_means():
    runs = {name: [scored(name, apart, 0.5, seed=seed) for seed in range(3)] for name, apart in (("a", 2), ("b", 1))}
    found = compared(runs["a"], *runs["b"], runs["a"][0])
    aurocs = {name: [100 * result.rows[-1]["auroc"] for result in results] for name, results in runs.items()}
    mean, deviation = f"{statistics.mean(aurocs['a']):.1f}", f"{statistics.stdev(aurocs['a']):.1f}"
    assert f"{mean} ± {deviation}" in str(found) and rf"/ \textbf{{{mean}}} &" in found.to_latex()
    assert rf"/ {{\scriptsize$\pm${deviation}}} &" in found.to_latex()
    assert " ".join(found.differences) == "detector other ood eps attack difference low high p_value"
    row = found.differences.set_index("attack").loc["worst"]
    assert (row.detector, row.other) == ("a", "b") and 0 < row.low < row.difference < row.high and row.p_value < 0.05
    assert 100 * row.difference == pytest.approx(statistics.mean(aurocs["a"]) - statistics.mean(aurocs["b"]))
    assert len(found.to_frame()) == 18 and repr(found) == "<Comparison on digits: 2 detectors, 3 seeds, 1 budget>"


def test_the_conclusion_names_the_best_and_its_equals():
    found = compared(scored("weak", 1, 0.5), scored("good", 3.1, 0.5), scored("good too", 3, 0.5))
    assert str(found).endswith(found.conclusion) and "weak" not in found.conclusion
    assert " is best (" in found.conclusion and "cannot be told from it" in found.conclusion
    assert "good is best" in compared(scored("weak", 1, 0.5), scored("good", 3, 0.5)).conclusion


def test_neither_a_constant_nor_noise_is_called_best():
    useless = scored("constant", 0, 0, noise=0), scored("noise", 0, 0)
    found = compared(*useless, scored("broken", 1, 3))
    assert worst(found).half_attacked.idxmin() == worst(found).index[-1]
    assert "best" not in found.conclusion and "broken comes first but does not beat guessing" in found.conclusion
    assert "no detector can be told to beat guessing" in compared(*useless).conclusion


def test_an_image_found_at_a_smaller_budget_counts_at_the_larger():
    first_half, second_half = (10.0 * (np.arange(IMAGES) // (IMAGES / 2) == half) for half in (0, 1))
    runs = scored("a", 1, second_half, eps=0.2), scored("a", 1, first_half, eps=0.1)
    found = compared(*runs)
    assert runs[0].rows[-1]["auroc"] > 0.1 and list(worst(found).auroc) == [runs[1].rows[-1]["auroc"], 0]
    (line,) = found.plot().axes[0].lines
    assert line.get_xdata() == pytest.approx([0, 25.5, 51])
    assert line.get_ydata() == pytest.approx([100 * runs[1].rows[0]["auroc"], *100 * worst(found).auroc])
    refitted = compared(runs[1], scored("a", 1, second_half, eps=0.2, weights="other"))
    assert worst(refitted).auroc.min() > 0.1 and "not that of one fit" in str(refitted)


def test_a_smaller_budget_does_not_count_once_an_edit_has_changed_the_scores():
    before, after = scored("a", 1, 10, eps=0.1), scored("a", 1, 0.1, eps=0.2, noise=0.5)
    found = compared(before, after := replace(after, detector=after.detector | {"source": "edited"}))
    assert list(worst(found).auroc) == [0, after.rows[-1]["auroc"]] and "not that of one fit" in str(found)


@pytest.mark.parametrize("draw", range(3))
def test_a_random_detectors_curve_neither_rises_nor_falls_by_luck(draw):
    found = compared([scored("a", 2, 0, eps=eps, draw=draw, random=1.0) for eps in (0.1, 0.2, 0.3, 0.4, 0.5)])
    for (attack, _), rows in found.to_frame().groupby(["attack", "seed"]):
        assert rows.auroc.is_monotonic_decreasing and rows.auroc.min() > 0.78, attack
    assert worst(found).half_attacked.is_monotonic_decreasing


def test_a_sweep_counts_smaller_budgets_as_a_comparison_does():
    def outcome(eps, moved):
        cell, result = Cell({"detector": "a", "eps": eps}), scored("a", 1, moved, eps=eps)
        return Outcome(cell, "", "finished", Match(cell, result, ["standard"], result.ood))

    swept = Sweep([outcome(0.2, 0.5), outcome(0.1, 1)], is_dry=False)
    assert list(worst(swept).eps) == [0.2, 0.1]
    assert list(worst(swept).auroc) == list(worst(compared(swept.results)).auroc) == [worst(swept).auroc.min()] * 2


def test_the_area_under_a_drawn_roc_curve_is_the_mean_auroc():
    found = compared([scored("a", 2, 0.5, seed=seed) for seed in (0, 1)], scored("constant", 0, 0, noise=0))
    means = found.to_frame().groupby(["attack", "detector"]).auroc.mean()
    for axes, attack in zip(found.plot_roc().axes, ("clean", "worst"), strict=True):
        for line in axes.lines[:2]:
            across, up = line.get_data()
            area = np.diff(across) @ (np.add(up[1:], up[:-1])) / 2e4
            assert area == pytest.approx(means[attack, line.get_label()], abs=1e-3)


def test_namesakes_are_told_apart():
    runs = [scored("knn", 2, 0, settings={"k": k, "p": 2}, weights=w) for k, w in ((1, "x"), (5, "y"), (5, "z"))]
    assert compared(runs).detectors == ["knn k=1", "knn k=5", "knn k=5 #3"]


def test_unequal_attacks_are_said_and_no_attack_has_no_worst_case():
    attacked, other = scored("a", 2, 1), scored("b", 1, 0, attack="fgsm")
    found = compared(attacked, other)
    assert "standard on a and fgsm on b" in str(found) and "by the clean AUROC alone, a is best" in found.conclusion
    clean = replace(other, attacks={}, id=other.id.under([]), ood=[other.ood[0].under([])])
    assert list(compared(attacked, clean).differences.attack) == ["clean"]
    alone = compared(clean)
    assert "orst" not in str(alone) + alone.to_latex() and len(alone.plot_roc().axes) == 1


def with_attack(result, other):
    sets = [replace(a, scores=a.scores | b.scores) for a, b in ((result.id, other.id), (*result.ood, *other.ood))]
    return replace(result, attacks=result.attacks | other.attacks, id=sets[0], ood=sets[1:])


def test_only_the_attacks_that_all_faced_count_whether_they_are_in_one_file_or_several():
    spared, weak, strong = scored("a", 2, 0.1, attack="fgsm"), scored("b", 3, 0.1, attack="fgsm"), scored("b", 3, 3)
    fair = compared(spared, weak)
    for unfair in (compared(spared, with_attack(weak, strong)), compared(spared, strong, weak)):
        assert unfair.rows == fair.rows and "b is best" in unfair.conclusion and "standard on b." in str(unfair)


@pytest.mark.parametrize(
    "weaken",
    [
        lambda result: replace(result, attacks={"standard": {"version": 1}}),
        lambda result: replace(result, attacks={"standard": result.attacks["standard"] | {"settings": {"steps": 1}}}),
        lambda result: replace(result, options=result.options | {"audit": False}),
        lambda result: replace(result, options=result.options | {"eot": 1}),
    ],
)
def test_an_attack_of_the_same_name_at_another_strength_is_another_attack(weaken):
    found = compared(weaken(scored("a", 2, 0, random=0.1)), scored("b", 3, 3))
    assert "by the clean AUROC alone, b is best" in found.conclusion and set(found.to_frame().attack) == {"clean"}


def test_a_budget_that_one_detector_alone_faced_does_not_count_against_it():
    runs = scored("a", 2, 0.1, eps=0.2), scored("b", 3, 0.1, eps=0.2)
    found = compared(*runs, scored("b", 3, 3, eps=0.1))
    assert found.rows == compared(*runs).rows and "tested on it: digits-ood at Linf 0.1." in str(found)


@pytest.mark.parametrize(
    ("attack", "flag", "is_best"),
    [("fgsm", "zero-gradient", False), ("standard", "zero-gradient", True), ("standard", "batch-dependent", False)],
)
def test_a_figure_that_may_be_too_high_is_not_called_best(attack, flag, is_best):
    lucky = scored("a", 3, 0, attack=attack)
    found = compared(replace(lucky, id=replace(lucky.id, flags=[flag])), scored("b", 2, 0.5, attack=attack))
    assert f"{'a' if is_best else 'b'} is best" in found.conclusion
    assert (r"a\textsuperscript{1} & \textbf" in found.to_latex()) == is_best


def test_the_conclusion_says_how_many_comparisons_it_allows_for():
    found = compared([scored(name, 2, 0.5) for name in "abc"])
    assert found.conclusion.endswith("the number of comparisons: 3 detectors and their 3 pairs.")


def test_an_edited_result_is_refused_as_a_file_and_as_an_object():
    file = scored("b", 1, 1).save("results")
    file.write_text(file.read_text().replace('"epochs": 4', '"epochs": 5'))
    for edited in (file, Result.load(file)):
        with pytest.raises(OodbenchError, match=r"json was edited"):
            compared(scored("a", 2, 1), edited)


@pytest.mark.parametrize("name", ["id.csv", "id.txt", "id.npy"])
def test_a_file_of_scores_points_to_the_command_for_it(name):
    (np.save if name.endswith("npy") else np.savetxt)(name, [1.0, 2.0])
    with pytest.raises(OodbenchError, match="oodbench metrics"):
        compared(name, name)


def test_the_latex_is_one_table_by_set_for_each_metric_with_the_best_in_bold():
    def on_two_sets(name, counts):
        runs = [sampled(name, range(count)) for count in counts]
        sets = [replace(run.ood[0], name=f"set{n}", notes=["Cats are left out."] * n) for n, run in enumerate(runs)]
        return replace(runs[0], ood=sets)

    latex = compared(on_two_sets("mine.py:Mine", (10, 50)), on_two_sets("msp", (20, 20))).to_latex()
    auroc, fpr95 = (table.replace(r"\textbf", "*") for table in latex.split(r"\begin{table}")[1:])
    assert "\nMine & *{100.0} / *{90.0} & *{100.0} / 50.0 & *{100.0} / 70.0 & 85.0 " in auroc
    assert "\nmsp & *{0.0} / 20.0 & *{0.0} / *{20.0} & *{0.0} / *{20.0} " in fpr95
    assert "Detector & set0 & set1 & Mean" in auroc and "In set1: Cats are left out." in auroc


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: made("b", beaten(1), images="wxyz"), "different images: a was tested on 4 of .*, and b on another 4"),
        (lambda: scored("b", 1, 0), "different images: a was tested on 4 of digits, and b on 200"),
        (lambda: replace(b := made("b", beaten(1)), ood=[replace(b.ood[0], name="x")]), "no OOD set is in all"),
        (lambda: made("b", beaten(1), eps=0.2), "different threats"),
        (lambda: "msp", "not a result file.*--detector"),
    ],
)
def test_what_cannot_be_compared_is_refused_in_one_line(other, message):
    with pytest.raises(OodbenchError, match=message) as error:
        compared(made("a", beaten(1)), other())
    assert "\n" not in str(error.value)


def test_a_name_stays_text_in_every_file(tmp_path):
    found = compared(scored(HOSTILE, 2, 1), scored("=1+$x_", 1, 1))
    folder = found.save(tmp_path)
    assert "<script>" not in (folder / "comparison.md").read_text() + found._repr_html_()
    assert r"=1+\$x\_" in (folder / "comparison.tex").read_text()
    assert set(pd.read_csv(folder / "differences.csv").other) == {"'=1+$x_"}
    assert list(pd.read_csv(folder / "comparison.csv").auroc) == pytest.approx(list(found.to_frame().auroc))
    for name in ("roc", "auroc-against-eps"):
        pdf = (folder / f"{name}.pdf").read_bytes()
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf and "<svg" in (folder / f"{name}.svg").read_text()
