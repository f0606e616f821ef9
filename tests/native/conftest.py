import pytest

from opspec_native.library import native


@pytest.fixture(params=native.available_targets())
def target(request):
    before = native.target()
    native.set_target(request.param)
    yield
    native.set_target(before)
