"""A named benchmark: its options, its pinned images, and a run of a small stand-in for `cifar10`."""

import csv
import shlex
from pathlib import Path

import pytest

import oodbench
from made_results import replace
from oodbench import Benchmark, OodbenchError, RunConfig
from oodbench._util import registry
from oodbench.commands.run import place
from oodbench.commands.train import train
from oodbench.config.benchmarks import find_benchmark
from oodbench.config.stored import command_line, stored_config
from oodbench.evaluation.replay import saved_config
from oodbench.fitting.backbones import BackboneChoice
from oodbench.fitting.setup import RunSetup
from oodbench.results.result import Scores
from runs import BRIEF_TRAINING, MINE, command, quick_run, write


def config(**options):
    return RunConfig.of({"benchmark": "cifar10", "detector": "msp"} | options)


def test_it_sets_the_task_and_its_command_names_nothing_else():
    found = config()
    assert (found.id, found.preset, found.eps, found.attack) == ("cifar10", "medium", 8 / 255, ("standard",))
    assert command_line(stored_config(found)) == "oodbench run --detector msp --benchmark cifar10"
    assert RunConfig.of(stored_config(found)) == found == config(id="cifar10", eps="8/255")


@pytest.mark.parametrize(
    ("given", "attacks"),
    [("fgsm", ("standard", "fgsm")), (["fgsm", "standard"], ("standard", "fgsm")), ("none", ("none",))],
)
def test_an_attack_adds_to_standard(given, attacks):
    assert config(attack=given).attack == attacks


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"id": "cifar100"}, "--id "),
        ({"eps": "4/255"}, "--eps "),
        ({"norm": "l2"}, "--norm "),
        ({"preset": "small"}, "--preset "),
        ({"protocol": "open-set"}, "--protocol "),
        ({"image_size": 64}, "--image-size "),
        ({"id_train": "mnist"}, "--id-train "),
        ({"audit": False}, "--no-audit "),
        ({"set": "protocol.keep_overlap=true"}, "--set protocol.keep_overlap "),
        ({"ood": "textures"}, "cifar100, svhn, isun, mnist, not textures"),
        ({"outliers": "svhn", "ood": "cifar100"}, "tests on svhn"),
        ({"benchmark": "cifar"}, "Unknown benchmark 'cifar'. Did you mean cifar10"),
    ],
)
def test_an_option_that_would_change_the_task_is_refused(options, named):
    with pytest.raises(OodbenchError, match=named):
        config(**options)


def test_the_reference_backbone_is_the_default_and_can_be_replaced():
    assert BackboneChoice(config()).saved.architecture == "resnet18"
    assert BackboneChoice(config(backbone="small-cnn")).saved is None


def test_the_detectors_that_learn_from_outliers_have_one_budget():
    names = ("acet", "aloe", "atd", "atom", "halo", "oe", "outlier-at")
    found = [RunSetup(config(detector=name)).detector.settings for name in names]
    assert {(each["steps"], each["batch_size"], each.get("attack_steps", 2)) for each in found} == {(300, 64, 2)}


def test_the_pinned_images_are_those_of_the_stored_results():
    benchmark, board = find_benchmark("cifar10"), Path(__file__).parents[2] / "leaderboard/results"
    pins = {name: benchmark.images(name) for name in (benchmark.id, *benchmark.ood)}
    assert [len(set(each)) for each in pins.values()] == [500, 500, 200, 200, 200]
    stored = [each for each in map(oodbench.Result.load, board.glob("cifar10-msp-*")) if each.config["benchmark"]]
    assert any({test.name: test.images for test in (each.id, *each.ood)} == pins for each in stored)
    for each in stored:
        assert all(test.images == pins[test.name][: each.config["samples"]] for test in (each.id, *each.ood))


def test_a_set_that_cannot_be_had_is_named_before_any_other_is_read(monkeypatch):
    def refuse(self, split, data_dir):
        raise OodbenchError(f"Put {self.name} in {data_dir}.")

    monkeypatch.setattr("oodbench_benchmarks.published.PublishedSource.download", refuse)
    with pytest.raises(OodbenchError, match="Put isun in"):
        oodbench.run(detector="msp", benchmark="cifar10", ood="isun", out=None)


@pytest.fixture
def tiny(monkeypatch, digits_test):
    """A benchmark on digits whose pinned images are not the first ones."""
    train(save="reference.safetensors", training="standard", set=BRIEF_TRAINING)
    outliers = quick_run(ood="digits-outliers", attack="none").ood[0].images
    pins = {each.name: each.hex_hashes[20:28] for each in digits_test} | {"digits-outliers": outliers[2:6]}

    class Tiny(Benchmark):
        id, near, far, preset, norm, eps = "digits", "digits-ood", ("digits-outliers",), "small", "linf", 0.05

        def checkpoint(self):
            return Path("reference.safetensors")

        def results(self):
            return list(Path("published").glob("*.json"))

        def images(self, data):
            return pins[data]

    monkeypatch.setattr(registry.BENCHMARKS, "names", lambda: ["tiny"])
    monkeypatch.setattr(registry.BENCHMARKS, "installed", lambda name, base: (Tiny, None))
    return pins


