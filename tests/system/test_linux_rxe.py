"""Our device against Linux's rxe, in both roles."""

import pytest
from harness import CLIENT, CLIENT6, SERVER, SERVER6, compile_c, converse, guest_on_tap
from harness.every_byte import every_byte_report

roles = pytest.mark.parametrize("role", ["we-serve", "linux-serves"])


@pytest.fixture(scope="module")
def machines():
    compile_c("every_byte.c")
    with guest_on_tap("rxe") as both:
        yield both


def against_linux(machines, role, command, options="", ipv6=False):
    host, guest = machines
    ours = f"softrnic run --netdev eth0 {options} -- {command}"
    if role == "we-serve":
        return converse(host, ours, guest, f"{command} {SERVER6 if ipv6 else SERVER}")
    return converse(guest, command, host, f"{ours} {CLIENT6 if ipv6 else CLIENT}")


@roles
@pytest.mark.parametrize("kind", ["rc", "uc", "ud"])
def test_pingpong(machines, role, kind):
    for side in against_linux(machines, role, f"ibv_{kind}_pingpong -g 1 -c -n 100 -e"):
        assert "100 iters in" in side.stdout and "invalid data" not in side.stdout, str(side)


@pytest.mark.parametrize(
    ("role", "options", "ipv6"),
    [
        ("we-serve", "", False),
        ("linux-serves", "", True),
        ("linux-serves", "--offload", False),
        ("we-serve", "--link kernel", False),
    ],
)
def test_every_byte_arrives(machines, role, options, ipv6):
    """Each run has both devices as requester and as responder, whichever listens."""
    for side in against_linux(machines, role, "every_byte", options, ipv6):
        assert side.stdout == every_byte_report(1500)
