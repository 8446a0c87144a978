import csv
import json
import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from made_results import HOSTILE, beaten, made, replace, sampled, unattacked
from oodbench import Benchmark, Result, RunConfig, compare
from oodbench._util import registry
from oodbench.fitting.setup import RunSetup
from oodbench.reporting.leaderboard.board import render
from oodbench.reporting.notes import about_retraining, distinctions
from oodbench.results.ranks import tables
from oodbench.results.result import Scores
from oodbench_detectors.aros.detector import Aros
from runs import command, write


def cells(markdown):
    """The rendered tables, as rows of HTML cells by their headings, with links and emphasis taken off."""
    html, found = MarkdownIt().enable(["table", "strikethrough"]).render(markdown), []
    html = re.sub(r'<a href="details.md#[\w-]+">(.*?)</a>|<strong>([\d. ±]+)</strong>', r"\1\2", html)
    for head, body in re.findall(r"<thead>(.*?)</thead>\s*<tbody>(.*?)</tbody>", html, re.S):
        rows = [re.findall(r"<td[^>]*>(.*?)</td>", row) for row in body.split("</tr>")[:-1]]
        found.append([dict(zip(re.findall(r"<th[^>]*>(.*?)</th>", head), row, strict=True)) for row in rows])
    return found


def shown(*results, columns=("Rank", "Detector")):
    """These columns of each table's entries."""
    entries = ([row for row in table if row["Detector"] != "Guessing"] for table in cells(render(results)))
    return [[tuple(row[column] for column in columns) for row in table] for table in entries]


def written(*results, page="README.md"):
    for result in results:
        result.save("board/results")
    assert command("leaderboard", "board").exit_code == 0
    return Path("board", page).read_text()


def unlinked(page):
    return re.sub(r"\[([^]]+)\]\(details.md#[\w-]+\)", r"\1", page)


def figures(*results):
    """Of the one entry, by attack."""
    ((entry,),) = (table.entries for table in tables(results))
    return {row["attack"]: row["auroc"] for row in entry.rows}


def later(result, **detector):
    provenance = result.provenance | {"started": "2999-01-01T00:00:00+00:00"}
    return replace(result, provenance=provenance, detector=result.detector | detector)


def seeded(seed, count, **changes):
    result = made("a", beaten(count), seed=seed)
    backbone = result.backbone | {"seed": seed, "weights": str(seed), "losses": [seed]}
    return replace(result, **{"backbone": backbone, "detector": result.detector | {"weights": str(seed)}} | changes)


def as_random(result, **parts):
    """Scores with no selection are picked by themselves."""

    def with_selections(test):
        scores = {name: replace(each, selection=each.selection or each.scores) for name, each in test.scores.items()}
        return replace(test, scores=scores)

    sets = {"id": with_selections(result.id), "ood": list(map(with_selections, parts.get("ood", result.ood)))}
    return replace(result, detector=result.detector | {"random": True}, **sets)


def constant(result):
    def flat(test):
        return replace(test, scores=dict.fromkeys(test.scores, Scores(scores=[0.0] * len(test.images))))

    return replace(result, id=flat(result.id), ood=list(map(flat, result.ood)))


def test_entries_rank_half_attacked_around_guessing_and_equals_share_a_rank():
    results = [
        sampled("low", range(90)),
        sampled("top", range(20)),
        sampled("tie", range(20)),
        sampled("none", range(100)),
    ]
    (table,) = cells(render(results))
    assert [list(row.values())[:6] for row in table] == [
        ["1", "tie", "90.0 ✓", "80.0 ✓", "100.0", "20.0"],
        ["1", "top", "90.0 ✓", "80.0 ✓", "100.0", "20.0"],
        ["3", "low", "55.0 ✓", "10.0", "100.0", "90.0"],
        ["", "Guessing", "50.0", "50.0", "50.0", "95.0"],
        ["4", "none", "50.0", "0.0", "100.0", "100.0"],
    ]


def test_a_constant_wins_the_worst_case_but_not_the_rank_and_is_never_recommended():
    flat, real = constant(sampled("flat", ())), sampled("real", range(90))
    assert shown(flat, real, columns=("Detector", "Worst case", "Flags")) == [
        [("real", "10.0", ""), ("flat", "50.0", "tied-scores, uninformative")]
    ]
    page = unlinked(written(flat, replace(real, outliers={"name": "noise", "images": 9})))
    assert "real leads with 55.0 half attacked" in page and "Without outliers" not in page
    assert "Half attacked, real beats guessing there. In the worst case, no entry beats it." in page
    assert "is plain. At 50.0 half attacked, it does not beat guessing" in unlinked(
        written(sampled("plain", range(100)))
    )


