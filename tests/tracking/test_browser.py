"""MLflow's UI in real Chromium, from the link that `ui` prints."""

import re
import shutil

import pytest
from helpers import wait_until
from playwright.sync_api import expect, sync_playwright

from tuner import api

TIMEOUT_MILLISECONDS = 120_000
LAPTOP_VIEWPORT = {"width": 1440, "height": 800}
CHROMIUM = shutil.which("chromium")

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture
def ui_url(search_copy):
    with search_copy.start("ui", "--port", "0") as process:
        try:
            assert "MLflow UI" in process.stdout.readline()
            yield process.stdout.readline().strip()
        finally:
            process.terminate()


@pytest.fixture
def page():
    expect.set_options(timeout=TIMEOUT_MILLISECONDS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        context = browser.new_context(viewport=LAPTOP_VIEWPORT)
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        yield context.new_page()
        browser.close()


def get_cell(page, row_index, column):
    return page.locator(f'.ag-row[row-index="{row_index}"] [col-id="{column}"]')


def follow_link(page, name):
    """MLflow opens a description's links in a new tab."""
    with page.expect_popup() as popup:
        page.get_by_role("link", name=name, exact=True).click()
    page.close()
    return popup.value


def wait_for_curve(page, history):
    """Wait until the first chart is visible, and plots the (step, value) pairs of `history`."""
    assert history
    expected_values = pytest.approx([value for _, value in history])
    chart = page.locator(".js-plotly-plot").first
    expect(chart).to_be_in_viewport()
    wait_until(lambda: expected_values in chart.evaluate("chart => chart.data.map(each => each.y)"))


def test_the_printed_link_shows_each_winner_and_leads_to_its_curves(search_copy, ui_url, page):
    trials = api.trials("patterns", store=search_copy.store)
    winners = trials[trials.winner].set_index("name")
    assert len(winners) == 4

    page.goto(ui_url)

    expect(page.get_by_text("4 matching runs")).to_be_visible()
    links = [get_cell(page, row, "attributes.`Run Name`").get_by_role("link") for row in range(4)]
    names = [link.inner_text() for link in links]
    assert sorted(names) == sorted(winners.index)
    assert winners.loc[names].val_auroc.is_monotonic_decreasing
    for index, name in enumerate(names):
        for metric in "val_auroc", "val_accuracy":
            cell = get_cell(page, index, f"metrics.`best_{metric}`")
            expect(cell).to_be_in_viewport(ratio=0.99)
            assert float(cell.inner_text()) == pytest.approx(winners.loc[name, metric])
        expect(get_cell(page, index, "attributes.`Models`")).to_contain_text(name)
        expect(get_cell(page, index, "attributes.`Dataset`")).to_contain_text("inside")

    page = follow_link(page, "Winners' curves")

    for run_id in winners.run_id:
        run = search_copy.mlflow.get_run(run_id)
        wait_for_curve(page, search_copy.get_metric_history(run, "val_auroc"))

    page = follow_link(page, "Best so far")
    for run in search_copy.get_runs("search"):
        wait_for_curve(page, search_copy.get_metric_history(run, "best_so_far_val_auroc"))

    page = follow_link(page, "Trials")
    expect(page.get_by_text("32 matching runs")).to_be_visible()
    expect(get_cell(page, 0, "tags.`outcome`")).to_have_text(re.compile("completed|pruned"))
