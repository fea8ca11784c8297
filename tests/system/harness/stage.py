"""A directory that every user and the guest can read, with the programs under test in it."""

import atexit
import functools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
DATA = ROOT / "tests/data"
TOOLS = ROOT / "tests/tools"
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


def require(*programs: str) -> None:
    """Skips the test unless these programs are installed."""
    for program in programs:
        if not shutil.which(program, path=environment()["PATH"]):
            pytest.skip(f"{program} is not installed")


def binary() -> Path:
    if given := os.environ.get("SOFTRNIC_BIN"):
        return Path(given)
    subprocess.run(["cargo", "build", "--quiet", "--bin", "softrnic"], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug/softrnic"


@functools.cache
def stage() -> Path:
    # The checkout may be closed to other users, and the guest is given a directory under /tmp.
    path = Path(tempfile.mkdtemp(prefix="softrnic-test-", dir="/tmp"))
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    path.chmod(0o755)
    (path / "bin").mkdir()
    shutil.copy(binary(), path / "bin/softrnic")
    for tool in TOOLS.iterdir():
        shutil.copy(tool, path / "bin")
    return path


def scratch() -> Path:
    """A new directory that every user can write to."""
    path = Path(tempfile.mkdtemp(dir=stage()))
    path.chmod(0o1777)
    return path


def environment() -> dict[str, str]:
    """What commands start with: no Rust on PATH, and none of the caller's settings."""
    return {"PATH": f"{stage()}/bin:{SYSTEM_PATH}", "HOME": str(stage()), "LANG": "C.UTF-8"}


@functools.cache
def compile_c(
    source: str | Path, *flags: str, libraries: tuple[str, ...] = ("ibverbs", "rdmacm"), cc: str = "cc"
) -> Path:
    """Compiles a file, by default in tests/programs, against the system's rdma-core.

    The program is on PATH under the file's stem, and its full path is returned.
    """
    require(cc)
    file = ROOT / "tests/programs" / source
    program = stage() / "bin" / file.stem
    options = ["-O1", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", *flags]
    command = [cc, str(file), "-o", str(program), *options, *(f"-l{name}" for name in libraries)]
    built = subprocess.run(command, env=environment(), capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stderr
    return program
