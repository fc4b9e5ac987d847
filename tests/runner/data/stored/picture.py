"""Remakes docs/report.png from real runs on stub GPUs: python tests/runner/data/stored/picture.py"""

import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from nights import two_nights  # noqa: E402

from support.browser import launched  # noqa: E402

with tempfile.TemporaryDirectory() as folder, launched("chromium") as browser:
    _, run = two_nights(Path(folder))
    page = browser.new_page(viewport={"width": 1100, "height": 800}, color_scheme="light")
    page.goto((run.out / "report.html").as_uri())
    page.locator("details.entry").evaluate_all("all => all.forEach(each => each.open = false)")
    last = page.locator("section", has_text="near the limit").bounding_box()
    page.set_viewport_size({"width": 1100, "height": round(last["y"] + last["height"]) + 16})
    page.screenshot(path=HERE.parents[3] / "docs/report.png")
