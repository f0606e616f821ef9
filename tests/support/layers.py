"""Seeded batches for the layer tests, and a way to run a script as several ranks on loopback."""

import functools
import importlib.util
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from opspec.spec.dtypes import round_to, summing_dtype
from support.native import assert_conforms

TESTS = Path(__file__).parents[1]
CHANNELS = 3
STATE = ("weight", "bias", "running_mean", "running_var")
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@functools.cache
def example(name):
    spec = importlib.util.spec_from_file_location(name, TESTS.parent / "examples" / f"{name}.py")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Batch(NamedTuple):
    """One call of a layer, whose batch is split into shards of `rows` rows."""

    rows: tuple[int, ...] = (4,)
    size: tuple[int, ...] = (5, 7)
    dtype: str = "float32"
    activation: str | None = "leaky_relu"  # None is plain batch norm
    offset: float = 0.0
    affine: bool = True
    training: bool = True
    layout: str = "NCHW"

    def __str__(self):
        changed = [f"{k}={v}" for k, v in self._asdict().items() if v != self._field_defaults[k]]
        return ",".join(changed).replace(" ", "") or "plain"

    @property
    def settings(self):
        fused = {"activation": self.activation, "activation_param": 0.3} if self.activation else {}
        return {"momentum": 0.25, "eps": 1e-3} | fused

    @property
    def attrs(self):
        return self.settings | {"training": self.training, "layout": self.layout}

    def arrays(self):
        """The op's five inputs, and the incoming gradient. The rows differ in mean."""
        rng, count = np.random.default_rng(0), sum(self.rows)
        inner = (CHANNELS, *self.size) if self.layout == "NCHW" else (*self.size, CHANNELS)
        x, grad = rng.standard_normal((2, count, *inner))
        x += self.offset + np.arange(count).reshape(-1, *[1] * len(inner)) / 2
        state = [[1.5, -0.5, 0.75], [0.25, -0.5, 0.0]] if self.affine else [None, None]
        state += [[0.5, -1.0, 2.0], [2.0, 0.5, 1.25]]
        state = [value and round_to(value, summing_dtype(self.dtype)) for value in state]
        return [round_to(x, self.dtype), *state], round_to(grad, self.dtype)

    def shard(self, rank):
        (x, *state), grad = self.arrays()
        rows = slice(sum(self.rows[:rank]), sum(self.rows[: rank + 1]))
        return [x[rows], *state], grad[rows]

    def assert_right(self, *shards):
        """The shards' results, joined, lie within the reference's bounds on the whole batch."""
        found = {}
        for key in shards[0]:
            parts = [shard[key] for shard in shards]
            if key.startswith("running"):
                assert all(np.array_equal(part, parts[0]) for part in parts), key
                found[key] = parts[0]
            else:
                found[key] = np.concatenate(parts) if key in ("y", "grad_x") else sum(parts)
        inputs, grad = self.arrays()
        op = "inplace_abn" if self.activation else "batch_norm"
        assert_conforms(found, op, inputs, self.attrs, grad)


LOCAL = (
    Batch(),
    Batch(size=(), activation="elu", dtype="float64"),
    Batch(size=(2, 3, 4), activation="identity", affine=False),
    Batch(size=(6,), dtype="bfloat16"),
    Batch(dtype="float16", offset=3.0),
    Batch(training=False, activation="elu"),
    Batch(training=False, rows=(0,)),
)


def sharded(ranks):
    uneven, gap = (5, 1, 3)[:ranks], (0, 4, 2)[:ranks]
    return (
        Batch(uneven),
        Batch(gap, activation="elu", dtype="float64"),
        Batch((1, 1, 0)[:ranks], size=(), activation="identity"),
        Batch(uneven, offset=1e4),
        Batch(gap, size=(6,), dtype="bfloat16", affine=False),
        Batch(uneven, training=False),
    )


def layer_results(backend, layer, y, x):
    """What a torch or Paddle layer holds after backward, by the names that the judge uses."""
    found = {"y": y, "grad_x": x.grad} | {key: getattr(layer, key) for key in STATE[2:]}
    if layer.weight is not None:
        found |= {"grad_weight": layer.weight.grad, "grad_bias": layer.bias.grad}
    return {key: backend.to_numpy(value) for key, value in found.items()}


class Notes:
    """What one rank found, kept in files so that it outlives the process."""

    def __init__(self, folder, rank):
        self.stem = Path(folder) / f"rank{rank}"

    def write(self, name, value):
        def encoded(array):
            return {"dtype": array.dtype.name, "shape": array.shape, "hex": array.tobytes().hex()}

        with self.stem.with_suffix(".jsonl").open("a") as file:
            print(json.dumps([name, value], default=encoded), file=file)

    def write_error(self, name, action):
        try:
            action()
        except Exception as error:
            self.write(name, f"{type(error).__name__}: {error}")
        else:
            self.write(name, "no error")

    def read(self):
        def decoded(item):
            if "hex" not in item:
                return item
            return np.frombuffer(bytes.fromhex(item["hex"]), item["dtype"]).reshape(item["shape"])

        lines = self.stem.with_suffix(".jsonl").read_text().splitlines()
        return dict(json.loads(line, object_hook=decoded) for line in lines)


def child_environment(**variables):
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | variables


def run_ranks(script, ranks, folder):
    """Run `script RANK RANKS FOLDER PORT` once for each rank, and return each one's notes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    logs, processes = [folder / f"rank{rank}.log" for rank in range(ranks)], []
    environment = child_environment(GLOO_SOCKET_IFNAME=LOOPBACK)
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, *map(str, (script, rank, ranks, folder, port))]
            with log.open("w") as out:
                processes.append(subprocess.Popen(command, env=environment, stdout=out, stderr=out))
        for process in processes:
            process.wait(timeout=400)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    tails = "\n\n".join(log.read_text()[-3000:] for log in logs)
    assert [process.returncode for process in processes] == [0] * ranks, tails
    return [Notes(folder, rank).read() for rank in range(ranks)]
