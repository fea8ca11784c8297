"""`softrnic decode` against tshark, on Linux's own traffic and in every input format."""

import gzip
import json
import struct
import subprocess
from pathlib import Path

import pytest
from harness import DATA, require, tshark
from harness.stage import environment

CAPTURES = DATA / "captures"

ROCE_FIELDS = {
    "opcode": "infiniband.bth.opcode",
    "dest_qp": "infiniband.bth.destqp",
    "psn": "infiniband.bth.psn",
    "ack_request": "infiniband.bth.a",
    "pad": "infiniband.bth.padcnt",
    "qkey": "infiniband.deth.q_key",
    "source_qp": "infiniband.deth.srcqp",
    "address": "infiniband.reth.va",
    "rkey": "infiniband.reth.r_key",
    "dma_length": "infiniband.reth.dmalen",
    "swap_or_add": "infiniband.atomiceth.swapdt",
    "compare": "infiniband.atomiceth.cmpdt",
    "syndrome": "infiniband.aeth.syndrome",
    "msn": "infiniband.aeth.msn",
    "original": "infiniband.atomicacketh.origremdt",
    "length": "frame.len",
}
FPDU_FIELDS = {
    "ulpdu_length": "iwarp_mpa.ulpdulength",
    "opcode": "iwarp_rdma.opcode",
    "last": "iwarp_ddp.last_flag",
    "stag": "iwarp_ddp.stag",
    "tagged_offset": "iwarp_ddp.tagged_offset",
    "queue": "iwarp_ddp.qn",
    "msn": "iwarp_ddp.msn",
    "message_offset": "iwarp_ddp.mo",
    "read_length": "iwarp_rdma.rdmardsz",
    "source_stag": "iwarp_rdma.srcstag",
    "sink_offset": "iwarp_rdma.sinkto",
    "error_layer": "iwarp_rdma.term_layer",
}


def run(*arguments, stdin=b"", limit="unlimited"):
    command = ["prlimit", f"--data={limit}", "softrnic", "decode", *map(str, arguments)]
    return subprocess.run(command, input=stdin, env=environment(), capture_output=True, timeout=120, check=False)


def decode(path, **how):
    """The packets and the summary."""
    done = run("--json", path, **how)
    assert done.returncode == 0, done.stderr
    *packets, summary = map(json.loads, done.stdout.splitlines())
    return packets, summary


def number(value):
    if value in ("", None):
        return None
    return int({"True": "1", "False": "0"}.get(value, value), 0) if isinstance(value, str) else int(value)


def wireshark_tool(name, *arguments):
    require(name)
    subprocess.run([name, *map(str, arguments)], check=True, capture_output=True)


def joined(directory, pattern):
    """The reference captures end to end, since tshark is slow to start."""
    parts = sorted(CAPTURES.glob(pattern))
    wireshark_tool("mergecap", "-a", "-w", directory / "all.pcapng", *parts)
    return directory / "all.pcapng"


def test_every_roce_capture_agrees_with_tshark(tmp_path):
    path = joined(tmp_path, "rxe-*.pcap")
    packets, summary = decode(path)
    rows = tshark(path, "frame.number", "frame.time_relative", "infiniband.mad.attributeid", *ROCE_FIELDS.values())
    assert len(rows) == summary["frames"] > 100
    for packet, (frame, time, attribute, *fields) in zip(packets, rows, strict=True):
        assert (packet["frame"], packet["icrc_ok"]) == (int(frame), True)
        assert packet["time"] == pytest.approx(float(time), abs=1e-9)
        assert packet.get("mad", {}).get("attribute") == number(attribute)
        assert {key: number(packet.get(key)) for key in ROCE_FIELDS} == dict(
            zip(ROCE_FIELDS, map(number, fields), strict=True)
        )


