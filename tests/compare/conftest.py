from functools import partial

import pytest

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
