"""Known answers for the losses of the detectors that train."""

import copy
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from scipy.stats import ks_2samp
from torch import nn
from torch.nn.functional import binary_cross_entropy, cross_entropy

import oodbench
from oodbench import Task, Threat
from oodbench._util.randomness import seeded
from oodbench.api.task import Outliers
from oodbench.training import Trainer
from oodbench_detectors.acet import ACET
from oodbench_detectors.aloe import ALOE
from oodbench_detectors.atd import ATD
from oodbench_detectors.atom import ATOM, informative
from oodbench_detectors.csi.contrast import LARS, nt_xent
from oodbench_detectors.dhm.flow import ResidualFlow, SpectralCap
from oodbench_detectors.halo import HALO
from oodbench_detectors.oe import OE
from oodbench_detectors.outlier_at import OutlierAT
from oodbench_detectors.rodeo.detector import RODEO
from oodbench_detectors.shared.losses import divergence, to_uniform
from oodbench_detectors.vos import VOS, least_likely
from runs import quick_run


@pytest.fixture
def task_at(digits_task, digits_test, monkeypatch):
    digits_task.store.load()
    monkeypatch.setattr("oodbench.training.precision.has_bfloat16", lambda device: False)
    others = Outliers(*[replace(digits_test[1], name="made")] * 2)
    return lambda eps: Task(digits_task.store, threat=Threat(eps=eps), outliers=lambda: others)


def first_loss(detector, task):
    with seeded(0):
        detector.build(task)
        detector.prepare(trainer := Trainer(task, detector.backbone, steps=1, batch_size=detector.batch_size))
        return detector.loss(trainer).item()


def test_the_loss_to_the_uniform_label_is_least_where_logits_tie():
    logits = torch.tensor([[2.0, 2.0, 2.0], [0.0, 1.0, 2.0]], requires_grad=True)
    losses = to_uniform(logits)
    assert losses[0].item() == pytest.approx(math.log(3)) and losses[1] > math.log(3)
    assert torch.autograd.grad(losses[0], logits)[0].abs().max() < 1e-7


def test_the_divergence_matches_torch():
    a, b = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
    laws = (torch.distributions.Categorical(logits=each) for each in (a, b))
    torch.testing.assert_close(divergence(a, b), torch.distributions.kl_divergence(*laws))


@pytest.mark.parametrize(
    ("detector", "plain"),
    [
        (ALOE(), OE()),
        (ACET(), OE(weight=1)),
        (HALO(helper_weight=0, batch_size=64, outlier_batch_size=64), OE(weight=2)),
    ],
    ids=["aloe", "acet", "halo"],
)
def test_with_no_budget_the_loss_is_that_of_outlier_exposure(detector, plain, task_at):
    expected = first_loss(plain, task_at(0))
    assert first_loss(detector, task_at(0)) == pytest.approx(expected, rel=1e-4)
    assert first_loss(detector, task_at(0.1)) > 1.02 * expected


@pytest.mark.parametrize("detector", [OutlierAT(), RODEO(ready_made=True)], ids=["outlier-at", "rodeo"])
def test_outliers_get_the_last_class_and_every_image_is_attacked(detector, task_at, monkeypatch):
    seen, real = {}, Trainer.attack

    def attacked(trainer, x, loss, labels, steps):
        seen.update(x=x, labels=labels, found=real(trainer, x, loss, labels, steps=steps))
        return seen["found"]

    monkeypatch.setattr(Trainer, "attack", attacked)
    first_loss(detector, task_at(0.1))
    assert (seen["labels"] == 6).tolist() == [False] * 64 + [True] * 64
    assert Threat().distance(seen["found"], seen["x"]).tolist() == pytest.approx([0.1] * 128, abs=1e-6)


