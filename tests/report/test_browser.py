"""The HTML report, rendered and operated in Chromium."""

import re
from dataclasses import replace

import pytest

from fastvehicle.data.dataset import TEN_DRAWS
from fastvehicle.ranking.protocol import apply_first_draw
from fastvehicle.runs.results import Results
from fastvehicle.workflows.reports import write_report
from tests.report.support import (
    make_member,
    write_ablation,
    write_fastreid_run,
    write_images,
    write_run,
)

UNSAFE_NAME = r"</script><img src=x onerror=alert(1)> $\frac$ {{7*7}}"
COUNT_OVERFLOWS_SCRIPT = """width => [...document.querySelectorAll("td, th, figure, p")]
    .filter(element => element.getBoundingClientRect().right > width + 1).length"""


@pytest.fixture(scope="module")
def image_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    write_images(make_member(), root)
    return root


@pytest.fixture(scope="module")
def fusion_report(image_root):
    """The report of a fusion of two members, with several true matches for each query."""
    members = [make_member(0, image_root, 2.5, UNSAFE_NAME), make_member(1, image_root, 2.5)]
    return write_run_report(write_run(image_root / "fusion", *members, analyze=True, roc=True))


def write_run_report(directory):
    write_report(directory, directory / "report.html")
    return directory / "report.html"


def get_visible_query_names(page):
    return page.locator(".key-images .query small").all_inner_texts()


def collect_query_names(page):
    """Return the queries' file names from every page of the pager."""
    names = get_visible_query_names(page)
    while page.is_enabled(".above .next"):
        page.click(".above .next")
        names += get_visible_query_names(page)
    return names


def load_failing_queries(report_path):
    """Return the `ImageTable` of the last row's failing queries in the first draw."""
    results = Results.load(report_path.with_name("results.json"))
    per_query_results = results.per_query_results[len(results.rows) - 1]
    (images,) = results.images.values()
    mask = (per_query_results.first_ranks > 1) & (per_query_results.draws == 0)
    return images.take(per_query_results.queries[mask])


def get_file_names(images):
    return sorted(path.rpartition("/")[2] for path in images.paths)


@pytest.mark.slow
def test_explorer_lists_every_failing_query(fusion_report, open_page):
    failing_queries = load_failing_queries(fusion_report)
    assert len(failing_queries) > 8
    assert sorted(collect_query_names(open_page(fusion_report))) == get_file_names(failing_queries)


@pytest.mark.slow
@pytest.mark.parametrize(("attribute", "label"), [("camera", "1"), ("color", "red"), ("color", "")])
def test_explorer_filters_queries_by_label(attribute, label, fusion_report, open_page):
    page = open_page(fusion_report)
    page.select_option(f"[name={attribute}]", f"={label}")
    images = load_failing_queries(fusion_report)
    expected = get_file_names(
        images.filter(value == label for value in getattr(images, f"{attribute}s"))
    )
    assert expected
    assert sorted(collect_query_names(page)) == expected


def test_explorer_shows_best_match_of_failing_query(fusion_report, open_page):
    captions = open_page(fusion_report).locator(".key-images figcaption").all_inner_texts()
    query_caption, match_caption = captions[:2]
    results = Results.load(fusion_report.with_name("results.json"))
    rank = results.per_query_results[2].first_ranks.max()
    assert re.match(rf"✓ True match 1 of \d+, rank {rank}\n", match_caption)
    assert re.search(r"id \d+", query_caption)[0] == re.search(r"id \d+", match_caption)[0]


def test_explorer_enlarges_thumbnail_beside_query(fusion_report, open_page):
    page = open_page(fusion_report)
    page.click(".top-results button")
    widths = [image.bounding_box()["width"] for image in page.locator("dialog img").all()]
    assert len(widths) == 2
    assert min(widths) > 400
    assert "gallery/" in page.inner_text("dialog")
    page.keyboard.press("Escape")
    assert page.is_hidden("dialog")


def test_report_escapes_names(fusion_report, open_page):
    page = open_page(fusion_report)
    page.click(".members summary")
    assert UNSAFE_NAME in page.inner_text("tbody")
    assert page.inner_text(".members h4") == UNSAFE_NAME
    assert page.evaluate("Promise.all([...document.images].map(image => image.decode()))")


def test_sort_table_toggles_direction(fusion_report, open_page):
    page = open_page(fusion_report)
    for is_descending in (True, False):
        page.get_by_role("button", name="mAP").click()
        scores = list(map(float, page.locator("td[data-label=mAP]").all_inner_texts()))
        assert len(set(scores)) == 3
        assert scores == sorted(scores, reverse=is_descending)


