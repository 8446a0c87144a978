from dataclasses import replace
from pathlib import Path

import pytest

from data_files import pictures, write_parquet
from oodbench import Detector, OodbenchError
from oodbench_attacks import standard
from runs import BRIEF_TRAINING, command, entries, quick_run, scores


class Rounded(Detector):
    def fit(self, task):
        self.backbone = task.backbone

    def score(self, x):
        return -self.backbone(x).amax(1).detach()


def transfer(detector="msp", settings=(), **options):
    result = quick_run(
        detector, attack="mifgsm", set={**BRIEF_TRAINING, "attack.steps": 2, **dict(settings)}, **options
    )
    return result, result.attacks["mifgsm"]["surrogate"]


def test_a_surrogate_is_trained_apart_and_once(capsys):
    result, surrogate = transfer(cache_dir="fresh")
    assert "surrogate backbone (small-cnn, fast training, 4 epochs): to train" in capsys.readouterr().err
    assert surrogate["backbone"]["weights"] != result.backbone["weights"]
    assert result.rows[1]["queries_per_image"] == 0 and (scores(result, "mifgsm") != scores(result)).all()
    trained = entries("fresh", "backbones")
    assert len(trained) == 2
    assert transfer("mahalanobis", cache_dir="fresh")[1]["backbone"] == surrogate["backbone"]
    assert entries("fresh", "backbones") == trained


@pytest.mark.parametrize("is_from_a_file", [False, True])
def test_a_saved_detector_gets_the_surrogate_of_the_run_that_fitted_it(is_from_a_file):
    command("train", "--save", "backbone.safetensors", *(f"--set={k}={v}" for k, v in BRIEF_TRAINING.items()))
    options = {"checkpoint": "backbone.safetensors"} if is_from_a_file else {}
    _, surrogate = transfer(save_weights="weights", **options)
    (saved,) = Path("weights").iterdir()
    again = quick_run(None, load=saved, preset="medium", attack="mifgsm", set={"attack.steps": 2})
    assert again.attacks["mifgsm"]["surrogate"]["backbone"] == surrogate["backbone"]


def test_a_surrogate_can_be_named():
    settings = {"attack.surrogate_detector": "mahalanobis", "attack.surrogate_training": "standard"}
    result, surrogate = transfer(settings=settings)
    assert (surrogate["detector"]["name"], surrogate["backbone"]["training"]) == ("mahalanobis", "standard")
    assert (result.detector["name"], result.backbone["training"]) == ("msp", "fast")


def test_a_surrogate_without_gradients_gives_way_to_its_backbone():
    result, surrogate = transfer(Rounded)
    assert surrogate["detector"]["name"] == "BackboneMSP"
    assert result.id.worst(1).mean() > scores(result)[:8].mean()


class Brightness(Detector):
    def score(self, x):
        return x.detach().mean((1, 2, 3))


@pytest.fixture
def short_search(monkeypatch):
    monkeypatch.setattr(standard, "_FLAGGED", replace(standard._FLAGGED, windows=(0.1,), queries=100))


@pytest.mark.parametrize("rate", [1e-9, 1e30], ids=["collapses", "diverges"])
def test_standard_goes_on_without_a_surrogate_that_fails_and_says_so(rate, capsys, short_search):
    settings = {"backbone.learning_rate": rate, "backbone.epochs": 1, "backbone.training": "standard"}
    result = quick_run(Brightness, attack="standard", audit=True, set=settings)
    said = capsys.readouterr().err
    assert "standard goes on without a surrogate" in said and "backbone.learning_rate" not in said
    assert ["no-surrogate" in row["flags"] for row in result.rows] == [False, True, True]
    assert "no-surrogate" in str(result)
    assert (result.id.worst(1) > scores(result)[:8]).all()
    with pytest.raises(OodbenchError, match="The surrogate of mifgsm could not be fitted"):
        quick_run(Brightness, attack="mifgsm", set=settings)


def test_standard_does_without_a_surrogate_on_unlabelled_images():
    # Both test files have one name, as those from the Hugging Face hub do.
    for seed, file in enumerate(("in/train", "in/test", "near/test", "far/test")):
        write_parquet(Path(f"{file}.parquet"), pictures(30, seed=seed))
    result = quick_run(
        Brightness, id="in", ood=["near/test.parquet", "far/test.parquet"], attack="standard", audit=True
    )
    assert result.attacks["standard"]["surrogate"] is None
    assert {"zero-gradient", "no-surrogate"} <= set(result.rows[-1]["flags"])
    assert result.id.worst(1) - scores(result)[:8] == pytest.approx(8 / 255, rel=0.05)
    assert [ood.name for ood in result.ood] == ["test.parquet", "test.parquet-3"]