def test_the_pairwise_loss_is_the_mean_over_every_pair_of_an_id_image_and_an_outlier(task_at, monkeypatch):
    odds = torch.tensor([0.0] * 64 + [1.0] * 16 + [-2.0] * 48)
    monkeypatch.setattr(OutlierAT, "log_odds", lambda self, features: odds[: len(features)])
    without, doubled = (first_loss(OutlierAT(pair_weight=weight), task_at(0)) for weight in (0, 2))
    expected = math.log(1 + math.exp(-1)) / 4 + 3 * math.log(1 + math.exp(2)) / 4
    assert doubled - without == pytest.approx(2 * expected, rel=1e-4)


@pytest.mark.parametrize(("rate", "ranks"), [(0, [{1, 2, 4}]), (0.01, [{1, 2}, {4}])])
def test_each_weight_has_one_optimiser_and_muon_takes_the_filters(rate, ranks, task_at):
    (detector := OutlierAT(muon_rate=rate)).build(task := task_at(0))
    weights = [each.param_groups[0]["params"] for each in detector.optimisers(detector, Trainer(task, steps=1))]
    assert [{weight.ndim for weight in own} for own in weights] == ranks
    assert sum(map(len, weights)) == len(list(detector.parameters()))


@pytest.mark.parametrize("varies", [True, False])
def test_outliers_are_varied_unless_that_is_turned_off(varies, task_at):
    trainer = Trainer(task_at(0), steps=1)
    with seeded(0):
        plain = trainer.outliers()
    with seeded(0):
        assert torch.equal(OutlierAT(vary_outliers=varies).outlier_batch(trainer), plain) != varies


@pytest.mark.parametrize(
    ("count", "given", "used"),
    [(3938, {}, (2, 0, 0, True)), (85_500, {}, (0, 2, 0.015, False)), (85_500, {"muon_rate": 0}, (0, 2, 0, False))],
)
def test_outlier_ats_defaults_follow_the_number_of_outliers(count, given, used):
    (ours := OutlierAT(**given)).prepare(SimpleNamespace(task=SimpleNamespace(outliers=Outliers(range(count), ()))))
    assert (ours.odds_weight, ours.pair_weight, ours.muon_rate, ours.vary_outliers) == used


def test_outlier_at_beats_msp_under_attack():
    options = {"ood": "digits-ood", "attack": "pgd5", "eps": 0.1, "samples": 128}
    ours, msp = quick_run("outlier-at", set={"steps": 60}, **options), quick_run("msp", **options)
    assert ours.rows[-1]["auroc"] > msp.rows[-1]["auroc"]


def test_mining_skips_the_hardest_outliers():
    scores = torch.randperm(16)
    assert scores[informative(scores, 0.125, 4)].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("learns", [True, False])
def test_atd_leaves_the_backbone_alone_and_trains_its_generator_only_if_asked(learns, task_at):
    task, detector = task_at(0.03), ATD(steps=2, generator_learns=learns)
    detector.build(task)
    before = detector.generator[0].weight.clone()
    detector.fit(task)
    torch.testing.assert_close(detector.backbone.state_dict(), task.store.entry.tensors, rtol=0, atol=0)
    assert torch.equal(detector.generator[0].weight, before) != learns


@pytest.fixture
def passes(monkeypatch):
    """What each call of the trainer's `batch`, `attack` and `features` was given, and what it gave."""
    seen = {}

    def record(name, real):
        def method(trainer, *given, **options):
            seen[name] = given, real(trainer, *given, **options)
            return seen[name][1]

        monkeypatch.setattr(Trainer, name, method)

    for name in ("batch", "attack", "features"):
        record(name, getattr(Trainer, name))
    return seen


