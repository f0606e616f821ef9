"""No report, verdict or input is lost to a full disk, a closed pipe, a signal or a typo."""

import errno
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from opspec_conformance.check import export, render, verify
from opspec_conformance.cli import show
from opspec_conformance.cli.progress import Progress
from opspec_conformance.compare import one_op
from opspec_conformance.formats.tensorfile import read_tensors, write_tensors
from support.commands import ENVIRONMENT, OPSPEC, backend_file
from support.resnet import TINY_OPTIONS

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
KINKED = ("check", "kinked.py:Kinked", "--case=hswish/float32/values/plain-x-kinks")
RESNET = ("resnet", "numpy", *TINY_OPTIONS, "--steps=1")
PASSES = ("verify", "exported")
FAILS = ("merge", "shard1.json", "shard2.json")
EXPORT = ("--op=relu", "--stratum=attrs")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def fill_disk(monkeypatch, when):
    """Files whose final name passes `when` find no space."""

    def replace(source, target, real=os.replace):
        if when(Path(target)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)


@pytest.fixture(autouse=True)
def not_under_nohup():
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def signal_in(monkeypatch, owner, name, number):
    """This process gets the signal whenever that function has run."""
    real = getattr(owner, name)

    def signalling(*arguments, **keywords):
        result = real(*arguments, **keywords)
        signal.raise_signal(number)
        return result

    monkeypatch.setattr(owner, name, signalling)


@pytest.mark.parametrize(
    "line",
    [
        "check numpy --known known.txt --json known.txt",
        "check numpy --known known.txt --html soft",
        "check numpy --known soft --junit hard",
        "check numpy --known known.txt --json nowhere/../known.txt",
        "check numpy --known known.txt --write-known hard",
        "check numpy --failed shard1.json --json shard1.json",
        "verify exported --known known.txt --write-known soft",
        "verify exported --failed shard1.json --junit shard1.json",
        "check numpy --shapes torch.trace --json torch.trace",
        "check numpy --json new --html ./new",
        "check numpy --json new --html dangling",
        "check numpy --json new --html new/page.html",
        "check numpy --json new --save new",
        "check numpy --json new/numpy_pad_1.py --save new",
        "check kinked.py:Kinked --json kinked.py",
        "check kinked:Kinked --json examples/readme.py",
        "check saved/kinked_hswish_1.py:Mine --save saved",
        "merge shard1.json shard2.json --json shard2.json",
        "merge shard1.json shard2.json --junit shard1.json",
        "merge shard1.json shard2.json --known known.txt --html hard",
        "verify exported --json exported/manifest.json",
        "verify exported --html exported/cases/00000.safetensors",
        "verify exported --junit exported/outputs/00000.safetensors",
        "compare torch.trace faithful.trace --json faithful.trace",
        "compare torch.trace --json new --html new",
        "compare torch.trace --on kinked.py:Kinked --html kinked.py",
        "compare --op relu x=known.txt --json hard",
        "resnet kinked.py:Kinked --save-baseline kinked.py",
        "resnet numpy --baseline baseline.json --save-baseline baseline.json",
        "resnet numpy --weights hard --html soft",
        "resnet numpy --data exported --json exported/cases/00000.safetensors",
        "resnet numpy --json opspec-failures",
        "bench --json new --markdown new",
    ],
)
def test_no_output_replaces_an_input_or_another_output(opspec, here, line):
    os.symlink("known.txt", "soft")
    os.symlink("new", "dangling")
    os.link("known.txt", "hard")
    before = contents(here)
    code, out, err = opspec(*line.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert "a file of its own" in err
    assert contents(here) == before


def test_reports_may_share_a_device_and_replace_old_reports(opspec):
    for _ in range(2):
        flags = "--json=exported/report.json", "--html", os.devnull, "--junit", os.devnull
        assert opspec(*PASSES, *flags).code == 0


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (PASSES, 2),
        (FAILS, 1),
        (("compare", "torch.trace", "faithful.trace"), 2),
        (("compare", "torch.trace", "other-eps.trace"), 1),
        (RESNET, 2),
    ],
)
def test_an_unwritten_report_costs_no_other_and_hides_no_fault(opspec, monkeypatch, command, code):
    fill_disk(monkeypatch, lambda path: path.name == "r.json")
    done = opspec(*command, "--json=r.json", "--html=r.html")
    assert (done.code, bool(done.out), Path("r.html").exists()) == (code, True, True)
    assert done.err == "opspec: r.json was not written: No space left on device\n"


