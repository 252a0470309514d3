"""The installed C++ library, from a CMake project of its own."""

import re
import shutil

import pytest

from manual import ROOT, blocks


def write_files(folder, texts):
    """A block's first line is a comment that names its file."""
    for text in texts:
        (folder / text.split()[1]).write_text(text)


@pytest.fixture
def build(source, shell, tmp_path):
    """Gives a copy of the source, and a function that installs it and runs an example on it."""
    library, project = tmp_path / "kvtide", tmp_path / "example"
    shutil.copytree(source, library, ignore=shutil.ignore_patterns("build", "dist"))
    project.mkdir()
    write_files(project, blocks("cpp.md", "cmake") + blocks("cpp.md", "cpp"))
    install, use = blocks("cpp.md", "sh")

    def run(options=""):
        main = project / "main.cc"
        main.write_text(main.read_text().replace('"256KiB"', f'"256KiB"{options}'))
        shell(install, library, HOME=tmp_path)
        shutil.rmtree(library)
        return shell(use, project, HOME=tmp_path).splitlines()[-1]

    return library, run


def test_the_documented_example_builds_and_runs(build, shell, tmp_path):
    tokens, peak = map(int, re.findall(r"\d+", build[1]()))
    assert tokens == 1000
    assert 200 << 10 < peak <= 256 << 10
    surface = ROOT / "tests" / "cachemgr" / "surface.cc"
    shell(f"c++ -std=c++20 -fsyntax-only -I .local/include/kvtide {surface}", tmp_path)


@pytest.mark.parametrize(
    ("part", "options"),
    [
        (0, ', .policy = "quietest"'),
        (1, ', .policy = "fixed", .kv_types = "sign"'),
    ],
)
def test_a_policy_or_a_format_is_one_file_and_one_row(build, shell, part, options):
    library, run = build
    write_files(library, [blocks("extending.md", "cpp")[part]])
    shell('git apply --unidiff-zero <<<"$ROW"', library, ROW=blocks("extending.md", "diff")[part])
    assert run(options).startswith("1000 tokens")
