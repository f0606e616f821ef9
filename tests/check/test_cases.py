import numpy as np
import pytest

from opspec.ops import OPS
from opspec.spec.dtypes import FLOATS
from opspec_conformance.cases.plan import SPARSE_SAMPLES, Selection, plan
from opspec_conformance.cases.strata import STRATA
from opspec_conformance.cases.views import VIEWS, lay_out
from opspec_conformance.formats.casefile import load_call, save_call


def test_every_op_has_every_stratum_in_every_dtype():
    sketches = plan(Selection(), FLOATS)
    assert len({sketch.id for sketch in sketches}) == len(sketches)
    found = {(sketch.op, sketch.dtype, sketch.stratum) for sketch in sketches}
    general = {*STRATA, "random"} - {"subsets", "chains"}  # which only some ops can have
    assert found >= {(op, dtype, stratum) for op in OPS for dtype in FLOATS for stratum in general}


@pytest.mark.parametrize("stratum", [*STRATA, "random"])
def test_an_id_and_a_seed_fix_a_case(stratum):
    sketch = plan(Selection(["linear"], ["float16"], [stratum], seed=3), FLOATS)[0]
    (again,), (other,) = (plan(Selection(cases=[sketch.id], seed=seed), FLOATS) for seed in (3, 4))
    assert sketch.build().inputs[0].tobytes() == again.build().inputs[0].tobytes()
    assert sketch.build().inputs[0].tobytes() != other.build().inputs[0].tobytes()


def test_shards_split_the_plan():
    parts = [[s.id for s in plan(Selection(["relu"], shard=(i, 3)), FLOATS)] for i in (1, 2, 3)]
    assert sorted(case for part in parts for case in part) == sorted(
        s.id for s in plan(Selection(["relu"]), FLOATS)
    )


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_keeps_the_values_and_changes_the_memory(view):
    x = np.broadcast_to(np.arange(24.0).reshape(2, 3, 4), (2, 2, 3, 4)).copy()
    laid = lay_out(x, view)
    np.testing.assert_array_equal(laid, x)
    assert laid.strides != x.strides or laid.base.size > x.size
    assert laid.flags.writeable == (view != "broadcast")


@pytest.mark.parametrize(
    "case",
    [
        "pad/bfloat16/attrs/value=nan",
        "conv2d/float32/state/padding",
        "conv2d/float32/attrs/padding=same",
    ],
)
def test_a_saved_case_opens_whole(tmp_path, case):
    call = plan(Selection(cases=[case]), FLOATS)[0].build()
    save_call(call, tmp_path / "case")
    loaded = load_call(tmp_path / "case")
    assert [str(call) for call in (*loaded.before, loaded)] == [
        str(one) for one in (*call.before, call)
    ]
    assert all(
        loaded.tensors[key].tobytes() == array.tobytes() for key, array in call.tensors.items()
    )


def test_a_sample_of_shapes_keeps_every_stratum_and_seeds_cover_the_main_dtype():
    def ids(seed, sampled, core=False):
        sketches = plan(Selection(["relu"], seed=seed), FLOATS, sampled=sampled)
        due = (s for s in sketches if s.dtype == "float32" or s.stratum not in SPARSE_SAMPLES)
        return {s.id for s in due if s.core or not core}

    def kinds(cases):
        return {case.rpartition("/")[0] for case in cases}

    whole, samples = (
        ids(0, False),
        [ids(seed, True) for seed in range(max(SPARSE_SAMPLES.values()))],
    )
    assert all(sample < whole and kinds(sample) == kinds(whole) for sample in samples)
    covered = set().union(*samples)
    assert covered >= {case for case in whole if "/float32/" in case}
    assert covered >= ids(0, False, core=True)
