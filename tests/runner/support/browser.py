"""The machine's own Chromium and Firefox, driven by Playwright. `.ci/browser` installs them."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from gpumatrix.reports.formats import write_reports
from support.libraries import lacking

PROGRAMS = {"chromium": ("chromium", "google-chrome"), "firefox": ("firefox-esr", "firefox")}
CHANNELS = {"firefox": "moz-firefox"}  # WebDriver BiDi, since Playwright's own protocol needs its own build
expect.set_options(timeout=30_000)


@contextlib.contextmanager
def launched(name):
    program = next(filter(None, map(shutil.which, PROGRAMS[name])), None)
    if program is None:
        lacking(f"the report's page is tested in {name}, and there is none on PATH; run .ci/browser")
    with sync_playwright() as playwright:
        browser = getattr(playwright, name).launch(executable_path=program, channel=CHANNELS.get(name))
        with contextlib.closing(browser):
            yield browser


class Visits:
    """Pages that are opened offline, and all that they said or asked for."""

    def __init__(self, browser, folder):
        self._browser, self._folder, self._pages = browser, folder, []
        self.trouble = []

    def open(self, source, choice="", **options):
        folder = getattr(source, "out", self._folder)
        if folder is self._folder:
            write_reports(source, folder)
        address = (folder / "report.html").as_uri()
        self._pages.append(page := self._browser.new_page(offline=True, **options))
        page.on("console", lambda message: self.trouble.append(message.text))
        page.on("pageerror", lambda error: self.trouble.append(f"{error.message}\n{error.stack}"))
        page.on("request", lambda request: request.url.startswith(address) or self.trouble.append(request.url))
        page.goto(f"{address}#{choice}")
        return page

    def close(self):
        for page in self._pages:
            page.close()
