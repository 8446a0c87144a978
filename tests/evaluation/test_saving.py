import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.ensemble import IsolationForest
from sklearn.mixture import GaussianMixture
from sklearn.neighbors import LocalOutlierFactor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.svm import OneClassSVM
from torch import nn

import oodbench
import shared_networks as networks
from data_files import pictures
from oodbench import OodbenchError
from runs import MINE, quick_run, write
from support import images

X = images(4)
FILE = "fitted.safetensors"


def test_weights_in_half_precision_take_half_the_room_and_lose_nothing():
    for half in (False, True):
        (fitted := oodbench.fit(detector="outlier-at", set={"steps": 2, "half_precision": half})).save(f"{half}")
        assert torch.equal(oodbench.load(f"{half}").score(X), fitted.score(X))
    assert Path("True").stat().st_size < 0.55 * Path("False").stat().st_size


def test_a_fit_scores_as_a_run_does(digits_test):
    fitted = oodbench.fit(detector="mahalanobis")
    expected = quick_run("mahalanobis").id.scores["clean"].scores
    assert fitted.score(digits_test[0].images(slice(8))).tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"detector": "aros", "set": {"steps": 20, "embedding": "pca", "components": 8}},
        {
            "detector": "mahalanobis",
            "checkpoint": "model.pt",
            "set": {"backbone.activation": "relu", "backbone.check": False},
        },
        {
            "detector": "msp",
            "backbone": "timm:test_resnet",
            "set": ["backbone.pretrained=no", "backbone.epochs=3", "backbone.side=32", "backbone.batch_size=32"],
        },
    ],
    ids=["built-in", "checkpoint", "timm"],
)
def test_the_file_alone_gives_the_same_scores(options):
    torch.save(networks.made(networks.deepmind_wide, torch.rand(1, 3, 8, 8), classes=6)[0], "model.pt")
    fitted = oodbench.fit(**options, cache_dir="cache")
    fitted.save(FILE)
    shutil.rmtree("cache")
    Path("model.pt").unlink()
    loaded = oodbench.load(FILE)
    assert torch.equal(loaded.score(X), fitted.score(X)) and loaded.threshold(0.9) == fitted.threshold(0.9)


def test_own_code_must_be_named_and_unchanged():
    fitted = oodbench.fit(detector=f"{write('mine.py', MINE)}:Mine", set={"power": 3})
    fitted.save(FILE)
    with pytest.raises(OodbenchError, match="Name that with --detector"):
        oodbench.load(FILE)
    assert torch.equal(oodbench.load(FILE, detector="mine.py:Mine").score(X), fitted.score(X))
    write("mine.py", MINE.replace(".sum(1)", ".mean(1)"))
    with pytest.raises(OodbenchError, match="Has its code changed"):
        oodbench.load(FILE, detector="mine.py:Mine")


def test_an_own_network_is_named_again_and_needs_no_weights():
    def network():
        return nn.Sequential(nn.Flatten(), nn.Linear(64, 9), nn.ReLU(), nn.Linear(9, 6))

    fitted = oodbench.fit(detector="msp", backbone=network())
    fitted.save(FILE)
    with pytest.raises(OodbenchError, match="Name that with --backbone"):
        oodbench.load(FILE)
    assert torch.equal(oodbench.load(FILE, backbone=network()).score(X), fitted.score(X))


def test_other_files_are_neither_opened_nor_overwritten():
    write(FILE, "precious")
    with pytest.raises(OodbenchError, match="is not a detector saved"):
        oodbench.load(FILE)
    with pytest.raises(OodbenchError, match="would be overwritten"):
        oodbench.fit(detector="msp").save(FILE)
    assert Path(FILE).read_text() == "precious"


@pytest.mark.parametrize(("x", "message"), [(torch.rand(2, 3, 8, 8), r"shape \(1, 8, 8\)"), (2 * X, r"in \[0, 1\]")])
def test_images_of_another_shape_or_range_are_refused(x, message):
    with pytest.raises(OodbenchError, match=message):
        oodbench.fit(detector="msp").score(x)


