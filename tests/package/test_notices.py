"""scripts/notices.py, on a wheel of one small library that auditwheel has repaired."""

import email
import platform
import re
import zipfile
from pathlib import Path

import nanobind
import pytest

from manual import ROOT

SOURCE = """
#include <hiredis/hiredis.h>
#include <nlohmann/detail/macro_scope.hpp>
#include <absl/base/log_severity.h>
#include <tsl/robin_growth_policy.h>
void* Connect() { return redisReaderCreate(); }
"""
BUILD = """
rule compile
  command = c++ -MD -MF $out.d -shared -fPIC $in -o $out {flags}
  depfile = $out.d
  deps = gcc
build tiny/tiny/tiny.so: compile tiny.cc
"""


@pytest.fixture
def notice(shell, tmp_path):
    """Gives a function that builds with more flags, and runs the script on the result."""
    folder = tmp_path / "build"
    info = folder / "tiny" / "tiny-1.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.4\nName: tiny\nVersion: 1\n\nAbout it.\n")
    (info / "WHEEL").write_text(
        f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-linux_{platform.machine()}\n"
    )
    (folder / "tiny.cc").write_text(SOURCE)
    hash_map = Path(nanobind.__file__).with_name("ext") / "robin_map" / "include"

    def run(flags="", status=0):
        (folder / "build.ninja").write_text(BUILD.format(flags=f"-I{hash_map} -lhiredis {flags}"))
        shell('ninja; "$PYTHON" -m wheel pack tiny; auditwheel repair tiny-*.whl', folder)
        script = f'"$PYTHON" {ROOT}/scripts/notices.py . wheelhouse/*.whl {tmp_path}/dist'
        return shell(script, folder, status)

    return run


def test_bundled_archived_and_included_code_each_bring_a_notice(notice, shell, tmp_path):
    notice(shell("realpath $(c++ -print-file-name=libgtest.a)", tmp_path).strip())
    (path,) = tmp_path.glob("dist/*manylinux*.whl")
    with zipfile.ZipFile(path) as wheel:
        metadata = email.message_from_bytes(wheel.read("tiny-1.dist-info/METADATA"))
        texts = {
            name.removeprefix("third-party/"): wheel.read(f"tiny-1.dist-info/licenses/{name}")
            for name in metadata.get_all("License-File")
        }
    assert metadata.get_payload() == "About it.\n"
    (runtime,) = (name for name in texts if re.match(r"libhiredis\d", name))
    assert b"Redistribution and use" in texts[runtime]
    assert b"Lohmann" in texts["nlohmann-json3-dev/copyright"]
    assert b"Google" in texts["libgtest-dev/copyright"]
    assert b"Jakob" in texts["nanobind/LICENSE"]
    assert b"Goetghebuer" in texts["nanobind/robin_growth_policy.h.txt"]
    assert b"TERMS AND CONDITIONS" in texts["common-licenses/Apache-2.0"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("stray.h", "-include {0}/stray.h"),
        ("libstray.a", "{0}/libstray.a"),
        ("libstray.so", "-Wl,--no-as-needed,-rpath,{0} -L{0} -lstray"),
    ],
)
def test_code_of_no_package_stops_it(notice, shell, tmp_path, name, flags):
    (tmp_path / "stray.h").write_text("int Stray() { return 1; }\n")
    make = (
        "c++ -fPIC -xc++ -c stray.h; ar rc libstray.a stray.o; c++ -shared stray.o -o libstray.so"
    )
    shell(make, tmp_path)
    assert name in notice(flags.format(tmp_path), status=1)
    assert not (tmp_path / "dist").exists()