def test_explorer_restores_selection_after_back_navigation(fusion_report, open_page):
    page = open_page(fusion_report)
    page.select_option("[name=subset]", label="Random queries (30)")
    page.select_option("[name=color]", "=white")
    expected_names = get_visible_query_names(page)
    expected_subset = page.input_value("[name=subset]")
    other_path = fusion_report.with_name("other.html")
    other_path.write_text("<link rel=icon href=data:,>Another page")
    page.goto(other_path.as_uri())
    page.go_back()
    assert get_visible_query_names(page) == expected_names
    assert page.input_value("[name=subset]") == expected_subset
    assert page.input_value("[name=color]") == "=white"
    assert page.inner_text(".description").startswith("Random queries")


@pytest.mark.slow
@pytest.mark.parametrize("width", [390, 768, 1366])
def test_report_layout_fits_viewport(width, fusion_report, open_page):
    page = open_page(fusion_report, width)
    page.click(".members summary")
    page.wait_for_selector(".members img")
    min_width_script = "tiles => Math.min(...tiles.map(tile => tile.offsetWidth))"
    assert page.eval_on_selector_all(".top-results button", min_width_script) >= 60
    assert page.eval_on_selector_all(".key-images button", min_width_script) >= 105
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.eval_on_selector(".scroll", "table => table.scrollLeft = 9999")
    assert page.locator("td.name").first.bounding_box()["x"] > 0
    assert page.locator("tbody tr:last-child td:visible").last.bounding_box()["x"] < width


def test_theme_follows_system_until_toggled(fusion_report, open_page):
    page = open_page(fusion_report, color_scheme="dark")
    red_channel_script = "+getComputedStyle(document.body).backgroundColor.match(/\\d+/)"
    assert page.evaluate(red_channel_script) < 50
    page.click("#theme")
    assert page.evaluate(red_channel_script) > 200


@pytest.mark.slow
@pytest.mark.parametrize("paper_width_mm", [210, 216])
def test_print_layout_fits_paper_and_keeps_colors(paper_width_mm, fusion_report, open_page):
    width = int((paper_width_mm - 24) / 25.4 * 96)
    page = open_page(fusion_report, width, color_scheme="dark")
    page.emulate_media(media="print")
    assert page.evaluate(COUNT_OVERFLOWS_SCRIPT, width) == 0

    def get_style(selector, name):
        return page.eval_on_selector(selector, f"element => getComputedStyle(element).{name}")

    assert get_style(".plots figure", "breakInside") == "avoid"
    assert get_style(".query-card", "breakInside") == "avoid"
    assert get_style(".positive b", "printColorAdjust") == "exact"
    assert get_style(".positive b", "color") == "rgb(0, 121, 92)"


@pytest.mark.slow
def test_print_opens_every_run_section(tmp_path, open_page):
    page = open_page(write_run_report(write_ablation(tmp_path, seed_count=1)))
    page.evaluate(
        "addEventListener('beforeprint', () => window.openCount = document.querySelectorAll('.run[open]').length)"
    )
    assert page.pdf().startswith(b"%PDF")
    assert page.evaluate("openCount") == 3
    assert page.locator(".run[open]").count() == 1


def test_report_shows_attribute_accuracy_and_confusion(attrdc_run, tmp_path, open_page):
    write_report(attrdc_run, tmp_path / "report.html")
    page = open_page(tmp_path / "report.html")
    assert re.search(r"predicts the color of [\d.]+% and the type of", page.inner_text("header"))
    assert {"Confusion of color", "Confusion of type"} < {*page.locator("h3").all_inner_texts()}


def test_report_ranks_fastreid_runs_and_explains_missing_queries(tmp_path, open_page):
    write_fastreid_run(tmp_path / "bot")
    write_fastreid_run(tmp_path / "sbs", "| Depot | 95.00 | 80.00 |")
    page = open_page(write_run_report(tmp_path))
    assert page.locator("table").count() == 1
    assert page.locator("td.name").all_inner_texts() == ["sbs", "bot"]
    assert "cannot be tested" in page.inner_text("header")
    assert "fast-reid keeps no results for single queries" in page.inner_text(".notice")


def test_explorer_uses_first_gallery_draw(image_root, tmp_path, open_page):
    member = apply_first_draw(replace(make_member(0, image_root, 0.9), protocol=TEN_DRAWS))
    report_path = write_run_report(write_run(tmp_path, member))
    page = open_page(report_path)
    expected = get_file_names(load_failing_queries(report_path))
    assert expected
    assert sorted(collect_query_names(page)) == expected
    assert "The queries show the first draw" in page.inner_text(".run")
