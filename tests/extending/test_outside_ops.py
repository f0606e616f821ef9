"""Another package's ops and cases, found through its entry points, in workers too."""

import json
import sys

import pytest

from support import commands
from support.commands import run
from support.outside import NAMES

pytestmark = pytest.mark.slow

OPS = [word for name in NAMES for word in ("--op", name)]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(ops, cases=()):
        folder = tmp_path / "site" / "outside-1.0.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text("Name: outside\nVersion: 1.0\n")
        lines = ["[opspec.ops]", *ops, "[opspec.cases]", *cases]
        (folder / "entry_points.txt").write_text("\n".join(lines))
        paths = f"{commands.ENVIRONMENT['PYTHONPATH']}:{folder.parent}"
        monkeypatch.setitem(commands.ENVIRONMENT, "PYTHONPATH", paths)

    return install


@pytest.fixture
def installed(install):
    install(
        [f"{name} = support.outside:{name}" for name in NAMES],
        [f"{name} = support.outside:{name}_cases" for name in NAMES],
    )


def python(code, cwd=None):
    result = run("-c", f"import numpy as np, opspec\n{code}", cwd=cwd, program=[sys.executable])
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_right_backend_passes_and_a_wrong_one_fails_each_op(installed, tmp_path):
    backends = ["support.outside:Right", "support.outside:Wrong"]
    result = run("check", *backends, *OPS, "--json", "r.json", "--save", "saved", cwd=tmp_path)
    assert result.returncode == 1, result.stdout + result.stderr
    seen = {
        (one["backend"], one["op"], one["status"])
        for one in json.loads((tmp_path / "r.json").read_text())["results"]
    }
    assert {one for one in seen if one[0] == "right"} == {("right", op, "pass") for op in NAMES}
    assert {op for _, op, status in seen if status == "fail"} == set(NAMES)
    case = min((tmp_path / "saved").glob("*stack_rows*.safetensors"))
    assert [run("replay", case, backend).returncode for backend in backends] == [0, 1]
    script = run(case.with_suffix(".py"), program=[sys.executable])
    assert "expected" in script.stderr and "Traceback" not in script.stderr


def test_they_are_called_differentiated_and_shown_like_our_own(installed):
    python("""
ops, x = opspec.load("numpy"), np.float32([[1, 2]])
assert opspec.stack_rows(x, x, 3 * x).tolist() == [[1, 2], [1, 2], [3, 6]]
assert ops.exceeds(x, x[:, ::-1]).tolist() == [[False, True]]
loss = lambda p: ops.times(*[ops.stack_rows(x, ops.look_up(np.array([0, 0]), p["t"]))] * 2).sum()
assert ops.value_and_grad(loss)({"t": x})[1]["t"].tolist() == [[4, 8]]
assert not hasattr(opspec, "concatt") and not hasattr(ops, "concatt")
try:
    opspec.look_up(np.array([1]), x)
except opspec.SpecError as error:
    assert "look_up.range" in str(error)
else:
    raise SystemExit("an id out of range was taken")
""")
    assert "`ids` (index)" in run("show", "look_up").stdout


def test_compare_goes_by_their_roles_and_by_whether_they_commute(installed, tmp_path):
    python(
        """
ops, rng = opspec.load("numpy"), np.random.default_rng(0)
table, ids = rng.standard_normal((9, 16), np.float32), np.arange(6)
for name, times, join, scale in [("a", 1, 1, 1), ("times", -1, 1, 1), ("join", 1, -1, 1), ("table", 1, 1, 2)]:
    with opspec.record(ops) as trace:
        rows = ops.look_up(ids, table * scale)
        product = ops.times(*(ops.relu(rows), ops.sigmoid(rows))[::times])
        ops.elu(ops.stack_rows(*(product, rows)[::join]))
    trace.save(f"{name}.trace")
""",  # noqa: E501
        tmp_path,
    )
    verdicts = {}
    for name in ("times", "join", "table"):
        run("compare", "a.trace", f"{name}.trace", "--json", "r.json", cwd=tmp_path)
        verdicts[name] = json.loads((tmp_path / "r.json").read_text())["verdict"]
    assert verdicts == {"times": "rounding", "join": "wiring", "table": "weights"}


def test_an_op_without_cases_is_reported_as_not_checked(install):
    install(
        [f"{name} = support.outside:{name}" for name in ("times", "stack_rows")],
        ["times = support.outside:times_cases"],
    )
    result = run("check", "support.outside:Right", "--stratum", "attrs")
    assert "stack_rows was not checked" in result.stdout


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("times = no_such_module:times", "cannot import the opspec.ops entry point times"),
        ("times = support.outside:Mul", "must be an instance of Op whose name is 'times'"),
        ("relu = support.outside:times", "takes a name that is in use"),
    ],
)
def test_a_broken_entry_point_is_named(install, entry, words):
    install([entry])
    result = run("show", "times")
    assert result.returncode == 2
    assert words in result.stderr
