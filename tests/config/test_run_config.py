import inspect
import shlex
from pathlib import Path

import numpy as np
import pytest

import oodbench
from data_files import pictures, write_images
from oodbench import OodbenchError, Result, RunConfig, cli
from oodbench.config.stored import command_line, shareable, stored_config
from oodbench.evaluation.replay import fit_config
from oodbench.fitting.setup import RunSetup
from oodbench_benchmarks.protocols import OpenSet
from oodbench_detectors.msp import MSP
from runs import MINE, command, quick_run, scores, write

#: Results that were published in format 1, one to a line, with each test set cut to two images.
FORMAT_1 = Path(__file__).with_name("format-1.jsonl")


def test_the_function_and_the_command_take_the_same_options():
    of_command = {option.name for option in cli.main.commands["run"].params} - {"as_json"}
    assert of_command == set(inspect.signature(oodbench.run).parameters) == set(RunConfig.model_fields)


def test_text_and_values_give_one_config():
    typed = {"seed": "3", "eps": "1/4", "samples": "8", "ood": "svhn", "set": ["detector.k=2"], "test_share": "1/4"}
    assert RunConfig.of(typed) == RunConfig(seed=3, eps=0.25, samples=8, ood=["svhn"], set={"k": "2"}, test_share=0.25)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (oodbench.run, {"sample": 8}, "Did you mean samples?"),
        (oodbench.run, {"seed": 1.5}, "seed must be a whole number, not 1.5."),
        (oodbench.run, {"audit": "perhaps"}, "audit must be true or false"),
        (oodbench.run, {"checkpoint": 3}, "checkpoint must be text"),
        (oodbench.run, {"detector": ["msp", "aros"]}, "detector must be text"),
        (oodbench.run, {"detector": None}, "Name a detector"),
        (oodbench.fit, {"attack": "pgd2"}, "Unknown option 'attack'"),
    ],
)
def test_a_mistake_is_one_line(function, options, message):
    with pytest.raises(OodbenchError) as caught:
        function(**{"detector": "msp"} | options)
    assert message in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("value", "shared"),
    [
        ("/home/someone/mine.py:Mine", "mine.py:Mine"),
        (Path("/home/someone/photos"), "photos"),
        ("~/private/model.pt", "model.pt"),
        ("../../someone/photos/", "photos"),
        (r"C:\Users\someone\model.pt", "model.pt"),
        ("hf:/home/someone/dino", "hf:dino"),
        ("timm:local-dir:/home/someone/net", "timm:local-dir:net"),
        (np.array(["/home/someone/a.txt"]), ["a.txt"]),
        (np.float32, "<float32>"),
        ('["/home/someone/a.txt", "b.txt"]', '["a.txt", "b.txt"]'),
        *((kept, kept) for kept in ("project/mine.py:Mine", "hf:facebook/dinov2-small", "8/255", 3)),
        (MSP, "msp"),
        (MSP(), "<MSP>"),
    ],
)
def test_private_folders_are_not_stored(value, shared):
    assert shareable(value) == shared


def test_a_result_holds_no_private_path_and_its_command_repeats_it(tmp_path):
    write("mine.py", MINE.replace("power: float = 2.0", "power: float = 2.0, note: str = ''"))
    write_images("my strangers", pictures(9))
    settings = {"power": 3, "note": tmp_path / "mine.py", "attack.reach": 1.5}
    own = {"ood": tmp_path / "my strangers", "data_dir": tmp_path, "cache_dir": tmp_path / "cache"}
    first = quick_run(f"{tmp_path}/mine.py:Mine", set=settings, eps=0.1, seed=2, out=tmp_path / "board", **own)
    assert str(tmp_path) not in next(Path("board/results").iterdir()).read_text()
    assert command(*shlex.split(first.command)[1:]).exit_code == 0
    second = Result.load(next(Path("leaderboard/results").iterdir()))
    assert scores(second, "pgd2").tolist() == scores(first, "pgd2").tolist() and second.command == first.command


def test_values_are_taken_as_programs_hold_them():
    config = RunConfig.of({"seed": np.int64(3), "audit": None, "ood": (name for name in ["svhn"]), "out": Path("x")})
    assert config == RunConfig(seed=3, audit=True, ood="svhn", out="x")


@pytest.mark.parametrize("words", ["run", "run --detector msp --seed one", "train --image-size 1.5"])
def test_a_mistake_of_usage_exits_with_2(words):
    assert command(*words.split()).exit_code == 2


def test_a_protocol_that_was_given_as_an_object_is_replayed():
    config = fit_config(quick_run("msp", protocol=OpenSet(share=0.5), attack="none"), {})
    assert (config.protocol, config.set["protocol.share"]) == ("open-set", 0.5)


def test_a_command_names_only_what_is_not_a_default():
    config = RunConfig(detector="a; b", attack=[], eps="4/255", train_eps=0.1234567, audit=False, set={"k": None})
    wanted = "oodbench run --detector 'a; b' --attack none --set k=none --eps 4/255 --train-eps 0.1234567 --no-audit"
    assert command_line(stored_config(config)) == wanted


def test_a_detector_trains_at_its_own_budget_and_is_attacked_at_the_runs():
    class Budgeted(oodbench.Detector):
        def fit(self, task):
            self.eps = task.threat.eps

        def score(self, x):
            return x.mean(dim=(1, 2, 3))

        def diagnostics(self):
            return {"eps": self.eps}

    for train_eps, trained_at in ((None, 0.1), (0.05, 0.05)):
        result = quick_run(Budgeted, eps=0.1, train_eps=train_eps)
        assert (result.detector["diagnostics"]["eps"], result.threat["eps"]) == (trained_at, 0.1)


def test_the_config_inferred_for_each_result_of_format_1_gives_its_settings():
    files = [write(f"{number}.json", line) for number, line in enumerate(FORMAT_1.read_text().splitlines())]
    assert len(files) > 30
    for result in {each.command: each for each in map(Result.load, files)}.values():
        setup = RunSetup(RunConfig.of(result.config))
        assert result.detector["settings"].items() <= shareable(setup.detector.settings).items()
        assert {each.name: each.settings for each in setup.attacks} == {
            name: attack["settings"] for name, attack in result.attacks.items()
        }
        assert vars(setup.threat(tuple(result.id.shape))) == result.threat
        recipe = {key: value for key, value in vars(setup.backbone.recipe).items() if value is not None}
        assert recipe.items() <= ({"optimiser": "sgd"} | (result.backbone or recipe)).items()


@pytest.mark.parametrize(
    "edit",
    [
        {"backbone": "theirs.py:make"},
        {"backbone": "theirs.pt2"},
        {"set": {"backbone.architecture": "theirs.py:make"}},
        {"protocol": "theirs.py:Protocol"},
        {"checkpoint": "theirs.pt"},
        {"ood": ["theirs"]},
    ],
    ids=str,
)
def test_a_stored_config_cannot_name_a_file_to_open(edit):
    result = Result.load(Path(__file__).parents[1] / "results/format-1.json")
    result.config.update(edit)
    with pytest.raises(OodbenchError, match=r"theirs.* Name it with --"):
        fit_config(result, {})