def test_reports_are_written_before_anything_is_printed(opspec, monkeypatch):
    monkeypatch.setattr(render, "show", lambda *_: 1 / 0)
    monkeypatch.setattr(render, "to_html", lambda *_: 1 / 0)
    done = opspec(*FAILS, "--json=r.json", "--html=r.html", "--junit=r.xml")
    assert (done.code, done.err.count("ZeroDivisionError")) == (1, 2)
    assert sorted(map(str, Path().glob("r.*"))) == ["r.json", "r.xml"]


def test_a_rerun_with_nothing_to_run_writes_its_reports(opspec):
    opspec(*PASSES, "--json=first.json")
    assert opspec(*PASSES, "--failed=first.json", "--junit=r.xml").code == 0
    assert "max_pool2d" in Path("r.xml").read_text()


def test_a_full_disk_under_save_keeps_the_verdict(opspec, monkeypatch):
    fill_disk(monkeypatch, lambda path: path.parent.name == "full")
    done = opspec(*KINKED, "--save=full", "--json=r.json")
    assert (done.code, "not saved: No space left" in done.out) == (1, True)
    assert json.loads(Path("r.json").read_text())["groups"]
    assert os.listdir("full") == []


def test_a_full_disk_under_resnet_keeps_the_verdict(opspec, monkeypatch):
    fill_disk(monkeypatch, lambda path: path.parent.name == "full")
    done = opspec(*RESNET, "--save-baseline=full/b.json", "--json=r.json")
    assert (done.code, "b.json was not written" in done.out) == (2, True)
    assert json.loads(Path("r.json").read_text())["status"] == "pass"
    Path("blocked").touch()  # cases are saved in a worker, which no mock here reaches
    done = opspec("resnet", "support.resnet:LateEps", *RESNET[2:], "--cases=blocked/cases")
    assert (done.code, "the case could not be saved" in done.out) == (1, True)


def test_backends_of_like_names_keep_their_own_saved_files(opspec, here):
    with open("kinked.py", "a") as file:
        file.write("\nclass A(Kinked): name = 'a-b'\nclass B(Kinked): name = 'a.b'\n")
    assert opspec("check", "kinked.py:A", "kinked.py:B", KINKED[-1], "--save=new").code == 1
    assert len(list(here.glob("new/*.safetensors"))) == 2


