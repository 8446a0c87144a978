import json
import os
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

import oodbench
from data_files import pictures, write_images
from made_results import replace
from oodbench.commands.train import train
from oodbench.config.suites import Cell
from oodbench.evaluation.estimate import Estimator
from oodbench.evaluation.matching import meeting
from oodbench.fitting.setup import RunSetup
from oodbench_attacks.pgd import PGD
from oodbench_attacks.standard import Standard
from oodbench_benchmarks.protocols import Standard as StandardProtocol
from oodbench_detectors.msp import MSP
from runs import BRIEF_TRAINING, MINE, command, entries, quick_run, write
from support import Linear

QUICK = 'attack = "pgd2"\nsamples = 16\naudit = false\ntune = false\n'
LOGGING = """
import os, signal, sys
from pathlib import Path
import torch, oodbench

class Logging(oodbench.Detector):
    def __init__(self, *, number: int = 0):
        super().__init__()
        self.number, self.weights = number, torch.randn(64)

    def fit(self, task):
        if not task.rehearsal:
            if Path(f"die-{self.number}").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            if Path(f"exit-{self.number}").exists():
                sys.exit(3)
            with open("log", "a") as log:
                print(self.number, file=log)

    def score(self, x):
        return x.flatten(1) @ self.weights
"""


def suite(text):
    write("logging_.py", LOGGING), write("mine.py", MINE)
    return write("suite.toml", QUICK + text)


def states(sweep):
    return [each.state for each in sweep.outcomes]


def test_a_killed_sweep_resumes_without_repeating_a_built_in_cell_even_with_its_cache_gone():
    built_in = 'detector = "gen"\nset.gamma = [0.1, 0.2]\nset.backbone = { epochs = 4, batch_size = 64 }'
    file = suite(f'[[grid]]\n{built_in}\n[[grid]]\ndetector = "logging_.py:Logging"\nset.number = [3, 4]')
    fuse = write("die-3", "")
    killed = subprocess.run([sys.executable, "-m", "oodbench", "sweep", file, "--cache-dir", "lost"])
    assert killed.returncode == -signal.SIGKILL
    fuse.unlink()
    resumed = oodbench.sweep(file, cache_dir="new")
    assert states(resumed) == ["finished earlier"] * 2 + ["finished"] * 2 and not entries("new", "backbones")
    assert resumed.rows == oodbench.sweep(file, out="unbroken").rows
    assert command("leaderboard", "--check").exit_code == 0


@pytest.mark.parametrize("plugin", [MSP, PGD, StandardProtocol])
def test_a_new_version_of_a_built_in_plugin_runs_its_cell_again(plugin, monkeypatch):
    oodbench.sweep(file := suite('detector = "msp"'))
    monkeypatch.setattr(plugin, "version", 99)
    assert [states(oodbench.sweep(file)) for _ in range(2)] == [["finished"], ["finished earlier"]]


def test_a_failed_cell_is_reported_and_stops_no_other():
    grids = '[[grid]]\ndetector = "nonesuch"\n[[grid]]\ndetector = "logging_.py:Logging"\nset.number = [1, 2]'
    file, _ = suite(grids), write("exit-1", "")
    done = command("sweep", file, "--cache-dir", "cache")
    assert done.exit_code == 1 and "2 of the 3 cells failed" in done.stderr
    assert "Failed: nonesuch: Unknown detector" in done.stdout and "number=1: SystemExit: 3" in done.stdout
    assert len(list(Path("leaderboard/results").iterdir())) == 1


def test_seeds_give_their_mean_and_deviation():
    file = suite('detector = "logging_.py:Logging"')
    done = json.loads(command("sweep", file, "--seed", 1, "--seed", 2, "--seed", 3, "--json").stdout)
    aurocs = [quick_run("logging_.py:Logging", samples=16, seed=seed).rows[-1]["auroc"] for seed in (1, 2, 3)]
    worst = done["rows"][-1]
    assert (worst["auroc"], worst["auroc_sd"]) == pytest.approx((statistics.mean(aurocs), statistics.stdev(aurocs)))
    assert worst["seeds"] == [1, 2, 3] and worst["auroc_sd"] > 0
    assert f"{100 * worst['auroc']:.1f} ± {100 * worst['auroc_sd']:.1f}" in str(oodbench.sweep(file, seed=[1, 2, 3]))


