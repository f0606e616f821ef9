"""Every released name, parameter, default and flag is still there."""

import inspect
import pkgutil
import re
from importlib.metadata import entry_points

import pytest

import opspec
from support.commands import run
from support.released import SAMPLES, calls, read_json

NAMES, FLAGS = read_json(SAMPLES / "names.json"), read_json(SAMPLES / "flags.json")
EMPTY = repr(inspect.Parameter.empty)
# These passed `*args, **kwargs` on to an op, so they took that op's parameters too.
FORWARDED = {f"opspec:Ops.{op}": op for op in calls()} | {
    "opspec_jax:batch_norm": "batch_norm",
    "opspec_jax:inplace_abn": "inplace_abn",
}


def breaks(released, function):
    """What a caller who knows the `released` parameters would trip over."""
    now = [
        [parameter.name, parameter.kind.name, repr(parameter.default)]
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self" and not parameter.kind.name.startswith("VAR_")
    ]
    released = [entry for entry in released if entry[0] != "self"]
    positional = [entry for entry in released if entry[1] != "KEYWORD_ONLY"]
    found = [f"{entry[0]} changed" for entry in released if entry not in now]
    found += [f"{new[0]} is required" for new in now if new not in released and new[2] == EMPTY]
    if not found and now[: len(positional)] != positional:
        found.append("the order changed")
    return found


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_parameters(name):
    value, released = pkgutil.resolve_name(name), NAMES[name]
    if inspect.isclass(value) and issubclass(value, Exception):
        assert str(value("why")) == "why"
    elif released or callable(value):
        kinds = {parameter.kind.name for parameter in inspect.signature(value).parameters.values()}
        if name in FORWARDED and "VAR_POSITIONAL" not in kinds:
            released = NAMES[f"opspec:{FORWARDED[name]}"] + released
        assert breaks(released, value) == []


@pytest.mark.parametrize(
    ("function", "found"),
    [
        (lambda x, y=1, z=2, *, new=0: None, []),
        (lambda x, y=2: None, ["y changed"]),
        (lambda x, *, y=1: None, ["y changed"]),
        (lambda x, z=2, y=1: None, ["the order changed"]),
        (lambda x, y=1, *, new: None, ["new is required"]),
    ],
)
def test_a_broken_signature_is_noticed(function, found):
    released = [["x", "POSITIONAL_OR_KEYWORD", EMPTY], ["y", "POSITIONAL_OR_KEYWORD", "1"]]
    assert breaks(released, function) == found


@pytest.mark.parametrize("command", FLAGS)
def test_a_command_keeps_its_flags(command):
    listed = re.findall(r"^  (-.*?)(?:  |$)", run(command, "--help").stdout, re.M)
    assert set(FLAGS[command]) <= set(re.findall(r"--[\w-]+", " ".join(listed)))


def test_the_version_flag():
    assert re.fullmatch(r"opspec \d\S*\n", run("--version").stdout)


@pytest.mark.parametrize(
    "name",
    ["numpy", "native"]
    + [name + kind for name in ("torch", "paddle", "jax") for kind in ("", "-raw", "-native")],
)
def test_a_backend_keeps_its_name(name):
    assert name in entry_points(group="opspec.backends").names
    assert opspec.load(name).name == name


def test_errors_keep_their_bases():
    assert issubclass(opspec.SpecError, ValueError)
    assert issubclass(opspec.Unsupported, NotImplementedError)
    assert issubclass(opspec.BackendError, LookupError)
