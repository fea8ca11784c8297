"""What a new user does first, with nothing but the binary and no privilege."""

import re
import time
from pathlib import Path

import pytest


def test_demo(newcomer):
    assert "match" in newcomer.run("softrnic demo").stdout


def test_pingpong_on_one_host(newcomer):
    server = newcomer.serve("softrnic run -- ibv_rc_pingpong -g 1")
    client = newcomer.run("softrnic run -- ibv_rc_pingpong -g 1 localhost")
    for side in server.wait(), client:
        assert "8192000 bytes in" in side.stdout and not side.stderr, str(side)


def test_perftest_across_a_pair(newcomer):
    result = newcomer.run("softrnic pair --server 'ib_send_bw' --client 'ib_send_bw 10.77.0.1'")
    for label in "server", "client":
        assert re.search(rf"^\[{label}\]  65536\s+1000\s", result.stdout, re.MULTILINE), str(result)


def activity(pid):
    """The clock ticks used and the wake-ups had by all threads of a process."""
    ticks = wakeups = 0
    for task in Path(f"/proc/{pid}/task").iterdir():
        ticks += sum(map(int, (task / "stat").read_text().rpartition(")")[2].split()[11:13]))
        wakeups += sum(map(int, re.findall(r"ctxt_switches:\s+(\d+)", (task / "status").read_text())))
    return ticks, wakeups


@pytest.mark.parametrize("options", ["", "--netdev eth0", "--netdev eth0 --link kernel", "--transport iwarp"])
def test_an_idle_device_uses_no_cpu(hosts, options):
    program = "rping -s" if "iwarp" in options else "ibv_rc_pingpong -g 1"
    run = hosts[0].serve(f"softrnic run {options} -- sh -c 'echo $$; exec {program}'")
    processes = run.pid, int(run.result().stdout.split()[0])
    # Start-up and the interface's first router solicitations may take any time; a poll never ends.
    for _ in range(10):
        before = list(map(activity, processes))
        time.sleep(1.2)
        if list(map(activity, processes)) == before:
            assert run.poll() is None
            return
    pytest.fail(f"never quiet: ticks and wake-ups went from {before} to {list(map(activity, processes))}")
