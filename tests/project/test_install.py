"""Each system installs the libraries that have a wheel for it, and `doctor` explains the rest."""

import tomllib

import pytest
from packaging.requirements import Requirement

from opspec_conformance.cli import doctor
from support.commands import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
# As a wheel's metadata holds them.
REQUIREMENTS = [
    f"{name}; {f'({marker}) and' if marker else ''} extra == '{extra}'"
    for extra, lines in PROJECT["project"]["optional-dependencies"].items()
    for name, _, marker in (line.partition(";") for line in lines)
]


@pytest.mark.parametrize(
    ("python", "system", "machine", "absent", "builds_with_jaxlib"),
    [
        ("3.11", "linux", "x86_64", set(), True),
        ("3.14", "linux", "x86_64", {"paddle"}, True),
        ("3.15", "linux", "x86_64", {"paddle", "onnxruntime"}, False),
        ("3.12", "linux", "aarch64", {"paddle"}, True),
        ("3.12", "darwin", "arm64", set(), True),
        ("3.12", "darwin", "x86_64", {"torch", "paddle", "jax", "onnxruntime"}, False),
        ("3.13", "win32", "AMD64", set(), False),
        ("3.13", "win32", "ARM64", {"torch", "paddle", "jax"}, False),
    ],
)
def test_what_each_system_gets(python, system, machine, absent, builds_with_jaxlib):
    environment = {"python_version": python, "sys_platform": system, "platform_machine": machine}
    assert doctor.extras_without_wheels(REQUIREMENTS, environment) == absent
    needs = map(Requirement, PROJECT["build-system"]["requires"])
    jaxlibs = [one for one in needs if one.name == "jaxlib" and one.marker.evaluate(environment)]
    assert len(jaxlibs) == builds_with_jaxlib


def test_doctor_says_why_a_library_is_absent(monkeypatch, capsys):
    markers = ["opspec[toy]; python_version < '3' and extra == 'all'"]
    monkeypatch.setattr(doctor.metadata, "requires", lambda name: markers)
    monkeypatch.setattr("opspec.runtime.loading.registered", lambda: ["toy", "toy-native"])
    doctor.doctor()
    _, *lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["toy", "toy-native"]
    assert all("toy is not installed" in line and "no wheel for Python" in line for line in lines)
