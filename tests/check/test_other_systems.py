"""The commands need nothing that only Unix has, and leave no process behind without it."""

import json
import subprocess
import sys
import time

import psutil
import pytest

from support.commands import ENVIRONMENT, OPSPEC, backend_file
from support.inprocess import hswish

pytestmark = pytest.mark.slow

# Every Python process runs this first. psutil has other code for Windows, so it keeps its own.
NOT_UNIX = """
import multiprocessing, os, signal, sys, types
import psutil
psutil.signal = types.SimpleNamespace(**vars(signal))
for name in ("fcntl", "resource", "termios", "pwd", "grp", "multiprocessing.forkserver"):
    sys.modules[name] = None
for name in ("fork", "setpgid", "setsid", "killpg", "getpgid", "sched_getaffinity", "O_ASYNC"):
    delattr(os, name)
for name in ("SIGKILL", "SIGHUP", "SIGIO", "SIGALRM", "SIGPIPE", "SIGUSR1"):
    delattr(signal, name)
multiprocessing.get_all_start_methods = lambda: ["spawn"]
"""
CASE = "hswish/float32/attrs/rank=5"


@pytest.fixture
def not_unix(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(NOT_UNIX)
    (tmp_path / "temporary").mkdir()
    return ENVIRONMENT | {"PYTHONPATH": f"{tmp_path}/site", "TMPDIR": f"{tmp_path}/temporary"}


def run(environment, *command, cwd=None):
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_check_replay_doctor_and_the_marker_run(tmp_path, not_unix):
    body = hswish("assert not hasattr(os, 'killpg')", "if x.ndim == 5: print('oh'); os.abort()")
    backend, report = backend_file(tmp_path, body), tmp_path / "report.json"
    run(not_unix, *OPSPEC, "check", backend, "--case", CASE, "--json", report, "--save", tmp_path)
    (result,) = json.loads(report.read_text())["results"]
    assert result["message"].startswith("the worker died of SIGABRT\noh")
    assert (
        run(not_unix, *OPSPEC, "replay", *tmp_path.glob("*.safetensors"), "numpy").returncode == 0
    )

    doctor = (
        "import opspec.runtime.loading as l; numpy = l.registered()['numpy']\n"
        "l.registered = lambda: {'numpy': numpy}\n"
        "from opspec_conformance.cli import main; main()"
    )
    printed = run(not_unix, sys.executable, "-c", doctor, "doctor").stdout
    assert "numpy" in printed and "unavailable" not in printed
    assert not list((tmp_path / "temporary").iterdir())

    (tmp_path / "test_mine.py").write_text(
        "import pytest\n@pytest.mark.opspec('numpy', ops=['relu'], strata=['attrs'])\n"
        "def test_it(opspec_case):\n    opspec_case.check()\n"
    )
    alone = not_unix | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    plugin = "-p", "opspec_conformance.pytest_plugin"
    assert run(alone, sys.executable, "-m", "pytest", *plugin, cwd=tmp_path).returncode == 0


@pytest.mark.parametrize("unix", [True, False])
def test_a_worker_stuck_in_c_and_its_child_end_with_a_killed_parent(tmp_path, not_unix, unix):
    hanging = tmp_path / "hanging"
    body = hswish(
        "import ctypes, subprocess",
        "child = subprocess.Popen(['sleep', '600'])",
        f"open({str(hanging)!r}, 'w')",
        "ctypes.PyDLL(None).sleep(600)",  # holds the GIL
    )
    command = [*OPSPEC, "check", backend_file(tmp_path, body), "--case", CASE]
    with subprocess.Popen(command, env=not_unix | ({"PYTHONPATH": ""} if unix else {})) as parent:
        while not hanging.exists():
            assert parent.poll() is None
            time.sleep(0.05)
        family = psutil.Process(parent.pid).children(recursive=True)
        assert "sleep" in [process.name() for process in family]
        parent.kill()
    deadline = time.monotonic() + 60
    while any(map(is_alive, family)):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert not list((tmp_path / "temporary").glob("*.log"))


def test_a_long_temporary_folder_keeps_the_fork_server(tmp_path):
    (folder := tmp_path / ("long" * 55)).mkdir()
    body = hswish("assert 'multiprocessing.forkserver' in __import__('sys').modules")
    command = *OPSPEC, "check", backend_file(tmp_path, body), "--case", CASE
    assert run(ENVIRONMENT | {"TMPDIR": str(folder)}, *command).returncode == 0
    assert not list(folder.iterdir())
