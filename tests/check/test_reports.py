"""A backend's text stays text, in the terminal, in XML and in a real browser."""

import re
import shutil
from xml.etree import ElementTree

import pytest
from playwright.sync_api import sync_playwright

from opspec_conformance.check.render import to_html
from opspec_conformance.check.report import CheckReport, Subject
from opspec_conformance.engine.outcome import ErrorMap, Outcome, Status
from opspec_conformance.reporting.error_map import frame_of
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
        assert page.locator(":target h3").inner_text().startswith("hswish on <b>[/x]mine: ")
        # Element 20 of a 2 x 19 tensor is in row 1, column 1.
        (cell,) = page.locator("svg.errors rect[x]").all()
        assert (cell.get_attribute("x"), cell.get_attribute("y")) == ("1", "1")
        assert page.locator("text.down").all_text_contents() == ["[0, :]", "[1, :]"]
        assert page.locator("text.across").all_text_contents()[-1] == "18"
        tops = [page.locator(f"#{x}").bounding_box()["y"] for x in ("group-1", "notes", "matrix")]
        assert tops == sorted(tops)
        page.click("summary:has-text('error')")
        assert "<img src=x" in page.locator("details[open] td").last.inner_text()
        browser.close()


def test_each_cell_links_to_its_own_op():
    subject = Subject("mine")
    report = CheckReport(backends=[subject])
    for op in ("add", "conv2d", "hswish"):  # the table has them in another order
        report.add(subject, op, f"{op}/float32/attrs/plain", Outcome(Status.PASS))
    page = to_html(report)
    links = re.findall(r'<tr><td>(\w+)</td>\s*<td class="pass"><a href="#([\w-]+)"', page)
    assert len(links) == 3
    assert all(f'id="{target}">{op} on mine' in page for op, target in links)


def test_an_error_maps_axes_name_the_first_element_of_a_cell():
    # 4 x 16 rows in 32 cells, and 200 columns in 67.
    frame = frame_of(ErrorMap("y", [4, 16, 200], ["0" * 67] * 32))
    assert frame.elements_in_a_cell == 2 * 3
    assert [label for _, label in frame.down][:3] == ["[0, 0, :]", "[0, 8, :]", "[1, 0, :]"]
    assert [label for _, label in frame.across][:3] == ["0", "12", "24"]
    assert not frame_of(ErrorMap("y", [], ["3"])).down
