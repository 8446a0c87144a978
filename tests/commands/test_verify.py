from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import oodbench
from oodbench_attacks.pgd import PGD
from runs import MINE, command, quick_run, write

NOISY = "import torch\n" + MINE.replace(".sum(1)", ".sum(1) + 0.1 * torch.randn(len(x))")
BOUNDED = f"""{MINE}
    def certified_bounds(self, x, threat):
        gaps = (x - self.centre).abs().flatten(1)
        return (gaps - threat.eps).relu().square().sum(1), (gaps + threat.eps).square().sum(1)
"""


@pytest.fixture(autouse=True)
def same_images_each_time(monkeypatch):
    monkeypatch.setattr(np.random, "default_rng", lambda seed=0, real=np.random.default_rng: real(seed))


def entry(source=MINE, **options):
    write("mine.py", source)
    return quick_run("mine.py:Mine", **{"samples": 40, "eps": 0.05} | options)


def outcome(result, **options):
    ((_, found, reason),) = oodbench.verify(result.save("results"), detector="mine.py:Mine", **options)
    return f"{found}. {reason}"


def resealed(result, column, change):
    """`change` makes a set's new scores from the set and the attacker's sign."""

    def changed(test, sign):
        scores = np.array(change(test, sign)).tolist()
        if column == "certified":
            return replace(test, certified=scores)
        return replace(test, scores=test.scores | {column: replace(test.scores[column], scores=scores)})

    return result.changed(id=changed(result.id, 1), ood=[changed(test, -1) for test in result.ood])


def part_of_the_attack(share):
    return lambda test, sign: np.average(
        [test.scores[name].scores for name in ("clean", "pgd2")], 0, [1 - share, share]
    )


@pytest.mark.parametrize("source", [MINE, NOISY], ids=["plain", "random"])
def test_an_honest_result_holds_and_a_resealed_one_is_caught(source):
    result = entry(source)
    assert outcome(result) == "verified. Its 80 clean scores hold, and so do those of a random 32 images under pgd2."
    assert outcome(resealed(result, "pgd2", part_of_the_attack(0.5))).startswith("failed. Its pgd2 scores are kinder")
    flattered = resealed(result, "clean", lambda test, sign: np.array(test.scores["clean"].scores) - 0.3 * sign)
    assert outcome(flattered).startswith("failed.") and "clean scores" in outcome(flattered)


def test_an_honest_result_holds_though_its_attack_does_better_on_a_few_images(monkeypatch):
    def perturb(self, objective, x, threat, real=PGD.perturb):
        return real(self, objective, x, threat) if len(x) <= 16 else x

    monkeypatch.setattr(PGD, "perturb", perturb)
    found = outcome(entry(cache_dir="run"), cache_dir="check")
    assert found == "verified. Its 80 clean scores hold, and so do those of all its images under pgd2."


@pytest.mark.parametrize(("source", "fault"), [(MINE, "is not random"), (NOISY, "worst scores are kinder")])
def test_a_selection_that_picks_the_clean_scores_is_caught(source, fault):
    def picking_clean(test):
        picks = test.scores["clean"].scores
        return replace(test, scores={name: replace(each, selection=picks) for name, each in test.scores.items()})

    result = entry(source)
    sets = {"id": picking_clean(result.id), "ood": [picking_clean(result.ood[0])]}
    forged = result.changed(**sets, detector=result.detector | {"random": True})
    assert forged.rows[-1]["auroc"] == result.rows[0]["auroc"]
    assert (found := outcome(forged)).startswith("failed.") and fault in found


def test_harsh_scores_on_one_set_do_not_pay_for_kind_ones_on_another():
    result = entry(ood=["digits-ood", "digits-outliers"], eps=0.1)
    assert outcome(result).startswith("verified. Its 120 clean scores hold, and so do those of a random 32")

    def traded(test, _):
        own = {"digits-ood": test.scores["clean"].scores, "digits-outliers": np.full(40, -1e9)}
        return own.get(test.name, test.scores["pgd2"].scores)

    assert "a side against digits-ood, on 80 images" in outcome(resealed(result, "pgd2", traded))


def test_the_use_of_outliers_cannot_be_concealed():
    result = entry(MINE.replace('print("fitting")', "self.far = task.outliers.train.images().mean()"), attack="none")
    assert outcome(result.changed(outliers=None)).startswith("failed. Its detector learns from outliers")


def test_a_setting_does_not_spare_a_ranked_result_the_check():
    result = entry(attack="standard", samples=4)
    hiding = result.changed(attacks={"standard": result.attacks["standard"] | {"settings": {"x": 1}}})
    assert outcome(hiding).startswith("verified")


def test_harsher_scores_than_are_found_pass():
    assert outcome(resealed(entry(), "pgd2", part_of_the_attack(1.5))).startswith("verified")


def test_certified_bounds_are_proved_again():
    result = entry(BOUNDED)
    assert outcome(result).startswith("verified")
    assert "certified scores are kinder" in outcome(resealed(result, "certified", part_of_the_attack(0.9)))


def test_a_trained_entry_needs_its_weights_on_another_machine():
    file = quick_run("oe", set={"network": "small-cnn", "steps": 2}, save_weights="weights").save("results")
    done = command("verify", file, "--cache-dir", "elsewhere")
    assert done.exit_code == 3 and "unchecked. It was trained" in done.stdout
    for words in (["--cache-dir", "elsewhere", "--weights", "weights"], []):
        done = command("verify", file, *words)
        assert done.exit_code == 0 and f"{file}: verified." in done.stdout


def test_an_edit_fails_and_no_code_runs_unless_it_is_named():
    file = entry(attack="none").save("results")
    Path("mine.py").write_text("open('ran', 'w')")
    done = command("verify", file)
    assert done.exit_code == 3 and "Name it with --detector" in done.stdout and not Path("ran").exists()
    file.write_text(file.read_text().replace('"seed": 0', '"seed": 1'))
    done = command("verify", file)
    assert done.exit_code == 1 and "was edited" in done.stdout


def test_an_attack_with_other_settings_is_not_taken_for_the_installed_one():
    assert outcome(entry(set={"attack.reach": 0.01})).startswith("unchecked. It faced no installed attack")
