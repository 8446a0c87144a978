"""The leaderboard's page and a report, opened in headless Chromium."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

import oodbench
from made_results import HOSTILE, beaten, made, replace
from oodbench_detectors.aros.detector import Aros
from runs import command

pytestmark = pytest.mark.xdist_group("browser")
WIDTHS = (1280, 360)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        # No name resolves, so that the browser's own background requests go nowhere either.
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def opened(browser):
    """Opens files, and afterwards asserts that they asked for nothing else and raised no error."""
    page, files, requests, errors = browser.new_page(offline=True), [], [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))

    def open_file(file):
        files.append(Path(file).resolve().as_uri())
        page.goto(files[-1])
        for width in WIDTHS:
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield open_file
    assert all(url.startswith("data:") or url.partition("?")[0] in files for url in requests) and errors == []
    page.close()


@pytest.fixture
def board(opened):
    def on(name, result):
        return replace(result, id=replace(result.id, name=name), train=result.train | {"name": name})

    settings = Aros.earlier_defaults | {"recipe": "paper", "steps": None}
    taught = replace(made("aros", beaten(4), settings=settings), outliers={"name": "noise", "images": 9})
    for result in (made(HOSTILE, beaten(1)), made("msp", beaten(0)), taught, made("weak", beaten(2), attack="x")):
        on("cifar10", result).save("board/results")
    on("cifar100", made("vim", beaten(1), eps=0.2)).save("board/results")
    command("leaderboard", "board")
    return opened("board/index.html")


def names(page, within="body"):
    return page.locator(f"{within} tbody tr:visible td.name").all_inner_texts()


def test_columns_sort_as_numbers_or_as_text_with_blanks_last_and_the_plot_follows(board):
    def sorted_by(column):
        board.get_by_role("button", name=column).first.click()
        found = names(board, "section:first-of-type")
        heights = "marks => marks.map(mark => [mark.getBoundingClientRect().top, mark.textContent])"
        assert [name for _, name in sorted(board.locator(".ranges g text").evaluate_all(heights))] == found
        return found

    by_rank = ["msp", HOSTILE, "Guessing", "aros", "weak"]
    assert names(board) == [*by_rank, "vim", "Guessing"]
    assert sorted_by("Detector") == [HOSTILE, "aros", "Guessing", "msp", "weak"]
    assert sorted_by("Outliers") == ["aros", "msp", HOSTILE, "weak", "Guessing"]
    assert sorted_by("Rank") == by_rank
    assert sorted_by("Worst case") == ["msp", HOSTILE, "Guessing", "weak", "aros"]
    assert sorted_by("Worst case") == ["aros", "Guessing", "weak", HOSTILE, "msp"]
    board.reload()
    assert names(board)[:5] == ["aros", "Guessing", "weak", HOSTILE, "msp"]


def test_filters_find_what_is_meant_apply_to_the_plots_and_live_in_the_url(board):
    def found(words):
        board.get_by_label("Search").fill(words)
        return [name for name in names(board) if name != "Guessing"]

    assert board.locator("script").count() == 1 and HOSTILE in board.locator("svg text").all_text_contents()
    assert found("CIFAR-10") == found("cifar 10") == ["msp", HOSTILE, "aros", "weak"] and found("CIFAR-100") == ["vim"]
    assert found("aros msp") == ["msp", "aros"] and found("aros, vim on CIFAR-100") == ["vim"]
    assert found("cifar <SCRIPT>") == [HOSTILE]
    assert found("nonesuch") == [] and board.get_by_text("no such entries").is_visible()
    found("")
    board.get_by_label("Threat").select_option("Linf 0.1")
    board.get_by_label("Outliers").select_option("none")
    board.get_by_label("Ranked only").check()
    board.reload()
    assert names(board) == ["msp", HOSTILE, "Guessing"] and board.get_by_label("Outliers").input_value() == "none"
    assert board.locator("svg g:visible").count() == 2 * 3


def test_a_phones_first_screen_shows_the_top_rows_with_their_figure(board):
    board.set_viewport_size({"width": 360, "height": 700})
    box = board.locator("td.main").nth(2).bounding_box()
    assert box["x"] + box["width"] <= 360 and box["y"] + box["height"] <= 700


def test_the_repositorys_tables_fit_a_laptop_and_keep_their_header_in_view(opened):
    for name in ("details", "reproduction", "index"):
        page = opened(Path(__file__).parents[2] / f"leaderboard/{name}.html")
    page.set_viewport_size({"width": 1280, "height": 400})
    long = page.locator("table:has(tbody tr:nth-child(21)):visible").first
    long.locator("tbody tr").nth(20).scroll_into_view_if_needed()
    assert long.locator("th").first.bounding_box()["y"] == pytest.approx(0, abs=1)


def test_a_report_stands_alone_and_names_stay_text(opened):
    result = made(HOSTILE, beaten(1), attack="$\\bad{$" + HOSTILE)
    page = oodbench.report(replace(result, ood=[replace(result.ood[0], name=HOSTILE, flags=["zero-gradient"])]))
    shown = opened(page.rename("elsewhere.html"))
    assert shown.locator("h1").inner_text().startswith(f"{HOSTILE} on digits") and shown.locator("script").count() == 0
    assert shown.get_by_text(f"zero-gradient, against {HOSTILE}").is_visible()
    assert shown.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2
