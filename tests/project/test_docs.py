"""The docs' examples run, their links lead somewhere, and generated pages are fresh."""

import re
import sys

import pytest

from opspec_conformance.reporting import manual, stubs
from support.commands import ROOT, run

pytestmark = pytest.mark.slow

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def examples(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.M | re.S)


@pytest.mark.parametrize("name", [name for name in PAGES if examples(name)])
def test_examples_run(tmp_path, name):
    (tmp_path / "example.py").write_text("\n".join(examples(name)))
    result = run("example.py", cwd=tmp_path, program=[sys.executable])
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", PAGES)
def test_links(name):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)",
        re.sub(r"```.*?```|`[^`]*`", "", PAGES[name].read_text(), flags=re.S),
    ):
        target = PAGES[name].parent / file if file else PAGES[name]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings
            ], file


def test_the_ops_page_is_fresh():
    assert PAGES["ops.md"].read_text() == manual.page(), "run `make docs`"


def test_the_type_stubs_are_fresh():
    for path, text in stubs.stubs().items():
        assert path.read_text() == text, "run `make docs`"


def test_show():
    assert "conv2d.kernel-fits" in run("show", "conv2d").stdout
    assert "did you mean conv2d" in run("show", "conv").stderr


def test_doctor():
    lines = {line.split()[0]: line for line in run("doctor").stdout.splitlines()}
    assert "unavailable" not in "".join(lines.values())
    assert all(
        word in lines["torch-native"]
        for word in ("torch 2.", "devices cpu", "vector target", "CUDA")
    )
