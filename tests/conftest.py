import functools
import os

import pytest
from hypothesis import HealthCheck, settings

import opspec

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # tests that import onnxruntime send nothing

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=30,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def load():
    """`opspec.load`, cached, as JAX keeps its compiled kernels with the backend."""
    return functools.cache(opspec.load)
