"""What `opspec verify` did not judge, it says where nobody can miss it."""

import json
from pathlib import Path

import numpy as np
import pytest

from opspec_conformance.formats.tensorfile import read_tensors, write_tensors


@pytest.fixture
def answer(opspec):
    """Export cases of add. The function writes the first one's outputs, under the names given."""
    opspec("export", "new", "--op=add", "--stratum=attrs")
    right, _ = read_tensors("new/cases/00000.safetensors")

    def write(**names):
        tensors = {name: np.float32(right[f"expected.{true}"]) for name, true in names.items()}
        write_tensors("new/outputs/00000.safetensors", tensors)
        return opspec("verify", "new")

    return write


def headline(done):
    return done.out.splitlines()[-1]


def test_the_headline_counts_the_outputs(answer):
    manifest = json.loads(Path("new/manifest.json").read_text())
    words = f"only 1 of {len(manifest['cases'])} cases have an output"
    assert words in headline(answer(y="y"))
    Path("new/manifest.json").write_text(json.dumps(manifest | {"cases": manifest["cases"][:1]}))
    done = answer(y="y")
    assert (words in headline(done), "the manifest does not list" in done.out) == (True, True)


def test_some_gradients_are_not_enough(answer):
    done = answer(y="y", grad_x="grad_x")
    assert (done.code, "grad_y: expected a tensor" in done.out) == (1, True)


def test_gradients_under_other_names_leave_the_verdict_open(answer):
    done = answer(y="y", dx="grad_x", dy="grad_y")
    assert (done.code, headline(done).startswith("Incomplete")) == (2, True)
    assert "not judged: dx, dy" in done.out


def test_a_further_tensor_is_mentioned(answer):
    done = answer(y="y", grad_x="grad_x", grad_y="grad_y", debug="y")
    assert (done.code, "not judged: debug" in done.out) == (0, True)
