"""A guest with Linux's rxe or siw, which takes any number of commands in one boot."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from .host import CLIENT, CLIENT6, SERVER, SERVER6, Host
from .process import Machine, Process
from .stage import TOOLS, require, scratch, stage

CACHE = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
BOOT_TIMEOUT = 600
LIFETIME = 1800

# Job control gives each command a process group.
AGENT = 'set -m; echo ready; while read -r line; do eval "$line"; done'
LISTENING = "grep -q ':0000 0A ' /proc/net/tcp /proc/net/tcp6 || rdma resource show cm_id | grep -q LISTEN"


class GuestProcess(Process):
    def __init__(self, command: str, guest: "Guest") -> None:
        super().__init__(command, Path(tempfile.mkdtemp(dir=guest.directory)))
        self._guest = guest
        here = self.directory
        (here / "command").write_text(command)
        guest.tell(
            f"(cd {guest.directory}; bash {here}/command >>{here}/stdout 2>>{here}/stderr; echo $? >{here}/status)"
            f" </dev/null & echo $! >{here}/group"
        )

    def poll(self) -> int | None:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int((self.directory / "status").read_text())
        assert self._guest.machine.poll() is None, f"the guest stopped: {self._guest.machine.result()}"
        return None

    def kill(self) -> None:
        here = self.directory
        self._guest.tell(f"kill -KILL -- -$(<{here}/group) && wait $(<{here}/group); echo 137 >{here}/status")
        self.wait(check=False)


class Guest(Machine):
    """Has the device rxe0 or siw0 on its eth0, and sees the host's files read-only."""

    def __init__(self, host: Host, options: str) -> None:
        self.directory = scratch()
        """Where commands start. Both sides can write there."""
        commands = scratch() / "commands"
        os.mkfifo(commands)
        self._commands = os.open(commands, os.O_RDWR)
        self.machine = host.start(
            f"cd {stage()} && XDG_CACHE_HOME={shlex.quote(str(CACHE))} exec kernel-vm {options} --timeout {LIFETIME}"
            f" --share {self.directory} --input {commands} -- bash -c {shlex.quote(AGENT)}"
        )

    def tell(self, line: str) -> None:
        os.write(self._commands, f"{line}\n".encode())

    def start(self, command: str) -> GuestProcess:
        return GuestProcess(command, self)

    def is_listening(self) -> bool:
        return self.run(LISTENING, check=False).status == 0

    def stop(self) -> None:
        self.machine.popen.terminate()
        self.machine.wait(check=False)
        os.close(self._commands)


@contextlib.contextmanager
def guest_on_tap(driver: str = "rxe", mtu: int = 1500) -> Iterator[tuple[Host, Guest]]:
    """A host at SERVER and a guest at CLIENT, each with an eth0 that leads to the other."""
    require("qemu-system-x86_64", "busybox", "rdma")
    if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
        pytest.skip("/dev/net/tun is not available")
    prepare_guest()
    with Host() as host:
        host.run("ip tuntap add eth0 mode tap")
        host.bring_up(mtu, SERVER, SERVER6)
        guest = Guest(host, f"--driver {driver} --tap eth0 --mtu {mtu} --addr {CLIENT}/24 --addr {CLIENT6}/64")
        try:
            guest.machine.wait_for("^ready", BOOT_TIMEOUT)
            host.wait_for_link()
            yield host, guest
        finally:
            guest.stop()


def prepare_guest() -> None:
    """Fills the kernel's cache from here, since a test host cannot reach a package mirror."""
    done = subprocess.run([TOOLS / "kernel-vm", "--prepare"], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        pytest.skip(f"no guest kernel: {done.stderr}")