@pytest.mark.parametrize("name", ["x.onnx", "x.PT"])
def test_the_name_of_another_format_is_refused(name):
    with pytest.raises(OodbenchError, match="oodbench export"):
        oodbench.fit(detector="msp").save(name)


class Scikit(oodbench.Detector):
    MODELS = (
        lambda: IsolationForest(n_estimators=5),
        lambda: make_pipeline(PCA(4), LocalOutlierFactor(novelty=True)),
        lambda: make_pipeline(PCA(4), GaussianMixture(2)),
        OneClassSVM,
        lambda: make_pipeline(FunctionTransformer(abs), OneClassSVM()),
    )

    def __init__(self, *, number: int):
        super().__init__()
        self.number = number

    def fit(self, task):
        self.mean = (x := task.train.images().flatten(1).numpy()).mean(0)
        self.models = [self.MODELS[self.number]().fit(x - self.mean)]

    def score(self, x):
        return -torch.from_numpy(self.models[0].score_samples(x.flatten(1).numpy() - self.mean))


@pytest.mark.parametrize("number", range(4))
def test_a_scikit_learn_model_is_saved(number):
    (fitted := oodbench.fit(detector=Scikit, set={"number": number})).save(FILE)
    assert torch.equal(oodbench.load(FILE, detector=Scikit).score(X), fitted.score(X))


def test_a_scikit_learn_model_that_names_other_code_is_not():
    with pytest.raises(OodbenchError, match=r"builtins\.abs, which could run code"):
        oodbench.fit(detector=Scikit, set={"number": 4}).save(FILE)
    assert not Path(FILE).exists()


def test_a_saved_detector_is_not_tested_on_images_that_it_was_fitted_on():
    np.save("id.npy", np.stack(pictures(100))), np.save("ood.npy", np.stack(pictures(10, seed=1)))
    oodbench.fit(detector=(mine := f"{write('mine.py', MINE)}:Mine"), id="id.npy").save(FILE)
    result = quick_run(mine, load=FILE, id="id.npy", ood="ood.npy", test_share=0.6, samples="all")
    # The fit's own 20 test images and 8 held-out ones are left.
    assert len(result.id.images) == 28 and result.id.left_out == {"training": 32}


def test_a_detector_may_hold_an_exported_module():
    layers, shapes = nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), ({0: torch.export.Dim("batch", max=4096)},)
    torch.export.save(torch.export.export(layers, (X,), dynamic_shapes=shapes), "model.pt2")

    class Opens(oodbench.Detector):
        def fit(self, task):
            self.layers = nn.Sequential(torch.export.load("model.pt2").module())

        def score(self, x):
            return self.layers(x).amax(1)

    result = quick_run(Opens, tune=True)
    assert (result.id.worst(1) > result.id.scores["clean"].scores).all()


class Forgetful(oodbench.Detector):
    """A tuple of tensors is not saved."""

    def __init__(self):
        super().__init__()
        self.limits = (0.0, 1.0)

    def fit(self, task):
        self.limits = task.train.images().amin(0), task.train.images().mean(0)

    def score(self, x):
        return (x + 0.01 * torch.randn_like(x) - self.limits[1]).flatten(1).sum(1)


def test_a_random_detector_is_not_saved_without_a_part_of_its_fit():
    with pytest.raises(OodbenchError, match=r"cannot be saved.*other scores"):
        oodbench.fit(detector=Forgetful).save(FILE)
    assert not Path(FILE).exists()


@pytest.mark.parametrize("network", [networks.wide, networks.deepmind_wide])
def test_a_checkpoints_stated_shortcut_is_obeyed_and_saved(network):
    torch.save(networks.made(network, images(3, (3, 16, 16)), classes=6)[0], "model.pt")
    usual, stated = (
        oodbench.fit(detector="msp", checkpoint="model.pt", set={"backbone.check": False, "backbone.shortcut": each})
        for each in ("auto", "raw")
    )
    stated.save(FILE)
    assert torch.equal(oodbench.load(FILE).score(X), stated.score(X)) and not torch.equal(
        usual.score(X), stated.score(X)
    )