def test_cells_share_a_backbone_and_a_dry_run_charges_for_it_once(monkeypatch):
    file = suite('detector = ["msp", "energy"]\nset.backbone = { epochs = 4, batch_size = 64 }')
    monkeypatch.setattr(Estimator, "_gradient_seconds", lambda *_: 1 / 100)
    monkeypatch.setattr(Estimator, "_step_seconds", lambda *_: 2)
    plan = oodbench.sweep(file, dry_run=True, cache_dir="cache")
    attack = 32 * (1 + 2) / 100
    assert [each.seconds for each in plan.outcomes] == pytest.approx([attack + 4 * (812 // 64) * 2, attack])
    assert "2 of 2 cells to run" in str(plan) and not entries("cache", "backbones") and not Path("leaderboard").exists()
    assert (
        states(oodbench.sweep(file, cache_dir="cache")) == ["finished"] * 2 and len(entries("cache", "backbones")) == 1
    )
    assert "0 of 2 cells to run" in command("sweep", file, "--dry-run", "--cache-dir", "cache").stdout


def test_a_dry_run_charges_nothing_for_a_loaded_backbone_and_once_for_its_shared_starts(monkeypatch):
    monkeypatch.setattr(Estimator, "_gradient_seconds", lambda *_: 1)
    monkeypatch.delattr(Estimator, "_step_seconds")
    plan = oodbench.sweep({"benchmark": "cifar10", "detector": ["msp", "energy"]}, dry_run=True)
    first, second = (each.seconds for each in plan.outcomes)
    assert first - second == second - 1600 - 5 * 3000 == 1600 * Standard.cost


def test_a_dry_run_charges_for_the_scores_of_a_cell_without_an_attack(monkeypatch):
    monkeypatch.setattr(Estimator, "_gradient_seconds", lambda *_: 0.15)
    plan = oodbench.sweep({"benchmark": "cifar10", "detector": "msp", "attack": "none"}, dry_run=True)
    assert str(plan).endswith("4 min")


def test_a_dry_run_needs_no_data_and_names_a_missing_checkpoint():
    file = suite('detector = "msp"\nid = "cifar10"\n[[grid]]\n[[grid]]\ncheckpoint = "absent.pt"')
    plan = oodbench.sweep(file, dry_run=True)
    assert plan.outcomes[0].seconds > 0 and "absent.pt does not exist" in plan.outcomes[1].error


def test_the_parts_of_a_suite_hold_each_cell_once():
    def seeds(part):
        plan = oodbench.sweep({"detector": "msp", "seed": [0, 1, 2, 3, 4]}, part=part, dry_run=True)
        return [each.cell.config.seed for each in plan.outcomes]

    assert [seeds(part) for part in ("1/2", "2/2", "6/6")] == [[0, 2, 4], [1, 3], []]
    for part in ("0/2", "3/2", "2", "a/b"):
        with pytest.raises(oodbench.OodbenchError, match="--part must be K/N"):
            seeds(part)


def test_an_experiment_can_become_an_entry():
    oodbench.sweep(suite('detector = "maxlogit"\nleaderboard = false'))
    assert "maxlogit" not in Path("leaderboard/README.md").read_text()
    assert states(oodbench.sweep(suite('detector = "maxlogit"'))) == ["finished earlier"]
    assert "maxlogit" in Path("leaderboard/README.md").read_text()


def test_a_users_cell_is_always_run_and_stored_once_for_each_outcome():
    file = suite('detector = "mine.py:Mine"')
    for source, results in ((MINE, 1), (MINE, 1), (MINE.replace("sum(1)", "amax(1)"), 2)):
        write("mine.py", source)
        assert states(oodbench.sweep(file)) == ["finished"] and len([*Path("leaderboard/results").iterdir()]) == results


@pytest.mark.parametrize("spelled", [Path, os.path.abspath, "./{}".format])
def test_a_folder_that_is_named_like_a_built_in_set_does_not_finish_its_cell(spelled):
    write_images("digits-ood", pictures(16, (8, 8)))
    result = quick_run("msp", ood=spelled("digits-ood"), samples=16, out="leaderboard")
    assert "--ood ./digits-ood" in result.command
    assert states(oodbench.sweep(suite('detector = "msp"'))) == ["finished"]


def test_a_saved_backbone_finishes_a_cell_by_its_weights_and_not_its_name():
    file = suite('detector = "msp"\ncheckpoint = "backbone.safetensors"')
    for seed in (0, 1):
        train(save="backbone.safetensors", seed=seed, set=BRIEF_TRAINING)
        assert [states(oodbench.sweep(file)) for _ in range(2)] == [["finished"], ["finished earlier"]]


def test_weights_are_saved_even_for_a_finished_cell():
    (result,) = oodbench.sweep(file := suite('detector = "msp"')).results
    oodbench.sweep(file, save_weights="weights")
    (saved,) = Path("weights").iterdir()
    assert result.detector["weights"] in saved.name
    assert states(oodbench.sweep(file, save_weights="weights")) == ["finished earlier"]


def test_a_result_meets_only_the_cell_that_asks_for_it():
    options = {"detector": "knn", "attack": ["pgd2"], "samples": 8, "audit": False, "set": BRIEF_TRAINING}
    result = quick_run(**options | {"attack": ["pgd2", "fgsm"]})
    changes = [
        *({"detector": "msp"}, {"attack": ["pgd3"]}, {"samples": 9}, {"samples": "all"}, {"audit": True}, {"seed": 1}),
        *({"eps": 0.1}, {"norm": "l2"}, {"training": "pgd"}, {"backbone": "resnet18"}, {"image_size": 9}, {"set": {}}),
        *({"ood": ["svhn"]}, {"id": "cifar10"}, {"id_train": "mnist"}, {"protocol": "open-set"}),
        *({"checkpoint": "a.pt", "training": "fast"}, {"train_eps": 0.1}, {"preset": "medium"}),
        *({"set": BRIEF_TRAINING | {key: 7}} for key in ("k", "attack.restarts", "attack.eot", "backbone.epochs")),
    ]

    def is_met(change, result=result):
        cell = Cell(options | change)
        return any(meeting(cell, RunSetup(cell.config), [result]))

    assert list(filter(is_met, changes)) == []
    spelled_out = {"eps": "8/255", "train_eps": 8 / 255, "ood": "digits-ood", "backbone": "small-cnn"}
    assert is_met(spelled_out | {"set": BRIEF_TRAINING | {"backbone.epochs": "4", "backbone.eps": "8/255"}})
    assert is_met({"samples": "all"}, replace(result, config=result.config | {"samples": 100}))
    unhardened = replace(result, config=result.config | {"train_eps": 0.0})
    assert is_met({"train_eps": 0}, unhardened) and not is_met({}, unhardened)
    before_k = replace(result, detector=result.detector | {"settings": {}})
    assert is_met({}, before_k) and not is_met({"set": BRIEF_TRAINING | {"k": 7}}, before_k)


def test_a_run_on_saved_weights_meets_the_cell_that_would_fit_them():
    options = {"detector": "msp", "samples": 8, "audit": False}
    fitted = quick_run(**options, set=BRIEF_TRAINING, save_weights="weights")
    loaded = quick_run(None, load=next(Path("weights").iterdir()), attack="fgsm")

    def met(results, **settings):
        cell = Cell(options | {"attack": "fgsm", "set": BRIEF_TRAINING | settings})
        return [match.result for match in meeting(cell, RunSetup(cell.config), results)]

    assert met([fitted, loaded]) == [loaded]
    assert met([loaded]) == met([fitted, loaded], **{"backbone.epochs": 7}) == []


def test_a_sweep_from_a_notebook_takes_a_dict_and_classes_and_stores_nothing():
    table = {"detector": Linear, "attack": "fgsm", "samples": 8, "audit": False, "eps": ["2/255", "8/255"]}
    done = oodbench.sweep(table, seed=[0, 1], out=None)
    assert not list(Path().iterdir()) and {each.config["train_eps"] for each in done.results} == {"default"}
    assert repr(done) == "<Sweep of 4 cells: 4 finished>" and "<td>Linear eps=2/255" in done._repr_html_()
    frame = done.to_frame()
    assert list(frame.auroc) == [row["auroc"] for result in done.results for row in result.rows]
    assert frame.groupby(["seed", "eps", "attack"]).ngroups == len(frame) == 12


def test_a_sweep_that_attacked_nothing_shows_no_worst_case():
    done = oodbench.sweep({"detector": Linear, "attack": "none", "samples": 8, "audit": False}, out=None)
    assert "worst" not in str(done) and list(done.to_frame().attack) == ["clean"] and done.rows[-1]["attack"] == "worst"


def test_a_cell_on_a_users_images_sees_when_they_change():
    file = suite('detector = "mine.py:Mine"\nood = "strangers"')
    write_images("strangers", pictures(16))
    first = oodbench.sweep(file).results[0]
    write_images("strangers", pictures(16, seed=1))
    assert oodbench.sweep(file).results[0].ood[0].images != first.ood[0].images
