"""The docs' examples run, their links lead somewhere, and generated pages are fresh."""

import re
import sys

import pytest

from opspec_conformance.reporting import api, manual, stubs
from support.commands import ROOT, run

pytestmark = pytest.mark.slow

PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def examples(name):
    return re.findall(r"^```python\n(.*?)^```", PAGES[name].read_text(), re.M | re.S)


def findings(text):
    return set(re.findall(r"^  \w+ \(\w+ in B\): .*", text, re.M))


@pytest.mark.parametrize("name", [x for x in PAGES if examples(x) and x != "README.md"])
def test_examples_run(tmp_path, name):
    (tmp_path / "example.py").write_text("\n".join(examples(name)))
    result = run("example.py", cwd=tmp_path, program=[sys.executable])
    assert result.returncode == 0, result.stderr
    if name == "comparing.md":
        printed = run("compare", "torch.trace", "paddle.trace", cwd=tmp_path).stdout
        assert findings(printed) == findings(PAGES[name].read_text()) != set()
        assert findings(PAGES["README.md"].read_text()) <= findings(printed)


def test_the_readmes_tests_fail_as_shown(tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples("README.md")))
    printed = run("-m", "pytest", "example.py", cwd=tmp_path, program=[sys.executable]).stdout
    shown = re.findall(r"^AssertionError: .*", PAGES["README.md"].read_text(), re.M)
    assert f" {len(shown)} failed" in printed, printed
    assert all(line in printed for line in shown), printed


@pytest.mark.parametrize("name", ["README.md", "backends.md"])
def test_the_faulty_backend_fails_as_shown(tmp_path, name):
    (tmp_path / "mine.py").write_text(examples(name)[0])
    narrow = "--op=hswish", "--stratum=values", "--jobs=1"
    printed = run("check", "mine.py:Mine", *narrow, cwd=tmp_path).stdout
    failure = re.compile(r"^FAIL .*\]|^  \w+\[0\]: expected.*", re.M)
    assert failure.findall(printed) == failure.findall(PAGES[name].read_text()) != []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"].read_text()))
    assert linked == PAGES.keys() - {"README.md"}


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


def test_the_api_page_is_fresh():
    assert PAGES["api.md"].read_text() == api.page(), "run `make docs`"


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
