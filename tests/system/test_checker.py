"""The checker on the example mistakes, and on stock programs that make none."""

import os
import re
import signal

import pytest
from harness import ROOT, Host, compile_c, pair, same_host
from harness.checker import FOUND, assert_stock_verdict, findings

EXAMPLES = ROOT / "examples/mistakes"
HEX = "0x[0-9a-f]+"
transports = pytest.mark.parametrize("transport", ["roce", "iwarp"])

ROCE_ONLY = {
    "no_grh": r"is_global is 0, but RoCE has no LIDs and needs the GRH: set it to 1",
    "wrong_gid_index": r"sgid_index is 0 \(fe80:.*dgid is 127.0.0.1.*the GIDs are .*1 \(127.0.0.1\)",
    "missing_attribute": r"attr_mask lacks IBV_QP_MIN_RNR_TIMER, which RC needs to go from INIT to RTR",
    "path_mtu_mismatch": r"carries 4096 bytes, but this QP's path MTU is 1024: give both ends the same path_mtu",
    "psn_mismatch": r"RETRY_EXC_ERR.*expects PSN 0x000000, but this QP sends 0x001234.*as its rq_psn",
    "peer_not_ready": r"since it is in INIT: move it to RTR before its peer sends",
    "ud_receive_too_small": r"holds 64 bytes, but the datagram needs 104: .*40 bytes for the GRH",
}
BOTH = {
    "no_receive": r"no receive posted.*[Pp]ost (the|each) receive before",
    "receive_too_small": r"LOC_LEN_ERR.*holds 64 bytes, but the message has 100 or more: post a larger one",
    "wrong_lkey": rf"LOC_PROT_ERR.*key {HEX} belongs to another protection domain",
    "wrong_rkey": rf"key {HEX} names no region or window here",
    "out_of_bounds": rf"64 bytes at {HEX} are outside key {HEX}, which covers 4096 bytes at {HEX}",
    "missing_access": rf"key {HEX} lacks IBV_ACCESS_REMOTE_WRITE: its access is IBV_ACCESS_LOCAL_WRITE",
    "unsignaled_sends": r"full \(head 4, tail 0, capacity 4\) of unsignaled requests.*Set IBV_SEND_SIGNALED",
    "cq_overrun": r"overran: a completion came while all 3 entries were unpolled.*Make the queue as large",
}
HIDDEN = {
    "buffer_changed": rf"its buffer, 64 bytes at {HEX}, was changed before its completion was polled",
    "dereg_outstanding": r"still has requests outstanding in the region: 1 send and 0 receive",
}
STRICT = {
    "last_byte_polling": "came before the rest",
    "opcode_of_failure": "took a flushed receive for a send",
}
MISTAKES = [(name, "roce") for name in ROCE_ONLY] + [(name, t) for name in BOTH for t in ("roce", "iwarp")]


@pytest.fixture(scope="module")
def host():
    with Host() as host:
        yield host


def example(name):
    return compile_c(EXAMPLES / f"{name}.c")


def test_every_example_is_tested():
    tested = {*ROCE_ONLY, *BOTH, *HIDDEN, *STRICT, "unacknowledged_events", "leak"}
    assert {path.stem for path in EXAMPLES.glob("*.c")} == tested


@pytest.mark.parametrize(("name", "transport"), MISTAKES)
def test_mistake_is_explained_once_and_its_fix_passes(host, name, transport):
    run = f"softrnic run --transport {transport}"
    warned = host.run(f"{run} -- {example(name)}")
    assert len(re.findall(f"^softrnic: .*{(ROCE_ONLY | BOTH)[name]}", warned.stderr, re.MULTILINE)) == 1, str(warned)
    assert "leaked" not in warned.stderr
    assert host.run(f"{run} --check fail -- {name}", check=False).status == FOUND
    fixed = host.run(f"{run} --check fail --profile strict -- {name} fixed")
    assert not findings(fixed) and "error" not in fixed.stdout, str(fixed)


@transports
@pytest.mark.parametrize("name", HIDDEN)
def test_what_hardware_hides_is_found_only_under_fail(host, name, transport):
    run = f"softrnic run --transport {transport}"
    assert host.run(f"{run} -- {example(name)}").stderr == ""
    failed = host.run(f"{run} --check fail -- {name}", check=False)
    assert failed.status == FOUND and re.search(HIDDEN[name], failed.stderr), str(failed)
    assert not findings(host.run(f"{run} --check fail -- {name} fixed"))


@transports
@pytest.mark.parametrize("name", STRICT)
def test_strict_catches_what_the_default_lets_pass(host, name, transport):
    run = f"softrnic run --transport {transport}"
    host.run(f"{run} -- {example(name)}")
    caught = host.run(f"{run} --profile strict -- {name}", check=False)
    assert caught.status == 1 and STRICT[name] in caught.stderr, str(caught)
    host.run(f"{run} --profile strict -- {name} fixed")