@pytest.mark.parametrize(
    ("arguments", "code"),
    [((*PASSES, "--json=r.json"), 0), (("--help",), 0), (("check", "--nonsense"), 2)],
)
def test_a_closed_pipe_changes_no_exit_code(here, arguments, code):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*OPSPEC, *arguments], stdout=writer, stderr=writer, env=ENVIRONMENT)
    os.close(writer)
    assert (done.returncode, Path("r.json").exists()) == (code, "--json=r.json" in arguments)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_a_full_disk_lost_is_no_success():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*OPSPEC, "--version"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"No space left" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "error", [BrokenPipeError(errno.EPIPE, ""), EOFError(), SystemExit(0), SystemExit("why")]
)
def test_only_a_verdict_exits_with_0_or_1(opspec, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(show.console, "print", fail)
    done = opspec("show")
    assert (done.code, "ended early" in done.err) == (2, True)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_waits_for_the_reports(opspec, monkeypatch, number):
    signal_in(monkeypatch, render, "to_html", number)
    signal_in(monkeypatch, render, "show", number)
    assert opspec(*FAILS, "--json=r.json", "--html=r.html", "--junit=r.xml").code == 1
    assert len(list(Path().glob("r.*"))) == 3


@pytest.mark.parametrize(
    ("command", "owner", "name"),
    [
        (("compare", "torch.trace", "faithful.trace", "--html=r.html"), Progress, "begin"),
        (("compare", "--op=relu", "x.npy", "--on=numpy", "--on=native"), one_op, "lines_on"),
        ((*RESNET, "--html=r.html", "--save-baseline=b.json"), Progress, "show"),
    ],
)
def test_an_interrupted_run_is_reported_as_undecided(opspec, monkeypatch, command, owner, name):
    np.save("x.npy", np.ones(3, np.float32))
    if name == "begin":
        monkeypatch.setattr(owner, name, lambda *_: lambda: signal.raise_signal(signal.SIGTERM))
    else:
        signal_in(monkeypatch, owner, name, signal.SIGTERM)
    done = opspec(*command, "--json=r.json")
    assert (done.code, done.err, Path("b.json").exists()) == (2, "", False)
    assert "was interrupted" in done.out
    assert "was interrupted" in Path("r.json").read_text()


def test_an_interrupted_verify_reports_what_it_judged(opspec, here, monkeypatch):
    opspec("export", "new", *EXPORT)
    (here / "new" / "outputs").mkdir()
    for file in here.glob("new/cases/*"):
        x = read_tensors(file)[0]["x"]
        write_tensors(here / "new" / "outputs" / file.name, {"y": np.maximum(x, 0)})
    signal_in(monkeypatch, verify, "read_tensors", signal.SIGTERM)
    done = opspec("verify", "new", "--json=r.json")
    report = json.loads(Path("r.json").read_text())
    assert (done.code, report["interrupted"], len(report["results"])) == (2, True, 1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_the_whole_group_is_no_crash_of_the_backend(here, number):
    body = (
        "    def hswish(self, x):\n"
        "        if x.ndim == 5: open('waiting', 'w'), time.sleep(600)\n"
        "        return right(x)"
    )
    command = [*OPSPEC, "check", backend_file(here, body), "--op=hswish", "--stratum=attrs"]
    with subprocess.Popen(
        [*command, "--json=r.json"],
        env=ENVIRONMENT,
        stdout=subprocess.DEVNULL,
        start_new_session=True,
    ) as process:
        while not Path("waiting").exists():
            assert process.poll() is None
            time.sleep(0.05)
        os.killpg(process.pid, number)
    report = json.loads(Path("r.json").read_text())
    assert (process.returncode, report["interrupted"]) == (2, True)
    assert {result["status"] for result in report["results"]} == {"pass"}


def test_export_fills_a_folder_in_place(opspec, here, monkeypatch):
    mounted = here / "parent" / "mounted"
    (mounted / "lost+found").mkdir(parents=True)
    monkeypatch.chdir(mounted)
    before = mounted.stat().st_ino, mounted.parent.stat().st_mtime_ns
    assert opspec("export", ".", *EXPORT).code == 0
    assert sorted(os.listdir()) == ["cases", "lost+found", "manifest.json"]
    assert (mounted.stat().st_ino, mounted.parent.stat().st_mtime_ns) == before


@pytest.mark.parametrize("number", [*SIGNALS, None])
@pytest.mark.parametrize("folder", ["empty", "new/nested"])
def test_a_stopped_export_leaves_nothing(opspec, here, monkeypatch, folder, number):
    (here / "empty").mkdir()
    before = contents(here)
    if number:
        signal_in(monkeypatch, export, "write_tensors", number)
    else:
        fill_disk(monkeypatch, lambda path: path.name == "manifest.json")
    done = opspec("export", folder, *EXPORT)
    assert (done.code, done.err.count("\n")) == (2, 1)
    assert contents(here) == before
