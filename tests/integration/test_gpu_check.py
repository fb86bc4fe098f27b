"""The driver of `make gpu-check`, with stages that need no GPU."""

import shlex
import subprocess
import sys

import psutil

from benchmarks.gpu_check import PROJECT, Stage, create_environment, run_stages
from testing.server import ROOT, is_running, wait_until


def make_stage(name, code, timeout=60):
    return Stage(name, timeout, shlex.join(["-c", code]))


def get_summary(output):
    lines = output.partition("=== Summary\n")[2].splitlines()
    return {line.split()[0]: line.partition(" s  ")[2] for line in lines}


def test_failed_stage_does_not_stop_later_stages(capfd):
    assert not run_stages(sys.executable, [make_stage("first", "exit(3)"), make_stage("second", "pass")])
    assert get_summary(capfd.readouterr().out) == {"first": "failed with exit code 3", "second": "passed"}
    assert run_stages(sys.executable, [make_stage("only", "pass")])


def test_total_timeout_kills_descendants_and_skips_later_stages(capfd, tmp_path):
    pid_path = tmp_path / "pid"
    code = f"""
import pathlib, subprocess
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path({str(pid_path)!r}).write_text(str(child.pid))
child.wait()
"""
    assert not run_stages(sys.executable, [make_stage("hung", code), make_stage("later", "pass")], total_timeout=5)
    summary = get_summary(capfd.readouterr().out)
    assert summary["hung"].startswith("timed out")
    assert summary["later"].startswith("not run")
    pid = int(pid_path.read_text())
    wait_until(lambda: not any(process.pid == pid and is_running(process) for process in psutil.process_iter()))


def test_environment_has_the_checkout_and_inherits_packages(tmp_path):
    python = create_environment(tmp_path)
    code = "import importlib.metadata as m, psutil, sigmaserve; print(m.version('sigmaserve'), sigmaserve.__file__)"
    output = subprocess.run([python, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.strip() == f"{PROJECT['version']} {ROOT / 'server/sigmaserve/__init__.py'}"
    subprocess.run([python.with_name("sigmaserve"), "--help"], capture_output=True, check=True)


def test_gpu_benchmarks_import_no_cpu_or_browser_dependency():
    modules = "benchmarks.speed, benchmarks.text, benchmarks.bulk, benchmarks.training"
    code = f"import sys; sys.modules.update(openvino=None, playwright=None, schemathesis=None); import {modules}"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