def test_a_sentence_names_the_backbone_of_a_detector_that_has_two():
    small, large = seeded(0, 2), seeded(1, 1)
    page = written(small, replace(large, backbone=large.backbone | {"architecture": "resnet18"}))
    assert "a (resnet18) leads" in page and "cannot tell a (small-cnn) from it" in page


@pytest.mark.parametrize("weakness", [{"attack": "pgd2"}, {"version": 0}, {"audit": False}, {"eot": 1}], ids=str)
def test_a_weak_attack_never_wins(weakness):
    assert shown(made("spared", beaten(0), **weakness), made("tried", beaten(3))) == [
        [("1", "tried"), ("unranked", "spared")]
    ]


def test_an_entry_is_told_when_another_fit_of_its_code_cost_it_its_rank():
    caught, unseen = made("a", beaten(1)), made("a", beaten(2))
    caught = replace(caught, id=replace(caught.id, flags=["batch-dependent"]))
    page = written(caught, replace(unseen, detector=unseen.detector | {"weights": "other"}), page="details.md")
    assert "may be too high, as batch-dependent shows" in page and "another fit of the same code" in page
    assert "a rank needs" not in page


def test_a_weak_attack_earns_no_mark():
    result = sampled("a", range(20))
    assert "✓" in render([result]) and "✓" not in render([replace(result, options=result.options | {"audit": False})])


@pytest.mark.parametrize("difference", [{"eps": 0.2}, {"images": "efgx"}], ids=str)
def test_only_comparable_results_share_a_table_and_no_two_headings_are_the_same(difference):
    results = made("a", beaten(1)), made("a", beaten(1), **difference)
    assert [len(table) for table in shown(*results)] == [1, 1]
    for page in (written(*results), Path("board/details.md").read_text()):
        assert len(headings := re.findall("^#+ (.*)", page, re.M)) == len(set(headings))


@pytest.mark.parametrize(("attack", "listed"), [("pgd2", "pgd2"), ("standard", "standard (run 2)")])
def test_runs_of_one_detector_merge_into_each_images_worst(attack, listed):
    found = figures(made("a", beaten(1)), made("a", [6.0, 7.0, 8.0, -5.0], attack=attack))
    assert found == {"clean": 1, "standard": 0.75, listed: 0.75, "worst": 0.5}


def test_a_later_attack_joins_the_same_weights_even_after_an_edit_of_the_code():
    first, second = made("a", beaten(1)), made("a", [6.0, 7.0, 8.0, -5.0], attack="new")
    assert figures(later(second, source="edited"), first) == {"clean": 1, "standard": 0.75, "new": 0.75, "worst": 0.5}
    assert len(shown(first, later(second, weights="other"))[0]) == 2
    other_scores = replace(second.id, scores=second.id.scores | {"clean": Scores(scores=[0.0, 1.0, 2.0, 3.5])})
    assert len(shown(first, later(replace(second, id=other_scores), source="edited"))[0]) == 2


def test_a_lucky_draw_never_raises_a_random_detector():
    first, second = made("a", beaten(2)), made("a", beaten(0), attack="new")
    lucky = second.ood[0].scores | {"new": Scores(scores=beaten(0), selection=[-9.0] * 4)}
    found = figures(as_random(first), later(as_random(second, ood=[replace(second.ood[0], scores=lucky)])))
    assert (found["worst"], found["new"]) == (0.5, 1)


def first_two(result):
    def cut(test):
        scores = {name: Scores(scores=each.scores[:2]) for name, each in test.scores.items()}
        return replace(test, images=test.images[:2], scores=scores)

    return replace(result, id=cut(result.id), ood=list(map(cut, result.ood)))


def whole_entry(*results):
    (table,) = (each for each in tables(results) if len(each.id.images) == 4)
    return table.entries[0], table


