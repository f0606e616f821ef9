"""Whatever a backend does to its process, the run ends with a true report."""

import json
import signal
import subprocess
import time

import psutil
import pytest

from support.commands import ENVIRONMENT, OPSPEC, backend_file, run

pytestmark = pytest.mark.slow


def bad_results(tmp_path, body, *arguments):
    path = tmp_path / "report.json"
    result = run(
        "check",
        backend_file(tmp_path, body),
        "--op",
        "hswish",
        "--stratum",
        "attrs",
        "--json",
        path,
        *arguments,
    )
    results = json.loads(path.read_text())["results"]
    assert result.returncode == 1
    assert sum(item["status"] == "pass" for item in results) >= 5
    return {item["case"].split("/")[-1]: item for item in results if item["status"] != "pass"}


@pytest.mark.parametrize(
    ("action", "status", "words", "arguments"),
    [
        ("__import__('ctypes').string_at(0)", "crash", "SIGSEGV", ()),
        ("os.abort()", "crash", "SIGABRT", ()),
        ("os._exit(0)", "crash", "exited with code 0", ()),
        ("raise SystemExit(0)", "error", "SystemExit", ()),
        ("time.sleep(600)", "timeout", "no answer", ("--timeout", 3)),
        (
            "[np.ones(1 << 22) for _ in range(100)], time.sleep(600)",
            "crash",
            "more than 0.3 GB",
            ("--memory", 0.3),
        ),
    ],
)
def test_it_is_the_result_of_one_case(tmp_path, action, status, words, arguments):
    body = (
        "    def hswish(self, x):\n        print('noise')\n"
        f"        if x.ndim == 1: {action}\n        return right(x)"
    )
    ((label, result),) = bad_results(tmp_path, body, *arguments).items()
    assert (label, result["status"]) == ("rank=1", status)
    assert words in result["message"]


def test_a_delayed_crash_is_pinned_on_the_case_that_did_the_damage(tmp_path):
    body = (
        "    damaged = False\n    def hswish(self, x):\n        self.damaged |= x.ndim == 0\n"
        "        if self.damaged and x.ndim == 5: os.abort()\n        return right(x)"
    )
    ((label, result),) = bad_results(tmp_path, body).items()
    assert (label, result["status"]) == ("rank=0", "crash")
    assert "rank=5" in result["message"]


def test_a_crash_on_loading_is_wrong_usage(tmp_path):
    result = run("check", backend_file(tmp_path, "    os.abort()"))
    assert (result.returncode, "SIGABRT" in result.stderr) == (2, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_stopping_the_run_leaves_no_process(tmp_path, number):
    hanging, path = tmp_path / "hanging", tmp_path / "report.json"
    body = (
        "    def hswish(self, x):\n"
        f"        if x.ndim == 5: open({str(hanging)!r}, 'w'), os.system('sleep 600')\n"
        "        return right(x)"
    )
    command = [
        *OPSPEC,
        "check",
        backend_file(tmp_path, body),
        "--op",
        "hswish",
        "--jobs",
        "1",
        "--json",
        path,
    ]
    with subprocess.Popen(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL) as process:
        while not hanging.exists():
            assert process.poll() is None
            time.sleep(0.05)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
    _, alive = psutil.wait_procs(children, 20)
    assert children and all(child.status() == psutil.STATUS_ZOMBIE for child in alive)
    if number == signal.SIGINT:
        report = json.loads(path.read_text())
        assert (process.returncode, report["interrupted"]) == (2, True)
        assert report["results"] and report["backends"][0]["not_run"]
