import shutil

import pytest

from support.released import SAMPLES

collect_ignore = [SAMPLES.name]


@pytest.fixture
def samples(tmp_path):
    """A copy of the samples, so that no command can change them."""
    return shutil.copytree(SAMPLES, tmp_path / "samples")
