"""A backend's text stays text, in the terminal, in XML and in a real browser."""

import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from support.commands import backend_file, run

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=document.title='run'>[red]\x1b[2J\x00]]>&"
BODY = f"""
    def hswish(self, x):
        if x.ndim == 5: raise ValueError({HOSTILE!r})
        spot = (np.arange(x.size).reshape(x.shape) == 20).astype(x.dtype)
        return right(x) + np.float32(x.ndim == 2) * spot
"""


def test_hostile_text(tmp_path):
    html, xml = tmp_path / "report.html", tmp_path / "report.xml"
    backend = backend_file(tmp_path, BODY, name="<b>[/x]mine")
    result = run(
        "check", backend, "--op", "hswish", "--stratum", "attrs", "--html", html, "--junit", xml
    )
    assert result.returncode == 1
    assert "[red]\\x1b[2J\\x00" in result.stdout
    assert "<img src=x" in ElementTree.parse(xml).find("*/*/error").text

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, requests = browser.new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(html.as_uri())
        assert (page.title(), requests) == ("opspec check", [html.as_uri()])
        assert page.locator("img, b").count() == 0
        assert page.locator("#matrix th").last.inner_text() == "<b>[/x]mine"
        page.click("#matrix td.fail a")
        assert page.locator(":target").inner_text() == "hswish on <b>[/x]mine"
        # Element 20 of a 2 x 19 tensor is in row 1, column 1.
        (cell,) = page.locator("svg.errors rect[x]").all()
        assert (cell.get_attribute("x"), cell.get_attribute("y")) == ("1", "1")
        page.click("summary:has-text('error')")
        assert "<img src=x" in page.locator("details[open] td").last.inner_text()
        browser.close()
