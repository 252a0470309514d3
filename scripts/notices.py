"""Adds to a repaired wheel the licence notices of everything that it holds of other projects.

That is each library that auditwheel bundled, and each header, source file and archive that the
build took from outside the checkout. A notice comes from the package that installed the file. If
there is no such package, or it has no notice, no wheel is written.
"""

import argparse
import importlib.metadata
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
COMMON_LICENCES = Path("/usr/share/common-licenses")

Notices = dict[str, bytes]  # By PACKAGE/FILE.


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def compiled_in(build: Path) -> set[Path]:
    """The files of other projects that the compiler read, and the archives that were linked."""
    read = re.findall(r"^    (.+)$", output("ninja", "-C", build, "-t", "deps"), re.MULTILINE)
    if not read:
        sys.exit(f"{build} records no compiled file; it must be the build that made the wheel")
    archives = re.findall(r"(?<!\S)/\S+\.a(?!\S)", output("ninja", "-C", build, "-t", "commands"))
    files = {(build / name).resolve() for name in {*read, *archives}}
    # An environment, or Python itself, may lie inside the checkout.
    python = [Path(sysconfig.get_path(part)).resolve() for part in ("purelib", "include")]
    return {f for f in files if inside(f, python) or not inside(f, [CHECKOUT, build])}


def inside(file: Path, folders: Iterable[Path]) -> bool:
    return any(map(file.is_relative_to, folders))


def bundled(wheel: Path) -> set[Path]:
    """The system's libraries of which the unpacked wheel has copies."""
    cached = re.findall(r"=> (.+)", output("/sbin/ldconfig", "-p"))
    system = {path.name: path for path in (Path(name).resolve() for name in cached)}
    originals = set()
    for copy in wheel.glob("*.libs/*"):
        name = re.sub(r"(-[0-9a-f]{8})+(?=\.)", "", copy.name, count=1)  # auditwheel's digest.
        if name not in system:
            sys.exit(f"the wheel bundles {copy.name}, but the system has no {name} with a notice")
        originals.add(system[name])
    return originals


def from_python(files: set[Path]) -> tuple[Notices, set[Path]]:
    """The notices of Python and its packages, and which of the files those cover."""
    notices: Notices = {}
    covered: set[Path] = set()
    for package in importlib.metadata.distributions():
        paths = {Path(str(file.locate())).resolve() for file in package.files or []}
        if not (used := paths & files):
            continue
        licences = [path for path in paths if re.match("LICEN[CS]E|COPYING|NOTICE", path.name)]
        if not licences:
            sys.exit(f"the Python package {package.name} has no licence notice")
        notices |= {f"{package.name}/{path.name}": path.read_bytes() for path in licences}
        # nanobind carries a hash map whose licence stands only at the top of its headers.
        for path in used:
            comment = re.match(rb"\s*/\*.*?\*/", path.read_bytes(), re.DOTALL)
            if comment and b"Permission is hereby granted" in comment[0]:
                notices[f"{package.name}/{path.name}.txt"] = comment[0] + b"\n"
        covered |= used

    headers = Path(sysconfig.get_path("include")).resolve()
    if used := {file for file in files if file.is_relative_to(headers)}:
        notices["python/LICENSE.txt"] = read(Path(sysconfig.get_path("stdlib"), "LICENSE.txt"))
    return notices, covered | used


def from_system(files: set[Path]) -> Notices:
    """The notices of the Debian packages that own the files, and the licences that they cite."""
    # dpkg may know a file in /usr/lib by its name under /lib.
    names = {str(file): file for file in files}
    names |= {name.removeprefix("/usr"): file for name, file in names.items()}
    found = subprocess.run(
        ["dpkg-query", "--search", *names],
        capture_output=True,
        text=True,
        env=os.environ | {"LC_ALL": "C"},
    )
    lines = re.findall(r"^(?!diversion )([^:, ]+).*: (/.+)$", found.stdout, re.MULTILINE)
    owners = {names[name]: package for package, name in lines}
    if orphans := sorted(files - owners.keys()):
        sys.exit(f"no package owns, and so none has a notice for: {', '.join(map(str, orphans))}")

    notices = {}
    for package in set(owners.values()):
        text = notices[f"{package}/copyright"] = read(Path("/usr/share/doc", package, "copyright"))
        for name in re.findall(rf"{COMMON_LICENCES}/([\w.-]*\w)", text.decode(errors="replace")):
            notices[f"common-licenses/{name}"] = read(COMMON_LICENCES / name)
    return notices


def read(notice: Path) -> bytes:
    if not notice.is_file():
        sys.exit(f"the notice {notice} is missing; install its package again, with its documents")
    return notice.read_bytes()


def add(notices: Notices, wheel: Path) -> None:
    """Writes the notices into the unpacked wheel, and lists them in its metadata."""
    (info,) = wheel.glob("*.dist-info")
    listed = ""
    for name, text in sorted(notices.items()):
        path = info / "licenses" / "third-party" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text)
        listed += f"\nLicense-File: third-party/{name}"
    fields, gap, description = (info / "METADATA").read_bytes().partition(b"\n\n")
    (info / "METADATA").write_bytes(fields.rstrip() + listed.encode() + gap + description)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the Ninja build that made the wheel")
    parser.add_argument("wheel", type=Path)
    parser.add_argument("destination", type=Path, help="a folder for the new wheel")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        output(sys.executable, "-m", "wheel", "unpack", "--dest", folder, arguments.wheel)
        (unpacked,) = Path(folder).iterdir()
        files = compiled_in(arguments.build.resolve()) | bundled(unpacked)
        notices, covered = from_python(files)
        notices |= from_system(files - covered)
        add(notices, unpacked)
        arguments.destination.mkdir(parents=True, exist_ok=True)
        output(sys.executable, "-m", "wheel", "pack", "--dest-dir", arguments.destination, unpacked)
    print("Notices of:", *sorted({name.split("/")[0] for name in notices}))


if __name__ == "__main__":
    main()
