"""Remakes the stored run of the current format, and the README's picture: python tests/runner/data/stored/remake.py

Both come from real runs on stub GPUs. Once a format has been released, its folder must stay as it is.
"""

import shutil
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1]))

from nights import two_nights  # noqa: E402

from gpumatrix.events.log import FILE_NAME, VERSION  # noqa: E402
from gpumatrix.output.folder import LOGS  # noqa: E402
from support.browser import chromium  # noqa: E402


def store(first: Path, run: Path, stored: Path, private: dict[str, str]) -> None:
    shutil.rmtree(stored, ignore_errors=True)
    shutil.copytree(run / LOGS, stored / "run" / LOGS)
    shutil.copy(run / FILE_NAME, stored / "run")
    shutil.copy(run / "report.json", stored)
    shutil.copy(first / "report.json", stored / "baseline.json")
    for path in (path for path in stored.rglob("*") if path.is_file()):
        text = path.read_text(encoding="utf-8")
        for local, neutral in private.items():
            text = text.replace(local, neutral)
        path.write_text(text, encoding="utf-8")


def photograph(page_file: Path, picture: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1100, "height": 800}, color_scheme="light")
        page.goto(page_file.as_uri())
        page.locator("details.entry").evaluate_all("all => all.forEach(each => each.open = false)")
        last = page.locator("details.entry").last.bounding_box()
        page.set_viewport_size({"width": 1100, "height": round(last["y"] + last["height"]) + 16})
        page.screenshot(path=picture)


with tempfile.TemporaryDirectory() as folder:
    first, second = two_nights(Path(folder))
    checkout = HERE.parents[3]
    store(
        first.out,
        second.out,
        HERE / str(VERSION),
        {folder: "/home/ci", sys.prefix: "/venv", str(checkout): "/gpumatrix"},
    )
    photograph(second.out / "report.html", checkout / "docs" / "report.png")
