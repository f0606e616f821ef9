from functools import partial

import pytest

from support.comparing import run_compare


@pytest.fixture
def compare(capsys, tmp_path):
    return partial(run_compare, capsys, tmp_path)
