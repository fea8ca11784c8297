"""A server and its client, both on our device. In commands, `{server}` is the server's address."""

import re
import shlex

from .host import SERVER, Host
from .process import TIMEOUT, Result, converse

LINKS = ["same-host", "veth-1500", "veth-9000"]


def same_host(
    server: str, client: str, options: str = "", *, nobody: bool = False, timeout: float = TIMEOUT, check: bool = True
) -> tuple[Result, Result]:
    """Runs each under its own `softrnic run OPTIONS`, on one new host."""
    server, client = (
        f"softrnic run {options} -- bash -c {shlex.quote(command.replace('{server}', '127.0.0.1'))}"
        for command in (server, client)
    )
    with Host() as host:
        side = host.nobody if nobody else host
        return converse(side, server, side, client, timeout, check)


def pair(
    server: str,
    client: str,
    options: str = "",
    *,
    mtu: int = 1500,
    nobody: bool = False,
    timeout: float = TIMEOUT,
    check: bool = True,
) -> tuple[Result, Result]:
    """Runs them through `softrnic pair OPTIONS`. Both results have the status of the whole."""
    server, client = (
        f"exec bash -c {shlex.quote(command.replace('{server}', SERVER))}" for command in (server, client)
    )
    sides = f"--server {shlex.quote(server)} --client {shlex.quote(client)}"
    with Host() as host:
        command = f"softrnic pair {options} --mtu {mtu} --timeout {timeout} {sides}"
        whole = (host.nobody if nobody else host).run(command, timeout + 30, check)

    def part(label: str, command: str) -> Result:
        lines = re.compile(rf"^\[{label}\] (.*\n)", re.MULTILINE)
        return Result(command, whole.status, "".join(lines.findall(whole.stdout)), "".join(lines.findall(whole.stderr)))

    return part("server", server), part("client", client)


def talk(
    link: str, server: str, client: str, options: str = "", *, timeout: float = TIMEOUT, check: bool = True
) -> tuple[Result, Result]:
    """Runs them on one of LINKS."""
    if link == "same-host":
        return same_host(server, client, options, timeout=timeout, check=check)
    return pair(server, client, options, mtu=int(link.removeprefix("veth-")), timeout=timeout, check=check)
