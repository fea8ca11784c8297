"""rdma-core's own test suite, against what it gives on Linux's rxe."""

import collections

from harness import DATA, Host


def test_passes_all_that_rxe_passes_and_more(hosts: tuple[Host, Host]) -> None:
    host, _ = hosts
    reference = host.directory / "rxe.tsv"
    reference.write_bytes((DATA / "reference/pyverbs-rxe.tsv").read_bytes())
    # The suite finds the device's interface in sysfs, so it needs no --netdev of its own.
    suite = f"pyverbs-suite --dev softrnic0 --against {reference}"
    report = host.run(f"softrnic run --netdev eth0 -- {suite}", timeout=900).stdout
    rows = [line.split("\t") for line in report.splitlines() if not line.startswith("#")]
    assert [row for row in rows if row[1] in ("fail", "error")] == []
    assert collections.Counter(row[1] for row in rows)["pass"] >= 120
