import re
from pathlib import Path

import numpy as np
import pytest
import torch

import oodbench
from oodbench._util.cache import read_entry, write_entry
from runs import MINE, command, quick_run, write

EPS = 8 / 255
NOISY = "import torch\n" + MINE.replace(".sum(1)", ".sum(1) + 0.1 * torch.randn(len(x))")
BY_BATCH = MINE.replace(".sum(1)", ".sum(1) + (len(x) > 1) * (x[:, 0, 0, 0] > 0) * 100")
BOASTFUL = f"""{MINE}
    def certified_bounds(self, x, threat):
        return self.score(x) - 0.3, self.score(x) + 0.3
"""


@pytest.fixture
def entry(request):
    """A weakly attacked entry, its weights, and its clean images in `mine/`."""
    write("mine.py", getattr(request, "param", MINE))
    result = quick_run("mine.py:Mine", attack="pgd1", set={"attack.reach": 0.01}, out="leaderboard", save_weights="w")
    assert rescore("--write-clean").exit_code == 0
    return result


def rescore(*words):
    return command("rescore", "mine", "--weights", next(Path("w").iterdir()), "--detector", "mine.py:Mine", *words)


def edit(name, change):
    arrays = dict(np.load(f"mine/{name}.npz"))
    np.savez(
        f"mine/{name}.npz", **{key: value for key, value in (arrays | change(arrays)).items() if value is not None}
    )


def submitted():
    results = map(oodbench.Result.load, Path("leaderboard/results").iterdir())
    return next((result for result in results if "submitted" in result.attacks), None)


def test_some_images_in_any_order_lower_the_entry_by_their_true_scores(entry):
    centre = oodbench.load(next(Path("w").iterdir()), detector="mine.py:Mine").detector.centre.numpy()
    clean = np.load("mine/ood-digits-ood.npz")["clean"]
    nearest = clean + (centre - clean).clip(-EPS, EPS)
    edit("ood-digits-ood", lambda a: {"worst": nearest[:0:-1], "hashes": a["hashes"][:0:-1], "scores": np.zeros(7)})
    Path("mine/id-digits.npz").unlink()
    assert rescore().exit_code == 0
    expected = np.square(np.concatenate([clean[:1], nearest[1:]]) - centre).sum(axis=(1, 2, 3))
    assert submitted().ood[0].scores["submitted"].scores == pytest.approx(expected, rel=1e-5)
    assert submitted().rows[-1]["auroc"] < entry.rows[-1]["auroc"]
    assert (
        Path("leaderboard/leaderboard.csv").read_text().count(",worst,") == 1
        and "| submitted |" in Path("leaderboard/details.md").read_text()
        and command("leaderboard", "--check").exit_code == 0
    )


@pytest.mark.parametrize("entry", [BOASTFUL], indirect=True, ids=["boastful"])
def test_images_that_get_past_certified_bounds_withdraw_them(entry):
    centre = oodbench.load(next(Path("w").iterdir()), detector="mine.py:Mine").detector.centre.numpy()
    edit("ood-digits-ood", lambda arrays: {"worst": arrays["clean"] + (centre - arrays["clean"]).clip(-EPS, EPS)})
    assert "gets past the certified bounds" in rescore().stderr
    assert entry.id.certified and submitted().id.certified is None


@pytest.mark.parametrize("entry", [NOISY], indirect=True, ids=["noisy"])
def test_a_random_detector_is_rescored_on_several_draws(entry):
    assert rescore().exit_code == 0
    scores = submitted().id.scores["submitted"]
    assert scores.selection == pytest.approx(entry.id.scores["clean"].selection, abs=0.25)
    assert scores.selection != scores.scores


@pytest.mark.parametrize("entry", [BY_BATCH], indirect=True, ids=["by batch"])
def test_a_submitted_image_gets_the_score_that_it_has_alone(entry):
    edit("ood-digits-ood", lambda arrays: {"worst": (arrays["clean"] + EPS).clip(0, 1)})
    assert rescore().exit_code == 0
    scores = submitted().ood[0].scores["submitted"]
    assert max(scores.scores) < 100 and scores.flags == ["batch-dependent"]


def test_bad_submissions_are_refused_and_nothing_is_stored(entry):
    original = Path("mine/id-digits.npz").read_bytes()
    faults = {
        "left the budget": lambda a: {"worst": 1 - a["clean"], "clean": 1 - a["clean"]},
        "not numbers": lambda a: {"worst": a["worst"] * np.nan},
        "must have the shape": lambda a: {"worst": a["worst"].transpose(0, 2, 3, 1)},
        "not among the entry's": lambda a: {"hashes": np.array(["other"] * 8)},
        "needs the arrays": lambda a: {"worst": None},
        "allow_pickle": lambda a: {"hashes": a["hashes"].astype(object)},
    }
    for message, fault in faults.items():
        edit("id-digits", fault)
        assert message in rescore().stderr
        Path("mine/id-digits.npz").write_bytes(original)
    for name in ("standard", "standard (run 2)"):
        assert f"cannot be called '{name}'" in rescore("--name", name).stderr
    assert re.search("No entry .* at Linf 16/255", rescore("--eps", "16/255").stderr)
    assert "would be overwritten" in rescore("--write-clean").stderr
    Path("mine/id-digits.npz").rename("mine/typo.npz")
    assert "must hold one or more of id-digits.npz" in rescore().stderr and submitted() is None


def test_other_weights_under_the_entrys_digest_are_refused(entry):
    file = next(Path("w").iterdir())
    forged = read_entry(file)
    forged.tensors["state/centre"] = torch.zeros(1, 8, 8)
    forged.tensors["probe_scores"] = (forged.tensors["probes"] / 255).square().flatten(1).sum(1)
    write_entry(Path("forged"), forged)
    Path("forged").replace(file)
    assert "do not give the entry's clean scores" in rescore().stderr
