"""The report's page in Chromium."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image, ImageColor
from playwright.sync_api import sync_playwright

from tuner.reports.figures.canvas import COLORS

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")


@pytest.mark.parametrize("viewport_width", [1280, 700])
def test_pointing_at_a_trial_shows_its_name_and_values(
    trained_study, report_directory, viewport_width
):
    # The last objective's winner is drawn last, so no other trial covers it.
    (parent_run,) = trained_study.get_runs("search", "contrank")
    name = parent_run.data.tags["winner"]
    (winner,) = [run for run in trained_study.get_runs("trial") if run.info.run_name == name]
    page_url, requested_urls = (report_directory / "index.html").as_uri(), []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": viewport_width, "height": 900}, offline=True)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(page_url)
        assert page.locator("section").first.get_attribute("id") == "main"
        visible_tooltips = page.get_by_role("tooltip")
        assert visible_tooltips.count() == 0
        hotspot = page.locator(".hotspot", has_text=name).last
        pixels = np.asarray(Image.open(io.BytesIO(hotspot.screenshot())).convert("RGB"))
        hotspot.hover()
        (text,) = visible_tooltips.all_inner_texts()
        assert winner.info.run_id in hotspot.get_attribute("href")
    metrics = winner.data.metrics
    accuracy, auroc = 100 * metrics["best_val_accuracy"], 100 * metrics["best_val_auroc"]
    assert text.startswith(f"{name} (winner)\naccuracy {accuracy:.2f}, AUROC {auroc:.2f}\n")
    assert f"weight_decay={float(winner.data.params['weight_decay']):.3g}" in text
    # The hotspot is centered on the trial's marker.
    center = pixels[len(pixels) // 2, pixels.shape[1] // 2]
    assert center == pytest.approx(ImageColor.getrgb(COLORS[3]), abs=30)
    assert requested_urls == [page_url]
