"""`softrnic run` as a parent: settings, streams, signals and status."""

import os
import pty
import select
import signal
import subprocess
from pathlib import Path

import pytest
from harness import wait_until
from harness.stage import environment


def state(pid):
    """A process's state letter, with Z also for one that is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


@pytest.mark.parametrize("status", [0, 1, 42, 255])
def test_exit_status_is_the_programs(host, status):
    result = host.run(f"softrnic run -- sh -c 'exit {status}'", check=False)
    assert (result.status, result.output) == (status, "")


@pytest.mark.parametrize("number", [signal.SIGSEGV, signal.SIGKILL, signal.SIGPIPE])
def test_death_by_signal_is_repeated(host, number):
    assert host.run(f"softrnic run -- sh -c 'ulimit -c 0; kill -{number} $$'", check=False).status == -number


def test_streams_and_arguments_pass_unchanged(host):
    script = 'cat; printf "[%s]" "$@" >&2; echo third >&3'
    result = host.run(f"printf 'a\\0b' | softrnic run -- sh -c '{script}' sh '' 'x y' --check $'\\xff' 3>extra")
    assert (result.stdout, result.stderr) == ("a\0b", "[][x y][--check][\ufffd]")
    assert (host.directory / "extra").read_text() == "third\n"


def test_program_inherits_no_descriptor_mask_or_disposition_of_ours(host):
    probe = "grep -E '^Sig(Blk|Ign)' /proc/self/status", "ls /proc/self/fd"
    for command in probe:
        plain = host.run(f"trap '' HUP; {command}").stdout
        assert host.run(f"trap '' HUP; softrnic run --capture c.pcapng -- {command}").stdout == plain


def test_status_survives_an_ignored_sigchld(host):
    assert host.run("env --ignore-signal=CHLD softrnic run -- sh -c 'exit 7'", check=False).status == 7


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "RTMIN"])
def test_signals_are_passed_on(host, name):
    script = f'trap "exit 9" {name}; echo ready; sleep 100 & wait'
    run = host.start(f"env --default-signal softrnic run -- bash -c '{script}'")
    run.wait_for("ready")
    os.kill(run.pid, getattr(signal, f"SIG{name}"))
    assert run.wait(check=False).status == 9


def test_killing_run_kills_the_program(host):
    run = host.start("softrnic run -- sh -c 'echo $$; exec sleep 100'")
    run.wait_for(r"\d+\n")
    os.kill(run.pid, signal.SIGKILL)
    wait_until(lambda: state(int(run.result().stdout)) == "Z", "the program to die", 30)


def test_stop_and_continue_reach_both():
    # A group of its own in our session: the kernel does not stop orphaned groups.
    command = ["softrnic", "run", "--", "sh", "-c", "echo $$; exec sleep 100"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, process_group=0) as run:
        try:
            both = run.pid, int(run.stdout.readline())
            for number, expected in (signal.SIGTSTP, {"T"}), (signal.SIGCONT, {"S"}):
                run.send_signal(number)
                wait_until(lambda expected=expected: set(map(state, both)) == expected, f"state {expected}", 30)
        finally:
            run.kill()


def test_control_c_arrives_once():
    # The program takes each SIGINT at once, and SIGTERM then queues behind any copy from `run`.
    counter = """
import signal
wanted = {signal.SIGINT, signal.SIGTERM}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while signal.sigwait(wanted) == signal.SIGINT:
    print("interrupt", flush=True)
print("end", flush=True)
"""
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", "softrnic", "run", "--", "/usr/bin/python3", "-c", counter]
    seen = bytearray()

    def shows(word):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 1000))
        return word in seen

    with subprocess.Popen(command, env=environment(), stdin=theirs, stdout=theirs) as run:
        try:
            wait_until(lambda: shows(b"ready"), "the program")
            run.send_signal(signal.SIGSTOP)
            os.write(ours, b"\x03")
            wait_until(lambda: shows(b"interrupt"), "the interrupt")
            run.send_signal(signal.SIGCONT)
            run.terminate()
            wait_until(lambda: shows(b"end"), "the end")
            assert (seen.count(b"interrupt"), run.wait(30)) == (1, 0)
        finally:
            run.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    ("program", "status", "cause"),
    [("no-such-thing", 127, "PATH"), ("./absent", 127, "No such file"), ("/etc/passwd", 126, "Permission denied")],
)
def test_a_program_that_cannot_start_is_named(host, program, status, cause):
    result = host.run(f"softrnic run -- {program}", check=False)
    assert result.status == status and program in result.stderr and cause in result.stderr, str(result)


@pytest.mark.parametrize(
    ("variables", "options", "words"),
    [
        ("", "--transport ib", ["--transport", "ib", "roce", "iwarp"]),
        ("SOFTRNIC_CHECK=loud", "", ["SOFTRNIC_CHECK", "loud", "off, warn, fail"]),
        ("", "--seed -3", ["--seed", "-3", "whole number"]),
        ("", "--name a/b", ["--name", "a/b", "letters"]),
        ("", "--fault dorp=1%", ["dorp", "drop"]),
        ("", "--transport iwarp --fault drop=1%", ["pair"]),
        ("", "--transport iwarp --mpa crc=maybe", ["crc", "maybe", "on"]),
        ("", "--profile connectx99", ["connectx99", "connectx5"]),
        ("", "--netdev eth7", ["eth7", "eth0"]),
        ("", "--netdev eth0", ["CAP_NET_RAW", "--link kernel"]),
        ("", "--capture /absent/c.pcapng", ["/absent/c.pcapng", "No such file"]),
    ],
)
def test_bad_settings_are_refused_before_the_program_starts(hosts, variables, options, words):
    host = hosts[0].nobody
    host.run("echo precious >old")
    result = host.run(f"{variables} SOFTRNIC_CAPTURE=old softrnic run {options} -- echo started", check=False)
    assert (result.status, result.stdout) == (2, ""), str(result)
    assert all(word in result.stderr for word in words), result.stderr
    assert (host.directory / "old").read_text() == "precious\n"


def test_an_option_overrides_its_variable(host):
    assert "first" in host.run("SOFTRNIC_NAME=first softrnic run -- ibv_devices").stdout
    listing = host.run("SOFTRNIC_NAME=first softrnic run --name second -- ibv_devices").stdout
    assert "second" in listing and "first" not in listing


def test_each_interface_is_a_device(host):
    host.run("ip link add left mtu 9000 up type veth peer name right && ip link set right up")
    listing = host.run("softrnic run --netdev left --netdev right -- ibv_devinfo").stdout
    words = [line.split()[1] for line in listing.splitlines() if "hca_id" in line or "active_mtu" in line]
    assert words == ["softrnic0", "4096", "softrnic1", "1024"]


def test_relative_paths_survive_a_change_of_directory(host):
    shown = host.run("softrnic run --capture c.pcapng -- sh -c 'cd /; echo $SOFTRNIC_CAPTURE'").stdout
    assert shown == f"{host.directory}/c.pcapng\n"