@pytest.mark.parametrize("path", sorted(CAPTURES.glob("siw-*.pcap")), ids=lambda path: path.stem)
def test_every_iwarp_capture_agrees_with_tshark(path):
    packets = [packet for packet in decode(path)[0] if packet["fpdus"] or "mpa" in packet]
    rows = tshark(path, "frame.number", "iwarp_mpa.rev", *FPDU_FIELDS.values(), where="iwarp_mpa")
    assert rows
    for packet, (frame, revision, *fields) in zip(packets, rows, strict=True):
        assert (packet["frame"], packet.get("mpa", {}).get("revision")) == (int(frame), number(revision))
        for key, theirs in zip(FPDU_FIELDS, fields, strict=True):
            ours = [number(fpdu[key]) for fpdu in packet["fpdus"] if key in fpdu]
            assert ours == [number(value) for value in theirs.split(",") if value], (frame, key)
        assert {fpdu["crc_ok"] for fpdu in packet["fpdus"]} <= {True if "crc" in path.stem else None}


def records(path):
    data, at = path.read_bytes(), 24
    while at < len(data):
        seconds, micros, length, _ = struct.unpack_from("<4I", data, at)
        yield seconds, micros, data[at + 16 : at + 16 + length]
        at += 16 + length


def pcap(frames, link_type=1, order="<"):
    header = struct.pack(f"{order}I2H4I", 0xA1B2C3D4, 2, 4, 0, 0, 65535, link_type)
    return header + b"".join(struct.pack(f"{order}4I", s, us, len(f), len(f)) + f for s, us, f in frames)


def big_endian_pcapng(frames):
    def block(kind, body):
        body += bytes(-len(body) % 4)
        return struct.pack(">2I", kind, len(body) + 12) + body + struct.pack(">I", len(body) + 12)

    blocks = [block(0x0A0D0D0A, struct.pack(">I2Hq", 0x1A2B3C4D, 1, 0, -1)), block(1, struct.pack(">2HI", 1, 0, 0))]
    for seconds, micros, frame in frames:
        blocks.append(block(6, struct.pack(">IQ2I", 0, seconds * 10**6 + micros, len(frame), len(frame)) + frame))
        blocks.append(block(0x1234, b"a block of an unknown type"))
    return b"".join(blocks)


# Each link type, and how to turn an Ethernet frame into it.
LINKS = {
    "vlan": (1, lambda f: f[:12] + b"\x81\x00\x60\x05" + f[12:]),
    "two-vlans-and-checksum": (1, lambda f: f[:12] + b"\x88\xa8\0\1\x81\0\0\2" + f[12:] + b"FCS!"),
    "cooked-1": (113, lambda f: b"\0\0\0\1\0\6" + f[6:12] + b"\0\0" + f[12:]),
    "cooked-2": (276, lambda f: f[12:14] + b"\0\0\0\0\0\2\0\1\0\6" + f[6:12] + b"\0\0" + f[14:]),
    "bare-ip": (101, lambda f: f[14:]),
}


@pytest.mark.parametrize("name", ["rxe-rc-ipv6", "siw-rping"])
def test_every_format_gives_the_same_packets(name, tmp_path):
    original = CAPTURES / f"{name}.pcap"
    frames = list(records(original))
    files = {"big-endian": pcap(frames, order=">"), "big-endian-ng": big_endian_pcapng(frames)}
    for link, (link_type, convert) in LINKS.items():
        files[link] = pcap([(s, us, convert(frame)) for s, us, frame in frames], link_type)
    wireshark_tool("editcap", "-F", "nsecpcap", original, tmp_path / "nanoseconds")
    wireshark_tool("editcap", "-F", "pcapng", tmp_path / "nanoseconds", tmp_path / "pcapng")
    files |= {kind: (tmp_path / kind).read_bytes() for kind in ("nanoseconds", "pcapng")}
    files["gzip"] = gzip.compress(files["pcapng"][:500]) + gzip.compress(files["pcapng"][500:])

    expected = [packet | {"length": 0} for packet in decode(original)[0]]
    for kind, data in files.items():
        packets, summary = decode("-", stdin=data)
        assert [packet | {"length": 0} for packet in packets] == expected, kind
        assert summary["warnings"] == [], kind


