from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import oodbench
from oodbench import OodbenchError
from oodbench._util.cache import read_entry, write_entry
from oodbench.commands.train import train
from runs import command, quick_run, scores
from support import images

FILE = "digits.safetensors"


@pytest.fixture
def described():
    return train(save=FILE)


def test_a_saved_backbone_counts_as_trained_here(described, monkeypatch):
    here = quick_run("msp")
    monkeypatch.setattr("oodbench.training.store.train_backbone", None)
    loaded = quick_run("msp", checkpoint=FILE, cache_dir="empty", seed=1, preset="medium")
    same = described.keys() - {"weights"}
    assert {key: loaded.backbone[key] for key in same - {"accuracy"}}.items() <= described.items()
    assert loaded.backbone["accuracy"].items() >= described["accuracy"].items() and "model" not in loaded.backbone
    assert f"small-cnn from {FILE}, fast training, {described['epochs']} epochs" in str(loaded)
    np.testing.assert_allclose(scores(loaded), scores(here), atol=0.05)
    assert {weight.dtype for weight in load_file(FILE).values()} == {torch.float16, torch.int64}


def test_a_budget_of_zero_is_saved_and_stated_as_zero():
    train(save=FILE, training="standard", set={"backbone.eps": 0, "backbone.epochs": 4})
    assert "under PGD-10 at Linf 0," in str(quick_run("msp", checkpoint=FILE, attack="none"))


def test_a_detector_fine_tunes_it_and_is_saved_without_it(described):
    fitted = oodbench.fit(detector="oe", checkpoint=FILE, set={"steps": 2})
    fitted.save("detector.safetensors")
    Path(FILE).unlink()
    x = torch.rand(2, 1, 8, 8)
    torch.testing.assert_close(oodbench.load("detector.safetensors").score(x), fitted.score(x))


def test_on_other_images_or_with_other_training_it_is_a_users_model(described):
    np.save("inside.npy", (images(30, (8, 8)) * 255).byte().numpy())
    fitted = oodbench.fit(detector="msp", checkpoint=FILE, id="inside.npy")
    assert fitted.facts["backbone"]["training"] == "none" and "of digits" in fitted.facts["backbone"]["notes"][0]
    fitted.save("detector.safetensors")
    tuned = train(checkpoint=FILE, training="standard", set={"backbone.epochs": 1, "backbone.batch_size": 256})
    assert (tuned["model"]["checkpoint"], tuned["epochs"]) == (FILE, 1) and tuned["accuracy"]["clean"] > 0.9
    assert "not trained again" in train(checkpoint=FILE, training="fast")["notes"][0]


def test_only_a_saved_backbone_is_overwritten(described):
    assert command("train", "--save", FILE).exit_code == 0
    save_file({"mine": torch.ones(1)}, "mine.safetensors")
    Path("text.safetensors").write_text("mine")
    for name in ("mine.safetensors", "text.safetensors"):
        before = Path(name).read_bytes()
        with pytest.raises(OodbenchError, match="would be overwritten"):
            train(save=name)
        assert Path(name).read_bytes() == before
    with pytest.raises(OodbenchError, match="built-in architecture"):
        train(save="own.safetensors", backbone=torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 6)))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("recipe", {"architecture": "resnet18"}, "Reading the backbone"),
        ("recipe", {"epochs": None}, "damaged"),
        ("training", {"accuracy": {"clean": 7}}, "damaged"),
    ],
)
def test_a_damaged_record_is_refused(described, part, change, message):
    entry = read_entry(Path(FILE))
    entry.facts[part] |= change
    write_entry(Path("damaged.safetensors"), entry)
    with pytest.raises(OodbenchError, match=message):
        train(checkpoint="damaged.safetensors")