def test_a_run_tests_the_pinned_images_and_its_command_repeats_it(tiny):
    result = oodbench.run(detector="msp", benchmark="tiny")
    assert {test.name: test.images for test in (result.id, *result.ood)} == tiny
    assert result.backbone["file"] == "reference.safetensors" and "mean AUROC over the far sets" in str(result)
    lines = list(csv.DictReader(Path("leaderboard/leaderboard.csv").read_text().splitlines()))
    assert {(line["benchmark"], line["rank"]) for line in lines} == {("tiny", "1")} and lines[0]["ood"] == "digits-ood"
    assert command(*shlex.split(result.command)[1:], "--out", "again").exit_code == 0
    assert [file.stem for file in Path("again/results").iterdir()] == [result.stem]


def test_its_results_can_be_verified_rescored_and_reported(tiny):
    result = oodbench.run(detector="msp", benchmark="tiny", save_weights="weights")
    (file,), (weights,) = Path("leaderboard/results").iterdir(), Path("weights").iterdir()
    assert [oodbench.verify(file, weights=each)[0].outcome for each in (None, "weights")] == ["verified"] * 2
    for option in (["--write-clean"], ["--name", "mine"]):
        assert command("rescore", "images", "--weights", str(weights), "--eps", "0.05", *option).exit_code == 0
    assert len(list(Path("leaderboard/results").iterdir())) == 2
    assert "need the detector itself" not in oodbench.report(result).read_text()


def test_each_published_result_gives_back_a_config_of_the_benchmark():
    results = [
        each for each in map(oodbench.Result.load, find_benchmark("cifar10").results()) if each.config["benchmark"]
    ]
    assert results and {saved_config(each, "weights.safetensors", {}).benchmark for each in results} == {"cifar10"}


def test_a_part_of_it_takes_the_first_pinned_images(tiny):
    result = oodbench.run(detector="msp", benchmark="tiny", ood="digits-ood", samples=3, attack="none", out=None)
    assert [test.images for test in (result.id, *result.ood)] == [tiny["digits"][:3], tiny["digits-ood"][:3]]
    assert "far sets" not in str(result)


def test_a_copy_without_the_pinned_images_says_so_and_gets_a_table_of_its_own(tiny):
    whole = oodbench.run(detector="msp", benchmark="tiny", attack="none", out=None)
    tiny["digits-outliers"][0] = "0" * 16
    result = oodbench.run(detector="msp", benchmark="tiny", attack="none", out=None)
    assert "This copy lacks 1 of the benchmark's 4 images" in str(result)
    assert [a.images == b.images for a, b in zip(result.ood, whole.ood, strict=True)] == [True, False]


def test_fit_compare_and_suites_take_it(tiny):
    assert command("fit", "--detector", "msp", "--benchmark", "tiny", "--save", "msp.safetensors").exit_code == 0
    options = {"benchmark": "tiny", "attack": "none"}
    loaded = oodbench.run(load="msp.safetensors", **options, out=None)
    compared = oodbench.compare(detector=["msp", "energy"], **options).results
    assert loaded.id.scores["clean"] == compared[0].id.scores["clean"]
    swept = oodbench.sweep(options | {"detector": ["energy", "maxlogit"]})
    assert [each.state for each in swept.outcomes] == ["finished earlier", "finished"]


def test_a_check_takes_the_reference_backbone_as_it_is(monkeypatch):
    def stop(setup):
        raise OodbenchError(f"{setup.backbone.recipe.training}, supplied: {setup.backbone.is_supplied}")

    monkeypatch.setattr("oodbench.commands.check.fit_alone", stop)
    with pytest.raises(OodbenchError, match="fast, supplied: False"):
        oodbench.check("msp", benchmark="cifar10")


def test_compare_runs_only_what_has_no_published_result_and_a_sweep_runs_all(tiny, monkeypatch):
    options = {"benchmark": "tiny", "attack": "none"}
    published = oodbench.run(detector="msp", **options, out=None)
    published.changed(provenance=published.provenance | {"device": "elsewhere"}).save("published")
    write("mine.py", MINE)
    comparison = oodbench.compare(detector=["mine.py:Mine", "msp"], **options, out=None)
    assert [each.provenance["device"] == "elsewhere" for each in comparison.results] == [False, True]
    assert "\nMine" in comparison.to_latex() and comparison.to_latex().count(r"\begin{table}") == 2
    assert oodbench.sweep(options | {"detector": "msp"}, out=None).outcomes[0].state == "finished"

    tiny["digits-outliers"][0] = "0" * 16
    comparison = oodbench.compare(detector=["mine.py:Mine", "msp"], **options, out=None)
    assert set(comparison.to_frame()["ood"]) == {"digits-ood"}
    assert "not every detector was tested on it: digits-outliers" in str(comparison)


def test_a_run_says_its_place_among_the_published_results(tiny):
    result = oodbench.run(detector="msp", benchmark="tiny", ood="digits-ood", out=None)
    for name, sign in {"perfect": 1, "reversed": -1}.items():
        inside, outside = (
            replace(test, scores=dict.fromkeys(test.scores, Scores(scores=[sign * (first + n) for n in range(8)])))
            for test, first in ((result.id, 0.0), (result.ood[0], 8.0))
        )
        result.changed(detector=result.detector | {"name": name}, id=inside, ood=[outside]).save("published")
    said = " ".join(command(*shlex.split(result.command)[1:]).stdout.split())
    assert "half attacked, msp takes place 2 of 3 among the stored entries of the benchmark tiny." in said
    few = oodbench.run(detector="msp", benchmark="tiny", ood="digits-ood", samples=2, out=None)
    assert place(few) == "msp has no rank on the benchmark tiny: it has only a part of the benchmark."
