from pathlib import Path

import pytest
import torch

import oodbench
from oodbench import OodbenchError
from oodbench._util import registry
from oodbench.commands.check import findings
from oodbench_detectors.aros.detector import Aros
from oodbench_detectors.msp import MSP
from runs import command, write

#: The authors' code solves a whole batch with one adaptive step size, and differentiates by the adjoint.
#: At its paper's settings `ash` ranks digits the wrong way round, as pytorch-ood's does.
KNOWN_FAILURES = {"aros-released": {"batch-independence"}, "ash": {"sign"}}
#: Its paper's task. Whether OOD digits raise or lower its entropy is not part of the method.
PROTOCOLS = {"strip": "backdoor"}
#: By its paper's recipe `aros` is near guessing on digits, so its sign would be a matter of luck.
SETTINGS = {"aros": Aros.earlier_defaults}


def failures(detector, **options):
    return {name for name, problem in findings(detector, **options) if problem}


@pytest.mark.parametrize("detector", registry.DETECTORS.names())
def test_every_built_in_detector_keeps_the_contract(detector, brief_settings):
    settings = SETTINGS.get(detector) or brief_settings(detector)
    options = {"set": settings, "protocol": PROTOCOLS.get(detector, "standard")}
    assert failures(detector, **options) == KNOWN_FAILURES.get(detector, set())


class Flipped(MSP):
    def score(self, x):
        return -super().score(x)


class Centred(MSP):
    def score(self, x):
        return super().score(x) - x.mean().detach()


class Detached(MSP):
    def score(self, x):
        return super().score(x.detach())


class Misleading(MSP):
    def score(self, x):
        return super().score(x.detach() + 0.1 * (x - x.detach()))


class Forgetful(MSP):
    def fit(self, task):
        super().fit(task)
        self.offset = complex(task.train.images().mean())

    def score(self, x):
        return super().score(x) + self.offset.real


class Dark(MSP):
    def score(self, x):
        return super().score(x) + 0 * x.sum(dim=(1, 2, 3)).log()


class Noisy(MSP):
    def score(self, x):
        return super().score(x + 0.01 * torch.randn_like(x))


@pytest.mark.parametrize(
    ("detector", "failed"),
    [
        (Flipped, {"sign"}),
        (Centred, {"batch-independence"}),
        (Detached, {"gradients"}),
        (Misleading, {"gradients"}),
        (Forgetful, {"saving-and-loading"}),
        (Dark, {"shape"}),
        (Noisy, set()),
    ],
)
def test_each_fault_fails_its_own_check(detector, failed):
    assert failures(detector) == failed


def test_checks_run_one_at_a_time_from_pytest():
    oodbench.check(Flipped, "shape")
    with pytest.raises(OodbenchError, match="sign: ID images score higher"):
        oodbench.check(Flipped)


def test_a_new_detector_is_one_short_file_that_passes_and_runs():
    assert "oodbench run --detector my-idea.py:MyIdea" in command("new", "my-idea").stdout
    assert len(Path("my-idea.py").read_text().splitlines()) <= 15
    checked = command("check", "my-idea.py:MyIdea")
    assert checked.exit_code == 0 and checked.stdout.split() == [
        word for name in oodbench.CHECKS for word in (name, "ok")
    ]
    assert "worst" in command("run", "--detector", "my-idea.py:MyIdea", "--samples", 8).stdout


def test_the_command_fails_with_the_check():
    command("new", "flipped")
    write("flipped.py", Path("flipped.py").read_text().replace("return -", "return "))
    done = command("check", "flipped.py:Flipped")
    assert done.exit_code == 1 and "fails: sign" in done.stderr


@pytest.mark.parametrize(
    ("name", "message"), [("mine", "would be overwritten"), ("2nd", "a letter"), ("random", "already uses")]
)
def test_new_refuses_a_bad_name_and_overwrites_nothing(name, message):
    write("mine.py", "precious")
    assert message in command("new", name).stderr
    assert [path.read_text() for path in Path().iterdir()] == ["precious"]