@pytest.mark.parametrize("source", [{}, {"source": "edited"}])
def test_an_attack_on_the_first_images_lowers_the_entry_on_all_of_them(source):
    whole, part = made("a", [6.0, 7.0, 8.0, -5.0]), later(first_two(made("a", beaten(1), attack="slow")), **source)
    entry, _ = whole_entry(whole, part)
    assert {row["attack"]: row["auroc"] for row in entry.rows} == {"clean": 1, "standard": 0.75, "worst": 0.5}
    assert entry.half["auroc"] == 0.75
    page = written(whole, part, page="details.md")
    assert "The worst case also counts slow on the first 2 + 2 images" in page
    assert page.count(f"(results/{part.stem}.json)") == 2


@pytest.mark.parametrize("other", [{"eps": 0.2}, {"images": "fegh"}, {"settings": {"k": 1}}])
def test_a_part_with_another_budget_other_images_or_another_fit_lowers_nothing(other):
    entry, _ = whole_entry(made("a", beaten(0)), first_two(made("a", beaten(2), **other)))
    assert entry.worst["auroc"] == 1


def test_the_standard_attack_on_a_part_earns_the_whole_no_rank_and_no_worst_case():
    part = first_two(made("a", beaten(1)))
    entry, table = whole_entry(made("a", beaten(0), attack="weak"), part)
    assert entry.worst["auroc"] == 0.75 and not table.ranks
    assert whole_entry(unattacked(made("a", beaten(0))), part)[0].worst["auroc"] == 1


def test_a_lucky_draw_on_a_part_never_raises_a_random_detector():
    part = first_two(made("a", beaten(0), attack="new"))
    lucky = part.ood[0].scores | {"new": Scores(scores=[6.0, 7.0], selection=[-9.0] * 2)}
    entry, _ = whole_entry(as_random(made("a", beaten(2))), as_random(part, ood=[replace(part.ood[0], scores=lucky)]))
    assert entry.worst["auroc"] == 0.5


def test_ties_follow_the_paired_test_and_not_the_intervals():
    beaten_images = {"a": range(40), "b": range(41), "c": range(50), "d": range(48, 100), "e": range(90)}
    (table,) = tables([sampled(name, images) for name, images in beaten_images.items()])
    assert [table.tied_ranks(entry) for entry in table.entries] == [[2, 4], [1, 4], [4], [1, 2, 3], []]


def test_seeds_are_one_row_on_every_page_and_a_line_each_in_the_csv():
    page = written(*(seeded(seed, seed + 1) for seed in range(3)))
    assert [(row["Detector"], row["Half attacked"][:11], row["Worst case"]) for row in cells(page)[0][:-1]] == [
        ("a", "75.0 ± 12.5", "50.0 ± 25.0")
    ]
    assert "50.0 ± 25.0" in Path("board/index.html").read_text()
    assert r"50.0 $\pm$ 25.0" in Path("board/leaderboard.tex").read_text()
    lines = csv.DictReader(Path("board/leaderboard.csv").read_text().splitlines())
    assert [
        (line["rank"], line["seed"], float(line["half_attacked"])) for line in lines if line["attack"] == "worst"
    ] == [
        ("1", "0", 0.875),
        ("1", "1", 0.75),
        ("1", "2", 0.625),
    ]


def test_another_recipe_outliers_settings_attack_or_training_budget_is_no_further_seed():
    second = seeded(1, 2)
    for change in (
        {"backbone": second.backbone | {"epochs": 9}},
        {"outliers": {"name": "noise", "images": 9}},
        {"detector": second.detector | {"settings": {"beta": 1}}},
        {"options": second.options | {"audit": False}},
        {"options": second.options | {"seed": 0}},
        {"config": second.config | {"train_eps": 0.05}},
    ):
        (table,) = shown(seeded(0, 1), replace(second, **change), columns=("Detector", "Backbone", "Outliers"))
        assert len(set(table)) == 2


def test_a_training_budget_of_zero_is_named():
    usual, other = seeded(0, 1), seeded(1, 2)
    (table,) = shown(usual, replace(other, config=other.config | {"train_eps": 0.0}), columns=("Detector", "Outliers"))
    assert sorted(name for name, _ in table) == ["a", "a (train_eps=0.0)"]


def test_a_part_of_a_set_of_outliers_is_told_from_the_whole():
    part, whole = (replace(seeded(n, 1), outliers={"name": "noise", "images": 9 * 1000**n}) for n in (0, 1))
    (table,) = shown(part, whole, columns=("Detector", "Outliers"))
    assert sorted(table) == [("a (9 outliers)", "noise (9)"), ("a (9,000 outliers)", "noise (9,000)")]