@transports
def test_blocked_destroy_is_explained_while_it_hangs(host, transport):
    run = f"softrnic run --transport {transport} --check fail -- {example('unacknowledged_events')}"
    stuck = host.start(run)
    stuck.wait_for(r"destroy_cq.* blocked by 1 unacknowledged event.*call ibv_ack_cq_events")
    os.kill(stuck.pid, signal.SIGTERM)
    ended = stuck.wait(check=False)
    assert ended.status == -signal.SIGTERM and "found: unacknowledged-events" in ended.stderr, str(ended)
    assert not findings(host.run(f"{run} fixed"))


def test_leaks_are_listed_and_do_not_fail(host):
    closed = host.run(f"softrnic run --check fail -- {example('leak')}")
    assert re.search(
        rf"at close_device.*: 1 memory region \(4096 bytes at {HEX}\), 1 protection domain$", closed.stderr
    )
    assert host.run("softrnic run --check fail -- leak fixed").stderr == ""
    exited = host.run(f"softrnic run --check fail -- {example('no_grh')} fixed")
    assert re.search(rf"leaked at exit.*: 2 QPs \({HEX}, {HEX}\), 2 completion queues", exited.stderr), str(exited)


def test_off_says_nothing(host):
    assert host.run(f"softrnic run --check off -- {example('no_grh')}").stderr == ""


def test_finding_of_a_killed_grandchild_fails_the_run_and_leaves_no_file(host):
    script = f"cd /; timeout -s KILL 100 {example('unacknowledged_events')} 2>$TMPDIR.log & "
    script += "until grep -qs blocked $TMPDIR.log; do sleep 0.1; done; kill -KILL -- -$!"
    result = host.run(f"mkdir tmp; TMPDIR=$PWD/tmp softrnic run --check fail -- bash -c '{script}'", check=False)
    assert result.status == FOUND, str(result)
    assert not list((host.directory / "tmp").iterdir())


def test_finding_of_another_user_fails_the_run(host):
    drop = "setpriv --reuid=65534 --regid=65534 --clear-groups"
    if host.run(f"{drop} true", check=False).status:
        drop = "unshare --map-user=65534"
    mistake = f"{drop} {example('no_grh')}"
    result = host.run(f"XDG_CACHE_HOME=$PWD/cache softrnic run --check fail -- {mistake}", check=False)
    assert result.status == FOUND, str(result)


def test_pair_fails_on_a_finding_of_either_side():
    mistake = example("missing_attribute")
    server = f"{mistake}; echo ready; sleep 100"
    assert pair(server, "true", "--check fail --ready ready --stop-server", check=False)[0].status == FOUND
    assert pair("echo ready", str(mistake), "--check fail --ready ready", check=False)[0].status == FOUND


@transports
def test_trials_are_silent_and_a_refusal_that_ends_the_program_is_not(host, transport):
    run = f"softrnic run --transport {transport} --profile e810"
    probed = host.run(f"{run} -- {compile_c('probe_limits.c')}")
    assert (probed.stdout, probed.stderr) == ("inline 64, cqe 524288, windows 0\n", "")
    assert not findings(host.run(f"{run} --check fail -- probe_limits"))
    crashed = host.run(f"ulimit -c 0; {run} -- probe_limits 7", check=False)
    assert findings(crashed)[-1].endswith("create_qp failed: cap.max_send_sge is 7, but must be 0 to 6"), str(crashed)
    assert "cqe" not in crashed.stderr


PERFTEST = [f"ib_{verb}_{measure} -F -n 100" for verb in ("send", "write", "read") for measure in ("bw", "lat")]
VERBS_PROGRAMS = [
    *(f"ibv_{kind}_pingpong -g 1 -c -n 100 {events}" for kind in ("rc", "uc", "ud") for events in ("", "-e")),
    *PERFTEST,
    *("ib_atomic_bw -F -n 100", "ib_atomic_lat -F -n 100", "ib_send_bw -F -n 100 -b", "ib_send_lat -F -n 100 -I 0"),
]
CM_PROGRAMS = [
    ("rping -s -V -C 20", "rping -c -V -C 20 -a {server}"),
    ("ucmatose", "ucmatose -s {server}"),
    ("rdma_server", "rdma_client -s {server}"),
    *((f"{command} -R", f"{command} -R {{server}}") for command in PERFTEST),
]
STOCK = [
    *(("roce", command, command + " {server}") for command in VERBS_PROGRAMS),
    ("roce", "udaddy", "udaddy -s {server}"),
    ("roce", "mckey -m 239.1.2.3 -b 127.0.0.1", "mckey -m 239.1.2.3 -b 127.0.0.1 -s"),
    *((transport, *commands) for transport in ("roce", "iwarp") for commands in CM_PROGRAMS),
]


@pytest.mark.parametrize(("transport", "server", "client"), STOCK)
def test_stock_programs_pass(transport, server, client):
    # Whatever `warn` would say, `fail` says too.
    assert_stock_verdict(*same_host(server, client, f"--transport {transport} --check fail", check=False))
