"""InPlaceABNSync in real processes. Each group of processes starts once and notes what it finds."""

import functools
from pathlib import Path

import numpy as np
import pytest

from support.layers import Batch, run_ranks, sharded

pytestmark = pytest.mark.slow

each_framework = pytest.mark.parametrize("framework", ["torch", "paddle"])
each_size = pytest.mark.parametrize("ranks", [2, 3])


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    @functools.cache
    def launch(framework, ranks):
        script = Path(__file__).with_name(f"{framework}_rank.py")
        try:
            return run_ranks(script, ranks, tmp_path_factory.mktemp(framework))
        except Exception as error:  # kept, or each test would start the processes again
            return error

    def by_rank(framework, ranks, name):
        if isinstance(notes := launch(framework, ranks), Exception):
            raise notes
        return [note.get(name) for note in notes]

    return by_rank


@each_framework
@pytest.mark.parametrize("route", ["native", "composed"])
@pytest.mark.parametrize("batch", [*sharded(2), *sharded(3)], ids=str)
def test_shards_give_the_joined_batch_s_results(found, framework, route, batch):
    batch.assert_right(*found(framework, len(batch.rows), f"{route} {batch}"))


@each_framework
def test_so_they_do_in_a_graph(found, framework):
    sharded(2)[1].assert_right(*found(framework, 2, "graph"))


@each_framework
@each_size
@pytest.mark.parametrize("reentrant", [True, False])
def test_so_they_do_under_a_checkpoint(found, framework, ranks, reentrant):
    sharded(ranks)[1].assert_right(*found(framework, ranks, f"checkpoint {reentrant}"))


def test_a_paddle_program_keeps_parallel_layers_in_step(found):
    for dygraph, *static in found("paddle", 2, "branches"):
        np.testing.assert_allclose(static, [dygraph] * len(static), rtol=1e-3, atol=1e-2)


@each_framework
@each_size
def test_each_pass_is_one_collective(found, framework, ranks):
    assert found(framework, ranks, "collectives") == [[1, 1]] * ranks


@each_framework
def test_a_copied_layer_keeps_to_its_subgroup(found, framework):
    *inside, outside = found(framework, 3, "subgroup")
    Batch((3, 1)).assert_right(*inside)
    Batch().assert_right(outside)


def test_a_pickled_subgroup_must_be_set_again(found):
    assert all("set_active_group" in error for error in found("torch", 3, "pickled subgroup"))


@each_framework
@each_size
def test_data_parallel_training_equals_one_process(found, framework, ranks):
    for shared, alone in found(framework, ranks, "data parallel"):
        assert shared.keys() == alone.keys()
        for key, value in alone.items():
            np.testing.assert_allclose(shared[key], value, rtol=0, atol=1e-10, err_msg=key)


@each_framework
@each_size
def test_misuse_is_an_error_on_every_rank(found, framework, ranks):
    assert all("inplace_abn.count" in error for error in found(framework, ranks, "one value"))
    for error in found(framework, ranks, "changed output"):
        assert "inplace operation" in error or "changed in place" in error


@each_framework
@each_size
def test_a_dead_rank_is_an_error_for_the_others(found, framework, ranks):
    *errors, dead = found(framework, ranks, "death")
    assert dead is None
    assert all("gloo" in error for error in errors), errors
