"""The GPU kit's script, over programs that stand in for the real ones."""

import os
import shutil
import subprocess

import pytest

from manual import ROOT


@pytest.fixture
def run_kit(tmp_path):
    def run(**programs):
        shutil.copy(ROOT / "tests/gpu_kit/run", tmp_path)
        (tmp_path / "version").write_text("1")
        for name, body in programs.items():
            path = tmp_path / name.replace("compute_", "compute-")
            path.write_text(f"#!/bin/sh\n{body}\n")
            path.chmod(0o755)
        variables = {"PYTHON": "false", "PATH": f"{tmp_path}:{os.defpath}"}
        status = subprocess.run([tmp_path / "run"], env=variables, capture_output=True).returncode
        return status, (tmp_path / "report.txt").read_text()

    return run


def test_a_failed_comparison_stops_neither_the_timings_nor_the_sanitizers(run_kit):
    status, report = run_kit(
        kvtide_cuda_check="echo codecs differ; exit 1",
        kvtide_device_bench="echo batch 64",
        compute_sanitizer='test "$2" != racecheck',
    )
    assert status == 1
    for line in ("codecs differ", "batch 64", "racecheck: FAILED", "synccheck: passed"):
        assert line in report


def test_what_was_skipped_is_named(run_kit):
    status, report = run_kit(kvtide_cuda_check="true", kvtide_device_bench="true")
    assert (status, report.count("skipped")) == (0, 2)


def test_no_driver_is_said_and_is_no_pass(run_kit):
    status, report = run_kit(kvtide_cuda_check="echo no NVIDIA driver; exit 77")
    assert status == 77
    assert "no NVIDIA driver" in report
    assert "Nothing was checked" in report
