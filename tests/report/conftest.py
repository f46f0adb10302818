import dataclasses
import os
import shutil
from pathlib import Path

import pytest

from mlhpc.report import results

LAPTOP, PHONE = 1280, 390


@pytest.fixture(scope="module")
def chromium():
    program = "/usr/bin/chromium" if os.path.exists("/usr/bin/chromium") else shutil.which("chromium")
    if program is None:
        pytest.skip("needs Chromium (apt-get install chromium)")
    api = pytest.importorskip("playwright.sync_api", reason="needs Playwright (pip install playwright)")
    with api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)
        yield browser
        browser.close()


@pytest.fixture
def visit(chromium):
    """`visit(file, width=1280)` shows a page in the test's one tab, and returns Playwright's Page.

    The test fails if a page logs an error, throws, opens a dialog, asks for anything but a local page, or is wider than
    the window as it opens.
    """
    context = chromium.new_context(offline=True)
    context.set_default_timeout(60_000)
    page, faults = context.new_page(), []

    def on_request(request):
        if not (request.is_navigation_request() and request.url.startswith("file:")):
            faults.append(f"request for {request.url}")

    def on_dialog(dialog):
        faults.append(f"dialog: {dialog.message}")
        dialog.dismiss()

    page.on("request", on_request)
    page.on("dialog", on_dialog)
    page.on("pageerror", lambda error: faults.append(f"{page.url} threw {error}"))
    page.on("console", lambda message: message.type == "error" and faults.append(f"{page.url}: {message.text}"))

    def show(file, width=LAPTOP):
        if page.viewport_size["width"] != width:
            page.set_viewport_size({"width": width, "height": 800})
        page.goto(Path(file).resolve().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= width, f"{file} scrolls sideways"
        assert not faults
        return page

    yield show
    context.close()
    assert not faults


@pytest.fixture
def show(tmp_path, visit):
    def build(*paths, width=1280):
        results.write(paths, tmp_path / "report.html")
        return visit(tmp_path / "report.html", width)

    return build


def text(page, selector="body"):
    return " ".join(texts(page, selector)[0][0].split())


def column(page, table, index):
    (cells,) = texts(page, f"[aria-label='{table}'] tbody tr:not([hidden]) > :nth-child({index})")
    return [" ".join(cell.split()) for cell in cells]


@pytest.fixture
def scored_once(published_results, monkeypatch):
    """Give pages a copy of each published result as the session has scored it, where they would score it again."""
    known = {result.folder.path: result for result in published_results}

    def copy(folder):
        return dataclasses.replace(known[folder.path], findings=list(known[folder.path].findings), checkers={})

    for module in ("results.sources", "leaderboard.entries"):
        monkeypatch.setattr(f"mlhpc.report.{module}.score_folder", copy)


def texts(page, *selectors):
    """Return the texts that each selector finds. A locator would cost a script's injection on every new page."""
    script = "all => all.map(one => Array.from(document.querySelectorAll(one), found => found.textContent))"
    return page.evaluate(script, list(selectors))