def test_a_stored_detector_whose_name_now_stands_for_another_method_says_so():
    stored = json.loads((Path(__file__).parents[1] / "results/format-2.json").read_bytes())
    settings = {key: value for key, value in Aros.earlier_defaults.items() if key != "recipe"}
    stored["detector"] |= {"name": "aros", "settings": settings}
    Path("earlier.json").write_text(json.dumps(stored))
    earlier = Result.read(Path("earlier.json"))
    assert RunSetup(RunConfig.of(earlier.config | {"detector": "aros"})).detector.settings.items() >= settings.items()
    assert "--set recipe=ours" in earlier.command
    assert distinctions([earlier], hashes=False) == [["recipe=ours"]]
    assert distinctions([made("aros", beaten(1), settings={"recipe": "paper"})], hashes=False) == [[]]


def test_an_older_copy_with_kinder_clean_scores_does_not_raise_an_entry():
    flattered, long_ago = made("a", beaten(2)), {"started": "2000-01-01T00:00:00+00:00"}
    (ood,) = flattered.ood
    honest = replace(flattered, ood=[replace(ood, scores=ood.scores | {"clean": Scores(scores=beaten(1))})])
    replace(flattered, provenance=flattered.provenance | long_ago).save("board/experiments")
    ((row, _),) = cells(written(honest))
    assert (row["Clean"], row["Half attacked"]) == ("75.0", "62.5")


def test_an_experiment_is_no_entry_but_its_attack_counts():
    made("a", beaten(2), attack="new").save("board/experiments"), made("b", beaten(0)).save("board/experiments")
    (row, _), (by_attack,) = cells(written(made("a", beaten(1))))
    assert (by_attack["Under standard"], by_attack["Under new"]) == ("75.0", "50.0")
    assert (row["Detector"], row["Worst case"]) == ("a", "50.0")


@pytest.mark.parametrize(("made_in", "built_in"), [("7", "7"), ("6", "7"), ("7", ""), (None, "7"), (None, "")])
def test_only_what_this_run_of_the_workflow_made_is_not_self_reported(made_in, built_in, monkeypatch):
    monkeypatch.setenv("GITHUB_RUN_ID", built_in)
    rerun = made("b", beaten(2))
    replace(rerun, provenance=rerun.provenance | {"workflow_run": made_in}).save("board/reruns")
    (table,) = cells(written(made("a", beaten(1)), made("b", beaten(2))))
    assert ["rerun by CI" in row["Flags"] for row in table[:2]] == [False, made_in == built_in]


def test_the_details_give_the_card_the_figures_the_file_and_the_command():
    def on_cifar(name, clean):
        result = made(name, beaten(3), settings={"steps": 7})
        scores = result.ood[0].scores | {"clean": Scores(scores=clean)}
        ood = replace(result.ood[0], name="cifar100", scores=scores, flags=["zero-gradient"])
        return replace(
            result, id=replace(result.id, name="cifar10"), ood=[ood], config=result.config | {"detector": name}
        )

    results = on_cifar("oe", beaten(1)), on_cifar("aloe", beaten(1)), on_cifar("mine.py:OE", beaten(2))
    parts = {part.split()[0]: part for part in written(*results, page="details.md").split("### ")[1:]}
    for text in (
        "**Method.** ",
        "**Paper.** Hendrycks",
        "`steps=7`",
        "| standard | 25.0 |",
        "The fit took",
        "nothing to follow",
    ):
        assert text in parts["oe"]
    assert f"(results/{results[0].stem}.json)" in parts["oe"] and f"\n{results[0].command}\n" in parts["oe"]
    assert re.search(r"92\.4, from .* far lower", parts["oe"]) and "far lower" not in parts["aloe"]
    assert "Paper" not in parts["mine.py\\:OE"]


def test_results_without_attacks_show_no_worst_case():
    result = made("a", beaten(1))
    protocol = {"name": "backdoor", "settings": {}, "figures": {"trigger success": 0.25}}
    spared = unattacked(replace(result, protocol=protocol))
    assert shown(spared, columns=("Detector", "Clean", "Trigger success")) == [[("a", "100.0", "25.0")]]
    assert "## Backdoor detection" in written(spared)
    for page in ("README.md", "details.md", "leaderboard.csv", "leaderboard.tex"):
        assert "worst" not in Path("board", page).read_text().lower()
    columns = ("Rank", "Half attacked", "Worst case", "Clean", "FPR95")
    assert shown(spared, made("b", beaten(1)), columns=columns)[0][1] == ("unranked", "", "", "100.0", "")


