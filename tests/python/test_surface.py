"""The public surface is what docs/surface.md lists: nothing leaves it, or joins it unseen."""

import dataclasses
import importlib
import inspect
import re
import subprocess
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

from helpers import TESTDATA
from kvtide import _core
from kvtide._cli import native
from kvtide._cli.llama import PLUGIN
from kvtide._cli.main import _COMMANDS
from kvtide._options import Options
from manual import ROOT, blocks

COMMANDS = [*(module.NAME for module in _COMMANDS), *native.COMMANDS]


def entries(block):
    """An indented line continues the one before."""
    return re.sub(r"\n +", " ", block).splitlines()


def signature(function):
    plain = [
        parameter.replace(annotation=parameter.empty)
        for name, parameter in inspect.signature(function).parameters.items()
        if name not in ("self", "cls")
    ]
    return str(inspect.Signature(plain))


def describe(name, thing):
    if inspect.isfunction(thing):
        return [name + signature(thing)]
    if issubclass(thing, Exception):
        return [f"{name}: {thing.__base__.__name__}"]
    if dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
        return [f"{name} {{{', '.join(thing.__annotations__)}}}"]
    made_by_client = thing.__module__.startswith("kvtide.client")
    lines = [name + ("" if made_by_client else signature(thing.__init__))]
    for member in sorted(member for member in vars(thing) if not member.startswith("_")):
        value = getattr(thing, member)
        lines.append(f"{thing.__name__}.{member}{signature(value) if callable(value) else ''}")
    return lines


def python_surface():
    lines = [f"options: {', '.join(Options.__annotations__)}"]
    for module in map(importlib.import_module, ("kvtide", "kvtide.hf", "kvtide.client")):
        for name in module.__all__:
            lines += describe(f"{module.__name__}.{name}", getattr(module, name))
    return lines


def help_of(name, command):
    if name not in native.COMMANDS:
        return command(name, "--help")[1]
    line = [native.SERVER] if name == "serve" else [native.REPLAY, name]
    return subprocess.check_output([*line, "--help"], text=True)


def flags_in(text):
    """Those that begin an option's entry."""
    starts = re.findall(r"^  (-.*?)(?:  |$)", text, re.MULTILINE)
    flags = re.findall(r"(?:^|,) ?(--?[a-z][a-z-]*)", ",".join(starts))
    return sorted(set(flags) - {"-h", "--help", "--version"})


def test_python_has_what_is_listed():
    assert entries(blocks("surface.md", "text")[0]) == python_surface()


def test_the_commands_have_the_listed_flags(command):
    found = [f"{name}: {' '.join(flags_in(help_of(name, command)))}" for name in COMMANDS]
    assert entries(blocks("surface.md", "text")[1]) == found


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example(name, command):
    assert f"example:\n  kvtide {name} " in help_of(name, command)


def test_the_listed_cpp_names_are_held_by_the_compiler():
    held = set(re.findall(r"\w+", (ROOT / "tests" / "cachemgr" / "surface.cc").read_text()))
    for entry in entries(blocks("surface.md", "text")[2]):
        header, names = entry.split(": ")
        assert header in (ROOT / "cmake" / "install.cmake").read_text()
        assert set(re.findall(r"\w+", names)) - held == set()


def exports(library):
    listing = subprocess.check_output(["nm", "-D", "--defined-only", library], text=True)
    return set(re.findall(r" [^A] (\w+)", listing))


def test_the_shared_libraries_export_only_what_is_listed():
    listed = {f"kvtide_{name}" for name in blocks("surface.md", "text")[3].split()}
    assert exports(PLUGIN.with_name("libkvtide.so")) == listed
    assert exports(PLUGIN) == {"ggml_backend_init"}


def promises(path):
    """Every field, enum value and call in a descriptor set, with all that a client relies on."""

    def walk(scope, part):
        for kind, items in part.ListFields():
            if kind.name in ("field", "value", "method"):
                yield from (f"{scope}: {item}" for item in items)
            elif kind.name in ("message_type", "nested_type", "enum_type", "service"):
                for item in items:
                    yield from walk(f"{scope}.{item.name}", item)

    files = descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes()).file
    return {promise for file in files for promise in walk(file.package, file)}


def test_the_protocol_keeps_every_released_field_and_call():
    released = promises(TESTDATA / "protocol-v1.desc")
    assert len(released) > 200
    assert released - promises(Path(_core.__file__).with_name("api.desc")) == set()
