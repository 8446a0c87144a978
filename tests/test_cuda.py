"""What can only be seen on a GPU. `scripts/gpu-check` runs these."""

import pytest
import torch

import oodbench
from masked import Plain
from oodbench import Threat
from oodbench._util import registry
from oodbench._util.devices import Batcher
from oodbench._util.randomness import Streams
from oodbench.api.objective import Objective, Target
from oodbench.evaluation.tuning import Tuner, Tuning, tuned_copy
from oodbench.models.networks import build_backbone
from oodbench_attacks.pgd import PGD
from support import Linear, images

pytestmark = pytest.mark.cuda

QUICK = {"samples": 32, "out": None}


def on_gpu(detector, x, batch_size=64):
    return Objective(
        Target(detector=detector, batcher=Batcher(batch_size)), sign=1, random=Streams(range(len(x)), "cuda")
    )


@pytest.mark.parametrize("detector", registry.DETECTORS.names())
def test_every_detector_fits_and_is_attacked_on_the_gpu_by_default(detector, tmp_path, brief_settings):
    result = oodbench.run(detector=detector, set=brief_settings(detector), cache_dir=tmp_path, **QUICK)
    assert result.provenance["device"] in map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    assert result.rows[-1]["auroc"] < result.rows[0]["auroc"]


@pytest.mark.parametrize("attack", [n.replace("N", "5") for n in registry.ATTACKS.names() if ":" not in n])
def test_every_attack_raises_id_scores(attack):
    scores = oodbench.run(detector="msp", attack=attack, **QUICK).id.scores
    assert sum(scores[attack].scores) > sum(scores["clean"].scores)


@pytest.mark.parametrize("threat", [Threat(), Threat(norm="l2", eps=0.5)])
def test_pgd_reaches_the_closed_form(threat):
    x, detector = images(), Linear()
    expected = detector(detector.worst_images(x, threat))
    x, detector = x.cuda(), detector.cuda()
    found = PGD(steps=50).perturb(on_gpu(detector, x), x, threat)
    torch.testing.assert_close(detector(found).cpu(), expected, atol=1e-3, rtol=0)


def test_running_out_of_memory_halves_the_batch():
    class Hungry(Linear):
        def score(self, x):
            torch.empty(len(x) * (torch.cuda.mem_get_info()[1] // 20), dtype=torch.uint8, device=x.device)
            return super().score(x)

    x, detector = images(64).cuda(), Hungry().cuda()
    objective = on_gpu(detector, x)
    torch.testing.assert_close(objective.gradient(x)[1], detector.w.expand_as(x))
    assert objective.target.batcher.size <= 16


def test_the_tuned_and_compiled_copy_agrees_with_the_plain_one():
    detector, x = Plain(), images(128, (3, 32, 32)).cuda()
    detector.backbone = build_backbone("resnet18", (3, 32, 32), 10).cuda().eval()
    tuning, _ = Tuner(detector, x, spread=1.0, differentiable=True).choose([128])
    compiled, _ = tuned_copy(detector, None, Tuning(batch_size=128, folded=True, compiled=True))
    assert tuning.folded
    torch.testing.assert_close(on_gpu(compiled, x, 128).gradient(x)[0], detector(x).detach(), atol=1e-2, rtol=0)