def test_namesakes_show_the_settings_that_differ():
    found = shown(*(made("a", beaten(n), settings={"beta": n, "same": 0}) for n in (1, 2)))
    assert found == [[("1", "a (beta=1)"), ("2", "a (beta=2)")]]


def test_a_setting_that_an_older_namesake_lacks_is_no_difference():
    found = shown(made("a", beaten(1), settings={"beta": 1}), made("a", beaten(2), settings={"beta": 2, "new": 0}))
    assert found == [[("1", "a (beta=1)"), ("2", "a (beta=2)")]]


@pytest.mark.parametrize(
    "name",
    [
        HOSTILE,
        "a: b :c:",
        "a|b",
        "a\\|b",
        "**a** _b_ `c` ~~d~~",
        "[a](b) ![c](d)",
        "<b>a</b> &amp;",
        "a\n# b",
        "a\\",
        "- a",
        "1. a",
        "12",
    ],
)
def test_a_name_is_shown_as_it_is(name):
    expected = name.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("\n", " ")
    assert shown(made(name, beaten(1)), columns=("Detector", "Worst case")) == [[(expected, "75.0")]]


def test_no_text_of_a_result_becomes_markup_in_the_details():
    text, base = "```\n<b>a</b> [b](c) `", made("a", beaten(1))
    config = base.config | {"detector": text}
    result = replace(
        base, config=config, detector=base.detector | {"name": text, "settings": {text: text}, "notes": [text]}
    )
    for html in (MarkdownIt().render(written(result, page="details.md")), Path("board/details.html").read_text()):
        assert "<b>" not in html and 'href="c"' not in html and html.count("<pre>") == 1


def test_the_page_is_made_from_the_readable_files_and_the_others_are_named():
    result = made("../odd/name", beaten(1))
    assert result.save("board/results").parent == Path("board/results")
    whole = cells(written())
    write("board/results/torn.JSON", "{")
    write("board/results/newer.json", '{"format": 99}')
    done, page = command("leaderboard", "board"), Path("board/README.md").read_text()
    assert done.exit_code == 1 and "torn.JSON" in done.stderr and re.search("newer.json.*Upgrade", done.stderr)
    assert cells(page) == whole and "`results/newer.json`, `results/torn.JSON`" in page


@pytest.mark.parametrize("words", ["leaderboard mine", "run --detector msp --out mine"])
def test_a_users_own_readme_is_never_overwritten(words):
    page = write("mine/README.md", "My notes")
    Path("mine/results").mkdir()
    done = command(*words.split())
    assert done.exit_code == 1 and "would be overwritten" in done.stderr and page.read_text() == "My notes"


def test_a_table_says_when_one_backbone_was_trained_twice():
    def on(weights, seed=0):
        return replace(base := made("msp", beaten(0)), backbone=base.backbone | {"seed": seed, "weights": weights})

    assert about_retraining([on("a"), on("a"), on("b", seed=1)]) == []
    assert "separate trainings" in about_retraining([on("a"), on("b")])[0]


def test_two_seeds_that_differ_widely_leave_entries_tied_and_the_page_says_what_it_allows_for():
    def fit(name, seed, count):
        result = sampled(name, range(count))
        return replace(
            result, options=result.options | {"seed": seed}, detector=result.detector | {"weights": str(seed)}
        )

    results = [fit("a", 0, 0), fit("a", 1, 20), fit("b", 0, 80), fit("b", 1, 40), fit("c", 0, 100)]
    (table,) = tables(results)
    assert table.tied_ranks(table.entries[0])[0] == 2
    assert "from it, allowing for all 3 pairs of ranked entries." in written(*results)


