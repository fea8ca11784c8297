"""`--capture` and packet faults with unmodified programs, read back by tshark and by `decode`."""

import json
import shlex
import signal

import pytest
from harness import SERVER, converse, require, tshark, wait_until
from harness.stage import scratch

PINGS = 20
SIZE = 5000
LINKS = ["same-host", "raw", "raw --offload", "kernel"]
TRANSPORTS = ["roce", "iwarp"]


def rping(address, count=PINGS):
    return f"rping -s -V -S {SIZE} -C {count}", f"rping -c -V -S {SIZE} -C {count} -a {address}"


def decode(host, path):
    *packets, summary = map(json.loads, host.run(f"softrnic decode --json {path}").stdout.splitlines())
    return packets, summary


def converse_on(host, link, options, count=PINGS):
    """Runs rping with both ends in one capture."""
    require("rping")
    path = scratch() / "rping.pcapng"
    options += f" --capture {path}"
    if link == "same-host":
        server, client = (f"softrnic run {options} -- {side}" for side in rping("127.0.0.1", count))
        converse(host, server, host, client)
    else:
        server, client = map(shlex.quote, rping(SERVER, count))
        host.run(f"softrnic pair --link {link} {options} --server {server} --client {client}")
    return path


def data_moved(packets):
    """The bytes of Writes and of Read responses."""
    parts = [part for packet in packets for part in packet.get("fpdus", [packet])]
    names = [(part["opcode_name"].upper().replace(" ", "_"), part.get("data_length", 0)) for part in parts]
    return [sum(length for name, length in names if kind in name) for kind in ("WRITE", "READ_RESPONSE")]


def first_copies(packets):
    return [packet for packet in packets if all(note["kind"] != "retransmission" for note in packet["notes"])]


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("link", LINKS)
def test_each_packet_is_captured_once(host, link, transport):
    path = converse_on(host, link, f"--transport {transport}")
    packets, summary = decode(host, path)
    assert summary["complete"] and not {"gap", "bad_crc", "malformed"} & set(summary["note_counts"])
    # A loaded machine may cause a retransmission, but not one of every packet.
    assert summary["note_counts"].get("retransmission", 0) < PINGS
    assert data_moved(first_copies(packets)) == [PINGS * SIZE] * 2
    if transport == "roce":
        theirs = tshark(path, "infiniband.bth.opcode", "infiniband.bth.psn")
        assert theirs == [[str(packet["opcode"]), str(packet["psn"])] for packet in packets]
    else:
        checks = ("-o", "tcp.check_checksum:TRUE", "-o", "ip.check_checksum:TRUE")
        rows = tshark(path, "ip.checksum.status", "tcp.checksum.status", "iwarp_rdma.opcode", options=checks)
        assert {(ip, tcp) for ip, tcp, _ in rows} == {("1", "1")}
        assert sum(opcodes.split(",").count("0x03") for *_, opcodes in rows) >= 4 * PINGS


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_peer_outside_the_capture_is_recorded_on_arrival(host, transport):
    path, (server, client) = scratch() / "server.pcapng", rping("127.0.0.1")
    run = f"softrnic run --transport {transport}"
    converse(host, f"{run} --capture {path} -- {server}", host, f"{run} -- {client}")
    packets, summary = decode(host, path)
    assert data_moved(first_copies(packets)) == [PINGS * SIZE] * 2 and "bad_crc" not in summary["note_counts"]


@pytest.mark.parametrize(("link", "transport"), [("same-host", "roce"), ("raw", "roce"), ("raw", "iwarp")])
def test_rping_survives_loss_and_the_capture_shows_the_recovery(host, link, transport):
    path = converse_on(host, link, f"--transport {transport} --fault drop=2% --seed 1")
    packets, _ = decode(host, path)
    lost = [packet for packet in packets if packet["comments"]]
    commented = tshark(path, "frame.number", "frame.comment", where="frame.comment")
    assert commented == [[str(packet["frame"]), "softrnic: dropped by --fault drop=2%"] for packet in lost]

    def covers(later, packet):
        if transport == "roce":
            return all(later[key] == packet[key] for key in ("source", "dest_qp", "psn"))
        distance = (packet["tcp_sequence"] - later["tcp_sequence"]) % 2**32
        return later["source"] == packet["source"] and distance < later["tcp_length"]

    with_data = [packet for packet in lost if packet.get("data_length") or packet.get("tcp_length")]
    for packet in with_data:
        assert any(covers(copy, packet) for copy in packets if not copy["comments"]), packet
    # A lost retransmission need not be repeated: it may have been only the ACK that was missing.
    assert first_copies(with_data)
    for packet in first_copies(with_data):
        again = [later for later in packets if later["frame"] > packet["frame"] and covers(later, packet)]
        assert any(note["kind"] == "retransmission" for later in again for note in later["notes"]), packet


@pytest.mark.parametrize("link", ["same-host", "raw --offload", "kernel"])
def test_rping_survives_every_other_fault(host, link):
    rules = ["duplicate=3%", "reorder=3%", "corrupt=2%", "corrupt=1%,dir=in", "delay=3%,by=2ms"]
    path = converse_on(host, link, " ".join(f"--fault {rule}" for rule in rules))
    packets, _ = decode(host, path)
    comments = [" ".join(packet["comments"]) for packet in packets]
    assert all(any(comment.startswith("softrnic") and rule in comment for comment in comments) for rule in rules)
    assert [packet["icrc_ok"] for packet in packets] == ["corrupted" not in comment for comment in comments]


def test_damage_on_the_kernels_tcp_ends_the_connection(host):
    path, (server, client) = scratch() / "damage.pcapng", rping("127.0.0.1")
    run = f"softrnic run --transport iwarp --capture {path}"
    fault = "--fault corrupt,opcode=read_response,nth=1"
    converse(host, f"{run} -- {server}", host, f"{run} {fault} -- {client}", check=False)
    packets, summary = decode(host, path)
    assert summary["note_counts"]["bad_crc"] == 1
    causes = [(f["error_layer"], f["error_code"]) for p in packets for f in p["fpdus"] if "error_code" in f]
    assert causes == [(2, 2)]


def test_the_capture_is_valid_after_both_programs_are_killed(host):
    path = scratch() / "crash.pcapng"
    run = f"softrnic run --capture {path} -- bash -c 'echo $$; exec \"$@\"' bash"
    server, client = rping("127.0.0.1", 10**8)
    both = [host.serve(f"{run} {server}"), host.start(f"{run} {client}")]
    wait_until(lambda: path.stat().st_size > 1_000_000, "the capture to grow")
    pids = " ".join(process.result().stdout.split()[0] for process in both)
    # Otherwise the second may learn of the first one's death, and end in good order.
    host.run(f"kill -STOP {pids} && kill -KILL {pids}")
    for process in both:
        assert process.wait(check=False).status == -signal.SIGKILL
    summary = decode(host, path)[1]
    assert summary["complete"] and len(tshark(path, "frame.number", where="infiniband")) == summary["frames"]


def test_a_bad_rule_is_refused_before_anything_starts_or_is_overwritten(host):
    path = scratch() / "earlier.pcapng"
    path.write_text("earlier")
    for options, advice in [("--fault dorp=1%", "choose from drop"), ("--transport iwarp --fault drop=1%", "pair")]:
        result = host.run(f"softrnic run --capture {path} {options} -- echo started", check=False)
        assert (result.status, result.stdout, path.read_text()) == (2, "", "earlier") and advice in result.stderr
