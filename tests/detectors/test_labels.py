"""Training sets whose labels are missing, or whose classes are small."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from oodbench import OodbenchError
from oodbench._util.randomness import seeded
from oodbench.data import ImageSet
from oodbench.models import Backbone
from oodbench.models.load.heads import NoHead
from oodbench_detectors.ash import ASH
from oodbench_detectors.dice import DICE
from oodbench_detectors.knn import KNN
from oodbench_detectors.mahalanobis import Mahalanobis
from oodbench_detectors.mahalanobis_plus import MahalanobisPlus
from oodbench_detectors.neco import NECO
from oodbench_detectors.nnguide import NNGuide
from oodbench_detectors.openmax import OpenMax
from oodbench_detectors.rmd import RMD
from oodbench_detectors.she import SHE
from oodbench_detectors.temperature import Temperature
from oodbench_detectors.vim import ViM
from runs import quick_run
from support import images
from tiny_tasks import fitted_on, tiny_task

X = images(8)


def unlabelled(task, where=slice(None), label=-1):
    task.train.labels[where] = task.validation.labels[where] = label
    return task


@pytest.mark.parametrize("kind", [Mahalanobis, MahalanobisPlus, OpenMax, RMD, SHE])
@pytest.mark.parametrize(
    ("where", "label", "count"), [(slice(None), -1, 60), (slice(None), 0, 60), (slice(25), -1, 25)]
)
def test_predictions_stand_in_for_missing_labels_and_are_counted(kind, where, label, count):
    whole, guessed = fitted_on(tiny_task(), kind()), fitted_on(unlabelled(tiny_task(), where, label), kind())
    assert torch.equal(guessed(X), whole(X))
    assert (whole.diagnostics(), guessed.diagnostics()) == ({}, {"predicted_labels": count})


def test_a_label_that_is_there_is_not_replaced():
    task = unlabelled(tiny_task(mislabelled=10), slice(30, None))
    assert torch.equal(fitted_on(task, Mahalanobis()).training_labels(task), tiny_task(mislabelled=10).train.labels)


def test_the_result_says_that_labels_were_predicted():
    backbone, pixels = tiny_task().backbone, (255 * images(90)).byte().numpy()[:, 0]
    np.savez("bare.npz", x_train=pixels[:70], x_test=pixels[70:80])
    np.save("other.npy", pixels[80:] // 2)
    result = quick_run("rmd", backbone=backbone, id="bare.npz", ood="other.npy", attack=[])
    assert f"predicted_labels: {result.train['images']}" in str(result)


@pytest.mark.parametrize("name", ["aros", "aros-released"])
def test_aros_refuses_a_model_of_your_own_without_labels(name):
    pixels = (255 * images(90)).byte().numpy()[:, 0]
    np.savez("bare.npz", x_train=pixels[:70], x_test=pixels[70:80])
    np.save("other.npy", pixels[80:] // 2)
    with pytest.raises(OodbenchError, match="needs labelled images"):
        quick_run(name, backbone=tiny_task().backbone, id="bare.npz", ood="other.npy", attack=[])


def test_rmd_refuses_when_even_the_predictions_are_one_class():
    task = unlabelled(tiny_task())
    task.backbone.head.bias[0] += 100
    with pytest.raises(OodbenchError, match="rmd needs labels"):
        fitted_on(task, RMD())


def test_an_encoder_without_labels_has_one_class_and_no_score_of_logits():
    task = unlabelled(tiny_task())
    task.backbone.head = NoHead(40)
    for kind in (KNN, Mahalanobis, MahalanobisPlus):
        detector = fitted_on(task, kind())
        assert len(detector(X).unique()) == len(X) and "one class" in str(detector.diagnostics())
    for kind in (ASH, DICE, RMD, SHE):
        with pytest.raises(OodbenchError, match="labels"):
            fitted_on(task, kind())


def test_temperature_is_never_fitted_on_predictions():
    with pytest.raises(OodbenchError, match="temperature needs labels"):
        fitted_on(unlabelled(tiny_task()), Temperature())
    task = tiny_task(mislabelled=4)
    task.validation = task.validation.subset(slice(20))
    partly = fitted_on(unlabelled(tiny_task(mislabelled=4), slice(20, None)), Temperature())
    assert partly.temperature == pytest.approx(fitted_on(task, Temperature()).temperature, rel=1e-4)
    assert partly.diagnostics()["unlabelled held-out images left out"] == 4


def task_of_features(features, labels):
    """Its images are their own features, and its backbone is an encoder."""
    backbone = Backbone(nn.Flatten(), NoHead(features.shape[1]), channels=1)
    train = ImageSet(name="points", _pixels=features[:, None, None], labels=labels, hashes=torch.arange(len(labels)))
    return SimpleNamespace(backbone=backbone, train=train, features=lambda _: features, device="cpu", rehearsal=False)


@pytest.mark.parametrize(
    ("sizes", "given", "used"),
    [
        ([4800] * 10, None, 50),
        ([4800] * 10 + [3], None, 50),
        ([40] * 300, None, 20),
        ([1000], None, 5),
        ([36, 36, 36], None, 1),
        ([1, 1], None, 1),
        ([36, 36, 36], 50, 50),
    ],
)
def test_knns_default_k_suits_the_set_and_its_classes_and_a_given_one_is_kept(sizes, given, used):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    assert fitted_on(task_of_features(torch.ones(len(labels), 2), labels), KNN(k=given)).k == used


@pytest.mark.parametrize("kind", [KNN, Mahalanobis, MahalanobisPlus])
@pytest.mark.parametrize("count", [20, 120])
def test_few_unlabelled_images_of_several_kinds_are_enough(kind, count):
    with seeded(0):
        centres = torch.randn(4, 128)
        points = centres[torch.arange(count + 40) % 4] + 0.1 * torch.randn(count + 40, 128)
        # Between the kinds, and off the subspace that the training images span.
        strangers = centres.mean(dim=0) + 0.5 * torch.randn(40, 128)
    detector = fitted_on(task_of_features(points[:count], torch.full((count,), -1)), kind())
    assert detector(points[count:, None, None]).max() < detector(strangers[:, None, None]).min()


def test_the_defaults_of_other_scores_suit_a_small_set():
    task = tiny_task()
    openmax = fitted_on(tiny_task(classes=2), OpenMax())
    assert (openmax.tail, openmax.ranks, fitted_on(task, NNGuide()).k) == (2, 2, 1)
    assert fitted_on(task, ViM()).residual_axes.shape == (40, 40 - 60 // 8)
    assert fitted_on(tiny_task(classes=12), NECO()).axes.shape == (40, 60 // 8)


@pytest.mark.parametrize(("settings", "message"), [({"tail": 40}, "has only"), ({"ranks": 4}, "only 3 classes")])
def test_openmax_refuses_a_setting_that_it_cannot_obey(settings, message):
    with pytest.raises(OodbenchError, match=message):
        fitted_on(tiny_task(), OpenMax(**settings))


@pytest.mark.parametrize("kind", [NNGuide, ViM])
def test_negative_logits_stop_a_score_that_they_would_reverse(kind):
    task = tiny_task()
    task.backbone.head.bias -= 10
    with pytest.raises(OodbenchError, match="reverse"):
        fitted_on(task, kind())
