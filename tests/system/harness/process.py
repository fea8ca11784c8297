"""Running commands, wherever they run."""

import abc
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

# Only a failing test waits this long, so it is generous for a loaded machine.
TIMEOUT = 120.0


def wait_until(condition: Callable[[], object], what: str | Callable[[], str], timeout: float = TIMEOUT) -> None:
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"waited {timeout} s for {what if isinstance(what, str) else what()}"
        time.sleep(0.01)


@dataclass(frozen=True)
class Result:
    command: str
    status: int | None
    """Negative for death by a signal on a host, and None while the command runs."""
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr

    def __str__(self) -> str:
        return f"`{self.command}` (status {self.status})\n{self.output[-8000:]}"


class Process(abc.ABC):
    """A command whose output goes to two files in `directory`."""

    def __init__(self, command: str, directory: Path) -> None:
        self.command = command
        self.directory = directory
        for name in "stdout", "stderr":
            (directory / name).touch()

    @abc.abstractmethod
    def poll(self) -> int | None:
        """The exit status, if there is one yet."""

    @abc.abstractmethod
    def kill(self) -> None:
        """Ends the command's whole process group."""

    def result(self) -> Result:
        """What has happened so far."""
        status = self.poll()
        stdout, stderr = ((self.directory / name).read_text(errors="replace") for name in ("stdout", "stderr"))
        return Result(self.command, status, stdout, stderr)

    def wait(self, timeout: float = TIMEOUT, check: bool = True) -> Result:
        wait_until(lambda: self.poll() is not None, lambda: f"the end of {self.result()}", timeout)
        result = self.result()
        assert not check or result.status == 0, str(result)
        return result

    def wait_for(self, pattern: str, timeout: float = TIMEOUT) -> None:
        """Waits for matching output. C programs need `stdbuf -oL` or fflush to print it in time."""

        def seen() -> bool:
            result = self.result()
            found = re.search(pattern, result.output, re.MULTILINE)
            assert found or result.status is None, f"{pattern!r} never came from {result}"
            return bool(found)

        wait_until(seen, lambda: f"{pattern!r} from {self.result()}", timeout)


class Machine(abc.ABC):
    """A host or a guest."""

    @abc.abstractmethod
    def start(self, command: str) -> Process:
        """Starts a command, which ends with the machine at the latest."""

    @abc.abstractmethod
    def is_listening(self) -> bool:
        """Whether anything listens, on TCP or the connection manager, or has joined a group."""

    def run(self, command: str, timeout: float = TIMEOUT, check: bool = True) -> Result:
        process = self.start(command)
        try:
            return process.wait(timeout, check)
        finally:
            if process.poll() is None:
                process.kill()

    def serve(self, command: str, timeout: float = TIMEOUT) -> Process:
        """Starts a server, and waits until it listens or ends."""
        server = self.start(command)
        wait_until(
            lambda: self.is_listening() or server.poll() is not None,
            lambda: f"a listener from {server.result()}",
            timeout,
        )
        return server


def converse(
    server_side: Machine, server: str, client_side: Machine, client: str, timeout: float = TIMEOUT, check: bool = True
) -> tuple[Result, Result]:
    """Runs a server and then its client to their ends. A failure shows the output of both."""
    both = [server_side.serve(server, timeout), client_side.start(client)]

    def report() -> str:
        return "\n".join(str(process.result()) for process in both)

    def over() -> bool:
        statuses = [process.poll() for process in both]
        assert not (check and any(statuses)), report()
        return None not in statuses

    try:
        wait_until(over, report, timeout)
    finally:
        for process in both:
            if process.poll() is None:
                process.kill()
    return both[0].result(), both[1].result()