def test_other_traffic_is_skipped_but_numbered():
    first, second, *_ = records(CAPTURES / "rxe-rc-send.pcap")
    frame = first[2]
    others = [frame[:12] + b"\x08\x06" + frame[14:], frame[:36] + b"\0\x35" + frame[38:], b"\0"]
    http = next(f for _, _, f in records(CAPTURES / "siw-rping.pcap") if b"MPA ID" in f).replace(b"MPA ID", b"GET / ")
    packets, summary = decode("-", stdin=pcap([first, *((0, 0, other) for other in [*others, http]), second]))
    assert ([packet["frame"] for packet in packets], summary["skipped_frames"]) == ([1, 6], 4)


@pytest.mark.parametrize("name", ["rxe-rc-write", "siw-send-write-read"])
def test_a_short_snap_length_keeps_the_headers(name, tmp_path):
    def headers(packets):
        parts = [part for packet in packets for part in packet.get("fpdus", [packet])]
        return [(part["opcode"], part.get("psn"), part.get("data_length"), part.get("notes")) for part in parts]

    wireshark_tool("editcap", "-F", "pcap", "-s", 96, CAPTURES / f"{name}.pcap", tmp_path / "short.pcap")
    packets, summary = decode(tmp_path / "short.pcap")
    assert headers(packets) == headers(decode(CAPTURES / f"{name}.pcap")[0])
    assert summary["truncated_frames"] > 0 and summary["note_counts"] == {}
    assert all(packet.get("icrc_ok") is None for packet in packets if packet["truncated"])
    assert b"snap length" in run(tmp_path / "short.pcap").stderr


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_off_tail_is_reported_and_not_fatal(pack):
    done = run("-", stdin=pack((CAPTURES / "rxe-cm-rping.pcap").read_bytes())[:-40])
    assert done.returncode == 0 and b"REQ: connect" in done.stdout and b"cut off after frame" in done.stderr


def test_what_is_no_capture_is_refused_and_nothing_is_overwritten(tmp_path):
    page = tmp_path / "page.html"
    for data, reason in [(b"", b"empty"), (b"hello", b"not pcap or pcapng"), (b"\xd4\xc3\xb2\xa1", b"header")]:
        done = run("--html", page, "-", stdin=data)
        assert done.returncode == 2 and reason in done.stderr and not page.exists()
    original = (CAPTURES / "rxe-ud.pcap").read_bytes()
    page.write_bytes(original)
    assert run("--html", page, page).returncode == 2 and page.read_bytes() == original


def test_memory_stays_bounded():
    """Connections that each leave 60 kB behind a gap: 300 MB in all, under a limit of 128 MB."""
    syn = next(records(CAPTURES / "siw-rping.pcap"))[2]

    def segment(port, sequence, flags, data):
        tcp = struct.pack(">2H2I2B3H", port, 7471, sequence, 0, 0x50, flags, 0, 0, 0)
        return (0, 0, syn[:16] + struct.pack(">H", 40 + len(data)) + syn[18:34] + tcp + data)

    pairs = ((segment(port, 0, 2, b""), segment(port, 100, 0, bytes(60_000))) for port in range(1, 5001))
    data = pcap([]) + b"".join(pcap(pair)[24:] for pair in pairs)
    assert decode("-", stdin=data, limit=128 << 20)[1]["frames"] == 10_000


def test_the_page_has_every_packet_and_needs_no_other_file(tmp_path: Path):
    done = run("--html", tmp_path / "page.html", CAPTURES / "rxe-cm-rping.pcap")
    page = (tmp_path / "page.html").read_text()
    assert done.returncode == 0 and page.count("<details") == page.count("<caption>BTH") == 29
    assert not any(word in page for word in ("src=", "href=", "url(", "@import", "<script"))
