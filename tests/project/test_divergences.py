"""The page of findings is made one library at a time."""

import runpy

import pytest

from opspec.ops import OPS
from opspec_conformance.check.report import CheckReport, Options, Subject
from opspec_conformance.engine.outcome import Outcome, Status
from support.commands import ROOT

GENERATOR = runpy.run_path(str(ROOT / "docs/generate_divergences.py"))
PAGE = (ROOT / "docs/divergences.md").read_text()


def report_of(name, *statuses):
    subject = Subject(name, environment={name: "9.9"})
    report = CheckReport(backends=[subject], options=Options(ops=["relu"]))
    for index, status in enumerate(statuses):
        report.add(subject, "relu", f"relu/{index}", Outcome(status))
    return report


def test_the_page_has_each_op_on_each_library():
    columns, sections = GENERATOR["read_page"](PAGE)
    assert list(columns) == list(sections) == list(GENERATOR["BACKENDS"])
    assert all(set(column) == set(OPS.own) for column in columns.values()), "run `make docs`"


def test_a_report_replaces_its_librarys_part_and_no_other():
    report = report_of("mlx", Status.PASS, Status.CRASH, Status.UNSUPPORTED)
    old, new = map(GENERATOR["read_page"], (PAGE, GENERATOR["updated"](PAGE, report)))
    column, section = (part.pop("mlx") for part in new)
    assert (column["relu"], column["conv2d"]) == ("**1** of 2", "-")
    assert "`opspec check examples/mlx_backend.py:Mlx --op relu`" in section
    assert all(
        before == after | {"mlx": before["mlx"]} for before, after in zip(old, new, strict=True)
    )


def test_a_corrected_backend_is_not_taken_for_the_stock_one():
    with pytest.raises(SystemExit, match="no part for torch"):
        GENERATOR["updated"](PAGE, report_of("torch", Status.PASS))
