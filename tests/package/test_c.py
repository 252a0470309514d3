"""The installed C library and plugin, from outside the checkout."""

import re
import shutil

import pytest

from manual import blocks


@pytest.fixture(scope="module")
def home(source, shell, tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    library = folder / "kvtide"
    shutil.copytree(source, library, ignore=shutil.ignore_patterns("build", "dist"))
    shell(blocks("c.md", "sh")[0], library, HOME=folder)
    shutil.rmtree(library)
    (folder / "main.c").write_text(blocks("c.md", "c")[0])
    return folder


def test_a_c99_program_attends_forks_saves_and_loads(home, shell):
    first, *others = shell(blocks("c.md", "sh")[1], home, HOME=home).splitlines()
    tokens, used, output = map(float, re.findall(r"[\d.]+", first))
    assert tokens == 1001
    assert 200 << 10 < used <= 256 << 10
    assert 0 < output < 1
    assert others == [first, first]


def test_cmake_finds_it_too(home, shell):
    (home / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(example C)\nfind_package(kvtide REQUIRED)\n"
        "add_executable(example main.c)\ntarget_link_libraries(example PRIVATE kvtide::c)\n"
    )
    script = 'cmake -B build -DCMAKE_PREFIX_PATH="$PWD/.local"; cmake --build build; build/example'
    assert "1001 tokens" in shell(script, home)


def test_the_plugin_finds_the_library_beside_it(home, shell):
    linked = shell("ldd .local/lib/libkvtide-llama.so", home)
    assert re.search(rf"libkvtide\.so\.1 => {re.escape(str(home))}", linked)
