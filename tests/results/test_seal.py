"""Edits of a stored result, and what each format can show of them."""

import json
from pathlib import Path

import pytest

from made_results import beaten, made, replace
from oodbench import OodbenchError, Result
from oodbench.results.folder import ResultFolder
from oodbench.results.migrate import lost_seal

FORMAT_1, FORMAT_2, FORMAT_3 = (Path(__file__).with_name(f"format-{number}.json") for number in (1, 2, 3))
NAMES = {FORMAT_1: "digits-msp-4214f2a85e2d"}
WHOLE_IN_FORMAT_1 = Path(__file__).with_name("cifar10-oe-f610196672da.json")


def stored(sample, edit=lambda content: None, *, name=None, **layout):
    content = json.loads(sample.read_bytes())
    edit(content)
    Path("board/results").mkdir(parents=True, exist_ok=True)
    file = Path("board/results", f"{name or NAMES.get(sample) or Result.load(sample).stem}.json")
    file.write_text(json.dumps(content, **layout))
    return file


def problems():
    folder = ResultFolder.read(Path("board"))
    return [*folder.left_out.values(), *filter(None, map(lost_seal, folder.results))]


def as_format_1(content):
    del content["seal"], content["config"]
    content["format"] = 1


def test_format_2_keeps_opening_under_any_name_and_layout():
    result = Result.load(stored(FORMAT_2, name="mine", sort_keys=True, indent=4))
    assert problems() == [] and result.command.startswith("oodbench run --detector msp --attack fgsm")
    assert [row["auroc"] for row in result.rows] == [1, 0.25, 0.25]
    stored(FORMAT_2, lambda content: content["backbone"]["accuracy"].update(clean=1), name="mine")
    assert problems() == []


@pytest.mark.parametrize("name", [None, "mine"])
@pytest.mark.parametrize(
    "edit",
    [
        lambda content: content["id"]["flags"].append("zero-gradient"),
        lambda content: content["detector"].update(name="aros"),
        lambda content: content["backbone"].update(epochs=1),
        lambda content: content["config"].update(seed=1),
        lambda content: content["provenance"].update(started="2000"),
        lambda content: content["ood"][0]["scores"]["fgsm"]["scores"].reverse(),
        lambda content: content.pop("seal"),
        as_format_1,
    ],
)
def test_any_edit_of_format_2_shows_whatever_the_file_is_called(edit, name):
    file = stored(FORMAT_2, edit, name=name)
    (problem,) = problems()
    assert problem.startswith(f"{file} was ")


def test_an_edited_file_opens_with_a_warning_and_a_repeated_run_restores_it(capsys):
    file = stored(FORMAT_2, lambda content: content["backbone"].update(epochs=1))
    assert Result.load(file).backbone["epochs"] == 1 and "was edited" in capsys.readouterr().err
    assert Result.load(FORMAT_2).save("board/results") == file and problems() == []


def test_a_repeated_run_at_another_time_leaves_the_first_file():
    result = made("a", beaten(1))
    written = (file := result.save("board")).read_bytes()
    again = replace(
        result, provenance=result.provenance | {"started": "2999"}, detector=result.detector | {"seconds": 9.0}
    )
    assert again.save("board") == file and file.read_bytes() == written


def test_format_1_loses_nothing_when_it_is_saved_in_todays_format():
    def holds(new, old):
        return all(holds(new[key], part) for key, part in old.items()) if isinstance(old, dict) else new == old

    file = (result := Result.load(WHOLE_IN_FORMAT_1)).save("board/results")
    assert not result.edit and problems() == [] and Result.load(file) == result
    old, new = (json.loads(each.read_bytes()) for each in (WHOLE_IN_FORMAT_1, file))
    assert holds(new | {"ood": new["ood"][0]}, old | {"format": 3, "ood": old["ood"][0]})


def test_format_3_is_written_as_it_was_read():
    old, new = (json.loads(each.read_bytes()) for each in (FORMAT_3, Result.load(FORMAT_3).save("board")))
    old["backbone"]["accuracy"] |= {"images": 53, "attacked_images": 53}
    assert list(new) == list(old) and new | {"seal": None} == old | {"seal": None}


@pytest.mark.parametrize(
    ("edit", "name", "message"),
    [
        (lambda content: content["id"]["scores"]["fgsm"]["scores"].reverse(), None, "was edited"),
        (lambda content: content["detector"].update(name="aros"), None, "was edited"),
        (lambda content: content["id"]["scores"]["fgsm"].update(selection=[0] * 12), None, "random detector"),
        (lambda content: None, "mine", "was renamed"),
    ],
)
def test_format_1_is_checked_as_far_as_it_goes(edit, name, message):
    stored(FORMAT_1, edit, name=name)
    (problem,) = problems()
    assert message in problem


def test_an_edited_result_cannot_be_sealed_again_even_in_a_changed_copy():
    edited = Result.load(stored(FORMAT_2, lambda content: content["backbone"].update(epochs=1)))
    for result in (edited, replace(edited, options=edited.options | {"audit": True})):
        with pytest.raises(OodbenchError, match="would seal the edit"):
            result.save("elsewhere")


def test_format_3_keeps_opening_with_its_counts_of_images_left_out():
    result = Result.load(stored(FORMAT_3, name="mine"))
    assert problems() == [] and result.ood[0].left_out == {"ID test": 1}


@pytest.mark.parametrize("sample", [FORMAT_1, FORMAT_2])
def test_a_result_from_before_a_setting_was_added_keeps_its_meaning(sample):
    def as_gram(content):
        content["detector"].update(name="gram", settings={"orders": 10, "layers": None})

    result = Result.load(stored(sample, as_gram))
    assert result.detector["settings"]["by_confidence"] is False and "--set by_confidence=false" in result.command
