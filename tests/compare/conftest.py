from functools import partial

import pytest

from opspec_conformance.compare.side import Side
from support.comparing import run_compare, save_trace


@pytest.fixture
def compare(capsys, tmp_path):
    return partial(run_compare, capsys, tmp_path)


@pytest.fixture
def compare_models(compare, tmp_path):
    def run(a, b, x, x_in_b=None, labels=None, flags=()):
        first = save_trace(a, x, tmp_path / "a.trace", labels)
        second = save_trace(b, x if x_in_b is None else x_in_b, tmp_path / "b.trace", labels)
        return compare(first, second, *flags)

    return run


@pytest.fixture
def no_graph(monkeypatch):
    """Take each trace for one of format 1, which holds only the calls of the ops."""
    monkeypatch.setattr(Side, "is_graph", False)


@pytest.fixture
def compare_runs(compare, tmp_path):
    """Record `run(model)` for two torch models, and compare."""
    import opspec_torch

    def both(a, b, run, other_run=None, flags=()):
        for name, model, step in (("a", a, run), ("b", b, other_run or run)):
            model.zero_grad()
            with opspec_torch.record(model) as trace:
                step(model)
            trace.save(tmp_path / name)
        return compare(tmp_path / "a", tmp_path / "b", *flags)

    return both