def test_atoms_loss_is_the_cross_entropy_over_one_more_class_with_half_of_the_outliers_attacked(task_at, passes):
    detector = ATOM(batch_size=8, outlier_batch_size=6)
    loss = first_loss(detector, task_at(0.1))
    (x, labels), ((chosen, *_), attacked) = passes["batch"][1], passes["attack"]
    given, (of_id, of_outliers) = passes["features"]
    assert torch.equal(given[0], x) and torch.equal(given[1][3:], attacked) and len(given[1]) == 6
    assert (detector(attacked) < detector(chosen)).all()
    expected = cross_entropy(detector.all_logits(of_id), labels)
    expected += cross_entropy(detector.all_logits(of_outliers), torch.full((6,), 6))
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_atds_two_networks_each_get_the_gradient_of_their_own_loss(task_at, passes):
    task, detector = task_at(0.1), ATD(outlier_share=0.3)
    with seeded(0):
        detector.build(task)
        judge, maker, fakes = detector.discriminator, detector.generator, []
        maker.register_forward_hook(lambda layer, noise, made: fakes.append(made))
        before = copy.deepcopy(detector).eval()
        loss = detector._loss(Trainer(task, detector.backbone, steps=1, batch_size=8))
    (clean, *_), attacked = passes["attack"]
    gains = before(attacked) - before(clean)
    assert gains[:8].mean() > 0 > gains[8:].mean()
    # The authors' form: the probability of "ID" under the binary cross-entropy.
    believed = judge(torch.cat([detector.backbone.features(attacked), fakes[0]]))[:, 0].sigmoid().split(8)
    terms = [
        binary_cross_entropy(p, torch.full((8,), label)) for p, label in zip(believed, (1.0, 0.0, 0.0), strict=True)
    ]
    judges, makers = terms[0] + 0.3 * terms[1] + 0.7 * terms[2], binary_cross_entropy(believed[2], torch.ones(8))
    assert loss.item() == pytest.approx((judges + makers).item(), rel=1e-4)
    for own, network in ((judges, judge), (makers, maker)):
        found, expected = (torch.autograd.grad(each, network[-1].weight, retain_graph=True) for each in (loss, own))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


def test_vos_draws_as_the_least_likely_of_many():
    root = torch.tensor([[2.0, 0, 0], [1, 1, 0], [0, 3, 0.5]]).double()
    with seeded(0):
        points = least_likely(torch.ones(500, 3).double(), root @ root.T, draws=50)
        expected = torch.randn(500, 50, 3).norm(dim=2).amax(dim=1)
    assert ks_2samp(((points - 1) @ root.inverse().T).norm(dim=1), expected).pvalue > 0.01


def test_before_synthesis_starts_vos_is_plain_cross_entropy(task_at):
    plain = first_loss(VOS(weight=0, start=0), task_at(0))
    assert first_loss(VOS(), task_at(0)) == plain < first_loss(VOS(start=0), task_at(0))


def test_the_flows_log_determinant_is_that_of_its_jacobian():
    with seeded(0):
        flow, v = ResidualFlow(5, 3, blocks=3).double(), torch.randn(1, 5).double()
    jacobian = torch.autograd.functional.jacobian(lambda point: flow(point)[0], v).view(5, 5)
    torch.testing.assert_close(flow(v)[1][0], jacobian.slogdet().logabsdet)
    assert torch.autograd.gradcheck(flow.log_density, v.requires_grad_())


def test_the_spectral_cap_shrinks_only_what_is_above_it():
    large, small = nn.Conv2d(2, 3, 3), nn.Linear(4, 4)
    large.weight.data *= 100
    before = small.weight.clone()
    SpectralCap([large, small], 3.0)()
    assert torch.linalg.matrix_norm(large.weight.flatten(1), 2).item() == pytest.approx(3, rel=1e-4)
    assert torch.equal(small.weight, before)


def test_without_views_csis_mean_training_score_is_minus_two(digits_task):
    fitted = oodbench.fit(detector="csi", set={"views": 0, "steps": 30})
    assert fitted.score(digits_task.train.images()).mean().item() == pytest.approx(-2, abs=1e-4)
    assert not fitted.facts["detector"]["random"] and fitted.facts["backbone"] is None


def test_the_contrastive_loss_of_orthogonal_pairs():
    assert nt_xent(torch.eye(3).repeat(2, 1)).item() == pytest.approx(math.log(1 + 4 * math.exp(-2)))


def test_lars_moves_a_layer_by_a_fixed_share_of_its_length():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([700.0, 0.0])
    LARS([weight], 2.0).step()
    assert weight.tolist() == pytest.approx([3 - 2 * 0.001 * 5, 4])