@pytest.fixture
def tiny(monkeypatch):
    """Makes results on a benchmark with one near and two far sets, each beaten on the given number of its images."""

    class Tiny(Benchmark):
        id, near, far, preset, norm, eps = "digits", "near", ("far1", "far2"), "small", "linf", 0.1

        def checkpoint(self):
            return Path("reference.safetensors")

        def images(self, data):
            return [f"{data}{n}" for n in range(20)]

    def on_it(name, counts, images=20):
        runs = {data: sampled(name, range(count), images) for data, count in counts.items()}
        base, pins = next(iter(runs.values())), lambda data: Tiny().images(data)[:images]
        sets = [replace(run.ood[0], name=data, images=pins(data)) for data, run in runs.items()]
        config = base.config | {"benchmark": "tiny"}
        return replace(base, config=config, id=replace(base.id, images=pins("digits")), ood=sets)

    monkeypatch.setattr(registry.BENCHMARKS, "names", lambda: ["tiny"])
    monkeypatch.setattr(registry.BENCHMARKS, "installed", lambda name, base: (Tiny, None))
    return on_it


def test_a_benchmark_leads_with_one_table_by_set_and_its_partial_entries_have_no_rank(tiny):
    results = tiny("a", {"near": 4, "far1": 10, "far2": 20}), tiny("b", {"near": 2}), tiny("c", {"near": 0}, images=5)
    whole, partial, other = cells(written(*results, sampled("large", ())))
    assert [list(row.values())[:7] for row in whole[:2]] == [
        ["1", "b", "95.0 ✓", "100.0 / 90.0", "", "", ""],
        ["2", "a", "90.0 ✓", "100.0 / 80.0", "100.0 / 50.0", "100.0 / 0.0", "100.0 / 25.0"],
    ]
    assert list(whole[0])[3:7] == ["Near: near", "Far: far1", "Far: far2", "Far mean"]
    assert [(row["Detector"], row["Images"], "Rank" in row) for row in partial] == [("c", "5 + 5", False)]
    assert other[0]["Detector"] == "large"
    lines = csv.DictReader(Path("board/leaderboard.csv").read_text().splitlines())
    assert {(line["detector"], line["rank"]) for line in lines if line["benchmark"]} == {
        ("b", "1"),
        ("a", "2"),
        ("c", ""),
    }
    latex = Path("board/leaderboard.tex").read_text()
    assert r"a & \textbf{100.0} / 80.0 & " in latex and r"\multicolumn{3}{c}{Far}" in latex
    assert r"\multicolumn{3}{c}{Far}" in compare(results[0], out=None).to_latex()


def test_an_entry_that_was_not_attacked_has_no_worst_case_in_the_benchmarks_table(tiny):
    ((*_, spared),) = cells(written(tiny("a", {"near": 4}), unattacked(tiny("b", {"near": 0}))))
    assert list(spared.values())[:4] == ["unranked", "b", "", "100.0"]
    assert "\nb & 100.0 / -- & -- / -- &" in Path("board/leaderboard.tex").read_text()


def test_an_empty_folder_gives_pages_that_say_so():
    Path("board/results").mkdir(parents=True)
    assert "no results yet" in written() and command("leaderboard", "board", "--check").exit_code == 0


def test_other_images_under_a_benchmarks_name_stand_in_a_table_of_their_own(tiny):
    pinned, other = tiny("a", {"near": 4}), tiny("b", {"near": 0})
    other = replace(other, ood=[replace(other.ood[0], images=other.ood[0].images[::-1])])
    assert shown(pinned, other) == [[("1", "a")], [("1", "b")]]


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_readme_beside_the_folder_shows_its_top_between_the_markers(line_end):
    text = "Before\n<!-- board: start -->\nold\n<!-- board: end -->\n<!-- other: start -->\n<!-- other: end -->\n"
    (readme := Path("README.md")).write_bytes(text.replace("\n", line_end).encode())
    written(made("a", beaten(1)), made("b", beaten(2)))
    before, top, after = re.split("<!-- board: .* -->", filled := readme.read_text())
    assert (before, after) == ("Before\n", "\n<!-- other: start -->\n<!-- other: end -->\n")
    assert [list(row.values())[2:5] for row in cells(top)[0]] == [["87.5", "75.0", "100.0"], ["75.0", "50.0", "100.0"]]
    assert readme.read_bytes().count(line_end.encode()) == filled.count("\n")
    assert command("leaderboard", "board", "--check").exit_code == 0
    readme.write_text(filled.replace("87.5", "97.5"))
    assert "README.md is stale or was edited" in command("leaderboard", "board", "--check").stderr


def test_a_folder_without_results_is_explained():
    assert "There is no folder" in command("leaderboard", "missing").stderr and not Path("missing").exists()
